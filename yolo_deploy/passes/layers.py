"""What the passes need to know about a network's layers: names, attributes and weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.graph.builder import GraphBuilder, Operand, Value
from yolo_deploy.spec.tensors import NETWORK_PREFIX

WEIGHTED = {"Conv", "Gemm", "MatMul"}

Array = NDArray[np.float32]


def layer_name(node: ir.Node) -> str:
    """The name that users see and pass to `keep_fp32`, such as `features.0/Conv`."""
    return (node.name or "").removeprefix(NETWORK_PREFIX)


def select(network: ir.Graph, patterns: Sequence[str]) -> set[ir.Node]:
    """The layers whose own name, or the name of a module around them, matches one of the globs."""
    chosen = set()
    for pattern in patterns:
        globs = (pattern, f"{pattern}.*", f"{pattern}/*")
        found = {x for x in network if any(fnmatchcase(layer_name(x), glob) for glob in globs)}
        if not found:
            names = listed([layer_name(node) for node in network])
            raise InputError(f"{option('keep_fp32', pattern)} matches none of {names}")
        chosen |= found
    return chosen


def first_input(node: ir.Node) -> Value:
    """A node's first input, which for most layers is the activation that they read."""
    assert node.inputs[0]
    return node.inputs[0]


def constant_input(node: ir.Node, index: int) -> NDArray[Any] | None:
    """The array behind a node's input, or None if that input is absent or computed."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    """The value of a node's attribute. A list is returned as a tuple."""
    value = node.attributes[name].value if name in node.attributes else default
    return tuple(value) if isinstance(value, list) else value


def sole_reader(value: Value) -> ir.Node | None:
    """The node that reads a value, if no other node does and the value is no graph output."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


@dataclass(frozen=True)
class WeightedLayer:
    """A convolution or a fully connected layer, with stored FP32 weights.

    Both kinds are treated as a weight matrix that multiplies patches of the input.
    """

    node: ir.Node
    weights: Array  # [outputs, inputs, ...]
    bias: Array  # [outputs], and zeros for a layer without a bias

    @staticmethod
    def of(node: ir.Node) -> "WeightedLayer | None":
        """The node as a layer, or None if it is no plain 2-D convolution or fully connected one."""
        weights, bias = constant_input(node, 1), constant_input(node, 2)
        if weights is None or weights.dtype != np.float32 or not _is_plain(node, weights.ndim):
            return None
        if node.op_type != "Conv" and not attribute(node, "transB", 0):
            weights = weights.T
        if not any(node.inputs[2:]):
            bias = np.zeros(len(weights), np.float32)
        if bias is None or bias.size != len(weights):
            return None
        return WeightedLayer(node, weights, bias.ravel())

    @property
    def groups(self) -> int:
        """The number of groups in a grouped convolution. Each has a weight matrix of its own."""
        return int(attribute(self.node, "group", 1))

    def im2col(self, activation: Array, most: int, rng: np.random.Generator) -> Array:
        """The patches that the weights multiply in one image, as `[groups, patches, inputs]`.

        A convolution gives at most `most` patches, from random positions.
        """
        if self.node.op_type != "Conv":
            return activation[None]
        top, left, bottom, right = attribute(self.node, "pads", (0, 0, 0, 0))
        stride_y, stride_x = attribute(self.node, "strides", (1, 1))
        dilation_y, dilation_x = attribute(self.node, "dilations", (1, 1))
        height, width = self.weights.shape[2:]
        padded = np.pad(activation[0], [(0, 0), (top, bottom), (left, right)])
        reach = (height - 1) * dilation_y + 1, (width - 1) * dilation_x + 1
        windows = sliding_window_view(padded, reach, (1, 2))
        windows = windows[:, ::stride_y, ::stride_x, ::dilation_y, ::dilation_x]
        positions = rng.permutation(windows[0, ..., 0, 0].size)[:most]
        picked = windows.transpose(1, 2, 0, 3, 4)[np.divmod(positions, windows.shape[2])]
        patches: Array = picked.reshape(len(positions), self.groups, -1).swapaxes(0, 1)
        return patches

    def write(self, op: GraphBuilder, source: Value, weights: Operand, bias: Operand) -> Value:
        """Add this layer to a new graph, with other weights and another bias of the same shapes."""
        (result,) = op.copy(self.node, [source, weights, bias])
        if self.node.op_type != "Conv" and (written := result.producer()):
            written.op_type = "Gemm"
            written.attributes["transB"] = ir.AttrInt64("transB", 1)
        return result


def scale_channels(weights: NDArray[Any], factors: Array) -> Array:
    """Multiply each output channel's weights by that channel's factor."""
    result: Array = weights * factors.reshape(-1, *[1] * (weights.ndim - 1))
    return result


def _is_plain(node: ir.Node, axes: int) -> bool:
    shape = first_input(node).shape
    if shape is None or len(shape) != axes or first_input(node).is_initializer():
        return False
    if node.op_type == "Conv":
        return axes == 4 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    scales = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    fully_connected = node.op_type in ("Gemm", "MatMul") and axes == 2
    return fully_connected and scales == (1, 1) and not attribute(node, "transA", 0)
