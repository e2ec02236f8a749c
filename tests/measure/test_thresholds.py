from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from yolo_deploy.datasets import Sample
from yolo_deploy.measure.accuracy import accuracy_of
from yolo_deploy.measure.evaluation import ThresholdSearch
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.spec import Dialect

DIALECT = Dialect(name="plain")
OBJECT, NOWHERE = [0, 0, 9, 9], [20, 20, 29, 29]


def run(scores, hits, tested, conf):
    """Images with one object and one detection each, which is there if `tested` is above `conf`."""
    sample = Sample(Path(), Path(), np.array([OBJECT]), ("a",), np.array([False]))
    found = [
        Found(np.array([OBJECT if hit else NOWHERE]), np.float32([score]), np.array([0]))
        for score, hit in zip(scores, hits, strict=True)
    ]
    found = [Found(*(a[: int(t > conf)] for a in f)) for f, t in zip(found, tested, strict=True)]
    return accuracy_of([sample] * len(found), "a", found)


def f1_by_counting(hits, tested, conf):
    return 2 * hits[tested > conf].sum() / ((tested > conf).sum() + len(hits))


@pytest.mark.parametrize("seed", range(4))
def test_no_threshold_beats_the_best(seed):
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.01, 0.2, 60).round(2 + seed).astype(np.float32)
    hits = rng.random(60) < (scores / 0.2) ** 2
    thresholds = ThresholdSearch(DIALECT, run(scores, hits, scores, 0), pytest.fail)
    best = thresholds.best()
    assert best.f1 == pytest.approx(max(f1_by_counting(hits, scores, at) for at in [0, *scores]))
    kept = scores > best.conf
    figures = hits[kept].mean(), hits[kept].sum() / 60, best.f1, kept.sum()
    assert best[1:] == pytest.approx(figures)
    assert thresholds.at(0.25) == (0.25, 0, 0, 0, 0)


def test_a_dialect_that_tests_conf_and_not_the_score_is_run_at_each_threshold():
    tested = np.linspace(0.05, 0.95, 40)
    scores, hits = tested / 4, tested > 0.5
    dialect = structs.replace(DIALECT, threshold_on="conf")
    thresholds = ThresholdSearch(
        dialect, run(scores, hits, tested, 0), lambda conf: run(scores, hits, tested, conf)
    )
    assert thresholds.at(0.25).f1 == pytest.approx(f1_by_counting(hits, tested, 0.25))
    best = thresholds.best()
    assert best.conf == pytest.approx(0.5, abs=0.07)
    assert best.f1 == pytest.approx(f1_by_counting(hits, tested, best.conf))
