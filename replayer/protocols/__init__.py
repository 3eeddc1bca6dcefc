"""The APIs that requests can be sent in, and the servers that speak them. No I/O."""

from replayer.protocols.api import Api
from replayer.protocols.chat import Chat
from replayer.protocols.completions import Completions
from replayer.protocols.embeddings import Embeddings
from replayer.protocols.generate import Generate
from replayer.protocols.messages import Messages
from replayer.protocols.realtime import Realtime
from replayer.protocols.rerank import Rerank
from replayer.protocols.responses import Responses
from replayer.protocols.transcriptions import Transcriptions

_EVERY = (Chat, Completions, Responses, Messages, Generate, Embeddings, Rerank, Transcriptions, Realtime)
APIS: dict[str, type[Api]] = {api.name: api for api in _EVERY}
