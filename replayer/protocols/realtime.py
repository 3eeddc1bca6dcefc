"""vLLM's live transcription over a WebSocket: audio goes up as it is spoken, and text comes down."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

from replayer.protocols.api import OtherApi
from replayer.protocols.reply import Decoder, Reply

FRAME_S = 0.1


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None


def _read(reply: Reply, event: _Event, payload: bytes, at: float) -> None:
    if event.type == "error":
        reply.server_error(payload, at)
    elif event.type == "transcription.delta" and isinstance(event.delta, str) and event.delta:
        reply.token(at, event.delta)
    elif event.type == "transcription.done":
        reply.answered(at)


class Realtime(OtherApi):
    name = "realtime"
    route = stream_route = "/v1/realtime"
    decoder = Decoder(msgspec.json.Decoder(_Event).decode, _read)
    planned_fields = ("model", "type")
    closing = b'{"type":"input_audio_buffer.commit","final":true}'

    def opening(self) -> list[bytes]:
        """To send once the server has spoken. The first commit starts the transcription."""
        return [
            msgspec.json.encode(self.with_model({"type": "session.update"})),
            b'{"type":"input_audio_buffer.commit"}',
        ]

    def append(self, pcm: bytes) -> bytes:
        return b'{"type":"input_audio_buffer.append","audio":"%b"}' % b64encode(pcm)


def lag_s(came_s: Sequence[float], sizes: Sequence[int], audio_s: float) -> float | None:
    """The mean time from a word's being spoken to its text, where `came_s` count from the start of the audio.

    Events do not say which audio they are for, so the text is taken to be spoken evenly over the whole of it.
    """
    total, done, lag = sum(sizes), 0, 0.0
    for at_s, size in zip(came_s, sizes, strict=True):
        done += size
        lag += (at_s - audio_s * done / total) * size / total
    return max(lag, 0.0) if total else None
