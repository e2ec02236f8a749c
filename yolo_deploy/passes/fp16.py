"""Converting a network to FP16, and finding the places where FP16 is not safe.

The conversion is written into the graph, because TensorRT 11 takes a layer's precision only from
the graph's own types. The unsafe places need a scan of their own: a CPU computes an FP16 graph in
FP32, so a parity check there would pass a network that gives infinities on a GPU.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import FLOAT, GraphBuilder, Value
from yolo_deploy.passes.layers import Array, attribute, constant_input, layer_name
from yolo_deploy.passes.observe import observe, outputs_of

HALF = ir.DataType.FLOAT16
FP16_MAX = float(np.finfo(np.float16).max)
FP16_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
HEADROOM = 4  # new images may give activations this many times larger than the measured ones
WIDE_SUM = 8192  # terms

# These operators set their output's type themselves, or count with numbers that FP16 would round.
STAY_FP32 = {"Cast", "Constant", "ConstantOfShape", "EyeLike", "Range", "Shape", "Size"}
# These can lie between an epsilon and the division that it guards, as in `x / sqrt(v + 1e-8)`.
CARRY_EPSILON = {"Add", "Max", "Clip", "Expand", "Sqrt", "Pow", "Reciprocal"}
# The scale that these read can be tiny, but is no epsilon.
QDQ = {"QuantizeLinear", "DequantizeLinear"}


def to_fp16(network: ir.Graph, keep: Collection[ir.Node] = ()) -> ir.Graph:
    """Convert all layers but those in `keep` to FP16. The input and the output stay in FP32."""
    op = GraphBuilder("network")
    converted: dict[tuple[Value, ir.DataType], Value] = {}

    def in_type(old: Value, dtype: ir.DataType) -> Value:
        if (value := op.copy_of(old)).dtype == dtype:
            return value
        if (old, dtype) not in converted:
            converted[old, dtype] = _convert(op, value, dtype)
        return converted[old, dtype]

    for node in network:
        floats = _float_inputs(node)
        in_fp16 = node not in keep and node.op_type not in STAY_FP32 and bool(floats)
        inputs = [value and op.copy_of(value) for value in node.inputs]
        for index, value in floats.items():
            inputs[index] = in_type(value, HALF if in_fp16 else FLOAT)
        for result in op.copy(node, inputs):
            if in_fp16 and result.dtype == FLOAT:
                result.type, result.name = ir.TensorType(HALF), f"{result.name}:fp16"

    op.replace(network.outputs[0], in_type(network.outputs[0], FLOAT))
    return op.graph_like(network)


def layer_errors(
    network: ir.Graph, keep: Collection[str], inputs: Sequence[Array]
) -> dict[str, float]:
    """For each layer not named in `keep`, the output's squared error when it alone is FP16.

    Between FP32 layers even a CPU rounds the layer's inputs, weights and outputs to FP16.
    """
    exact, errors = outputs_of(network, inputs).astype(np.float64), {}
    for node in network:
        if layer_name(node) not in keep and node.op_type not in STAY_FP32 and _float_inputs(node):
            alone = to_fp16(network, keep=set(network) - {node})
            errors[layer_name(node)] = float(np.mean((outputs_of(alone, inputs) - exact) ** 2))
    return errors


def _float_inputs(node: ir.Node) -> dict[int, Value]:
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # its scales must be FP32
    return {index: value for index, value in enumerate(inputs) if value and value.dtype == FLOAT}


def _convert(op: GraphBuilder, value: Value, dtype: ir.DataType) -> Value:
    if value.const_value is not None:
        return op.constant(value.const_value.numpy().astype(np.float16), f"{value.name}:fp16")
    result = op.Cast(value, to=dtype)
    result.type, result.shape = ir.TensorType(dtype), value.shape
    return result


def overflowing(network: ir.Graph, inputs: Iterable[Array]) -> set[ir.Node]:
    """The layers that could overflow in FP16.

    Such a layer has a weight that FP16 cannot hold, or reads or writes an activation that comes
    within `HEADROOM` of FP16's largest number on one of the `inputs`.
    """
    computed = [value for node in network for value in node.outputs if value.dtype == FLOAT]
    peaks = observe(network, [*network.inputs, *computed], _peak, inputs)
    too_large = {value for value in peaks if (peaks[value] > FP16_MAX / HEADROOM).any()}
    for value in network.initializers.values():
        if value.dtype == FLOAT and value.const_value is not None:
            weights = value.const_value.numpy()
            if max(weights.max(initial=0), -weights.min(initial=0)) > FP16_MAX:
                too_large.add(value)
    return {
        node
        for node in network
        if node.op_type not in STAY_FP32 and too_large & {*node.inputs, *node.outputs}
    }


def _peak(op: GraphBuilder, value: Value) -> Value:
    return op.ReduceMax(op.Abs(value), keepdims=0)


def underflowing(network: ir.Graph) -> set[ir.Node]:
    """The layers from an epsilon that is too small for FP16 up to the division that it guards."""
    tiny = {
        value
        for value in network.initializers.values()
        if value.dtype == FLOAT and _is_epsilon(value.const_value)
    }
    for node in network:
        if node.op_type in CARRY_EPSILON and tiny.intersection(node.inputs):
            tiny.update(node.outputs)
    return {node for value in tiny for node in value.consumers() if node.op_type not in QDQ}


def _is_epsilon(tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or tensor.size != 1:
        return False
    return bool(0 < abs(tensor.numpy().item()) < FP16_SMALLEST_NORMAL)


def sum_in_fp32(network: ir.Graph) -> ir.Graph:
    """Make wide FP16 fully connected layers accumulate in FP32. FP16 sums can err by over 3%.

    TensorRT reads a cast of both operands to FP32 as a request for FP32 accumulation, and keeps
    the weights in FP16. The bias gets a node of its own, since with a bias in the same node
    TensorRT would store the weights in FP32 and refuse to build for Turing.

    Convolutions are left alone. Their sums are shorter, and an engine builder that did not absorb
    the casts would run them in FP32, without Tensor Cores.
    """
    op = GraphBuilder("network")
    for node in network:
        if not _is_wide(node):
            op.copy(node)
            continue
        source, weights, *bias = (op.copy_of(value) for value in node.inputs if value)
        (total,) = op.copy(node, [op.Cast(source, to=FLOAT), op.Cast(weights, to=FLOAT)])
        total.type = ir.TensorType(FLOAT)
        result = op.Cast(total, to=HALF)
        op.replace(node.outputs[0], op.Add(result, *bias) if bias else result)
    return op.graph_like(network)


def _is_wide(node: ir.Node) -> bool:
    weights = constant_input(node, 1) if node.op_type in ("Gemm", "MatMul") else None
    if weights is None or weights.dtype != np.float16 or weights.ndim < 2:
        return False
    terms: int = weights.shape[-1 if attribute(node, "transB", 0) else -2]
    return terms >= WIDE_SUM and attribute(node, "beta", 1.0) == 1
