"""Which candidate `optimize` writes. A lead that timing noise could explain counts for nothing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolo_deploy.export.tuning.candidates import Candidate
from yolo_deploy.export.tuning.variants import FAST_RESIZE, WEIGHTS_ONLY

LEAST_LEAD = 0.03  # two loads of one file can differ by almost this much in every round
STANDARD_ERRORS = 3
# Of n normal samples, the median's standard error is 1.86 / sqrt(n) median absolute deviations.
ERROR_OF_MEDIAN = 1.86
MOST_EXACT_FIRST = ("fp32", "fp16", "bf16", "int8")


class Timed(NamedTuple):
    """A candidate, and its time in each round. All candidates take a turn in every round."""

    candidate: Candidate
    rounds: Sequence[float]


def lead_and_noise(rounds: Sequence[float], other: Sequence[float]) -> tuple[float, float]:
    """How much faster `rounds` is than `other`, and how much of that could be chance.

    Both are logarithms of a speed-up, so 0.05 is about 5%. Times are compared round by round,
    which cancels any load that slows a whole round down.
    """
    leads = np.log(other) - np.log(rounds)
    lead = np.median(leads)
    error = ERROR_OF_MEDIAN * np.median(abs(leads - lead)) / math.sqrt(len(leads))
    return float(lead), STANDARD_ERRORS * float(error)


def choose(timed: Sequence[Timed]) -> Candidate:
    """The candidate to write. If another has a lower time, its `passed_over` is set to say why.

    The first candidate is the one to beat. Any other must clearly beat it, and also every
    candidate that is more exact than itself. Among those that do, a tie with the fastest goes to
    the more exact candidate, then to the first's runtime, and then to the earlier candidate.
    """
    first = timed[0]

    def unbeaten_by(each: Timed) -> list[Timed]:
        more_exact = [other for other in timed if _loss(other) < _loss(each)]
        return [other for other in [first, *more_exact] if not _clearly_beats(each, other)]

    contenders = [each for each in timed if each is first or not unbeaten_by(each)]
    leader = min(contenders, key=_latency)
    tied = [each for each in contenders if not _clearly_beats(leader, each)]
    winner = min(tied, key=lambda x: (_loss(x), x.candidate.runtime != first.candidate.runtime))

    fastest = min(timed, key=_latency)
    if _latency(fastest) < _latency(winner):
        rival = winner if fastest is leader else unbeaten_by(fastest)[0]
        margin = math.expm1(LEAST_LEAD + lead_and_noise(fastest.rounds, rival.rounds)[1])
        fastest.candidate.passed_over = (
            f"its lead over {rival.candidate} is less than the {margin:.0%} "
            "that timing noise could explain"
        )
    return winner.candidate


def _clearly_beats(one: Timed, other: Timed) -> bool:
    lead, noise = lead_and_noise(one.rounds, other.rounds)
    return lead > LEAST_LEAD + noise


def _loss(each: Timed) -> tuple[int, bool, bool]:
    """A key that sorts the most exact candidate first."""
    precision, passes = each.candidate.precision, each.candidate.passes
    return MOST_EXACT_FIRST.index(precision), WEIGHTS_ONLY not in passes, FAST_RESIZE in passes


def _latency(each: Timed) -> float:
    return each.candidate.latency_ms or 0
