"""A feature map as a table with a row for each pixel, so that layers become matrix products."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from yolo_deploy.graph.builder import Builder, Value
from yolo_deploy.passes.weighted import Array

Indices = NDArray[np.int64]


class Table(NamedTuple):
    """`[length, N, channels]`, in any order of rows. Some rows may stand for no pixel."""

    value: Value
    rows: Indices  # [H, W]: the row of each pixel
    length: int
    channels: int
    bias: Array | None = None  # still to be added; after a pool there is less to add it to

    def settled(self, op: Builder) -> "Table":
        """With its bias added."""
        if self.bias is None:
            return self
        return self._replace(value=op.Add(self.value, self.bias), bias=None)


def in_order(value: Value, channels: int, height: int, width: int) -> Table:
    """A table whose rows are the pixels, line by line."""
    return Table(value, np.arange(height * width).reshape(height, width), height * width, channels)


def from_planes(op: Builder, planes: Value, channels: int, height: int, width: int) -> Table:
    """From `[N, C, H, W]`."""
    pixels = op.Transpose(op.Reshape(planes, [-1, height * width]), perm=[1, 0])
    return in_order(op.Reshape(pixels, [height * width, -1, channels]), channels, height, width)


def to_planes(op: Builder, table: Table) -> Value:
    """To `[N, C, H, W]`."""
    pixels = op.Gather(table.settled(op).value, table.rows.ravel())
    planes = op.Transpose(op.Reshape(pixels, [table.rows.size, -1]), perm=[1, 0])
    return op.Reshape(planes, [-1, table.channels, *table.rows.shape])


def reordered(op: Builder, table: Table, like: Table) -> Value:
    """A table's values, with its rows in the order of another's."""
    value = table.settled(op).value
    if table.length == like.length and np.array_equal(table.rows, like.rows):
        return value
    sources = np.zeros(like.length, np.int64)
    sources[like.rows] = table.rows
    return op.Gather(value, sources)


def windows(rows: Indices, size: tuple[int, int], step: tuple[int, int]) -> Indices:
    """`[places in a window, windows down, windows across]`: the rows that each window covers."""
    views = sliding_window_view(rows, size)[:: step[0], :: step[1]]
    return views.reshape(*views.shape[:2], -1).transpose(2, 0, 1).copy()
