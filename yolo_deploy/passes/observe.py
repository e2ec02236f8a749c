"""Measuring a network's inner tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import Builder, Value
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.passes.weighted import Array
from yolo_deploy.spec.tensors import NETWORK_INPUT


class ChannelStatistics(NamedTuple):
    """Of each channel of a tensor, over a set of images."""

    mean: Array
    deviation: Array
    peak: Array  # the largest magnitude


def observe(
    network: ir.Graph,
    values: Sequence[Value],
    summarise: Callable[[Builder, Value], Value],
    inputs: Iterable[Array],
) -> dict[Value, Array]:
    """Each value's summary, which is computed in the graph, stacked over the inputs."""
    op = Builder("summary")
    op.embed(network, source := op.twin(network.inputs[0]))
    summaries = [summarise(op, op.twin(value)) for value in values]
    session = session_of(op.graph([source], summaries))
    runs = [session.run(None, {NETWORK_INPUT: planes}) for planes in inputs]
    return dict(zip(values, map(np.stack, zip(*runs, strict=True)), strict=True))


def channel_statistics(
    network: ir.Graph, values: Sequence[Value], inputs: Iterable[Array]
) -> dict[Value, ChannelStatistics]:
    """For tensors `[rows, channels, ...]`. An image may have many rows, such as one a cell."""

    def summarise(op: Builder, value: Value) -> Value:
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
