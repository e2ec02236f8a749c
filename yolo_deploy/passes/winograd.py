"""Winograd's algorithm for 3x3 convolutions (Lavin and Gray, arXiv 1509.09308), in plain operators.

F(m x m, 3 x 3) computes a tile of m x m outputs with (m + 2)² products in place of 9m². Its steps
are matrix products on a `PixelTable`, a feature map with a row for each pixel. Activations, 1x1
convolutions, max pools and residual sums work on such tables too. Before any other layer, the data
is converted back to NCHW. docs/explanation/winograd.md has the steps and the trade-offs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from yolo_deploy.graph.builder import GraphBuilder, Value
from yolo_deploy.passes.layers import Array, WeightedLayer, attribute, first_input

# For each tile size, the interpolation points that amplify rounding errors the least. They minimise
# the sum over all points of |row of Bᵀ|² |row of G|² |row of A|², to two decimal places.
POINTS = {
    2: (0, -1, 1),
    3: (-0.38, 0.38, -1.28, 1.28),
    4: (0, -0.65, 0.65, -1.54, 1.54),
    5: (-0.29, 0.29, -0.85, 0.85, -1.77, 1.77),
    6: (0, -0.51, 0.51, -1, 1, -1.98, 1.98),
    7: (-0.23, 0.23, -0.68, 0.68, -1.13, 1.13, -2.18, 2.18),
}
ACTIVATIONS = {"Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu"}

Matrix = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]


class Tiling(NamedTuple):
    """One way to compute a convolution with Winograd's algorithm."""

    tile: int  # m, the side of a tile of outputs
    # Whether each position in a tile gets a `MatMul` of its own, whose weights a runtime can pack
    # ahead of time. Otherwise one batched `MatMul` computes all positions.
    separate: bool


class PixelTable(NamedTuple):
    """A feature map as `[length, N, channels]`, with a row for each pixel.

    The rows can be in any order, and some may belong to no pixel, as where a tile juts out.
    """

    value: Value
    rows: Indices  # [H, W]: the row of each pixel
    length: int
    channels: int
    bias: Array | None = None  # not yet added, since after a pool there is less to add it to

    @staticmethod
    def in_raster_order(value: Value, channels: int, height: int, width: int) -> "PixelTable":
        """Describe a tensor whose rows are the pixels, line by line."""
        rows = np.arange(height * width).reshape(height, width)
        return PixelTable(value, rows, height * width, channels)

    def with_bias_added(self, op: GraphBuilder) -> "PixelTable":
        """The table with no bias left to add."""
        if self.bias is None:
            return self
        return self._replace(value=op.Add(self.value, self.bias), bias=None)


def with_winograd(network: ir.Graph, tilings: Mapping[ir.Node, Tiling]) -> ir.Graph:
    """Rewrite the convolutions in `tilings`, and the layers after them that can work on tables."""
    op = GraphBuilder("network")
    tables: dict[Value, PixelTable] = {}
    for node in network:
        op.scope = (node.name or "network").rpartition("/")[0] or "network"
        if node in tilings:
            layer, source = plain_convolution(node, 3), first_input(node)
            assert layer
            table = tables.get(source) or _from_nchw(op, source)
            result: PixelTable | None = convolve(op, table, layer, tilings[node])
        else:
            result = _layer_on_tables(op, node, tables)
        if result:
            tables[node.outputs[0]] = result
            # If no layer needs this output in NCHW, the conversion is dropped as dead nodes.
            op.replace(node.outputs[0], _to_nchw(op, result))
        else:
            op.copy(node)
    op.scope = "network"
    return op.graph_like(network)


def plain_convolution(node: ir.Node, kernel: int) -> WeightedLayer | None:
    """The layer, if it is a dense convolution of this size and stride 1 on a map of known size."""
    layer = WeightedLayer.of(node) if node.op_type == "Conv" else None
    if not layer or layer.groups != 1 or layer.weights.shape[2:] != (kernel, kernel):
        return None
    steps = {*attribute(node, "strides", (1,)), *attribute(node, "dilations", (1,))}
    overpadded = max(attribute(node, "pads", (0,))) > kernel // 2
    return layer if steps == {1} and not overpadded and map_shape(first_input(node)) else None


