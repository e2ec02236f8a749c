"""FP32 sums in a wide FP16 fully connected layer, where FP16 sums can err by over 3%.

Casting both operands to FP32 is how TensorRT is asked for them, and it keeps the weights in FP16.
With a bias in the same node it would not: it would store them in FP32, and refuse Turing.

Convolutions are left alone. Their sums are shorter, and a builder that did not absorb the casts
would run them in FP32, without Tensor Cores.
"""

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import FLOAT, Builder
from yolo_deploy.passes.fp16 import HALF
from yolo_deploy.passes.layers import attribute, constant_input

WIDE = 8192  # terms in a sum


def sum_in_fp32(network: ir.Graph) -> ir.Graph:
    """The network with casts around each such layer."""
    op = Builder("network")
    for node in network:
        if not _is_wide(node):
            op.copy(node)
            continue
        source, weights, *bias = (op.twin(value) for value in node.inputs if value)
        (total,) = op.copy(node, [op.Cast(source, to=FLOAT), op.Cast(weights, to=FLOAT)])
        total.type = ir.TensorType(FLOAT)
        result = op.Cast(total, to=HALF)
        op.replace(node.outputs[0], op.Add(result, *bias) if bias else result)
    return op.like(network)


def _is_wide(node: ir.Node) -> bool:
    weights = constant_input(node, 1) if node.op_type in ("Gemm", "MatMul") else None
    if weights is None or weights.dtype != np.float16 or weights.ndim < 2:
        return False
    terms: int = weights.shape[-1 if attribute(node, "transB", 0) else -2]
    return terms >= WIDE and attribute(node, "beta", 1.0) == 1
