"""The resize filters as tables of weights, along one axis. See docs/reference/resizing.md."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from yolo_deploy.spec.spec import Filter, Size

PILLOW_FILTERS = {"pillow": Image.Resampling.BILINEAR, "pillow-bicubic": Image.Resampling.BICUBIC}
OPENCV_FILTERS = ("opencv", "opencv-area")

# The bits after the point in the libraries' weights
PILLOW_BITS, OPENCV_BITS = 22, 11
# An 8-bit pixel times a 16-bit weight fits FP32's 24 bits. So the sums are exact in any order,
# and every runtime arrives at the same pixels. A bicubic sum can pass 255, and needs one bit more.
FLOAT_BITS, BICUBIC_FLOAT_BITS = 16, 15


class Taps(NamedTuple):
    """Output position i is the sum over t of `input[source[t, i]] * weight[t, i]`."""

    source: NDArray[np.int64]
    weight: NDArray[Any]


def filter_for(source: Size, target: Size, method: Filter) -> Filter:
    """The filter that resizes between these sizes: "opencv-area" is "opencv" if a side grows.

    OpenCV, too, averages areas only if neither side grows.
    """
    grows = target.width > source.width or target.height > source.height
    return "opencv" if method == "opencv-area" and grows else method


def integer_taps(source: int, target: int, method: Filter, in_floats: bool = False) -> Taps:
    """The filter with its library's whole-number weights, or with `float_taps` scaled up."""
    if in_floats or method in ("darknet", "opencv-area"):
        index, weight = float_taps(source, target, method)
        weight = weight * 2**FLOAT_BITS
    elif method == "opencv":
        index, weight = _unrounded(source, target, method, np.float32)
        weight = np.round(weight * 2**OPENCV_BITS)
    else:
        index, weight = _unrounded(source, target, method)
        weight = np.trunc(weight * 2**PILLOW_BITS + np.copysign(0.5, weight))
    return Taps(index, weight.astype(np.int32))


@lru_cache(maxsize=64)
def float_taps(source: int, target: int, method: Filter) -> Taps:
    """The filter with FP32 weights. The cached result is shared."""
    index, weight = _unrounded(source, target, method)
    unit = 2 ** (BICUBIC_FLOAT_BITS if method == "pillow-bicubic" else FLOAT_BITS)
    # Rounding the running sum makes the rounded weights add up to exactly 1.
    running = np.round(weight.cumsum(0) * unit) / unit
    return Taps(index, np.diff(running, axis=0, prepend=0).astype(np.float32))


def _unrounded(source: int, target: int, method: Filter, dtype: type = np.float64) -> Taps:
    """The weights in doubles, from centres of this type. Pillow widens a filter as it shrinks."""
    if method == "opencv-area":
        return _box(source, target)
    scale = source / target
    widening = max(scale, 1.0) if method in PILLOW_FILTERS else 1.0
    curve, reach = (_cubic, 2) if method == "pillow-bicubic" else (_triangle, 1)
    radius = reach * widening
    if method == "darknet":
        centre = np.linspace(0, source - 1, target)
    else:
        centre = ((np.arange(target) + 0.5) * scale - 0.5).astype(dtype).astype(np.float64)
    first = np.floor(centre - radius).astype(np.int64) + 1
    index = first + np.arange(int(np.ceil(2 * radius)))[:, None]
    weight = curve(np.abs(index - centre) / widening)
    if method in PILLOW_FILTERS:  # the others repeat the pixels at the edge
        weight *= (index >= 0) & (index < source)
    return Taps(index.clip(0, source - 1), weight / weight.sum(0))


def _box(source: int, target: int) -> Taps:
    """Each input weighs as much as it covers of the output pixel."""
    # In these units an input pixel is `target` long, and an output pixel is `source` long.
    start = np.arange(target) * source
    index = start // target + np.arange(math.ceil(source / target) + 1)[:, None]
    covered = np.minimum((index + 1) * target, start + source) - np.maximum(index * target, start)
    return Taps(index.clip(0, source - 1), covered.clip(0) / source)


def _triangle(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.maximum(1 - distance, 0)


def _cubic(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    """The Catmull-Rom spline, which is negative at distances from 1 to 2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.select([distance < 1, distance < 2], [near, far])
