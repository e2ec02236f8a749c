"""Preprocessing inside the graph: resizing and normalising pixels into the network's input."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from yolo_deploy.graph.builder import GraphBuilder, Value
from yolo_deploy.images.preprocess import Canvas, canvas_for, goes_down_first, place
from yolo_deploy.images.taps import (
    BICUBIC_FLOAT_BITS,
    PILLOW_BITS,
    PILLOW_FILTERS,
    Taps,
    filter_for,
    float_taps,
    integer_taps,
)
from yolo_deploy.spec.spec import Dialect, Size

SWAP_AXES = [0, 2, 1, 3]
# Pillow's weights for grey. With 16 bits each, their sum is exact in FP32.
LUMA = np.reshape([19595, 38470, 7471], (3, 1, 1)) / 2**16


def resize_for_network(
    op: GraphBuilder, pixels: Value, source: Size, target: Size, dialect: Dialect
) -> Value:
    """Stretch or letterbox floats `[N, H, W, 3]`, from the `source` size to the `target` size."""
    canvas = canvas_for(source, target, dialect)
    size, left, top, _, _ = place(source, target, dialect)
    pixels = _pad(op, pixels, source, canvas, dialect.pad_value)
    pixels = _resize(op, pixels, canvas.size, size, dialect)
    return _pad(op, pixels, size, Canvas(target, left, top), dialect.pad_value)


def _pad(
    op: GraphBuilder, pixels: Value, size: Size, canvas: Canvas, pad_value: Sequence[int]
) -> Value:
    """Put an image of this size on a canvas."""
    if size == canvas.size:
        return pixels
    (width, height), left, top = canvas
    right, bottom = width - size.width - left, height - size.height - top
    colour = np.array(pad_value, np.float32)  # `Pad` fills all channels alike
    padded = op.Pad(op.Sub(pixels, colour), [0, top, left, 0, 0, bottom, right, 0], 0.0)
    return op.Add(padded, colour)


def _resize(op: GraphBuilder, pixels: Value, source: Size, target: Size, dialect: Dialect) -> Value:
    """Resize with weighted sums of pixels, since TensorRT's `Resize` cannot antialias.

    The result is in whole grey levels, and equals what `to_network_input` gives with `resample`.
    """
    method, in_floats = filter_for(source, target, dialect.resize), dialect.float_resize
    bicubic = method == "pillow-bicubic"

    def stretch(pixels: Value, old: int, new: int, is_last: bool) -> Value:
        """Resize axis 1."""
        if bicubic and not in_floats:
            summed = _exact_bicubic(op, pixels, old, new)
        else:
            summed = _filter(op, pixels, float_taps(old, new, method))
        if not is_last and (in_floats or method not in PILLOW_FILTERS):
            return summed
        return op.Clip(_round(op, summed), 0.0, 255.0) if bicubic else _round(op, summed)

    def across(pixels: Value, is_last: bool) -> Value:
        columns = op.Transpose(pixels, perm=SWAP_AXES)
        return op.Transpose(stretch(columns, source.width, target.width, is_last), perm=SWAP_AXES)

    def down(pixels: Value, is_last: bool) -> Value:
        return stretch(pixels, source.height, target.height, is_last)

    # Pillow's bilinear filter stays within one grey level in either order.
    down_first = (bicubic or in_floats) and goes_down_first(source, target, method, in_floats)
    first, last = (down, across) if down_first else (across, down)
    return last(first(pixels, is_last=False), is_last=True)


def _exact_bicubic(op: GraphBuilder, pixels: Value, source: int, target: int) -> Value:
    """Pillow's own sums, cut off after `BICUBIC_FLOAT_BITS`, which leaves their rounding as it is.

    This filter magnifies the errors of its first pass, so shorter weights would not do. Pillow's
    are too long for exact sums in FP32, so their high and their low bits are summed apart.
    """
    index, weight = integer_taps(source, target, "pillow-bicubic")
    unit, low_unit = 2.0**-BICUBIC_FLOAT_BITS, 2 ** (PILLOW_BITS - BICUBIC_FLOAT_BITS)
    high, low = np.divmod(weight, low_unit)
    carry = op.Floor(_filter(op, pixels, Taps(index, (low / low_unit).astype(np.float32))))
    return op.Mul(op.Add(_filter(op, pixels, Taps(index, high.astype(np.float32))), carry), unit)


def _filter(op: GraphBuilder, pixels: Value, taps: Taps) -> Value:
    """Resample axis 1, where each tap is one long run of memory."""
    terms = [
        op.Mul(op.Gather(pixels, source, axis=1), weight[:, None, None])
        for source, weight in zip(*taps, strict=True)
    ]
    return functools.reduce(op.Add, terms)


def normalise(op: GraphBuilder, pixels: Value, dialect: Dialect) -> Value:
    """Turn RGB floats `[N, H, W, 3]` in 0..255 into the `[N, C, H, W]` that the network expects."""
    planes = op.Transpose(pixels, perm=[0, 3, 1, 2])
    if dialect.channels == "bgr":
        planes = op.Gather(planes, [2, 1, 0], axis=1)
    elif dialect.channels == "grey":
        planes = _round(op, op.ReduceSum(op.Mul(planes, LUMA), [1]))

    def in_grey_levels(values: tuple[float, ...]) -> ArrayLike:
        levels = [value * float(dialect.divisor) for value in values[: dialect.input_channels]]
        # Before an INT8 layer ONNX Runtime puts the channels last, where only a scalar is fast.
        return levels[0] if len(set(levels)) == 1 else np.reshape(levels, (-1, 1, 1))

    if any(dialect.mean):
        planes = op.Sub(planes, in_grey_levels(dialect.mean))
    return op.Div(planes, in_grey_levels(dialect.std))


def _round(op: GraphBuilder, values: Value) -> Value:
    """Round halves up. ONNX's `Round` would take them to the even number."""
    return op.Floor(op.Add(values, 0.5))
