"""The flags' choices are written out so that `--help` need not import the tables. They must agree."""

from typing import get_args, get_type_hints

from replayer.core.settings import Target
from replayer.protocols import APIS
from replayer.protocols.servers import SERVERS


def choices(field):
    return set(get_args(get_type_hints(Target)[field]))


def test_every_api_is_a_choice():
    assert choices("api") == set(APIS)


def test_every_server_is_a_choice():
    assert choices("dialect") == {"auto", *SERVERS}
