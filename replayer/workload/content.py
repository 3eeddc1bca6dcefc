"""What a client's requests hold besides a prompt: batches of texts, images or audio."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from replayer.core.errors import InputError
from replayer.core.kinds import AUDIO, KINDS, POOLING
from replayer.core.tables import Flags, Ints
from replayer.media.audio import AudioFile, survey_audio
from replayer.media.images import ImageFile, survey_images
from replayer.traces import Reading
from replayer.workload import draws
from replayer.workload.batches import Batches, read_batches
from replayer.workload.columns import ClientRequests, check_size, scaled
from replayer.workload.scenario import AudioClips, ChatImages, Client, image_size

# Until a server has counted them: Qwen2-VL's patches, and half the frames of Whisper's encoder.
_TOKEN_PIXELS, _AUDIO_TOKENS_PER_S = 28 * 28, 25
_QUERY_TOKENS, _DOCUMENTS, _CLIP_S, _SIDE = 16, 20, 10, 512
_MOST_SIZES, _MOST_CLIP_S = 32, 3600

Random = Callable[[str], draws.Random]


@dataclass(frozen=True)
class Content:
    """A row's `content` is a place in the one of these that its kind uses."""

    batches: Batches | None = None
    audio: tuple[AudioFile, ...] = ()
    images: tuple[ImageFile, ...] = ()
    sizes: tuple[tuple[int, int], ...] = ()  # of generated images

    def __len__(self) -> int:
        return len(self.batches.texts) if self.batches else len(self.audio or self.images)


def read_content(client: Client, reading: Reading) -> Content:
    if client.api in POOLING and client.requests:
        return Content(
            batches=read_batches(client.requests, reading, "rerank" if client.api == "rerank" else "embeddings")
        )
    audio = survey_audio(Path(client.audio.folder)) if client.audio and client.audio.folder else ()
    images = survey_images(Path(client.images.folder)) if client.images and client.images.folder else ()
    return Content(audio=tuple(audio), images=tuple(images))


def with_content(
    client: Client, requests: ClientRequests, content: Content, random: Random, *, in_order: bool
) -> tuple[ClientRequests, Content]:
    """Unless `in_order`, files are played from a random place, so that short steps do not all play the first ones."""
    if client.api in KINDS:
        requests = requests.having(kind=np.full(len(requests), client.api, object))
    elif not client.images and not requests.extras.keys() & {"kind", "images"}:
        return requests, content
    kinds, first = requests.extra("kind"), 0 if in_order else int(random("first").integers(len(content) or 1))
    if "kind" in requests.extras:
        outputs, stream = (
            requests.output_tokens * (kinds == ""),
            (requests.stream & (kinds == "")) | (kinds == "realtime"),
        )
        requests = replace(requests, output_tokens=outputs, stream=stream)
    if (rows := np.isin(kinds, POOLING)).any():
        own = content.batches
        sizes = _own_batches(client, own, len(rows), first, random) if own else _batches(client, requests, random)
        requests = _set(requests, rows, sizes)
    if (rows := np.isin(kinds, AUDIO)).any():
        requests = _set(requests, rows, _clips(client.audio or AudioClips(), requests, content, first, random))
    if (rows := kinds == "").any() and (client.images or requests.extra("images").any()):
        sizes, content = _images(client.images, requests, content, first, random)
        requests = _set(requests, rows & (sizes["images"] > 0), sizes)
    return requests, content


def _set(requests: ClientRequests, rows: Flags, columns: dict[str, Any]) -> ClientRequests:
    inputs = np.where(rows, columns["input_tokens"], requests.input_tokens)
    extras = {
        name: np.where(rows, new, requests.extra(name)) for name, new in columns.items() if name != "input_tokens"
    }
    return replace(requests, input_tokens=inputs).having(**extras)


