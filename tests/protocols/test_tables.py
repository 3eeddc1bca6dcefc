"""The tables of APIs and servers. The flags repeat their names, so that `--help` need not import them."""

from typing import get_args, get_type_hints

import msgspec

from replayer.core.settings import Target
from replayer.protocols import APIS
from replayer.protocols.api import Api
from replayer.protocols.reply import Decoder
from replayer.protocols.servers import SERVERS
from replayer.runners.listener import Listener
from replayer.runners.session import open_session
from replayer.workload.clients import read_files
from replayer.workload.compose import compose
from replayer.workload.load import load_scenario
from tests.helpers import write_trace


def choices(field):
    return set(get_args(get_type_hints(Target)[field]))


def test_every_api_is_a_choice():
    assert choices("api") == set(APIS)


def test_every_server_is_a_choice():
    assert choices("dialect") == {"auto", *SERVERS}


class Deltas(Api):
    """An API that nothing else knows of."""

    name = "deltas"
    route = stream_route = "/v1/deltas"
    length_fields = planned_fields = ("limit",)

    @staticmethod
    def read(reply, event, payload, at):
        if "piece" in event:
            reply.token(at, event["piece"])
            reply.lone_text = event["piece"]
        else:
            reply.prompt_tokens, reply.completion_tokens = event["counts"]
            reply.finish("length", at)

    decoder = Decoder(msgspec.json.decode, read)

    def native(self, body):
        return {"input": body["prompt"]}


def test_a_new_api_needs_only_its_class_and_a_line_in_the_registry(serve, tmp_path, monkeypatch):
    def deltas(call):
        tokens = call.json["limit"]
        call.stream(*[{"piece": "a"}] * tokens, {"counts": [len(call.json["input"].split()), tokens]})

    monkeypatch.setitem(APIS, Deltas.name, Deltas)
    scenario = load_scenario(write_trace(tmp_path / "t.jsonl", [(0, 20, 5), (5, 30, 7)]))
    plan = compose(scenario, read_files(scenario))
    target = Target(urls=(serve(routes={"/v1/deltas": deltas}).url,), api="deltas")
    with open_session(target, scenario, plan, tmp_path / "out", Listener()) as session:
        rows = session.play(plan).rows
    seen = rows[["outcome", "prompt_tokens", "completion_tokens", "chunks"]].to_numpy().tolist()
    assert seen == [["ok", 20, 5, 5], ["ok", 30, 7, 7]]