def map_shape(value: Value) -> tuple[int, int, int] | None:
    """Channels, height and width, if the value is a feature map and they are known."""
    match tuple(value.shape or ()):
        case (_, int(channels), int(height), int(width)):
            return channels, height, width
    return None


# One convolution


def convolve(
    op: GraphBuilder, table: PixelTable, layer: WeightedLayer, tiling: Tiling
) -> PixelTable:
    """The layer's output, with its rows ordered by position in the tile and then by tile."""
    tile, positions = tiling.tile, (tiling.tile + 2) ** 2
    filters, channels = layer.weights.shape[:2]
    to_input, to_weights, to_output = transforms(tile)

    # Find the rows of each input tile. Padding points at an extra row of zeros.
    top, left, bottom, right = attribute(layer.node, "pads", (0, 0, 0, 0))
    height, width = np.add(table.rows.shape, (top + bottom - 2, left + right - 2))
    margins = [(top, bottom + -height % tile), (left, right + -width % tile)]
    padded = np.pad(table.rows, margins, constant_values=table.length)
    tiles = _windows(padded, (tile + 2, tile + 2), (tile, tile))
    _, down, across = tiles.shape

    kernels = layer.weights.transpose(2, 3, 1, 0).reshape(9, -1)
    weights = np.kron(to_weights, to_weights).astype(np.float32) @ kernels
    weights = weights.reshape(positions, channels, filters)

    with_zero_row = op.Pad(table.with_bias_added(op).value, [0, 0, 0, 1, 0, 0])
    transformed = _transform_tiles(op, to_input, op.Gather(with_zero_row, tiles.ravel()))
    if tiling.separate:
        stacked = op.Reshape(transformed, [-1, channels])
        parts = op.node("Split", [stacked], positions, num_outputs=positions)
        products = op.Concat(*map(op.MatMul, parts, weights), axis=0)
    else:
        products = op.MatMul(op.Reshape(transformed, [positions, -1, channels]), weights)
    result = _transform_tiles(op, to_output, products)

    length = tile * tile * down * across
    rows = np.arange(length).reshape(tile, tile, down, across).transpose(2, 0, 3, 1)
    rows = rows.reshape(down * tile, across * tile)[:height, :width]
    return PixelTable(op.Reshape(result, [length, -1, filters]), rows, length, filters, layer.bias)


def transforms(tile: int) -> tuple[Matrix, Matrix, Matrix]:
    """Bᵀ, G and Aᵀ in one dimension, where the output is Aᵀ((G weights) * (Bᵀ input))."""

    def evaluation(terms: int) -> Matrix:
        at_points = np.vander(np.array(POINTS[tile], float), terms, increasing=True)
        return np.vstack([at_points, np.eye(terms)[-1]])  # the last point is infinity

    to_input = np.linalg.inv(evaluation(tile + 2)).T
    return to_input, evaluation(3), evaluation(tile).T


def _transform_tiles(op: GraphBuilder, matrix: Matrix, tiles: Value) -> Value:
    """Multiply each tile by the matrix along its height, and then along its width."""
    new_side, side = matrix.shape
    halfway = op.MatMul(matrix, op.Reshape(tiles, [side, -1]))
    return op.MatMul(matrix, op.Reshape(halfway, [new_side, side, -1]))


def _windows(rows: Indices, size: tuple[int, int], stride: tuple[int, int]) -> Indices:
    """The rows that sliding windows cover: `[positions in a window, windows down, across]`."""
    views = sliding_window_view(rows, size)[:: stride[0], :: stride[1]]
    return views.reshape(*views.shape[:2], -1).transpose(2, 0, 1).copy()


# The layers between the convolutions


