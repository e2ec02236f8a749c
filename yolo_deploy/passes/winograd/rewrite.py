"""A network with chosen convolutions in Winograd's form, and the layers between them on tables."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import Builder, Value
from yolo_deploy.passes.layers import attribute, source_of
from yolo_deploy.passes.winograd import tables
from yolo_deploy.passes.winograd.convolution import (
    Tiling,
    convolve,
    map_shape,
    plain_convolution,
)
from yolo_deploy.passes.winograd.tables import Table

ACTIVATIONS = {"Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu"}


def with_winograd(network: ir.Graph, tilings: Mapping[ir.Node, Tiling]) -> ir.Graph:
    """Rewrite these convolutions. Any layer that cannot work on a table gets its planes back."""
    op = Builder("network")
    tabled: dict[Value, Table] = {}
    for node in network:
        op.scope = (node.name or "network").rpartition("/")[0] or "network"
        if node in tilings:
            layer, source = plain_convolution(node, 3), source_of(node)
            assert layer
            table = tabled.get(source) or tables.from_planes(op, op.twin(source), *_shape(source))
            result: Table | None = convolve(op, table, layer, tilings[node])
        else:
            result = _on_tables(op, node, tabled)
        if result:
            tabled[node.outputs[0]] = result
            op.replace(node.outputs[0], tables.to_planes(op, result))  # dropped, unless it is read
        else:
            op.copy(node)
    op.scope = "network"
    return op.like(network)


def _on_tables(op: Builder, node: ir.Node, tabled: Mapping[Value, Table]) -> Table | None:
    """The layer's output, if it reads a table and can work on one."""
    known = [tabled[value] for value in node.inputs if value in tabled and value]
    if not known or len(node.outputs) != 1:
        return None
    if node.op_type in ("Add", "Mul"):
        return _combine(op, node, known[0], tabled)
    if source_of(node) not in tabled:
        return None
    if node.op_type == "MaxPool":
        return _pool(op, node, known[0])
    table = known[0].settled(op)
    if node.op_type in ACTIVATIONS:
        limits = [value and op.twin(value) for value in node.inputs[1:]]
        return table._replace(
            value=op.node(node.op_type, [table.value, *limits], 1, **node.attributes)[0]
        )
    if layer := plain_convolution(node, 1):
        filters = len(layer.weights)
        pixels = op.Reshape(table.value, [-1, table.channels])
        product = op.Gemm(pixels, layer.weights[..., 0, 0], layer.bias, transB=1)
        return table._replace(
            value=op.Reshape(product, [table.length, -1, filters]), channels=filters
        )
    return None


def _combine(
    op: Builder, node: ir.Node, like: Table, tabled: Mapping[Value, Table]
) -> Table | None:
    """Two maps of one shape, such as a residual and its shortcut."""
    operands = []
    for value in filter(None, node.inputs):
        if map_shape(value) != (like.channels, *like.rows.shape) or value.is_initializer():
            return None
        table = tabled.get(value) or tables.from_planes(op, op.twin(value), *_shape(value))
        operands.append(tables.reordered(op, table, like))
    return like._replace(value=op.node(node.op_type, operands, 1)[0], bias=None)


def _pool(op: Builder, node: ir.Node, table: Table) -> Table | None:
    unusual = attribute(node, "ceil_mode", 0) or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if unusual or set(attribute(node, "dilations", (1,))) != {1}:
        return None
    top, left, bottom, right = attribute(node, "pads", (0, 0, 0, 0))
    padded = np.pad(table.rows, [(top, bottom), (left, right)], "edge")  # which keeps each maximum
    size, step = attribute(node, "kernel_shape", None), attribute(node, "strides", (1, 1))
    covered = tables.windows(padded, size, step)
    pooled = op.Max(*(op.Gather(table.value, rows.ravel()) for rows in covered))
    return tables.in_order(pooled, table.channels, *covered.shape[1:])._replace(bias=table.bias)


def _shape(value: Value) -> tuple[int, int, int]:
    shape = map_shape(value)
    assert shape
    return shape
