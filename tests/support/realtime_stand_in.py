"""vLLM's own /v1/realtime route and connection class, over an engine that recognises nothing and takes a stated time.

Run by the Python of vLLM's environment. As Voxtral does, the engine answers each 80 ms of audio with one token, which
often has no text. Every fourth is a word: the milliseconds of audio heard so far, so a test knows the true lag.
"""

import argparse
import asyncio
import importlib
import time
from collections.abc import AsyncIterator, Sized
from types import SimpleNamespace
from typing import Any

SAMPLES_PER_S = 16_000
FRAME = 1280
FRAMES_PER_WORD = 4


class Engine:
    """One worker for all sessions, first come first served, so it keeps up with 1 / cost speakers."""

    def __init__(self, cost: float) -> None:
        self._cost = cost
        self._free_at = 0.0

    async def generate(self, prompt: AsyncIterator[int], **_: object) -> AsyncIterator[SimpleNamespace]:
        heard = frames = 0
        async for samples in prompt:
            # Booked on a clock and not under a lock, so that a late timer takes nothing from the capacity.
            self._free_at = max(self._free_at, time.monotonic()) + self._cost * samples / SAMPLES_PER_S
            await asyncio.sleep(self._free_at - time.monotonic())
            heard, frames = heard + samples, frames + 1
            text = "" if frames % FRAMES_PER_WORD else f" {heard * 1000 // SAMPLES_PER_S}"
            yield SimpleNamespace(prompt_token_ids=[0], outputs=[SimpleNamespace(text=text, token_ids=[0])])

    async def abort(self, request_id: str) -> None:
        """The connection also cancels its task, which is all there is to stop."""


class Serving:
    """What the connection asks of OpenAIServingRealtime, which needs a model."""

    def __init__(self, model: str, cost: float) -> None:
        self._model = model
        self.engine_client = Engine(cost)
        self.model_cls = SimpleNamespace(realtime_max_tokens=1, validate_language=lambda language: language)

    def _is_model_supported(self, model: str) -> bool:
        return model == self._model

    def create_error_response(self, message: str, **_: object) -> SimpleNamespace:
        return SimpleNamespace(error=SimpleNamespace(message=message))

    async def transcribe_realtime(self, audio: AsyncIterator[Sized], *_: object, **__: object) -> AsyncIterator[int]:
        waiting = 0
        async for chunk in audio:
            frames, waiting = divmod(waiting + len(chunk), FRAME)
            for _frame in range(frames):
                yield FRAME
        if waiting:
            yield waiting


def application(model: str, cost: float) -> Any:
    # By name, since none of these is in the environment that checks this file's types.
    realtime = "vllm.entrypoints.speech_to_text.realtime"
    app = importlib.import_module("fastapi").FastAPI()
    app.include_router(importlib.import_module(f"{realtime}.api_router").router)
    app.state.openai_serving_realtime = Serving(model, cost)
    models = {"object": "list", "data": [{"id": model, "object": "model", "owned_by": "vllm", "max_model_len": None}]}
    app.get("/v1/models")(lambda: models)
    app.get("/health")(lambda: None)
    return app


if __name__ == "__main__":
    import uvicorn

    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("cost", type=float, help="seconds of work for a second of audio")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    flags = parser.parse_args()
    uvicorn.run(application(flags.model, flags.cost), host=flags.host, port=flags.port, access_log=False)
