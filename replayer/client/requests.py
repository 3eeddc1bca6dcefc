"""Each planned request, ready to send to its endpoint."""

from replayer.client.bodies import Bodies
from replayer.client.echo import without_echo
from replayer.client.server import Server
from replayer.client.transport import Exchange
from replayer.core.tables import Plan
from replayer.protocols.reply import QUOTING_OUTCOMES


class Requests:
    def __init__(self, plan: Plan, server: Server, run_id: str) -> None:
        self.servers = server.every
        endpoints, which = plan.by_endpoint()
        # A shard or a probe may lack some of them.
        numbers = [server.endpoints.index(each) if server.others else 0 for each in endpoints]
        self._bodies = {n: Bodies(plan, self.servers[n], server.media, run_id, n) for n in numbers}
        self._of = [self._bodies[number] for number in numbers]
        self._which = which.data

    def exchange(self, i: int, due_at: float, *, keep_text: bool = False) -> Exchange:
        return self._of[self._which[i]].exchange(i, due_at, keep_text=keep_text)

    def answered(self, exchange: Exchange) -> None:
        """For its last attempt. Its error is left with no key, no prompt and no media."""
        reply, server = exchange.reply, self.servers[exchange.endpoint]
        if reply.error:
            reply.error = server.link.scrub(reply.error)
        if reply.error and reply.outcome in QUOTING_OUTCOMES:
            # Made anew, since keeping the body of every open request would cost far more.
            texts = self._bodies[exchange.endpoint].quotable(exchange.request_id)
            reply.error = without_echo(reply.error, texts, public=server.public_prompts)
        self._bodies[exchange.endpoint].answered(exchange.request_id, reply)
