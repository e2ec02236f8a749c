"""Finding the layers whose numbers FP16 cannot hold.

A CPU computes an FP16 graph in FP32, so a parity check there would pass a network that gives
infinities on a GPU.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.graph.builder import FLOAT, Builder, Value
from yolo_deploy.passes.fp16 import STAY_FP32
from yolo_deploy.passes.observe import observe

LARGEST = float(np.finfo(np.float16).max)
HEADROOM = 4  # for frames that are worse than any that were measured
SMALLEST = float(np.finfo(np.float16).smallest_normal)
CARRY_EPSILON = {"Add", "Max", "Clip", "Expand", "Sqrt", "Pow", "Reciprocal"}  # to its division
ROUNDING = {"QuantizeLinear", "DequantizeLinear"}  # whose small scale is no epsilon


def overflowing(network: ir.Graph, inputs: Iterable[NDArray[np.float32]]) -> set[ir.Node]:
    """The layers that hold too large a weight, or that read or write a value near FP16's end."""
    computed = [value for node in network for value in node.outputs if value.dtype == FLOAT]
    peaks = observe(network, [*network.inputs, *computed], _peak, inputs)
    too_large = {value for value in peaks if (peaks[value] > LARGEST / HEADROOM).any()}
    for value in network.initializers.values():
        if value.dtype == FLOAT and value.const_value is not None:
            weights = value.const_value.numpy()
            if max(weights.max(initial=0), -weights.min(initial=0)) > LARGEST:
                too_large.add(value)
    return {
        node
        for node in network
        if node.op_type not in STAY_FP32 and too_large & {*node.inputs, *node.outputs}
    }


def underflowing(network: ir.Graph) -> set[ir.Node]:
    """The layers from a tiny constant, which FP16 would lose, to the division that it guards."""
    tiny = {
        value
        for value in network.initializers.values()
        if value.dtype == FLOAT and _is_epsilon(value.const_value)
    }
    for node in network:
        if node.op_type in CARRY_EPSILON and tiny.intersection(node.inputs):
            tiny.update(node.outputs)
    return {node for value in tiny for node in value.consumers() if node.op_type not in ROUNDING}


def _is_epsilon(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and tensor.size == 1 and 0 < abs(tensor.numpy().item()) < SMALLEST


def _peak(op: Builder, value: Value) -> Value:
    return op.ReduceMax(op.Abs(value), keepdims=0)
