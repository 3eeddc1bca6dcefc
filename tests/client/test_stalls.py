import pytest

from replayer.client.stalls import Stalls


def turns(length_s, count):
    stalls = Stalls()
    for i in range(count):
        stalls.note_turn(i * length_s, (i + 1) * length_s, 0)
    return stalls


def test_a_dial_through_slow_turns_is_the_generators_own_lag():
    assert turns(0.04, 50).of_dial_s(0.51, 0.66) == pytest.approx(0.15)


def test_a_dropped_syn_stays_the_servers_doing_under_a_busy_loop():
    assert turns(0.001, 2000).of_dial_s(0.5, 1.5) == 0
    assert turns(0.004, 500).of_dial_s(0.5, 1.5) < 0.025
