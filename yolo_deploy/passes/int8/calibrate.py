"""Calibration: choosing the scales, zero points, weights and biases of an INT8 network.

The network runs one layer at a time on all the calibration images, so each layer is fitted to the
input that the quantized layers before it really give. For each layer, calibration

1. chooses the scale and zero point of its input,
2. quantizes its weights with GPTQ, and
3. applies bias correction, so that its output has the mean and deviation that it had in float.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.errors import InputError
from yolo_deploy.graph.builder import FLOAT, GraphBuilder, Value, port
from yolo_deploy.passes.int8.gptq import QuantizedWeights, channel_scales, gptq
from yolo_deploy.passes.layers import (
    Array,
    WeightedLayer,
    attribute,
    constant_input,
    first_input,
    sole_reader,
)
from yolo_deploy.passes.observe import ChannelStatistics
from yolo_deploy.passes.onnx_file import session_of

# These operators only move or select values, so their output keeps the input's `QuantParams`.
KEEP_PARAMS = {"MaxPool", "Reshape", "Flatten", "Transpose"}
HAVE_INTEGER_KERNELS = KEEP_PARAMS | {"Add", "Mul", "LeakyRelu", "Sigmoid", "Concat"}

HISTOGRAM_VALUES = 2_000_000  # about how many values of a larger activation are sampled
HISTOGRAM_BINS = 1024
# The ends of a range are tried at these shares of the smallest and the largest value.
RANGE_SHARES = np.geomspace(1, 1 / 16, 33)
CLIPPING_COST = 4  # the largest activations mark the objects, and new images bring larger ones

GPTQ_PATCHES = 8192  # for each layer's Hessian, over all the images
LARGEST_BIAS = 2**30  # once quantized, as it is stored in INT32
LARGEST_CORRECTION = 1.25  # the factor by which bias correction may scale a channel up or down

Tensors = list[NDArray[Any]]  # one activation in each image, as a batch of 1


class Target(NamedTuple):
    """What a family of runtimes needs from an INT8 graph to run it in integer kernels."""

    largest_weight: int
    # TensorRT needs zero points of 0, float biases, and Q/DQ pairs only before weighted layers.
    tensorrt: bool


# Without VNNI a CPU adds two products in 16 bits, which 8-bit weights could overflow.
FOR_CPU = Target(largest_weight=63, tensorrt=False)
FOR_TENSORRT = Target(largest_weight=127, tensorrt=True)


class QuantParams(NamedTuple):
    """How an activation is quantized: the integer q stands for `(q - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.integer[Any]  # its type, INT8 or UINT8, is that of the quantized tensor

    def fake_quantize(self, values: Array) -> Array:
        """Quantize and dequantize, as a Q/DQ pair does."""
        limits, zero_point = np.iinfo(self.zero_point.dtype), int(self.zero_point)
        steps = (values / self.scale).round()
        clipped: Array = steps.clip(limits.min - zero_point, limits.max - zero_point)
        return clipped * self.scale


class QuantizedLayer(NamedTuple):
    """A weighted layer after calibration. A layer that stays in float is bias-corrected too."""

    weights: NDArray[np.int8] | None  # None for a layer that keeps its float weights
    scales: Array  # multiply each output channel's weights, whether those are INT8 or float
    bias: Array


@dataclass
class Calibration:
    """All the numbers that turn a float network into an INT8 one."""

    activations: dict[Value, QuantParams] = field(default_factory=dict)
    layers: dict[ir.Node, QuantizedLayer] = field(default_factory=dict)


def calibrate(
    network: ir.Graph,
    layers: Collection[ir.Node],
    inputs: Sequence[Array],
    statistics: dict[Value, ChannelStatistics],
    target: Target,
) -> Calibration:
    """Calibrate a network in which `layers` are quantized and the other layers stay in float.

    Args:
        network: The network in FP32.
        layers: The weighted layers to quantize.
        inputs: The network's input for each calibration image, as a batch of 1.
        statistics: Those of every weighted layer's output in the float network.
        target: The runtimes that the network is meant for.
    """
    calibration, run = Calibration(), _LayerwiseRun(network, inputs)
    params = calibration.activations
    outputs = quantized_outputs(network, layers, target)

    def fake_quantized(value: Value) -> Tensors:
        if value not in params:
            params[value] = _activation_params(value, run.tensors[value], params, target)
        return [params[value].fake_quantize(tensor) for tensor in run.tensors[value]]

    for node in network:
        if layer := WeightedLayer.of(node):
            source = first_input(node)
            tensors, weights = run.tensors[source], None
            if node in layers:
                tensors = tensors if source in outputs else fake_quantized(source)
                weights = _quantize_weights(layer, tensors, params[source], target)
                layer = replace(layer, weights=weights.dequantize())
            results = _run_weighted(layer, tensors)
            gain, shift = _correct_bias(results, statistics[node.outputs[0]])
            calibration.layers[node] = QuantizedLayer(
                weights=weights.integers if weights else None,
                scales=gain * weights.scales if weights else gain,
                bias=gain * layer.bias + shift,
            )
            run.record(node, [results])
        else:
            run.compute(node)
        for value in outputs.intersection(node.outputs):
            run.tensors[value] = fake_quantized(value)
    return calibration


# Which activations are quantized


def quantized_outputs(network: ir.Graph, layers: Collection[ir.Node], target: Target) -> set[Value]:
    """The activations that get a Q/DQ pair where they are produced.

    A CPU runtime uses an integer kernel only for a layer whose output is quantized too. So these
    are the outputs of the quantized `layers`, and of the cheap layers that lie between them.
    """
    if target.tensorrt:
        return set()
    feeding: set[ir.Node] = set()  # cheap layers that lead to one of `layers` through cheap ones
    for node in reversed(network):
        cheap = node.op_type in HAVE_INTEGER_KERNELS or _only_clips(node)
        if cheap and any(after in layers or after in feeding for after in node.successors()):
            feeding.add(node)

    quantized: set[Value] = set()
    for node in network:
        floats = {value for value in node.inputs if value and value.dtype == FLOAT}
        if node in layers or (node in feeding and floats and floats <= quantized):
            reader = sole_reader(node.outputs[0])
            fused = reader and _only_clips(reader) and node.op_type not in KEEP_PARAMS
            quantized.add((reader if reader and fused else node).outputs[0])
    return quantized


def _only_clips(node: ir.Node) -> bool:
    """Whether this is a ReLU or ReLU6, which a runtime folds into the Q/DQ pair after it."""
    return node.op_type == "Relu" or (node.op_type == "Clip" and constant_input(node, 1) == 0)


# The scale and zero point of an activation


def _activation_params(
    value: Value, tensors: Tensors, known: dict[Value, QuantParams], target: Target
) -> QuantParams:
    producer = value.producer()
    if producer and producer.op_type in KEEP_PARAMS and first_input(producer) in known:
        return known[first_input(producer)]
    if not producer and not target.tensorrt and (lossless := lossless_params(tensors)):
        return lossless
    reader = sole_reader(value)
    while reader and reader.op_type in KEEP_PARAMS:
        reader = sole_reader(reader.outputs[0])
    slope = attribute(reader, "alpha", 0.01) if reader and reader.op_type == "LeakyRelu" else 1
    return least_error_params(tensors, symmetric=target.tensorrt, slope=slope)


def lossless_params(tensors: Sequence[Array]) -> QuantParams | None:
    """Parameters that hold every value exactly, as for pixels that were only divided by 255.

    Returns None if the values do not lie on a grid of 256 even steps.
    """
    least = min(0.0, *(float(tensor.min()) for tensor in tensors))
    scale = float(np.diff(np.unique(tensors[:8])).min(initial=1))
    params = QuantParams(np.float32(scale), np.uint8(min(round(-least / scale), 255)))
    errors = (np.abs(params.fake_quantize(tensor) - tensor).max() for tensor in tensors)
    return params if all(error < scale / 20 for error in errors) else None


def least_error_params(
    tensors: Sequence[Array], *, symmetric: bool, slope: float = 1.0
) -> QuantParams:
    """The parameters with the least squared error (MSE) from clipping and rounding together.

    Args:
        tensors: One activation's values in each image.
        symmetric: Use INT8 with a zero point of 0, and not UINT8 with any zero point.
        slope: That of a leaky ReLU that follows, which shrinks the errors of negative values.
    """
    if not all(np.isfinite(tensor).all() for tensor in tensors):
        raise InputError("INT8 cannot be calibrated: a layer's output is not finite on an image")
    stride = sum(tensor.size for tensor in tensors) // HISTOGRAM_VALUES
    rng = np.random.default_rng(0)
    sample = np.concatenate(
        [rng.choice(x.ravel(), x.size // stride) if stride > 1 else x.ravel() for x in tensors]
    )
    least, most = min(float(sample.min()), 0), max(float(sample.max()), 1e-6)
    # Zeros are left out, since any zero point holds them exactly.
    counts, edges = np.histogram(sample[sample != 0], HISTOGRAM_BINS, (least, most))
    values = (edges[:-1] + edges[1:]) / 2
    importance = counts * np.where(values < 0, slope**2, 1)

    if symmetric:
        high = RANGE_SHARES * max(most, -least)
        low = -high * 128 / 127
    else:
        lows, highs = np.meshgrid(RANGE_SHARES * least, RANGE_SHARES * most)
        low, high = lows.ravel(), highs.ravel()
    scale = (high - low) / 255
    clipping_error = (values - values.clip(low[:, None], high[:, None])) ** 2  # [ranges, bins]
    rounding_error = scale[:, None] ** 2 / 12
    best = ((CLIPPING_COST * clipping_error + rounding_error) @ importance).argmin()
    zero_point = np.int8(0) if symmetric else np.uint8(round(-low[best] / scale[best]))
    return QuantParams(np.float32(scale[best]), zero_point)


# The weights and bias of a layer


def _quantize_weights(
    layer: WeightedLayer, inputs: Tensors, input_params: QuantParams, target: Target
) -> QuantizedWeights:
    rng, per_image = np.random.default_rng(0), GPTQ_PATCHES // len(inputs)
    patches = np.concatenate([layer.im2col(tensor, per_image, rng) for tensor in inputs], axis=1)
    scales = channel_scales(layer.weights, target.largest_weight)
    # The bias's scale is the weights' scale times the input's, and the bias must fit in INT32.
    scales = np.maximum(scales, np.abs(layer.bias) / (input_params.scale * LARGEST_BIAS))
    return gptq(layer.weights, patches, scales, target.largest_weight)


def _correct_bias(outputs: Tensors, wanted: ChannelStatistics) -> tuple[Array, Array]:
    """Bias correction, with a gain as well, which restores each channel's standard deviation.

    Quantization noise weakens each activation a little, so without the gain all the scores of a
    deep network would fall. `outputs` are corrected in place.

    Returns:
        The gain and the shift of each channel.
    """
    rows = [tensor.reshape(*tensor.shape[:2], -1) for tensor in outputs]
    means = np.stack([row.mean(axis=(0, 2)) for row in rows])
    variance = np.mean([row.var(axis=(0, 2)) for row in rows], axis=0) + means.var(axis=0)
    gain = (wanted.deviation + 1e-12) / (np.sqrt(variance) + 1e-12)
    gain = gain.clip(1 / LARGEST_CORRECTION, LARGEST_CORRECTION)
    shift = wanted.mean - gain * means.mean(axis=0)
    for row in rows:
        row *= gain[:, None]
        row += shift[:, None]
    return gain, shift


# Running one layer at a time


class _LayerwiseRun:
    """The activations, in every image, that the layers still to be run will read."""

    def __init__(self, network: ir.Graph, inputs: Sequence[Array]) -> None:
        self.tensors: dict[Value, Tensors] = {network.inputs[0]: list(inputs)}
        self._images = len(inputs)
        self._reads_left = Counter(value for node in network for value in node.inputs)

    def compute(self, node: ir.Node) -> None:
        """Run a layer as it is, and record its outputs."""
        op = GraphBuilder("step")
        computed = [x for x in dict.fromkeys(node.inputs) if x and x in self.tensors]
        ports = [op.copy_of(value) for value in computed]
        session = session_of(op.graph(ports, op.copy(node)))
        feeds = {op.copy_of(value).name: self.tensors[value] for value in computed}
        runs = [
            session.run(None, {name: tensors[image] for name, tensors in feeds.items()})
            for image in range(self._images)
        ]
        self.record(node, [list(tensors) for tensors in zip(*runs, strict=True)])

    def record(self, node: ir.Node, outputs: Sequence[Tensors]) -> None:
        """Keep a layer's outputs, and free the inputs that no later layer reads."""
        self.tensors.update(zip(node.outputs, outputs, strict=True))
        self._reads_left.subtract(node.inputs)
        for value in filter(None, node.inputs):
            if not self._reads_left[value]:
                self.tensors.pop(value, None)


def _run_weighted(layer: WeightedLayer, inputs: Tensors) -> Tensors:
    """A layer's output in each image, with the weights that `layer` holds and not its node's."""
    op, source = GraphBuilder("step"), port("source", "float32", inputs[0].shape)
    result = layer.write(op, source, layer.weights, layer.bias)
    session = session_of(op.graph([source], [result]))
    return [session.run(None, {"source": tensor})[0] for tensor in inputs]
