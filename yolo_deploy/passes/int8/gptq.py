"""Quantizing one layer's weights with GPTQ (Frantar et al., arXiv 2210.17323).

Plain rounding treats each weight on its own. GPTQ rounds one column of the weight matrix at a time,
and adjusts the columns that are still in float to make up for the error in the layer's output.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.passes.layers import Array, scale_channels

# Errors are compensated within blocks of this many columns. One Hessian for the 50,176 inputs of
# YOLOv1's first fully connected layer would take 10 GB.
BLOCK_COLUMNS = 1152
DAMPING = 0.01  # the least share of the Hessian's mean diagonal that is added to its diagonal
SMALLEST_SCALE = 1e-7


class QuantizedWeights(NamedTuple):
    """Weights in symmetric INT8, with a scale for each output channel."""

    integers: NDArray[np.int8]
    scales: Array

    def dequantize(self) -> Array:
        """The float weights that the integers stand for."""
        return scale_channels(self.integers, self.scales)


def gptq(weights: Array, patches: Array, scales: Array, largest: int) -> QuantizedWeights:
    """Quantize to integers in `-largest..largest` that best keep the layer's output on `patches`.

    Args:
        weights: `[outputs, inputs, ...]`.
        patches: `[groups, patches, inputs]`, as `WeightedLayer.im2col` gives them.
        scales: `[outputs]`, such as those of `channel_scales`.
        largest: The largest magnitude of a quantized weight.
    """
    groups, _, columns = patches.shape
    matrices = weights.reshape(groups, -1, columns)
    integers = np.empty(matrices.shape, np.int8)
    for start in range(0, columns, BLOCK_COLUMNS):
        block = np.s_[..., start : start + BLOCK_COLUMNS]
        scaled = (matrices[block] / scales.reshape(groups, -1, 1)).swapaxes(1, 2).copy()
        _round_in_place(scaled, _compensation(patches[block]), largest)
        integers[block] = scaled.swapaxes(1, 2)
    return QuantizedWeights(integers.reshape(weights.shape), scales)


def channel_scales(weights: Array, largest: int) -> Array:
    """The scale for each output channel that maps its largest weight to the integer `largest`."""
    rows = weights.reshape(len(weights), -1)
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    scales: Array = np.maximum(peaks / largest, SMALLEST_SCALE)
    return scales


def _compensation(patches: Array) -> Array:
    """`[groups, n, n]`, where row i says how much of column i's error each later column takes on.

    This is the upper Cholesky factor of the inverse Hessian, with each row divided by its diagonal.
    """
    _, count, columns = patches.shape
    centred = patches - patches.mean(axis=1, keepdims=True)  # bias correction handles the mean
    hessian = (centred.swapaxes(1, 2) @ centred).astype(np.float64)
    mean_diagonal = np.trace(hessian, axis1=1, axis2=2)[:, None, None] / columns
    damping = DAMPING + 0.1 * columns / count  # few patches give a less reliable Hessian
    hessian += np.eye(columns) * (mean_diagonal * damping + 1e-20)
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).swapaxes(1, 2)
    shares: Array = (upper / np.diagonal(upper, axis1=1, axis2=2)[..., None]).astype(np.float32)
    return shares


def _round_in_place(columns: Array, compensation: Array, largest: int) -> Array:
    """Round the n columns of `[groups, n, outputs]` in order, and return their rounding errors.

    Recursing on halves turns the updates of the later columns into large matrix products.
    """
    if (half := columns.shape[1] // 2) == 0:
        exact = columns.copy()
        columns[...] = exact.round().clip(-largest, largest)
        return exact - columns
    first = _round_in_place(columns[:, :half], compensation[:, :half, :half], largest)
    columns[:, half:] -= compensation[:, :half, half:].swapaxes(1, 2) @ first
    second = _round_in_place(columns[:, half:], compensation[:, half:, half:], largest)
    return np.concatenate([first, second], axis=1)
