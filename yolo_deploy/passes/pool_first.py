"""Pooling before a leaky activation, not after: the same numbers from a quarter of the work."""

import onnx_ir as ir

from yolo_deploy.graph.builder import Builder
from yolo_deploy.passes.layers import attribute, sole_reader, source_of


def pool_first(network: ir.Graph) -> ir.Graph:
    """Swap each `LeakyRelu` with the `MaxPool` that reads it."""
    op = Builder("network")
    for node in network:
        before = source_of(node).producer() if node.op_type == "MaxPool" else None
        if before and _commutes(before, node):
            (pooled,) = op.copy(node, [op.twin(source_of(before))])
            (activated,) = op.copy(before, [pooled])
            activated.shape = pooled.shape
            op.replace(node.outputs[0], activated)
        else:
            op.copy(node)
    return op.like(network)


def _commutes(activation: ir.Node, pool: ir.Node) -> bool:
    rising = activation.op_type == "LeakyRelu" and attribute(activation, "alpha", 0.01) >= 0
    return rising and sole_reader(activation.outputs[0]) is pool and len(pool.outputs) == 1
