"""The bytes of requests that hold batches, images or audio. All media are encoded before the clock starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np

from replayer.client.realtime import Speech
from replayer.core.errors import InputError
from replayer.core.kinds import AUDIO
from replayer.core.pieces import Pieces
from replayer.core.tables import Plan
from replayer.media.audio import Audio, frames
from replayer.media.extra import require
from replayer.media.images import Images
from replayer.protocols.embeddings import Pooling
from replayer.protocols.realtime import FRAME_S, Realtime
from replayer.workload.prompts import Prompts

_SPOKEN_S = 300
_LEAD_TOKENS = 4
_COLUMNS = ("input_tokens", "items", "longest_tokens", "query_tokens", "images", "reused", "audio_s", "content", "copy")


@dataclass(frozen=True)
class Media:
    """By client."""

    images: Mapping[str, Images] = field(default_factory=dict, repr=False)
    audio: Mapping[str, Audio] = field(default_factory=dict, repr=False)


def prepare_media(plan: Plan, seed: int, timeout_s: float) -> Media:
    if "content" not in plan.rows:
        return Media()
    kinds, images, audio, decoded = plan.column("kind"), {}, {}, dict[object, Audio]()
    if (live := kinds == "realtime").any():
        require("websockets", "live audio")
        if (longest_s := plan.column("audio_s")[live].max()) >= timeout_s:
            raise InputError(f"A live session lasts {longest_s:,.0f} s, which is beyond --timeout. Raise that.")
    speakers = set(plan.rows["client"][np.isin(kinds, AUDIO)])
    for name, content in plan.contents.items():
        if content.images or content.sizes:
            images[name] = Images.of_files(content.images) if content.images else Images.generated(content.sizes, seed)
        if name in speakers:
            if content.audio not in decoded:
                decoded[content.audio] = (
                    Audio.of_files(content.audio) if content.audio else Audio.spoken(_SPOKEN_S, seed)
                )
            audio[name] = decoded[content.audio]
    return Media(images, audio)


class Contents:
    def __init__(self, plan: Plan, media: Media, prompts: Prompts, salt: int) -> None:
        """The `salt` differs from run to run, so that none finds the last one's media in a cache."""
        self._columns = {name: plan.column(name).data for name in _COLUMNS}
        self._clients, self._client = (
            plan.rows["client"].cat.categories.tolist(),
            plan.rows["client"].cat.codes.to_numpy().data,
        )
        self._contents, self._media, self._prompts, self._salt = plan.contents, media, prompts, salt

    def _serial(self, number: int) -> int:
        return (self._salt + number) % 2**63

    def image_urls(self, i: int, number: int) -> Iterator[Pieces]:
        name, columns = self._clients[self._client[i]], self._columns
        images, files, first = self._media.images[name], len(self._contents[name].images), columns["content"][i]
        own = 2 * number if (reused := columns["reused"][i]) < 0 else 2 * reused + 1
        for k in range(columns["images"][i]):
            yield images.data_url((first + k) % files if files else first, self._serial((own << 16) + k))

    def wav(self, i: int, number: int) -> Pieces:
        audio = self._media.audio[self._clients[self._client[i]]]
        return audio.wav(self._columns["content"][i], self._columns["audio_s"][i], self._serial(number))

    def speech(self, api: Realtime, i: int, number: int) -> Speech:
        audio, seconds = self._media.audio[self._clients[self._client[i]]], self._columns["audio_s"][i]
        return Speech(
            api, frames(audio.pcm(self._columns["content"][i], seconds, self._serial(number)), FRAME_S), seconds
        )

    def batch(self, api: Pooling, i: int, number: int) -> Pieces:
        columns, prompts = self._columns, self._prompts
        items, query, longest = columns["items"][i], columns["query_tokens"][i], columns["longest_tokens"][i]
        if (first := columns["content"][i]) >= 0:
            return self._own_batch(api, i, first, items)
        # The plan has the longest text and the total, which are what a server's time depends on.
        each, more = divmod(columns["input_tokens"][i] - longest, max(items - 1, 1))
        lengths = [longest, *(each + (k < more) for k in range(items - 1))]
        serial = (number + 1) << 33  # beyond those of prompts and their prefixes
        texts = [prompts.pieces(serial + k, tokens - max(query - 1, 0)) for k, tokens in enumerate(lengths)]
        return api.request([prompts.addition(number, query), *texts] if api.name == "rerank" else texts, {})

    def results(self, i: int) -> int:
        """How many a batch's answer must have."""
        items, first = self._columns["items"][i], self._columns["content"][i]
        top_n = (
            self._contents[self._clients[self._client[i]]].batches.fields[first].get("top_n") if first >= 0 else None
        )
        return min(items, top_n) if isinstance(top_n, int) and top_n > 0 else int(items)

    def _own_batch(self, api: Pooling, i: int, first: int, items: int) -> Pieces:
        own = self._contents[self._clients[self._client[i]]].batches
        texts = [own.texts[(first + k) % len(own.texts)][0] for k in range(items)] if own.single else own.texts[first]
        # Sent again as it is, a text could be served from a prefix cache.
        lead = [*self._prompts.addition(copy, _LEAD_TOKENS), b" "] if (copy := self._columns["copy"][i]) else []
        pieces: list[Pieces] = [
            [*lead * (k == 0 or api.name != "rerank"), msgspec.json.encode(text)[1:-1]] for k, text in enumerate(texts)
        ]
        return api.request(pieces, own.fields[first])
