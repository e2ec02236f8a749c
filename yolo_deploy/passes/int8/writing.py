"""Writing a calibration into the network as Q/DQ pairs."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.graph.builder import FLOAT, Builder, Operand, Value
from yolo_deploy.passes.int8.calibration import Calibration
from yolo_deploy.passes.int8.placement import Form, rounded_outputs
from yolo_deploy.passes.layers import source_of
from yolo_deploy.passes.weighted import Array, Weighted, scaled


def write_int8(network: ir.Graph, calibration: Calibration, form: Form) -> ir.Graph:
    """The network with the layers of `calibration` in place of its own."""
    layers = [node for node, fitted in calibration.layers.items() if fitted.levels is not None]
    op, outputs = Builder("network"), rounded_outputs(network, layers, form)

    @functools.cache
    def rounded(value: Value) -> Value:
        scale, zero = map(op.constant, calibration.levels[value])
        return _float(
            op.DequantizeLinear(op.QuantizeLinear(op.twin(value), scale, zero), scale, zero)
        )

    for node in network:
        layer, fitted = Weighted.of(node), calibration.layers.get(node)
        if not (layer and fitted):
            op.copy(node)
        elif fitted.levels is not None:
            weights, bias = dequantised(op, fitted.levels, fitted.scales), fitted.bias
            steps = fitted.scales * calibration.levels[source_of(node)].scale
            stored: Operand = bias
            if not form.tensorrt:
                stored = dequantised(op, np.round(bias / steps).astype(np.int32), steps)
            layer.write(op, rounded(source_of(node)), weights, stored)
        else:
            source = op.twin(source_of(node))
            if source_of(node) in outputs:
                # ONNX Runtime would quantise a float layer that it found right after a DQ.
                source = op.Max(source, source)
            layer.write(op, source, scaled(layer.weights, fitted.scales), fitted.bias)
        for value in outputs.intersection(node.outputs):
            op.replace(value, rounded(value))
    return op.like(network)


def dequantised(op: Builder, levels: NDArray[Any], scales: Array) -> Value:
    """Stored whole numbers as floats, with a scale for each place along the first axis."""
    zeros = np.zeros(len(levels), levels.dtype)
    return _float(op.DequantizeLinear(levels, scales, zeros, axis=0))


def _float(value: Value) -> Value:
    value.type = ir.TensorType(FLOAT)
    return value
