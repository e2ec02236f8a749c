"""Quantizing a network to INT8, in full or only the weights of its largest layers.

Full quantization takes three steps: cross-layer equalisation (equalise.py), calibration
(calibrate.py, with gptq.py for the weights), and writing the result into the graph as pairs of
`QuantizeLinear` and `DequantizeLinear` (Q/DQ), which a runtime fuses into integer kernels.
"""

import functools
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.errors import InputError
from yolo_deploy.graph.builder import FLOAT, GraphBuilder, Operand, Value
from yolo_deploy.passes.int8.calibrate import (
    FOR_CPU,
    Calibration,
    Target,
    calibrate,
    lossless_params,
    quantized_outputs,
)
from yolo_deploy.passes.int8.equalise import equalise
from yolo_deploy.passes.int8.gptq import channel_scales
from yolo_deploy.passes.layers import (
    WEIGHTED,
    Array,
    WeightedLayer,
    first_input,
    layer_name,
    scale_channels,
)
from yolo_deploy.passes.observe import ChannelStatistics, channel_statistics, outputs_of
from yolo_deploy.passes.pool_first import pool_first

log = logging.getLogger(__name__)

FLOAT_SHARES = (0.1, 0.25, 0.5)  # the share of layers that each further attempt leaves in float
SENSITIVITY_IMAGES = 8
LARGE_LAYER = 4_000_000  # this many weights do not stay in a CPU's cache


def int8_attempts(
    network: ir.Graph, keep: Collection[str], inputs: Sequence[Array], target: Target
) -> Iterator[tuple[ir.Graph, list[str]]]:
    """INT8 networks to try in turn, each with more of the most sensitive layers left in float.

    An attempt is computed only when it is asked for, so stop at the first that is accurate enough.

    Args:
        network: The network in FP32.
        keep: The names of layers that must stay in float.
        inputs: The network's input for each calibration image, as a batch of 1.
        target: `FOR_CPU` or `FOR_TENSORRT`.

    Yields:
        A network, and the names of its weighted layers that are still in float.
    """
    network, layers, statistics = _prepared(network, keep, inputs, target)
    weighted = [node for node in network if node.op_type in WEIGHTED]

    def names_in_float(quantized: list[ir.Node]) -> list[str]:
        return [layer_name(node) for node in weighted if node not in quantized]

    calibration = calibrate(network, layers, inputs, statistics, target)
    yield _write_qdq(network, calibration, target), names_in_float(layers)

    errors = _sensitivities(network, calibration, layers, inputs[:SENSITIVITY_IMAGES], target)
    worst_first = sorted(layers, key=lambda node: -errors[node])
    counts = {math.ceil(share * len(layers)) for share in FLOAT_SHARES} - {len(layers)}
    for count in sorted(counts):
        log.info("Trying again with the %d worst of %d layers in float", count, len(layers))
        remaining = worst_first[count:]
        calibration = calibrate(network, remaining, inputs, statistics, target)
        yield _write_qdq(network, calibration, target), names_in_float(remaining)


def layer_errors(
    network: ir.Graph, keep: Collection[str], inputs: Sequence[Array], target: Target
) -> dict[str, float]:
    """For each layer that would be quantized, the output's squared error when it alone is INT8."""
    network, layers, statistics = _prepared(network, keep, inputs, target)
    calibration = calibrate(network, layers, inputs, statistics, target)
    errors = _sensitivities(network, calibration, layers, inputs, target)
    return {layer_name(node): error for node, error in errors.items()}


def _prepared(
    network: ir.Graph, keep: Collection[str], inputs: Sequence[Array], target: Target
) -> tuple[ir.Graph, list[ir.Node], dict[Value, ChannelStatistics]]:
    """The equalised network, the layers to quantize, and the statistics that calibration takes."""
    network = equalise(pool_first(network), inputs)
    weighted = [node for node in network if node.op_type in WEIGHTED]
    plain = [node for node in weighted if WeightedLayer.of(node)]
    spared = set(weighted[-1:])  # the last layer writes coordinates, which need over 8 bits
    if len(plain) > 2 and not _reads_exact_pixels(plain[0], inputs, target):
        spared.add(plain[0])  # an error of half a grey level already moves scores
    layers = [node for node in plain if node not in spared and layer_name(node) not in keep]
    if not layers:
        raise InputError("no layer is left to quantize, as the last one stays in float")
    statistics = channel_statistics(network, [node.outputs[0] for node in plain], inputs)
    return network, layers, statistics


