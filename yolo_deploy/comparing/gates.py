"""The limits that a new model must keep. A gate fails only if the whole interval is past it."""

import math
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from yolo_deploy.errors import UsageError, counted, option
from yolo_deploy.intervals import Interval
from yolo_deploy.measure.latency import Conditions

MAX_SLOWDOWN, MAX_LOSS, MIN_AGREEMENT = 0.1, 0.01, 0.9
FEWEST_LABELLED = 16  # images; a bootstrap over fewer understates the doubt

Outcome = Literal["passed", "failed", "undecided"]


class Gate(Struct, frozen=True):
    """One limit, and how the new model stands to it."""

    name: Literal["max_slowdown", "max_loss", "min_agreement"]
    limit: float
    measured: Interval | None  # None if the data is too little for an interval
    outcome: Outcome
    reason: str  # in a sentence or two


@dataclass(frozen=True)
class Limits:
    """The limits that the user gave."""

    max_slowdown: float
    max_loss: float
    min_agreement: float

    def __post_init__(self) -> None:
        if not self.max_slowdown >= 0:
            raise UsageError(f"{option('max_slowdown')} must be 0 or more, not {self.max_slowdown}")
        for name in ("max_loss", "min_agreement"):
            if not 0 <= (limit := getattr(self, name)) <= 1:
                raise UsageError(f"{option(name)} must be from 0 to 1, not {limit}")

    def gates(
        self,
        latency_ratio: Interval,
        conditions: Conditions,
        agreement: Interval | None,
        map_change: Interval | None,
        labelled: int,
    ) -> list[Gate]:
        """Each gate that is in force. `labelled` is the number of images with labels."""
        gates = []
        if self.max_slowdown < math.inf:
            gates.append(_slowdown(latency_ratio, self.max_slowdown, conditions))
        if map_change and self.max_loss < 1:
            gates.append(_loss(map_change, self.max_loss, labelled))
        if self.min_agreement:
            gates.append(_agreement(agreement, self.min_agreement))
        return gates


def _slowdown(ratio: Interval, limit: float, conditions: Conditions) -> Gate:
    slowdown = ratio.map(lambda each: each - 1)
    outcome = _at_most(slowdown, limit)
    reason = (
        f"Latency changes by {slowdown.value:+z.1%} ({slowdown.low:+.1%} to {slowdown.high:+.1%}), "
        f"and the limit is +{100 * limit:g}%."
    )
    if outcome == "undecided":
        reason += (
            " The machine was too busy to tell."
            if conditions.busy
            else " That is too near the limit to tell."
            if conditions.tight
            else f" The times vary too much to tell; a higher {option('max_seconds')} may help."
        )
    return Gate("max_slowdown", limit, slowdown, outcome, reason)


def _loss(change: Interval, limit: float, images: int) -> Gate:
    if images < FEWEST_LABELLED:
        reason = (
            f"The mAP changes by {change.value:+.4f}, on {counted(images, 'image')}. That is too "
            f"little data to tell: it takes at least {FEWEST_LABELLED}, and usually hundreds."
        )
        return Gate("max_loss", limit, None, "undecided", reason)
    loss = change.map(lambda each: 0 - each)
    outcome = _at_most(loss, limit)
    reason = (
        f"The mAP changes by {change.value:+.4f} ({change.low:+.4f} to {change.high:+.4f}), and "
        f"the limit is -{limit:g}."
    )
    if outcome == "undecided":
        reason += f" It would take more than these {images} images to tell"
        reason += " by how much, but the new model is less accurate." if change.high < 0 else "."
    return Gate("max_loss", limit, loss, outcome, reason)


def _agreement(share: Interval | None, limit: float) -> Gate:
    if share is None:
        reason = (
            "Neither model finds anything in these photos, so there is too little data to tell."
        )
        return Gate("min_agreement", limit, None, "undecided", reason)
    outcome = _at_most(share.map(lambda each: -each), -limit)
    reason = (
        f"{share.value:.1%} of the boxes agree (95% interval: {share.low:.1%} to "
        f"{share.high:.1%}), and the limit is {100 * limit:g}%."
    )
    if outcome == "undecided":
        reason += " It would take more photos to tell."
    elif outcome == "failed":
        reason += (
            f" If the new model is meant to find other boxes, lower {option('min_agreement')}."
        )
    return Gate("min_agreement", limit, share, outcome, reason)


def _at_most(measured: Interval, limit: float) -> Outcome:
    if measured.low > limit:
        return "failed"
    return "passed" if measured.high <= limit else "undecided"
