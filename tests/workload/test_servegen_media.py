"""ServeGen's multimodal clients."""

import json

import pytest

from replayer.core.errors import InputError
from replayer.workload import servegen
from replayer.workload.scenario import Client

FIELDS = [f"{medium}_{what}" for medium in ("image", "audio", "video") for what in ("tokens", "count")]
IDLE = dict.fromkeys(["text_tokens", "output_tokens", *FIELDS], "{0: 1.0}")
TEXT = IDLE | {"text_tokens": "{50: 1.0}", "output_tokens": "{7: 1.0}"}
IMAGES = TEXT | {"image_count": "{0: 0.2, 1: 0.4, 2: 0.4}", "image_tokens": "{100: 0.5, 400: 0.5}"}


def drawn(folder, *datasets):
    for number, periods in enumerate(datasets):
        (folder / f"chunk-{number}-trace.csv").write_text("0,1,1,Gamma,1,1\n")
        (folder / f"chunk-{number}-dataset.json").write_text(json.dumps(periods))
    return servegen.draw(Client(name="c", servegen=str(folder)), servegen.read_chunks(folder), 0, 0)


def test_each_image_has_its_own_tokens_and_they_give_its_size(tmp_path):
    trace = drawn(tmp_path, {"0": IDLE, "21600": IMAGES})
    rows = trace.rows
    found = set(zip(rows.images, rows.media_tokens, rows.image_width, strict=True))
    assert found == {(0, 0, 0), (1, 100, 280), (1, 400, 560), (2, 200, 280), (2, 500, 443), (2, 800, 560)}
    assert (rows.input_tokens == rows.media_tokens + 50).all() and set(rows.output_tokens) == {7}
    assert rows.image_height.equals(rows.image_width) and "28x28 pixels" in trace.notes[-1]


def test_audio_and_video_are_text_and_a_period_without_images_borrows_none(tmp_path):
    clips = {
        "audio_count": "{2: 1.0}",
        "audio_tokens": "{30: 1.0}",
        "video_count": "{1: 1}",
        "video_tokens": "{900: 1}",
    }
    trace = drawn(tmp_path, {"0": TEXT | clips, "21600": IMAGES})
    assert set(trace.rows.input_tokens) == {1010} and "Audio and video" in trace.notes[-1]
    assert set(trace.rows) == {"arrival_s", "tenant", "input_tokens", "output_tokens"}


def test_a_language_client_beside_it_has_no_images(tmp_path):
    rows = drawn(tmp_path, {"0": IMAGES}, {"0": {"input_tokens": "{9: 1.0}", "output_tokens": "{2: 1.0}"}}).rows
    assert set(rows.images[rows.tenant == "chunk-1"]) == {0} and rows.images.dtype == "int64" and rows.images.any()


def test_an_absurd_count_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a ServeGen dataset with image_count"):
        drawn(tmp_path, {"0": IMAGES | {"image_count": "{900000: 1.0}"}})
