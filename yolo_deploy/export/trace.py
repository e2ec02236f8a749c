"""Tracing a network into an ONNX graph, from `network_input` to `network_output`."""

import ast
import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from torch import nn

from yolo_deploy.backends.torch_detector import Flat
from yolo_deploy.errors import InputError
from yolo_deploy.graph.builder import FLOAT, OPSET, GraphBuilder
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT, NETWORK_PREFIX

DATA_DEPENDENT = {"NonMaxSuppression", "NonZero", "Loop", "If", "Scan"}


def trace(network: nn.Module, spec: Spec) -> ir.Graph:
    """The network for any batch size, with its nodes named `network/module.path/Operator`."""
    traced = _export(network, spec)
    shape = traced.inputs[0].shape
    if not shape or not shape.is_dynamic(0):
        raise InputError("the network's `forward` works for only one batch size")

    # Copying leaves behind the exporter's notes, which hold local paths.
    op = GraphBuilder("network")
    for node in traced:
        if node.op_type in DATA_DEPENDENT or node.domain:
            raise InputError(
                f"the network uses {node.op_type}, which cannot be replayed as one CUDA graph. "
                "`forward` should return the raw grid, without branching on or selecting from it."
            )
        node.name = NETWORK_PREFIX + _layer_name(node)
        op.copy(node)
    for value in [*traced.initializers.values(), *(x for node in traced for x in node.outputs)]:
        if value.name != NETWORK_OUTPUT:
            op.copy_of(value).name = f"network:{value.name}"
    return op.graph([op.copy_of(traced.inputs[0])], [op.copy_of(traced.outputs[0])])


def _export(network: nn.Module, spec: Spec) -> ir.Graph:
    example = torch.zeros(2, spec.dialect.input_channels, spec.size.height, spec.size.width)
    try:
        with quiet():
            program = torch.onnx.export(
                Flat(network).eval(),
                (example,),
                input_names=[NETWORK_INPUT],
                output_names=[NETWORK_OUTPUT],
                dynamic_shapes=[{0: torch.export.Dim("N")}],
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
    path = re.sub(r"^(module(\.|$))+", "", path)  # our wrappers around the network
    return f"{path}/{node.op_type}" if path else node.op_type
