"""Timing in turns, against a clock that only the calls advance."""

from functools import partial
from types import SimpleNamespace

import pytest

from yolo_deploy import timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, calls=[])

    def spend(seconds):
        clock.now += seconds
        clock.calls.append(seconds)

    clock.spend = spend
    fake = SimpleNamespace(perf_counter=lambda: clock.now, sleep=spend)
    monkeypatch.setattr(timing, "time", fake)
    return clock


def test_each_call_has_one_turn_a_round_in_changing_order(clock):
    calls = [partial(clock.spend, seconds) for seconds in (1, 2, 3)]
    assert timing.interleave(calls, 10) == [[1] * 10, [2] * 10, [3] * 10]
    orders = {tuple(clock.calls[start : start + 3]) for start in range(0, 30, 3)}
    assert len(orders) > 2
    assert all(sorted(order) == [1, 2, 3] for order in orders)


def test_a_turn_repeats_its_call_and_leaves_out_the_pause(clock):
    shares = []
    call = partial(clock.spend, 2)
    times = timing.interleave([call], 1, 20, 5, pause_seconds=4, on_round=shares.append)
    assert (times, clock.calls, shares) == ([[2, 2]], [4, 2, 2, 2] * 2, [0.5, 1])