def _batches(client: Client, requests: ClientRequests, random: Random) -> dict[str, Any]:
    """A trace that gives the items has their total length. Otherwise a length is that of one text."""
    recorded, is_rerank = requests.extra("items"), requests.extra("kind") == "rerank"
    drawn = (
        draws.lengths(client.batch, len(requests), random("batch"))
        if client.batch
        else 1 + (_DOCUMENTS - 1) * is_rerank
    )
    items = np.where(recorded > 0, recorded, drawn)
    query = draws.lengths(client.query_tokens or _QUERY_TOKENS, len(requests), random("query")) * is_rerank
    totals, longest = requests.input_tokens.clip(min=1) * items, requests.input_tokens.clip(min=1)
    if client.input_tokens and not isinstance(client.input_tokens, int):
        check_size(items.sum(), "Lower the batch, the client's rate or the duration.")
        each = scaled(draws.lengths(client.input_tokens, int(items.sum()), random("texts")), client.input_scale)
        firsts = np.cumsum(items) - items
        totals, longest = np.add.reduceat(each, firsts), np.maximum.reduceat(each, firsts)
    pair = -(-np.maximum(requests.input_tokens, items) // items)
    return {
        "items": items,
        "input_tokens": np.where(recorded > 0, np.maximum(requests.input_tokens, items), totals + items * query),
        "longest_tokens": np.where(recorded > 0, pair, longest + query),
        "query_tokens": np.where(recorded > 0, np.minimum(query, pair // 2), query),
    }


def _own_batches(client: Client, own: Batches, count: int, first: int, random: Random) -> dict[str, Any]:
    if client.batch and not own.single:
        raise InputError(f"The file of {client.name!r} has its own batches, so it takes no batch size. Leave that out.")
    # With a batch size, a request is that many of the file's texts in a row.
    spans = draws.lengths(client.batch or 1, count, random("batch"))
    check_size(spans.sum(), "Lower the batch, the client's rate or the duration.")
    firsts = np.cumsum(spans) - spans
    rows = (first + np.arange(spans.sum())) % len(own.texts)
    return {
        "content": rows[firsts],
        "copy": (firsts + spans - 1) // len(own.texts),
        "items": np.add.reduceat(own.items[rows], firsts),
        "input_tokens": np.add.reduceat(own.input_tokens[rows], firsts),
        "longest_tokens": np.maximum.reduceat(own.longest_tokens[rows], firsts),
    }


def _clips(audio: AudioClips, requests: ClientRequests, content: Content, first: int, random: Random) -> dict[str, Any]:
    """Cut to the stated or the recorded durations; failing both, whole files in turn."""
    count, recorded_s = len(requests), requests.extra("audio_s")
    clips, seconds = np.full(count, -1), np.full(count, float(_CLIP_S))
    if audio.seconds:
        seconds = draws.lengths(audio.seconds, count, random("seconds")).astype(float)
    elif content.audio:
        clips = (first + np.arange(count)) % len(content.audio)
        seconds = np.array([each.duration_s for each in content.audio])[clips]
    if not audio.seconds:
        clips, seconds = np.where(recorded_s > 0, -1, clips), np.where(recorded_s > 0, recorded_s, seconds)
    if seconds.max() > _MOST_CLIP_S:
        raise InputError(
            f"A clip would last {seconds.max():,.0f} s, and the limit is {_MOST_CLIP_S:,}. Give seconds a max."
        )
    tokens = np.ceil(seconds * _AUDIO_TOKENS_PER_S).astype(np.int64)
    return {"audio_s": seconds.round(4), "content": clips, "media_tokens": tokens, "input_tokens": tokens}


def _images(
    stated: ChatImages | None, requests: ClientRequests, content: Content, first: int, random: Random
) -> tuple[dict[str, Any], Content]:
    """A trace's prompt length has its images in it. To any other, they are added."""
    images, count, recorded = stated or ChatImages(), len(requests), requests.extra("images")
    drawn = draws.lengths(images.count, count, random("images")) * (random("with images").random(count) < images.share)
    counts = recorded if recorded.any() else drawn
    ranks = np.arange(1.0, images.pool + 1) ** -images.skew
    reused = random("reused").choice(images.pool, count, p=ranks / ranks.sum())
    reused[random("reuse").random(count) >= images.reuse] = -1
    if content.images:
        sizes = np.array([(each.width, each.height) for each in content.images])
        pictures = np.where(reused < 0, first + np.cumsum(counts) - counts, reused) % len(sizes)
    else:
        if images.size or not recorded.any():
            sizes = np.array([image_size(text, "size") for text in images.size] or [(_SIDE, _SIDE)])
            pictures = np.where(reused < 0, random("sizes").integers(len(sizes), size=count), reused % len(sizes))
        else:
            sizes, pictures = _recorded_sizes(requests)
        content = replace(content, sizes=tuple((width, height) for width, height in sizes.tolist()))
    totals = np.append(0, np.cumsum(np.tile(-(-sizes.prod(axis=1) // _TOKEN_PIXELS), 2)))
    # A request's further images are the next files of a folder, or more of the same size.
    rounds, more = np.divmod(counts, len(sizes)) if content.images else (0, 1)
    tokens = (rounds * totals[len(sizes)] + totals[pictures + more] - totals[pictures]) * (
        1 if content.images else counts
    )
    inputs = requests.input_tokens + tokens
    if recorded.any():
        inputs = requests.input_tokens.clip(min=2)
        tokens = np.minimum(
            np.where(requests.extra("media_tokens") > 0, requests.extra("media_tokens"), tokens), inputs - 1
        )
    columns = {"images": counts, "content": pictures, "reused": reused, "media_tokens": tokens, "input_tokens": inputs}
    return columns | {"image_width": sizes[pictures, 0], "image_height": sizes[pictures, 1]}, content


def _recorded_sizes(requests: ClientRequests) -> tuple[Ints, Ints]:
    """Each size is encoded beforehand, so many are rounded to few."""
    sides = np.column_stack([requests.extra("image_width"), requests.extra("image_height")])
    by_tokens = np.sqrt(requests.extra("media_tokens") * _TOKEN_PIXELS / requests.extra("images").clip(min=1))
    sides = (
        np.where(sides > 0, sides, np.where(by_tokens > 0, by_tokens, _SIDE)[:, None]).clip(16, 4096).astype(np.int64)
    )
    has_images, rounded, step = requests.extra("images") > 0, sides, 1.05
    while len(pd.unique(rounded[has_images] @ [1 << 16, 1])) > _MOST_SIZES:
        rounded, step = (
            np.rint(step ** np.rint(np.log(sides) / np.log(step))).clip(16, 4096).astype(np.int64),
            step**1.3,
        )
    sizes, places = np.unique(rounded[has_images], axis=0, return_inverse=True)
    pictures = np.zeros(len(sides), np.int64)
    pictures[has_images] = places
    return sizes, pictures
