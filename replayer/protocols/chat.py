"""OpenAI's chat completions: text completions, with messages in place of a prompt."""

from collections.abc import Mapping
from typing import Any

from replayer.protocols.completions import Completions
from replayer.protocols.forms import Body, as_chat


class Chat(Completions):
    name = "chat"
    route = stream_route = "/v1/chat/completions"
    has_chat_template = True

    def native(self, body: Mapping[str, Any]) -> Body:
        return as_chat(body, self.name)
