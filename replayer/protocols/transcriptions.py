"""OpenAI's transcriptions: an audio file in a form, and its text."""

import io
import json
import wave
from typing import Any

import msgspec

from replayer.core.outcome import Outcome
from replayer.core.pieces import Pieces
from replayer.protocols.api import OtherApi
from replayer.protocols.reply import Decoder, Reply

_BOUNDARY = "replayer-7d1f0c5be2a94e63b8f4a0c9d57e1236"
FORM = {"content-type": f"multipart/form-data; boundary={_BOUNDARY}"}


class _Transcript(msgspec.Struct, gc=False):
    text: str | None = None
    error: Any = None


def _parse(payload: bytes) -> _Transcript:
    """Any JSON is an event, since the message about one that is not would quote the transcript."""
    try:
        return msgspec.json.decode(payload.decode(errors="replace"), type=_Transcript)
    except msgspec.DecodeError:
        return _Transcript()


def _read(reply: Reply, event: _Transcript, payload: bytes, at: float) -> None:
    if event.error:
        reply.server_error(payload, at)
    elif event.text is None:
        reply.fail(Outcome.MALFORMED, "the reply is not a transcript in JSON", at)
    else:
        reply.answered(at)


class Transcriptions(OtherApi):
    name = "transcriptions"
    route = stream_route = "/v1/audio/transcriptions"
    decoder = Decoder(_parse, _read)
    planned_fields = ("model", "file", "stream")

    def request(self, wav: Pieces) -> Pieces:
        def part(name: str, more: str = "") -> str:
            return f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name={json.dumps(name)}{more}\r\n\r\n"

        fields = "".join(
            f"{part(name)}{each if isinstance(each, str) else json.dumps(each)}\r\n"
            for name, value in self.with_model({}).items()
            for each in (value if isinstance(value, list) else [value])
        )
        file = part("file", '; filename="clip.wav"\r\nContent-Type: audio/wav')
        return [f"{fields}{file}".encode(), *wav, f"\r\n--{_BOUNDARY}--\r\n".encode()]

    def trial(self, prompt: bytes) -> tuple[str, bytes, dict[str, str]]:
        with wave.open(silence := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(bytes(32_000))
        return self.route, b"".join(self.request([silence.getvalue()])), FORM
