"""The three resize filters as tables of weights. docs/formats.md gives their rules.

`integer_taps` is each library's own arithmetic, which the GPU repeats bit for bit. `float_taps` is
the same filter for the graph, which has only FP32.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray

from yolo_deploy.spec.spec import Filter, Size

# The bits after the point in each filter's weights
PILLOW_BITS, OPENCV_BITS, DARKNET_BITS = 22, 11, 16
# An 8-bit pixel times a 16-bit weight fits FP32's 24 bits. So the sums are exact in any order,
# and every runtime arrives at the same pixels.
FLOAT_BITS = 16
SLIVER_ROWS = 10_000

PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))


class Taps(NamedTuple):
    """Output position i is the sum over t of `input[source[t, i]] * weight[t, i]`."""

    source: NDArray[np.int64]
    weight: NDArray[Any]


def integer_taps(source: int, target: int, method: Filter) -> Taps:
    """The filter along one axis, with the whole-number weights that its library uses."""
    if method == "pillow":
        index, weight = _triangle(source, target, method)
        weight = np.floor(weight * 2**PILLOW_BITS + 0.5)
    elif method == "opencv":
        index, weight = _triangle(source, target, method, np.float32)
        weight = np.round(weight * 2**OPENCV_BITS)
    else:
        index, weight = float_taps(source, target, method)
        weight = weight * 2**DARKNET_BITS
    return Taps(index, weight.astype(np.int32))


@lru_cache(maxsize=64)
def float_taps(source: int, target: int, method: Filter) -> Taps:
    """The filter along one axis, with FP32 weights. The result is cached, so do not write to it."""
    index, weight = _triangle(source, target, method)
    # Rounding the running sum makes the rounded weights add up to exactly 1.
    running = np.round(weight.cumsum(0) * 2**FLOAT_BITS) / 2**FLOAT_BITS
    return Taps(index, np.diff(running, axis=0, prepend=0).astype(np.float32))


def goes_down_first(source: Size, target: Size, method: Filter) -> bool:
    """Whether the height is resized before the width. Only Pillow does so, by its version's rule.

    Pillow rounds between its two passes, so their order can move a pixel by one grey level.
    """
    if method == "pillow" and is_sliver(source, target):
        return True
    lost_columns, lost_rows = source.width - target.width, source.height - target.height
    if method != "pillow" or lost_rows <= 0 or PILLOW_VERSION < (12, 2):
        return False
    if PILLOW_VERSION < (13, 0):
        return source.height > 100 * source.width
    return lost_rows > 2 * lost_columns


def is_sliver(source: Size, target: Size) -> bool:
    """Whether an image is so tall and thin that widening it first would multiply its pixels.

    Pillow before 12.2 does that all the same, and needs 7 GB for an image of 1 x 4,000,000.
    """
    tallest = max(SLIVER_ROWS, 100 * source.width, 2 * target.height)
    return source.width < target.width and source.height > tallest


def _triangle(source: int, target: int, method: Filter, dtype: type = np.float64) -> Taps:
    """Unrounded weights, from centres of this type. Pillow widens the triangle as it shrinks."""
    scale = source / target
    radius = max(scale, 1.0) if method == "pillow" else 1.0
    if method == "darknet":
        centre = np.linspace(0, source - 1, target)
    else:
        centre = ((np.arange(target) + 0.5) * scale - 0.5).astype(dtype).astype(np.float64)
    first = np.floor(centre - radius).astype(np.int64) + 1
    index = first + np.arange(int(np.ceil(2 * radius)))[:, None]
    weight = np.maximum(1 - np.abs(index - centre) / radius, 0)
    if method == "pillow":  # the others repeat the pixels at the edge
        weight *= (index >= 0) & (index < source)
    return Taps(index.clip(0, source - 1), weight / weight.sum(0))
