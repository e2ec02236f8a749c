"""Measuring a network's activations on a set of images."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import GraphBuilder, Value
from yolo_deploy.passes.layers import Array
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.spec.tensors import NETWORK_INPUT


class ChannelStatistics(NamedTuple):
    """The statistics of each channel of an activation, over a set of images."""

    mean: Array
    deviation: Array  # the standard deviation
    peak: Array  # the largest magnitude


def observe(
    network: ir.Graph,
    values: Sequence[Value],
    summarise: Callable[[GraphBuilder, Value], Value],
    inputs: Iterable[Array],
) -> dict[Value, Array]:
    """Run the network on each input, and return a summary of each of `values`.

    `summarise` adds the nodes that reduce a value to its summary, such as its maximum, so that no
    whole activation has to be kept. A value's summaries are stacked along a new first axis.
    """
    op = GraphBuilder("summary")
    op.embed(network, source := op.copy_of(network.inputs[0]))
    summaries = [summarise(op, op.copy_of(value)) for value in values]
    session = session_of(op.graph([source], summaries))
    runs = [session.run(None, {NETWORK_INPUT: planes}) for planes in inputs]
    return dict(zip(values, map(np.stack, zip(*runs, strict=True)), strict=True))


def outputs_of(network: ir.Graph, inputs: Iterable[Array]) -> Array:
    """The network's output for each input, stacked along a new first axis."""
    session = session_of(network)
    return np.stack([session.run(None, {NETWORK_INPUT: planes})[0] for planes in inputs])


def channel_statistics(
    network: ir.Graph, values: Sequence[Value], inputs: Iterable[Array]
) -> dict[Value, ChannelStatistics]:
    """Measure activations of shape `[rows, channels, ...]`.

    One image may give many rows, as when a fully connected layer takes a row for each grid cell.
    """

    def summarise(op: GraphBuilder, value: Value) -> Value:
        rows = op.Reshape(value, [0, 0, -1])
        mean = op.ReduceMean(rows, [0, 2])
        centred = op.Sub(rows, mean)
        variance = op.ReduceMean(op.Mul(centred, centred), [0, 2])
        return op.Concat(mean, variance, op.ReduceMax(op.Abs(rows), [0, 2]), axis=2)

    statistics = {}
    for value, runs in observe(network, values, summarise, inputs).items():
        means, variances, peaks = runs[:, 0].transpose(2, 0, 1)  # each [images, channels]
        deviation = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
        statistics[value] = ChannelStatistics(means.mean(axis=0), deviation, peaks.max(axis=0))
    return statistics
