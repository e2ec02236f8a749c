"""INT8 weights, and float activations, for a fully connected layer that is slow to read."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import Builder
from yolo_deploy.passes.int8.placement import FOR_CPU
from yolo_deploy.passes.int8.rounding import channel_scales
from yolo_deploy.passes.layers import WEIGHTED, layer_name, source_of
from yolo_deploy.passes.weighted import Weighted, scaled

LARGE = 4_000_000  # weights, which no longer stay in a CPU's cache


def large_layers(network: ir.Graph, keep: Collection[str] = ()) -> dict[ir.Node, Weighted]:
    """The large fully connected layers, but not those to `keep`, nor the last: it writes boxes."""
    inner = [node for node in network if node.op_type in WEIGHTED][:-1]
    layers = (Weighted.of(x) for x in inner if x.op_type != "Conv" and layer_name(x) not in keep)
    return {layer.node: layer for layer in layers if layer and layer.weights.size >= LARGE}


def with_int8_weights(network: ir.Graph, layers: dict[ir.Node, Weighted]) -> ir.Graph:
    """As `MatMul` after `DequantizeLinear`, which runtimes fuse into a kernel that reads bytes."""
    op = Builder("network")
    for node in network:
        if not (layer := layers.get(node)):
            op.copy(node)
            continue
        scales = channel_scales(layer.weights, FOR_CPU.largest_weight)
        levels = scaled(layer.weights, np.reciprocal(scales))
        stored = np.ascontiguousarray(levels.round(out=levels).astype(np.int8).T)
        product = op.MatMul(op.twin(source_of(node)), op.DequantizeLinear(stored, scales, axis=1))
        op.replace(node.outputs[0], op.Add(product, layer.bias))
    return op.like(network)
