"""The APIs that requests can be sent in, and the servers that speak them. No I/O."""

from replayer.protocols.api import Api
from replayer.protocols.chat import Chat
from replayer.protocols.completions import Completions
from replayer.protocols.generate import Generate
from replayer.protocols.messages import Messages
from replayer.protocols.responses import Responses

APIS: dict[str, type[Api]] = {api.name: api for api in (Chat, Completions, Responses, Messages, Generate)}
