"""Preprocessing inside the graph: resizing and normalising pixels into the network's input."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from yolo_deploy.graph.builder import GraphBuilder, Value
from yolo_deploy.images.preprocess import place
from yolo_deploy.images.taps import Taps, float_taps
from yolo_deploy.spec.spec import Dialect, Filter, Size

SWAP_AXES = [0, 2, 1, 3]
# Pillow's weights for grey. With 16 bits each, their sum is exact in FP32.
LUMA = np.reshape([19595, 38470, 7471], (3, 1, 1)) / 2**16


def resize_for_network(
    op: GraphBuilder, pixels: Value, source: Size, target: Size, dialect: Dialect
) -> Value:
    """Stretch or letterbox floats `[N, H, W, 3]`, from the `source` size to the `target` size."""
    size, left, top, _, _ = place(source, target, dialect)
    pixels = _resize(op, pixels, source, size, dialect.resize)
    if size == target:
        return pixels
    right, bottom = target.width - size.width - left, target.height - size.height - top
    colour = np.array(dialect.pad_value, np.float32)  # `Pad` fills all channels alike
    padded = op.Pad(op.Sub(pixels, colour), [0, top, left, 0, 0, bottom, right, 0], 0.0)
    return op.Add(padded, colour)


def _resize(op: GraphBuilder, pixels: Value, source: Size, target: Size, method: Filter) -> Value:
    """Resize with weighted sums of pixels, since TensorRT's `Resize` cannot antialias.

    The result is in whole grey levels, and equals what `resample` computes in NumPy.
    """
    columns = op.Transpose(pixels, perm=SWAP_AXES)
    columns = _filter(op, columns, float_taps(source.width, target.width, method))
    if method == "pillow":
        columns = _round(op, columns)
    rows = op.Transpose(columns, perm=SWAP_AXES)
    rows = _filter(op, rows, float_taps(source.height, target.height, method))
    return _round(op, rows)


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
