"""Confidence intervals: of a median, of a ratio of paired times, of a share, and by bootstrap.

None of them assumes a normal distribution, which neither latencies nor mAPs have.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

CONFIDENCE = 0.95
RESAMPLES, RESAMPLES_AT_ONCE = 1000, 50

Array = NDArray[np.float64]


class Interval(Struct, frozen=True):
    """A measured value, and the range that the true one lies in with 95% confidence."""

    value: float
    low: float
    high: float

    def map(self, function: Callable[[float], float]) -> "Interval":
        """The interval of a rising or falling function of the value."""
        return Interval(function(self.value), *sorted([function(self.low), function(self.high)]))


def median_of(values: Sequence[float] | Array, confidence: float = CONFIDENCE) -> Interval:
    """The median, between the two values whose ranks the sign test gives.

    With too few values for that confidence, the interval is their whole range.
    """
    ordered, count = np.sort(values), len(values)
    outside = max(math.floor((count - _z(confidence) * math.sqrt(count) - 1) / 2), 0)
    return Interval(float(np.median(ordered)), *ordered[[outside, -1 - outside]].tolist())


def ratio_of(
    above: Sequence[float], below: Sequence[float], bias: float = 0, confidence: float = CONFIDENCE
) -> Interval:
    """The median ratio of two lists of times, which were taken in the same rounds.

    Dividing round by round cancels whatever slows a whole round down. `bias` is an error that may
    be the same in every round, so that no number of rounds would show it. It widens the interval.
    """
    ratio = median_of(np.divide(above, below), confidence)
    return Interval(ratio.value, ratio.low / (1 + bias), ratio.high * (1 + bias))


def share_of(part: int, whole: int) -> Interval:
    """Wilson's interval for a share of independent trials."""
    share, spread = part / whole, _z(CONFIDENCE) ** 2 / whole
    centre = share + spread / 2
    reach = math.sqrt(spread * (share * (1 - share) + spread / 4))
    low, high = (centre - reach) / (1 + spread), (centre + reach) / (1 + spread)
    return Interval(share, min(max(low, 0), share), max(min(high, 1), share))


def bootstrap(statistics: Callable[[Array], Array], images: int) -> list[Interval]:
    """Percentile intervals, from drawing the images again with replacement.

    Args:
        statistics: Takes `[draws, images]`, how often each draw holds each image. Returns
            `[draws, k]`, with NaN where a draw has no such value.
        images: How many there are.
    """
    rng, chances = np.random.default_rng(0), np.full(images, 1 / images)
    values = statistics(np.ones((1, images)))
    draws = (
        rng.multinomial(images, chances, RESAMPLES_AT_ONCE).astype(np.float64)
        for _ in range(RESAMPLES // RESAMPLES_AT_ONCE)
    )
    tail = (1 - CONFIDENCE) / 2
    ends = np.nanquantile(np.concatenate([*map(statistics, draws)]), [tail, 1 - tail], axis=0)
    rows = np.vstack([values, np.minimum(ends[0], values), np.maximum(ends[1], values)]).T
    return [Interval(*row) for row in rows.tolist()]


def with_unseen(change: Interval, trials: int) -> Interval:
    """Widen a change in a share by the rule of three: n trials may miss what 3 in n would show."""
    low, high = change.value - 3 / trials, change.value + 3 / trials
    return Interval(change.value, max(min(change.low, low), -1), min(max(change.high, high), 1))


def _z(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)
