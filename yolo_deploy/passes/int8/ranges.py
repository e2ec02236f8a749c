"""The 256 levels of an activation: over the range that leaves the least squared error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from yolo_deploy.errors import InputError
from yolo_deploy.passes.weighted import Array

MOST_VALUES = 2_000_000
BINS = 1024
CLIPPING_COST = 4  # the largest values are the objects, and new images bring larger ones
SHARES = np.geomspace(1, 1 / 16, 33)  # of the extremes, which the range's ends are tried at


class Levels(NamedTuple):
    """A value is `(level - zero) * scale`. The type of `zero` is that of the levels."""

    scale: np.float32
    zero: np.integer[Any]

    def round(self, values: Array) -> Array:
        """What a Q/DQ pair makes of these values."""
        kind = np.iinfo(self.zero.dtype)
        steps = (values / self.scale).round()
        rounded: Array = steps.clip(kind.min - int(self.zero), kind.max - int(self.zero))
        return rounded * self.scale


def exact_levels(tensors: Sequence[Array]) -> Levels | None:
    """Levels that lose nothing, as for pixels that were only divided by 255, if there are any."""
    least = min(0.0, *(float(tensor.min()) for tensor in tensors))
    step = float(np.diff(np.unique(tensors[:8])).min(initial=1))
    levels = Levels(np.float32(step), np.uint8(min(round(-least / step), 255)))
    exact = all(np.abs(levels.round(tensor) - tensor).max() < step / 20 for tensor in tensors)
    return levels if exact else None


def choose_levels(tensors: Sequence[Array], *, symmetric: bool, slope: float = 1.0) -> Levels:
    """For one tensor's values in each image. `slope` is that of a leaky activation to follow."""
    if not all(np.isfinite(tensor).all() for tensor in tensors):
        raise InputError("INT8 cannot be calibrated: a layer's output is not finite on an image")
    stride = sum(tensor.size for tensor in tensors) // MOST_VALUES
    rng = np.random.default_rng(0)
    sample = np.concatenate(
        [rng.choice(x.ravel(), x.size // stride) if stride > 1 else x.ravel() for x in tensors]
    )
    least, most = min(float(sample.min()), 0), max(float(sample.max()), 1e-6)
    counts, edges = np.histogram(sample[sample != 0], BINS, (least, most))  # zero is always exact
    values = (edges[:-1] + edges[1:]) / 2
    importance = counts * np.where(values < 0, slope**2, 1)

    if symmetric:
        high = SHARES * max(most, -least)
        low = -high * 128 / 127
    else:
        low, high = (ends.ravel() for ends in np.meshgrid(SHARES * least, SHARES * most))
    step = (high - low) / 255
    clipping = values - values.clip(low[:, None], high[:, None])
    best = ((CLIPPING_COST * clipping**2 + step[:, None] ** 2 / 12) @ importance).argmin()
    zero = np.int8(0) if symmetric else np.uint8(round(-low[best] / step[best]))
    return Levels(np.float32(step[best]), zero)
