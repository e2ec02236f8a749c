"""Runners whose calls take a set time, on a clock that nothing else advances."""

from types import SimpleNamespace

import numpy as np
import pytest

from yolo_deploy import Runner, timing
from yolo_deploy.measure import latency
from yolo_deploy.measure.footprint import Footprint
from yolo_deploy.measure.profile import profile as real_profile


@pytest.fixture
def machine(monkeypatch):
    """`cost` maps a model's `max_det` to an image's seconds, and `noise` is their spread."""
    state = SimpleNamespace(now=0.0, cost={100: 0.01}, noise=0.0, other_load=0.0, profiling=False)
    rng = np.random.default_rng(0)

    def predict_batch(runner, images):
        spread = rng.lognormal(0, state.noise)
        state.now += state.cost[runner.metadata.max_det] * len(images) * spread

    def perf_counter():
        state.now += 1e-3 * state.profiling  # a profile's calls are real ones
        return state.now

    def profile(*arguments):
        state.profiling = True
        return real_profile(*arguments)

    clock = SimpleNamespace(perf_counter=perf_counter)
    monkeypatch.setattr(Runner, "predict_batch", predict_batch)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(latency, "time", clock)
    monkeypatch.setattr(latency, "watch_other_load", lambda: lambda: state.other_load)
    monkeypatch.setattr("yolo_deploy.measure.bench.profile", profile)
    monkeypatch.setattr("yolo_deploy.measure.bench.footprint", lambda *_: Footprint(1.0, 100.0))
    return state
