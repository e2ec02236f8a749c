"""Measuring the candidates that passed their checks: accuracy, memory and time."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from yolo_deploy.datasets import Sample
from yolo_deploy.errors import InputError
from yolo_deploy.export.images import at_network_size
from yolo_deploy.export.tuning.candidates import Passed
from yolo_deploy.export.tuning.winner import lead_and_noise
from yolo_deploy.images.views import Pixels
from yolo_deploy.measure import latency
from yolo_deploy.measure.accuracy import score
from yolo_deploy.runner.runner import Runner
from yolo_deploy.verify.baseline import digest

SECONDS_EACH = 1.0
MOST_REPEATS = 4
LOW_NOISE = 0.05


def unseen_samples(samples: Sequence[Sample], passed: Sequence[Passed]) -> list[Sample]:
    """The labelled images that calibrated none of the candidates."""
    seen = {key for each in passed for key in each.metadata.calibration}
    spec = passed[0].metadata.spec
    unseen = [x for x in samples if not seen or digest(at_network_size(x.image, spec)) not in seen]
    if not unseen:
        raise InputError(
            "every labelled image calibrated INT8; give --images that are not in --data"
        )
    return unseen


def map_of(load: Callable[[], Runner], samples: Sequence[Sample]) -> float:
    """The 11-point mAP."""
    with load() as runner:
        return score(runner, samples).map_11point


def time_rounds(
    passed: Sequence[Passed],
    frames: Sequence[Pixels],
    batch: int,
    on_round: Callable[[float], None],
) -> list[list[float]]:
    """Each candidate's ms in each round. Noise could hide a real gain, so it adds more rounds."""
    times: list[list[float]] = [[] for _ in passed]
    with ExitStack() as stack:
        cases = [latency.Case(stack.enter_context(load()), frames, batch) for load in passed]
        for _ in range(MOST_REPEATS):
            latency.measure(cases, SECONDS_EACH * len(cases), on_round)
            for own, case in zip(times, cases, strict=True):
                own.extend(1000 * seconds for seconds in case.rounds)
            pairs = itertools.combinations(times, 2)
            if all(lead_and_noise(*pair)[1] < LOW_NOISE for pair in pairs):
                break
    return times
