"""Which tensors are rounded. Each target is fast only with Q/DQ pairs in its own places."""

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from yolo_deploy.graph.builder import FLOAT
from yolo_deploy.passes.layers import constant_input, sole_reader

# Their output holds only values of their input, so it keeps that input's levels.
KEEP_LEVELS = {"MaxPool", "Reshape", "Flatten", "Transpose"}
HAVE_INTEGER_KERNELS = KEEP_LEVELS | {"Add", "Mul", "LeakyRelu", "Sigmoid", "Concat"}


class Form(NamedTuple):
    """What a target wants of an INT8 graph."""

    largest_weight: int
    tensorrt: bool  # symmetric levels, on the inputs of weighted layers alone, and float biases


# Without VNNI a CPU adds two products in 16 bits, which only 7-bit weights cannot overflow.
FOR_CPU = Form(largest_weight=63, tensorrt=False)
FOR_TENSORRT = Form(largest_weight=127, tensorrt=True)


def rounded_outputs(network: ir.Graph, layers: Collection[ir.Node], form: Form) -> set[ir.Value]:
    """The outputs of these weighted layers, and of the cheap layers between them."""
    if form.tensorrt:
        return set()
    feeding: set[ir.Node] = set()  # those that lead straight to one of the layers
    for node in reversed(network):
        cheap = node.op_type in HAVE_INTEGER_KERNELS or _only_clips(node)
        if cheap and any(after in layers or after in feeding for after in node.successors()):
            feeding.add(node)

    rounded: set[ir.Value] = set()
    for node in network:
        floats = {value for value in node.inputs if value and value.dtype == FLOAT}
        if node in layers or (node in feeding and floats and floats <= rounded):
            reader = sole_reader(node.outputs[0])
            fused = reader and _only_clips(reader) and node.op_type not in KEEP_LEVELS
            rounded.add((reader if reader and fused else node).outputs[0])
    return rounded


def _only_clips(node: ir.Node) -> bool:
    """Rounding clips too, so a runtime drops such an activation before a Q/DQ pair."""
    return node.op_type == "Relu" or (node.op_type == "Clip" and constant_input(node, 1) == 0)
