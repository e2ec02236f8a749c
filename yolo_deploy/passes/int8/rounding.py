"""Rounding weights so that each one's error is made up by those after it (arXiv 2210.17323)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.passes.weighted import Array, scaled

MOST_COLUMNS = 1152  # that make up for each other; a covariance of all 50,176 would take 10 GB
DAMPING = 0.01  # of the mean variance, and more where there are few patches
SMALLEST_SCALE = 1e-7


class Rounded(NamedTuple):
    """Weights as whole numbers, with a scale for each output channel."""

    levels: NDArray[np.int8]
    scales: Array

    @property
    def values(self) -> Array:
        """What the levels stand for."""
        return scaled(self.levels, self.scales)


def channel_scales(weights: Array, largest: int) -> Array:
    """The steps that bring each output channel's largest weight to this level."""
    rows = weights.reshape(len(weights), -1)
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    scales: Array = np.maximum(peaks / largest, SMALLEST_SCALE)
    return scales


def round_weights(weights: Array, patches: Array, scales: Array, largest: int) -> Rounded:
    """Levels from `-largest` to `largest` that keep the layer's output on these patches.

    `patches` is `[groups, rows, columns]`, as `Weighted.patches` gives them.
    """
    groups, _, columns = patches.shape
    matrices = weights.reshape(groups, -1, columns)
    levels = np.empty(matrices.shape, np.int8)
    for start in range(0, columns, MOST_COLUMNS):
        block = np.s_[..., start : start + MOST_COLUMNS]
        exact = (matrices[block] / scales.reshape(groups, -1, 1)).swapaxes(1, 2).copy()
        _round_in_place(exact, _error_spread(patches[block]), largest)
        levels[block] = exact.swapaxes(1, 2)
    return Rounded(levels.reshape(weights.shape), scales)


def _error_spread(patches: Array) -> Array:
    """`[groups, n, n]`: row i says how much of column i's error each later column takes on."""
    _, rows, columns = patches.shape
    centred = patches - patches.mean(axis=1, keepdims=True)  # the bias makes up for the mean
    covariance = (centred.swapaxes(1, 2) @ centred).astype(np.float64)
    variance = np.trace(covariance, axis1=1, axis2=2)[:, None, None] / columns
    covariance += np.eye(columns) * (variance * (DAMPING + 0.1 * columns / rows) + 1e-20)
    upper = np.linalg.cholesky(np.linalg.inv(covariance)).swapaxes(1, 2)
    spread: Array = (upper / np.diagonal(upper, axis1=1, axis2=2)[..., None]).astype(np.float32)
    return spread


def _round_in_place(columns: Array, spread: Array, largest: int) -> Array:
    """Round `[groups, n, outputs]` and return the errors. By halves, it is matrix products."""
    if (half := columns.shape[1] // 2) == 0:
        exact = columns.copy()
        columns[...] = exact.round().clip(-largest, largest)
        return exact - columns
    first = _round_in_place(columns[:, :half], spread[:, :half, :half], largest)
    columns[:, half:] -= spread[:, :half, half:].swapaxes(1, 2) @ first
    second = _round_in_place(columns[:, half:], spread[:, half:, half:], largest)
    return np.concatenate([first, second], axis=1)
