"""One 3x3 convolution as F(m x m, 3 x 3): (m + 2)² products a tile in place of 9m²."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.graph.builder import Builder, Value
from yolo_deploy.passes.layers import attribute, source_of
from yolo_deploy.passes.weighted import Weighted
from yolo_deploy.passes.winograd.tables import Table, windows

# For each tile, the interpolation points that amplify rounding errors the least. They minimise
# the sum over all points of |row of Bᵀ|² |row of G|² |row of A|², to two decimal places.
POINTS = {
    2: (0, -1, 1),
    3: (-0.38, 0.38, -1.28, 1.28),
    4: (0, -0.65, 0.65, -1.54, 1.54),
    5: (-0.29, 0.29, -0.85, 0.85, -1.77, 1.77),
    6: (0, -0.51, 0.51, -1, 1, -1.98, 1.98),
    7: (-0.23, 0.23, -0.68, 0.68, -1.13, 1.13, -2.18, 2.18),
}

Matrix = NDArray[np.floating[Any]]


class Tiling(NamedTuple):
    """One way to compute a layer."""

    tile: int  # m
    separate: bool  # a product for each place in a tile, whose weights a runtime can pack ahead


def plain_convolution(node: ir.Node, kernel: int) -> Weighted | None:
    """The layer, if it is a dense convolution of this size and stride 1 on a map of known size."""
    layer = Weighted.of(node) if node.op_type == "Conv" else None
    if not layer or layer.groups != 1 or layer.weights.shape[2:] != (kernel, kernel):
        return None
    steps = {*attribute(node, "strides", (1,)), *attribute(node, "dilations", (1,))}
    overpadded = max(attribute(node, "pads", (0,))) > kernel // 2
    return layer if steps == {1} and not overpadded and map_shape(source_of(node)) else None


def map_shape(value: ir.Value) -> tuple[int, int, int] | None:
    """Channels, height and width, if this is a feature map and they are known."""
    match tuple(value.shape or ()):
        case (_, int(channels), int(height), int(width)):
            return channels, height, width
    return None


def convolve(op: Builder, table: Table, layer: Weighted, tiling: Tiling) -> Table:
    """The layer's output, with its rows ordered by place in the tile and then by tile."""
    tile, places = tiling.tile, (tiling.tile + 2) ** 2
    filters, channels = layer.weights.shape[:2]
    top, left, bottom, right = attribute(layer.node, "pads", (0, 0, 0, 0))
    height, width = np.add(table.rows.shape, (top + bottom - 2, left + right - 2))
    margins = [(top, bottom + -height % tile), (left, right + -width % tile)]
    padded = np.pad(table.rows, margins, constant_values=table.length)
    tiles = windows(padded, (tile + 2, tile + 2), (tile, tile))
    _, down, across = tiles.shape

    to_input, to_weights, to_output = transforms(tile)
    kernels = layer.weights.transpose(2, 3, 1, 0).reshape(9, -1)
    weights = np.kron(to_weights, to_weights).astype(np.float32) @ kernels
    weights = weights.reshape(places, channels, filters)

    with_zero_row = op.Pad(table.settled(op).value, [0, 0, 0, 1, 0, 0])
    transformed = _transform(op, to_input, op.Gather(with_zero_row, tiles.ravel()))
    if tiling.separate:
        parts = op.node(
            "Split", [op.Reshape(transformed, [-1, channels])], places, num_outputs=places
        )
        products = op.Concat(*map(op.MatMul, parts, weights), axis=0)
    else:
        products = op.MatMul(op.Reshape(transformed, [places, -1, channels]), weights)
    result = _transform(op, to_output, products)

    length = tile * tile * down * across
    rows = np.arange(length).reshape(tile, tile, down, across).transpose(2, 0, 3, 1)
    rows = rows.reshape(down * tile, across * tile)[:height, :width]
    return Table(op.Reshape(result, [length, -1, filters]), rows, length, filters, layer.bias)


def transforms(tile: int) -> tuple[Matrix, Matrix, Matrix]:
    """Bᵀ, G and Aᵀ in one dimension, where the output is Aᵀ((G weights) * (Bᵀ input))."""

    def evaluation(terms: int) -> Matrix:
        at_points = np.vander(np.array(POINTS[tile], float), terms, increasing=True)
        return np.vstack([at_points, np.eye(terms)[-1]])  # the last point is infinity

    to_input = np.linalg.inv(evaluation(tile + 2)).T
    return to_input, evaluation(3), evaluation(tile).T


def _transform(op: Builder, matrix: Matrix, tiles: Value) -> Value:
    """Multiply each tile by the matrix along its height, and then along its width."""
    new_side, side = matrix.shape
    halfway = op.MatMul(matrix, op.Reshape(tiles, [side, -1]))
    return op.MatMul(matrix, op.Reshape(halfway, [new_side, side, -1]))