def _reads_exact_pixels(first: ir.Node, inputs: Sequence[Array], target: Target) -> bool:
    """Whether the first layer reads the network's input, and quantizing that loses nothing."""
    reads_input = first_input(first).is_graph_input()
    return reads_input and not target.tensorrt and bool(lossless_params(inputs))


def _sensitivities(
    network: ir.Graph,
    calibration: Calibration,
    layers: Sequence[ir.Node],
    inputs: Sequence[Array],
    target: Target,
) -> dict[ir.Node, float]:
    """For each layer, the squared error in the network's output when only that layer is INT8."""
    exact, errors = outputs_of(network, inputs), {}
    for node in layers:
        alone = Calibration(calibration.activations, {node: calibration.layers[node]})
        error = outputs_of(_write_qdq(network, alone, target), inputs) - exact
        errors[node] = float(error.var(axis=0).mean())  # bias correction removes the mean error
    return errors


def _write_qdq(network: ir.Graph, calibration: Calibration, target: Target) -> ir.Graph:
    """The network with the layers of `calibration` in place of its own, and their Q/DQ pairs."""
    op = GraphBuilder("network")
    in_int8 = [node for node, layer in calibration.layers.items() if layer.weights is not None]
    outputs = quantized_outputs(network, in_int8, target)

    @functools.cache
    def qdq(value: Value) -> Value:
        scale, zero_point = map(op.constant, calibration.activations[value])
        integers = op.QuantizeLinear(op.copy_of(value), scale, zero_point)
        return _typed_float(op.DequantizeLinear(integers, scale, zero_point))

    for node in network:
        layer, quantized = WeightedLayer.of(node), calibration.layers.get(node)
        if not (layer and quantized):
            op.copy(node)
        elif quantized.weights is not None:
            weights = _dequantize(op, quantized.weights, quantized.scales)
            bias: Operand = quantized.bias
            if not target.tensorrt:
                scales = quantized.scales * calibration.activations[first_input(node)].scale
                bias = _dequantize(op, np.round(quantized.bias / scales).astype(np.int32), scales)
            layer.write(op, qdq(first_input(node)), weights, bias)
        else:
            source = op.copy_of(first_input(node))
            if first_input(node) in outputs:
                # ONNX Runtime would quantize a float layer that it found right after a DQ node.
                source = op.Max(source, source)
            layer.write(op, source, scale_channels(layer.weights, quantized.scales), quantized.bias)
        for value in outputs.intersection(node.outputs):
            op.replace(value, qdq(value))
    return op.graph_like(network)


def _dequantize(op: GraphBuilder, integers: NDArray[Any], scales: Array) -> Value:
    """Store integer weights or biases, and dequantize them with a scale for each output channel."""
    zero_points = np.zeros(len(integers), integers.dtype)
    return _typed_float(op.DequantizeLinear(integers, scales, zero_points, axis=0))


def _typed_float(value: Value) -> Value:
    value.type = ir.TensorType(FLOAT)
    return value


# Weight-only quantization, for fully connected layers whose time goes into reading their weights


def large_layers(network: ir.Graph, keep: Collection[str] = ()) -> dict[ir.Node, WeightedLayer]:
    """The fully connected layers that gain from INT8 weights.

    Those named in `keep` are left out, and so is the last layer, which writes the coordinates.
    """
    inner = [node for node in network if node.op_type in WEIGHTED][:-1]
    allowed = [node for node in inner if node.op_type != "Conv" and layer_name(node) not in keep]
    layers = filter(None, map(WeightedLayer.of, allowed))
    return {layer.node: layer for layer in layers if layer.weights.size >= LARGE_LAYER}


def with_int8_weights(network: ir.Graph, layers: dict[ir.Node, WeightedLayer]) -> ir.Graph:
    """Store the weights of `layers` in INT8, and leave all activations in float.

    Each layer becomes a `MatMul` after a `DequantizeLinear`, which runtimes fuse into one kernel
    that reads the weights as bytes.
    """
    op = GraphBuilder("network")
    for node in network:
        if not (layer := layers.get(node)):
            op.copy(node)
            continue
        scales = channel_scales(layer.weights, FOR_CPU.largest_weight)
        scaled = scale_channels(layer.weights, np.reciprocal(scales))
        integers = np.ascontiguousarray(scaled.round(out=scaled).astype(np.int8).T)
        weights = op.DequantizeLinear(integers, scales, axis=1)
        product = op.MatMul(op.copy_of(first_input(node)), weights)
        op.replace(node.outputs[0], op.Add(product, layer.bias))
    return op.graph_like(network)
