"""Moving max pools ahead of leaky ReLUs.

The results are the same, and after a 2x2 pool the activation sees only a quarter of the values.
"""

import onnx_ir as ir

from yolo_deploy.graph.builder import GraphBuilder
from yolo_deploy.passes.layers import attribute, first_input, sole_reader


def pool_first(network: ir.Graph) -> ir.Graph:
    """Swap each `LeakyRelu` with the `MaxPool` that reads it."""
    op = GraphBuilder("network")
    for node in network:
        before = first_input(node).producer() if node.op_type == "MaxPool" else None
        if before and _commutes(before, node):
            (pooled,) = op.copy(node, [op.copy_of(first_input(before))])
            (activated,) = op.copy(before, [pooled])
            activated.shape = pooled.shape
            op.replace(node.outputs[0], activated)
        else:
            op.copy(node)
    return op.graph_like(network)


def _commutes(activation: ir.Node, pool: ir.Node) -> bool:
    monotonic = activation.op_type == "LeakyRelu" and attribute(activation, "alpha", 0.01) >= 0
    return monotonic and sole_reader(activation.outputs[0]) is pool and len(pool.outputs) == 1
