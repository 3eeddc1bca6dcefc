"""OpenAI's chat completions: text completions, with messages in place of a prompt."""

from typing import Any

import msgspec

from replayer.protocols.api import PROMPT
from replayer.protocols.completions import Completions


def _messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class Chat(Completions):
    name = "chat"
    route = stream_route = "/v1/chat/completions"
    has_chat_template = True

    def prompt_field(self, *, own_prompt: bool) -> dict[str, Any]:
        return {"messages": PROMPT if own_prompt else _messages(PROMPT)}

    def encode_own_prompt(self, prompt: str | list[dict[str, Any]]) -> bytes:
        return msgspec.json.encode(_messages(prompt))

    def history(self, prompt: bytes, answer: bytes) -> bytes:
        return b'%b"},{"role":"assistant","content":"%b"},{"role":"user","content":"' % (prompt, answer)
