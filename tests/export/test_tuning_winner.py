"""The choice among candidates, from given timings."""

import numpy as np
import pytest

from yolo_deploy.export.tuning import Candidate, choose


def timed(name, rounds):
    """The name is the runtime, the precision and the passes."""
    runtime, precision, *passes = name.split()
    row = Candidate(runtime=runtime, device="cpu", precision=precision, passes=tuple(passes))
    row.latency_ms = float(np.median(rounds))
    return row, rounds


@pytest.mark.parametrize(
    ("others", "winner", "rival"),
    [
        ({"ort int8": 98}, "ort fp32", "fp32 in ort"),
        ({"ort int8": 80}, "ort int8", None),
        ({"ort fp16": 99, "ov bf16": 98}, "ort fp32", "fp32 in ort"),
        ({"ort fp32 fast-resize": 98}, "ort fp32", "fp32 in ort"),
        ({"ort fp32 loop": 99, "ov fp32 loop": 98}, "ort fp32", "fp32 in ort"),
        ({"ort fp32 loop": 100, "ov fp32 loop": 101}, "ort fp32", None),
        ({"ort fp32 loop": 90, "ov fp32 loop": 89}, "ort fp32 loop", "fp32 loop in ort"),
        ({"ov fp32 loop": 80, "ort fp32 winograd": 81}, "ort fp32 winograd", "winograd in ort"),
        ({"ov fp32 loop": 80, "ort int8": 79}, "ov fp32 loop", "fp32 loop in ov"),
        ({"ort fp32 loop": 97.5, "ort int8": 96}, "ort fp32", "fp32 loop in ort"),
        ({"ov bf16": 50, "ov fp32 winograd": 51}, "ov fp32 winograd", "winograd in ov"),
        ({"ov int8 weights-only": 61, "ort int8": 60}, "ov int8 weights-only", "weights-only"),
        # Small steps add up to a clear lead.
        ({"ort fp32 a": 98, "ort fp32 b": 96, "ort fp32 c": 94}, "ort fp32 b", "fp32 b in ort"),
    ],
)
def test_only_a_clear_lead_wins(others, winner, rival):
    load = np.geomspace(1, 3, 20)  # it slows all candidates alike, and so is no noise
    rows = {name: timed(name, ms * load) for name, ms in ({"ort fp32": 100} | others).items()}
    assert choose(dict(rows.values())) is rows[winner][0]
    reasons = [row.passed_over for row, _ in rows.values() if row.passed_over]
    assert [rival in reason for reason in reasons] == ([True] if rival else [])


@pytest.mark.parametrize(
    ("noise", "time", "wins"),
    [(0.01, 1, 0), (0.15, 1, 0), (0.5, 1, 0), (0.01, 0.93, 100), (0.1, 0.8, 100)],
)
def test_chance_wins_at_most_once_in_100_and_a_real_gain_always_does(noise, time, wins):
    chosen = []
    for plain, lossy in np.random.default_rng(0).lognormal(0, noise, (100, 2, 60)):
        chosen.append(choose(dict([timed("ort fp32", plain), timed("ort int8", time * lossy)])))
    assert wins <= sum(row.precision == "int8" for row in chosen) <= wins + 1


@pytest.mark.parametrize(("swing", "precision"), [(1.01, "int8"), (1.3, "fp32")])
def test_the_same_lead_counts_on_a_quiet_machine_and_not_on_a_noisy_one(swing, precision):
    rounds = [90 * swing, 90 / swing] * 5
    times = dict([timed("ort fp32", [100] * 10), timed("ort int8", rounds)])
    assert choose(times).precision == precision
