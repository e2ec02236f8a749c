"""Tracing a network into an ONNX graph, from `network_input` to `network_output`."""

import ast
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from torch import nn

from yolo_deploy.backends.torch_detector import Flat
from yolo_deploy.errors import InputError
from yolo_deploy.export.network_graph import network_graph
from yolo_deploy.graph.builder import FLOAT, OPSET
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT, without_wrappers


def trace(
    network: nn.Module, spec: Spec, *, one_image: bool = False, width: int | None = None
) -> ir.Graph:
    """The network, with its nodes named `network/module.path/Operator`.

    It takes a batch of any size, unless it is traced for `one_image`. `width` is the number of
    its output's values, if a decode function has yet to turn them into the spec's.
    """
    traced = _export(network, spec, one_image)
    shape = traced.inputs[0].shape
    if not one_image and not (shape and shape.is_dynamic(0)):
        raise InputError("the network's `forward` works for only one batch size")
    return network_graph(traced, spec, width or spec.output_width, _layer_name, one_image)


def _export(network: nn.Module, spec: Spec, one_image: bool) -> ir.Graph:
    image = spec.dialect.input_channels, spec.size.height, spec.size.width
    example = torch.zeros(1 if one_image else 2, *image, dtype=torch.float32, device="cpu")
    try:
        with quiet():
            program = torch.onnx.export(
                Flat(network).eval(),
                (example,),
                input_names=[NETWORK_INPUT],
                output_names=[NETWORK_OUTPUT],
                dynamic_shapes=None if one_image else [{0: torch.export.Dim("N")}],
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
            assert program
            with _epsilons_kept(program.model.graph):
                program.optimize()
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot export the network: {reason}") from error
    graph: ir.Graph = program.model.graph
    return graph


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter, which logs its own workings and prints whole graphs when it fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)


@contextmanager
def _epsilons_kept(graph: ir.Graph) -> Iterator[None]:
    """Disguise each `Add` of a scalar as a `Sum`, or the optimizer would drop `x + 1e-8`."""
    for node in graph:
        with_scalar = any(x and not x.shape for x in node.inputs)  # or of a shape not yet known
        if node.op_type == "Add" and node.outputs[0].dtype == FLOAT and with_scalar:
            node.op_type = "Sum"
    yield
    for node in graph:
        if node.op_type == "Sum" and len(node.inputs) == 2:
            node.op_type = "Add"


def _layer_name(node: ir.Node) -> str:
    *scopes, _ = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
    # A convolution with a batch norm folded in has the norm's scope, but its own weight.
    inputs = [value.name or "" for value in node.inputs if value and len(value.uses()) == 1]
    owners = [name.removesuffix(".weight") for name in inputs if name.endswith(".weight")]
    path = [*scopes, *owners][-1] if scopes else ""
    path = without_wrappers(path)
    return f"{path}/{node.op_type}" if path else node.op_type
