"""Cross-layer equalisation (Nagel et al., arXiv 1906.04721, which also gives bias correction).

All channels of an activation share one scale, so a channel with small values gets few of the 256
integers. Here such a channel is scaled up in the convolutions that write it and back down in those
that read it, which leaves the network's output the same.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import GraphBuilder, Value
from yolo_deploy.passes.layers import Array, WeightedLayer, first_input
from yolo_deploy.passes.observe import channel_statistics

# Scaling a channel of these operators' inputs scales that channel of their output alike.
PASS_SCALES_ON = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "Add"}
# At 1 all channels would get the same peak, and one that was quiet in calibration would be clipped.
STRENGTH = 0.5
LARGEST_GAIN = 16


def equalise(network: ir.Graph, inputs: Sequence[Array]) -> ir.Graph:
    """The network with equalised weights. Each channel's peak is measured on `inputs`."""
    groups = list(_scaled_together(network))
    watched = [value for group in groups for value in group if _convolution_reads(value)]
    statistics = channel_statistics(network, watched, inputs) if watched else {}
    gains: dict[Value, Array] = {}
    for group in groups:
        peaks = np.max([statistics[x].peak for x in group if x in statistics], axis=0) + 1e-20
        gain = np.minimum((peaks.max() / peaks) ** STRENGTH, LARGEST_GAIN)
        gains |= dict.fromkeys(group, gain)

    op = GraphBuilder("network")
    for node in network:
        if not (layer := _convolution(node)):
            op.copy(node)
            continue
        outputs, columns = layer.weights.shape[:2]
        after = gains.get(node.outputs[0], np.ones(outputs))
        before = gains.get(first_input(node), np.ones(layer.groups * columns))
        before = before.reshape(layer.groups, -1).repeat(outputs // layer.groups, axis=0)
        factors = (after[:, None] / before).astype(np.float32)[..., None, None]
        layer.write(op, op.copy_of(first_input(node)), layer.weights * factors, layer.bias * after)
    return op.graph_like(network)


def _scaled_together(network: ir.Graph) -> Iterator[set[Value]]:
    """Yield the sets of activations that must share their gains, such as those of a residual sum.

    A set is left out unless convolutions alone write into it and read from it, since no other
    layer could apply or undo a gain.
    """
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


def _convolution(node: ir.Node) -> WeightedLayer | None:
    return WeightedLayer.of(node) if node.op_type == "Conv" else None


def _convolution_reads(value: Value) -> bool:
    return any(reader.op_type == "Conv" for reader in value.consumers())
