"""Convolutions and fully connected layers, seen alike: as matrices that multiply patches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from yolo_deploy.graph.builder import Builder, Operand, Value
from yolo_deploy.passes.layers import attribute, constant_input, source_of

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Weighted:
    """A layer with stored FP32 weights, `[outputs, inputs, ...]`, and a bias, `[outputs]`."""

    node: ir.Node
    weights: Array
    bias: Array

    @staticmethod
    def of(node: ir.Node) -> "Weighted | None":
        """None for anything but a plain 2-D convolution or fully connected layer."""
        weights, bias = constant_input(node, 1), constant_input(node, 2)
        if weights is None or weights.dtype != np.float32 or not _is_plain(node, weights.ndim):
            return None
        if node.op_type != "Conv" and not attribute(node, "transB", 0):
            weights = weights.T
        if not any(node.inputs[2:]):
            bias = np.zeros(len(weights), np.float32)
        if bias is None or bias.size != len(weights):
            return None
        return Weighted(node, weights, bias.ravel())

    @property
    def groups(self) -> int:
        """How many matrices there are, each with its own inputs and outputs."""
        return int(attribute(self.node, "group", 1))

    def patches(self, source: Array, most: int, rng: np.random.Generator) -> Array:
        """`[groups, rows, columns]`: what the matrices multiply, at so many places of one image."""
        if self.node.op_type != "Conv":
            return source[None]
        top, left, bottom, right = attribute(self.node, "pads", (0, 0, 0, 0))
        step_y, step_x = attribute(self.node, "strides", (1, 1))
        gap_y, gap_x = attribute(self.node, "dilations", (1, 1))
        height, width = self.weights.shape[2:]
        padded = np.pad(source[0], [(0, 0), (top, bottom), (left, right)])
        reach = (height - 1) * gap_y + 1, (width - 1) * gap_x + 1
        windows = sliding_window_view(padded, reach, (1, 2))
        windows = windows[:, ::step_y, ::step_x, ::gap_y, ::gap_x]
        places = rng.permutation(windows[0, ..., 0, 0].size)[:most]
        picked = windows.transpose(1, 2, 0, 3, 4)[np.divmod(places, windows.shape[2])]
        rows: Array = picked.reshape(len(places), self.groups, -1).swapaxes(0, 1)
        return rows

    def write(self, op: Builder, source: Value, weights: Operand, bias: Operand) -> Value:
        """Add this layer to a new graph with other weights, shaped as its own."""
        (result,) = op.copy(self.node, [source, weights, bias])
        if self.node.op_type != "Conv" and (written := result.producer()):
            written.op_type = "Gemm"
            written.attributes["transB"] = ir.AttrInt64("transB", 1)
        return result


def scaled(weights: NDArray[Any], factors: Array) -> Array:
    """Each output channel's weights times its factor."""
    result: Array = weights * factors.reshape(-1, *[1] * (weights.ndim - 1))
    return result


def _is_plain(node: ir.Node, axes: int) -> bool:
    shape = source_of(node).shape
    if shape is None or len(shape) != axes or source_of(node).is_initializer():
        return False
    if node.op_type == "Conv":
        return axes == 4 and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    scales = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    fully_connected = node.op_type in ("Gemm", "MatMul") and axes == 2
    return fully_connected and scales == (1, 1) and not attribute(node, "transA", 0)
