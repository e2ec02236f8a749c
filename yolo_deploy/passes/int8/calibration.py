"""Fitting each layer's levels in turn, to the input that the rounded layers before it give."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.passes.int8.layerwise import Stepper, Tensors, run_weighted
from yolo_deploy.passes.int8.placement import KEEP_LEVELS, Form, rounded_outputs
from yolo_deploy.passes.int8.ranges import Levels, choose_levels, exact_levels
from yolo_deploy.passes.int8.rounding import Rounded, channel_scales, round_weights
from yolo_deploy.passes.layers import attribute, sole_reader, source_of
from yolo_deploy.passes.observe import ChannelStatistics
from yolo_deploy.passes.weighted import Array, Weighted

LARGEST_GAIN = 1.25
PATCHES = 8192  # for a layer's covariance
LARGEST_BIAS = 2**30  # in levels, which are INT32


class Fitted(NamedTuple):
    """One layer's numbers."""

    levels: NDArray[np.int8] | None  # None for a layer that keeps its float weights
    scales: Array  # of each output channel's weights
    bias: Array


@dataclass
class Calibration:
    """The numbers of an INT8 network."""

    levels: dict[ir.Value, Levels] = field(default_factory=dict)
    layers: dict[ir.Node, Fitted] = field(default_factory=dict)


def calibrate(
    network: ir.Graph,
    layers: Collection[ir.Node],
    inputs: Sequence[Array],
    statistics: dict[ir.Value, ChannelStatistics],
    form: Form,
) -> Calibration:
    """Round these layers. Each weighted layer's output regains its mean and spread in float."""
    calibration, stepper = Calibration(), Stepper(network, inputs)
    outputs = rounded_outputs(network, layers, form)

    def rounded(value: ir.Value) -> Tensors:
        if value not in calibration.levels:
            calibration.levels[value] = _levels(value, stepper.tensors[value], calibration, form)
        return [calibration.levels[value].round(tensor) for tensor in stepper.tensors[value]]

    for node in network:
        if layer := Weighted.of(node):
            tensors, weights = stepper.tensors[source := source_of(node)], None
            if node in layers:
                tensors = tensors if source in outputs else rounded(source)
                weights = _round(layer, tensors, calibration.levels[source], form)
                layer = replace(layer, weights=weights.values)
            results = run_weighted(layer, tensors)
            gain, shift = _cancel_drift(results, statistics[node.outputs[0]])
            scales = gain * weights.scales if weights else gain
            levels = weights.levels if weights else None
            calibration.layers[node] = Fitted(levels, scales, gain * layer.bias + shift)
            stepper.finish(node, [results])
        else:
            stepper.run(node)
        for value in outputs.intersection(node.outputs):
            stepper.tensors[value] = rounded(value)
    return calibration


def _levels(value: ir.Value, tensors: Tensors, known: Calibration, form: Form) -> Levels:
    producer = value.producer()
    if producer and producer.op_type in KEEP_LEVELS and source_of(producer) in known.levels:
        return known.levels[source_of(producer)]
    if not producer and not form.tensorrt and (exact := exact_levels(tensors)):
        return exact
    reader = sole_reader(value)
    while reader and reader.op_type in KEEP_LEVELS:
        reader = sole_reader(reader.outputs[0])
    slope = attribute(reader, "alpha", 0.01) if reader and reader.op_type == "LeakyRelu" else 1
    return choose_levels(tensors, symmetric=form.tensorrt, slope=slope)


def _round(layer: Weighted, tensors: Tensors, levels: Levels, form: Form) -> Rounded:
    rng, each = np.random.default_rng(0), PATCHES // len(tensors)
    patches = np.concatenate([layer.patches(tensor, each, rng) for tensor in tensors], axis=1)
    scales = channel_scales(layer.weights, form.largest_weight)
    scales = np.maximum(scales, np.abs(layer.bias) / (levels.scale * LARGEST_BIAS))
    return round_weights(layer.weights, patches, scales, form.largest_weight)


def _cancel_drift(tensors: Tensors, wanted: ChannelStatistics) -> tuple[Array, Array]:
    """Scale and shift each channel in place, and return by how much.

    Rounding noise blunts each activation a little, and the scores of a deep network would all sag.
    """
    rows = [tensor.reshape(*tensor.shape[:2], -1) for tensor in tensors]
    means = np.stack([row.mean(axis=(0, 2)) for row in rows])
    variance = np.mean([row.var(axis=(0, 2)) for row in rows], axis=0) + means.var(axis=0)
    gain = (wanted.deviation + 1e-12) / (np.sqrt(variance) + 1e-12)
    gain = gain.clip(1 / LARGEST_GAIN, LARGEST_GAIN)
    shift = wanted.mean - gain * means.mean(axis=0)
    for row in rows:
        row *= gain[:, None]
        row += shift[:, None]
    return gain, shift
