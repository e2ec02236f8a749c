"""Lowering a network to FP16. In TensorRT 11 the graph's own types are the only way to ask."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import FLOAT, Builder, Value

HALF = ir.DataType.FLOAT16
# These set their output's type themselves, or count with numbers that FP16 would round.
STAY_FP32 = {"Cast", "Constant", "ConstantOfShape", "EyeLike", "Range", "Shape", "Size"}


def to_fp16(network: ir.Graph, keep: Collection[ir.Node] = ()) -> ir.Graph:
    """Every layer but those to `keep` in FP16, between an input and an output in FP32."""
    op = Builder("network")
    converted: dict[tuple[Value, ir.DataType], Value] = {}

    def in_type(old: Value, dtype: ir.DataType) -> Value:
        if (value := op.twin(old)).dtype == dtype:
            return value
        if (old, dtype) not in converted:
            converted[old, dtype] = _convert(op, value, dtype)
        return converted[old, dtype]

    for node in network:
        floats = _float_inputs(node)
        lowered = node not in keep and node.op_type not in STAY_FP32 and bool(floats)
        inputs = [value and op.twin(value) for value in node.inputs]
        for index, value in floats.items():
            inputs[index] = in_type(value, HALF if lowered else FLOAT)
        for result in op.copy(node, inputs):
            if lowered and result.dtype == FLOAT:
                result.type, result.name = ir.TensorType(HALF), f"{result.name}:fp16"

    op.replace(network.outputs[0], in_type(network.outputs[0], FLOAT))
    return op.like(network)


def _float_inputs(node: ir.Node) -> dict[int, Value]:
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # its scales must be FP32
    return {index: value for index, value in enumerate(inputs) if value and value.dtype == FLOAT}


def _convert(op: Builder, value: Value, dtype: ir.DataType) -> Value:
    if value.const_value is not None:
        return op.constant(value.const_value.numpy().astype(np.float16), f"{value.name}:fp16")
    result = op.Cast(value, to=dtype)
    result.type, result.shape = ir.TensorType(dtype), value.shape
    return result