def _layer_on_tables(
    op: GraphBuilder, node: ir.Node, tables: Mapping[Value, PixelTable]
) -> PixelTable | None:
    """The layer's output as a table, or None if it reads no table or cannot work on tables."""
    known = [tables[value] for value in node.inputs if value and value in tables]
    if not known or len(node.outputs) != 1:
        return None
    if node.op_type in ("Add", "Mul"):
        return _elementwise(op, node, known[0], tables)
    if first_input(node) not in tables:
        return None
    if node.op_type == "MaxPool":
        return _max_pool(op, node, known[0])
    table = known[0].with_bias_added(op)
    if node.op_type in ACTIVATIONS:
        limits = [value and op.copy_of(value) for value in node.inputs[1:]]
        (activated,) = op.node(node.op_type, [table.value, *limits], 1, **node.attributes)
        return table._replace(value=activated)
    if layer := plain_convolution(node, 1):
        filters = len(layer.weights)
        pixels = op.Reshape(table.value, [-1, table.channels])
        product = op.Gemm(pixels, layer.weights[..., 0, 0], layer.bias, transB=1)
        result = op.Reshape(product, [table.length, -1, filters])
        return table._replace(value=result, channels=filters)
    return None


def _elementwise(
    op: GraphBuilder, node: ir.Node, like: PixelTable, tables: Mapping[Value, PixelTable]
) -> PixelTable | None:
    """Add or multiply two maps of the same shape as `like`, such as a residual and its shortcut."""
    operands = []
    for value in filter(None, node.inputs):
        if map_shape(value) != (like.channels, *like.rows.shape) or value.is_initializer():
            return None
        table = tables.get(value) or _from_nchw(op, value)
        operands.append(_reordered(op, table, like))
    (result,) = op.node(node.op_type, operands, 1)
    return like._replace(value=result, bias=None)


def _max_pool(op: GraphBuilder, node: ir.Node, table: PixelTable) -> PixelTable | None:
    unusual = attribute(node, "ceil_mode", 0) or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if unusual or set(attribute(node, "dilations", (1,))) != {1}:
        return None
    top, left, bottom, right = attribute(node, "pads", (0, 0, 0, 0))
    # Padding repeats the pixels at the edge, which changes no window's maximum.
    padded = np.pad(table.rows, [(top, bottom), (left, right)], "edge")
    size, stride = attribute(node, "kernel_shape", None), attribute(node, "strides", (1, 1))
    covered = _windows(padded, size, stride)
    pooled = op.Max(*(op.Gather(table.value, rows.ravel()) for rows in covered))
    result = PixelTable.in_raster_order(pooled, table.channels, *covered.shape[1:])
    return result._replace(bias=table.bias)


# Changes of layout


def _from_nchw(op: GraphBuilder, old: Value) -> PixelTable:
    """Convert a feature map of the old graph, whose shape must be known, to a table."""
    shape = map_shape(old)
    assert shape
    channels, height, width = shape
    pixels = op.Transpose(op.Reshape(op.copy_of(old), [-1, height * width]), perm=[1, 0])
    return PixelTable.in_raster_order(op.Reshape(pixels, [height * width, -1, channels]), *shape)


def _to_nchw(op: GraphBuilder, table: PixelTable) -> Value:
    pixels = op.Gather(table.with_bias_added(op).value, table.rows.ravel())
    planes = op.Transpose(op.Reshape(pixels, [table.rows.size, -1]), perm=[1, 0])
    return op.Reshape(planes, [-1, table.channels, *table.rows.shape])


def _reordered(op: GraphBuilder, table: PixelTable, like: PixelTable) -> Value:
    """A table's values, with the rows in the same order as those of `like`."""
    value = table.with_bias_added(op).value
    if table.length == like.length and np.array_equal(table.rows, like.rows):
        return value
    sources = np.zeros(like.length, np.int64)
    sources[like.rows] = table.rows
    return op.Gather(value, sources)
