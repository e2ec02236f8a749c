"""A network's ONNX graph in the form that the passes and the detector take. It needs no PyTorch."""

from collections.abc import Callable

import onnx_ir as ir

from yolo_deploy.errors import InputError
from yolo_deploy.graph.builder import GraphBuilder, port
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT, NETWORK_PREFIX

DATA_DEPENDENT = {"NonMaxSuppression", "NonZero", "Loop", "If", "Scan"}
ACTIVATIONS = {"Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"}
ONE_IMAGE = f"{NETWORK_PREFIX}one-image"  # the scope of the nodes that hold a batch to one image


def network_graph(
    graph: ir.Graph, spec: Spec, width: int, layer_name: Callable[[ir.Node], str], one_image: bool
) -> ir.Graph:
    """A copy of an exporter's graph, from `network_input` to `network_output`, `[N, width]`.

    With `one_image`, the graph is for a batch of 1. The copy still has a batch's axis of any size,
    as runtimes and Triton expect, but it fails on several images instead of mixing them.
    """
    # Copying leaves behind the exporter's notes, which hold local paths.
    op = GraphBuilder(ONE_IMAGE if one_image else f"{NETWORK_PREFIX}flatten")
    image = [spec.dialect.input_channels, spec.size.height, spec.size.width]
    first = planes = port(NETWORK_INPUT, "float32", ["N", *image])
    if one_image:
        planes = port("network:image", "float32", [1, *image], op.Reshape(first, [1, *image]))
    op.replace(graph.inputs[0], planes)

    for node in graph:
        check_operator(node)
        copied = op.copy(node)[0].producer()
        assert copied
        copied.name = NETWORK_PREFIX + layer_name(node)
        # ONNX Runtime's profiler calls a fused convolution and activation by their output's name.
        for value in copied.outputs:
            value.name = f"network:{layer_name(node)}"
            if node.op_type in ACTIVATIONS and (source := copied.inputs[0]):
                value.name = f"{source.name}+{node.op_type}"
    for value in graph.initializers.values():
        op.copy_of(value).name = f"network:{value.name}"

    last = op.copy_of(graph.outputs[0])
    sides = list(last.shape or ())
    if len(sides) != 2 or (isinstance(sides[1], int) and sides[1] != width):
        flat = op.Reshape(last, [-1, width])
        last = port("network:flat", "float32", [1 if one_image else "N", width], flat)
    if one_image:  # this changes no value, but gives the output the input's batch axis again
        batch = port("network:batch", "int64", [1], op.Shape(first, end=1))
        last = op.Expand(last, port("network:rows", "int64", [2], op.Concat(batch, [1], axis=0)))
    return op.graph([first], [port(NETWORK_OUTPUT, "float32", ["N", width], last)])


def check_operator(node: ir.Node) -> None:
    """Raise `InputError` for an operator that is not standard, or whose work depends on values."""
    if node.op_type in DATA_DEPENDENT or node.domain:
        raise InputError(
            f"the network uses {node.op_type}, which cannot be replayed as one CUDA graph. "
            "`forward` should return the raw grid, without branching on or selecting from it."
        )


def takes_one_image(graph: ir.Graph) -> bool:
    """Whether this graph holds a network that was copied with `one_image`."""
    return any((node.name or "").startswith(f"{ONE_IMAGE}/") for node in graph)
