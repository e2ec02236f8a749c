"""Evening out the channels of a tensor, which all share its 256 levels (arXiv 1906.04721).

A channel is scaled up by the convolutions that write it and back down by those that read it, so
the network computes what it did.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import Builder, Value
from yolo_deploy.passes.layers import source_of
from yolo_deploy.passes.observe import channel_statistics
from yolo_deploy.passes.weighted import Array, Weighted

PASS_SCALES_ON = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "Add"}
STRENGTH = 0.5  # at 1 all peaks are equal, and a channel that calibration saw little of is clipped
LARGEST_GAIN = 16


def equalise(network: ir.Graph, inputs: Sequence[Array]) -> ir.Graph:
    """The network with other weights. `inputs` show how large each channel gets."""
    groups = list(_scaled_together(network))
    watched = [value for group in groups for value in group if _convolution_reads(value)]
    statistics = channel_statistics(network, watched, inputs) if watched else {}
    gains: dict[Value, Array] = {}
    for group in groups:
        peaks = np.max([statistics[x].peak for x in group if x in statistics], axis=0) + 1e-20
        gain = np.minimum((peaks.max() / peaks) ** STRENGTH, LARGEST_GAIN)
        gains |= dict.fromkeys(group, gain)

    op = Builder("network")
    for node in network:
        if not (layer := _convolution(node)):
            op.copy(node)
            continue
        outputs, columns = layer.weights.shape[:2]
        after = gains.get(node.outputs[0], np.ones(outputs))
        before = gains.get(source_of(node), np.ones(layer.groups * columns))
        before = before.reshape(layer.groups, -1).repeat(outputs // layer.groups, axis=0)
        factors = (after[:, None] / before).astype(np.float32)[..., None, None]
        layer.write(op, op.twin(source_of(node)), layer.weights * factors, layer.bias * after)
    return op.like(network)


def _scaled_together(network: ir.Graph) -> Iterator[set[Value]]:
    """Sets of tensors that a scale would pass through, with only convolutions at their ends."""
    group_of: dict[Value, set[Value]] = {}
    for node in network:
        group = set(node.outputs)
        if node.op_type in PASS_SCALES_ON:
            group = group.union(*(group_of.get(x, {x}) for x in node.inputs if x))
        group_of |= dict.fromkeys(group, group)
    for group in {id(group): group for group in group_of.values()}.values():
        ends = [node for value in group for node in (value.producer(), *value.consumers())]
        closed = all(x and (x.op_type in PASS_SCALES_ON or _convolution(x)) for x in ends)
        channels = {tuple(value.shape or ())[1:2] for value in group}
        inside = not any(value.is_graph_output() for value in group)
        if closed and inside and len(channels) == 1:
            yield group


def _convolution(node: ir.Node) -> Weighted | None:
    return Weighted.of(node) if node.op_type == "Conv" else None


def _convolution_reads(value: Value) -> bool:
    return any(reader.op_type == "Conv" for reader in value.consumers())
