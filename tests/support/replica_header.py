"""An ASGI middleware for vLLM that names the replica in each reply, as a gateway or a sidecar would."""

from typing import Any


class ReplicaHeader:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def named(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-replica", b"%b:%d" % (host.encode(), port))]
            await send(message)

        host, port = scope.get("server") or ("", 0)
        await self._app(scope, receive, named)
