"""A bare ONNX file, as `torch.onnx.export` writes it: a network with no spec. It needs no PyTorch.

The file itself, in ONNX Runtime, is the reference. What is exported is a copy in our opset, with
its constants folded and, where that gives the same outputs, with a batch of any size.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.backends.onnx_runtime import open_session
from yolo_deploy.errors import InputError, RuntimeFailure, listed, option
from yolo_deploy.export.network_graph import check_operator, network_graph
from yolo_deploy.extras import require
from yolo_deploy.files import scratch_folder
from yolo_deploy.graph.builder import FLOAT, IR_VERSION, OPSET
from yolo_deploy.networks.probed import BATCH_TOLERANCE, Probed
from yolo_deploy.passes.layers import attribute, constant_input, first_input
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.spec.dialects import given_dialect, size_of_file
from yolo_deploy.spec.options import CheckpointOptions, refuse_building_options
from yolo_deploy.spec.spec import Spec

Planes = NDArray[np.float32]

LARGE = 1024  # numbers in a weight. The smaller constants may be shapes.
LOW_PRECISIONS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
RAW_GRID = "Export the module so that it returns only the raw grid, with no decoding or NMS."


@dataclass(frozen=True, kw_only=True)
class BareOnnx(Probed):
    """A file that is known to run, before its output is read as a grid."""

    session: Any  # of the original file
    copy: ir.Graph

    def run(self, planes: Planes) -> Planes:
        """`[N, channels, H, W]` to the original file's flat output, `[N, width]`."""
        return _run_singly(self.session, planes).reshape(len(planes), -1)

    def graph(self, spec: Spec) -> ir.Graph:
        """The network as `trace` gives a module's."""
        return network_graph(
            self.copy, spec, spec.output_width, _layer_name, bool(self.batch_fault)
        )


def open_bare(path: Path, options: CheckpointOptions, default: Spec | None = None) -> BareOnnx:
    """Raises `InputError` unless the file holds an FP32 network from images to one tensor."""
    refuse_building_options(path, options)
    require("onnxruntime")
    with InputError.explaining(f"cannot load {path}", Exception):
        model = ir.load(path, format="protobuf")
    batch, channels, height, width = _input_shape(model.graph, path)
    if known := given_dialect(options, default):
        known = known._replace(names=known.class_names(options.get("names")))
    size = size_of_file(path, width, height, options, known)
    if not size:
        raise InputError(
            f"{path} takes images of any size, so it does not say which it was trained at. "
            f"Give that size with {option('imgsz')}, or in a dialect file."
        )
    channels = channels or (known.dialect.input_channels if known else 3)

    # The images differ in brightness and in contrast, so that mixing them shows.
    images = np.random.default_rng(0).random((2, channels, size.height, size.width), np.float32)
    images[1] = 3 * images[1] - 2.5
    try:
        session = open_session(path)
    except RuntimeFailure as error:
        raise InputError(f"{path}: {error}") from error
    with InputError.explaining(f"{path} fails on a {size} image", Exception):
        outputs = _run_singly(session, images)

    with InputError.explaining(f"cannot convert {path}", Exception):
        ir.external_data.load_to_model(model)
        copy, fault = _converted(model, batch, images, outputs, path)
    for node in copy:
        check_operator(node)
    return BareOnnx(
        name=path.name,
        size=size,
        channels=channels,
        shape=outputs.shape[1:],
        known=known,
        batch_fault=fault,
        no_grid_advice=lambda: f" The network may decode the grid itself. {RAW_GRID}",
        session=session,
        copy=copy,
    )


def _input_shape(graph: ir.Graph, path: Path) -> list[int | None]:
    """N, C, H and W, with None where any will do. Raises `InputError` for an unsuitable graph."""
    operators = {node.op_type for node in ir.traversal.RecursiveGraphIterator(graph)}
    if "NonMaxSuppression" in operators:
        raise InputError(f"{path} has NMS inside. {RAW_GRID}")
    if len(graph.outputs) != 1:
        names = listed([str(each.name) for each in graph.outputs])
        raise InputError(f"{path} has {len(graph.outputs)} outputs ({names}). {RAW_GRID}")
    if any(attribute(node, "training_mode", 0) for node in graph):
        raise InputError(f"{path} was exported in training mode. Call `eval()`, and export again.")

    inputs = [each for each in graph.inputs if not each.is_initializer()]
    types = {each.dtype for each in [*inputs, *graph.outputs, *graph.initializers.values()]}
    if types & LOW_PRECISIONS or any("Quantize" in name or "QLinear" in name for name in operators):
        raise InputError(
            f"{path} is in FP16 or INT8. Export the module in FP32: {option('precision')} then "
            "lowers it, and checks the result."
        )
    shape = [side if isinstance(side, int) else None for x in inputs for side in x.shape or ()]
    floats = all(each.dtype == FLOAT for each in [*inputs, *graph.outputs])
    if not floats or len(inputs) != 1 or len(shape) != 4 or shape[1] not in (1, 3, None):
        takes = listed([f"{each.dtype} {each.shape}" for each in inputs]) or "nothing"
        raise InputError(
            f"{path} takes {takes} and gives {graph.outputs[0].dtype}. The network must take one "
            "FP32 tensor, [N, C, H, W] with 1 or 3 channels, and give FP32."
        )
    return shape


def _run_singly(session: Any, planes: Planes) -> Planes:
    """Each image's output on its own. A batch of a fixed size is filled with copies of it."""
    (port,) = session.get_inputs()
    batch = port.shape[0] if isinstance(port.shape[0], int) else 1
    outputs = []
    for image in planes:
        (output,) = session.run(None, {port.name: image[None].repeat(batch, 0)})
        has_batch_axis = output.shape[:1] == (batch,)
        outputs.append(output[0] if has_batch_axis else np.split(output, batch)[0])
    return np.stack(outputs)


def _layer_name(node: ir.Node) -> str:
    return (node.name or "").strip("/") or node.op_type


# Converting


def _converted(
    model: ir.Model, batch: int | None, images: Planes, outputs: Planes, path: Path
) -> tuple[ir.Graph, str | None]:
    """The graph for any batch, if that gives these outputs. Or else for one image, and why."""
    graph = model.graph
    # Old exporters list the weights as inputs, which keeps them from being constants.
    weights = [each for each in graph.inputs if each.is_initializer()]
    for weight in weights:
        graph.inputs.remove(weight)
    model.ir_version = max(model.ir_version, IR_VERSION)
    _set_input_shape(graph, [batch or "N", *images.shape[1:]])
    if graph.opset_imports[""] != OPSET:
        advice = f"cannot bring {path} to opset {OPSET}. Export it with `opset_version={OPSET}`"
        with InputError.explaining(advice, Exception):
            model = _through_onnx(model, _to_our_opset)

    graph = _with_shapes(_folded(model), [batch or "N", *images.shape[1:]])
    if batch:
        _free_reshapes(graph, batch)
    graph = _with_shapes(graph, ["N", *images.shape[1:]])
    if not any(map(_squeezes_by_size, graph)) and _gives(graph, images, outputs):
        return graph, None
    _set_input_shape(graph, [1, *images.shape[1:]])
    graph = _with_shapes(_folded(ir.Model(graph, ir_version=IR_VERSION)), [1, *images.shape[1:]])
    if not _gives(graph, images[:1], outputs[:1]):
        raise InputError(
            f"{path} does not give the same output once it is converted. Export it in eval mode, "
            f"with `opset_version={OPSET}`, and with a batch of 1 or of any size."
        )
    return graph, f"the network in {path.name} works for only one image at a time"


def _to_our_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.version_converter.convert_version(onnx.inliner.inline_local_functions(proto), OPSET)


def _folded(model: ir.Model) -> ir.Graph:
    """With constants and batch norms folded by ONNX Runtime's basic level, which is portable."""
    ort = require("onnxruntime")
    with scratch_folder() as folder:
        ir.save(model, folder / "in.onnx", external_data="in.data")
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folder / "out.onnx")
        ort.InferenceSession(folder / "in.onnx", options, ["CPUExecutionProvider"])
        return ir.external_data.load_to_model(ir.load(folder / "out.onnx")).graph


def _free_reshapes(graph: ir.Graph, batch: int) -> None:
    """Let each `Reshape` that keeps a first axis of the batch's size keep one of any size."""
    for index, node in enumerate(graph):
        shape = constant_input(node, 1) if node.op_type == "Reshape" else None
        if shape is None or not shape.size or not (before := first_input(node).shape):
            continue
        if shape[0] == batch == before[0]:
            kept = ir.tensor(np.array([0, *shape[1:]], np.int64))  # 0 copies the input's side
            value = ir.Value(name=f"batch_shape_{index}", const_value=kept)
            graph.register_initializer(value)
            node.replace_input_with(1, value)
            node.attributes.pop("allowzero", None)


def _squeezes_by_size(node: ir.Node) -> bool:
    """Whether this may be a `squeeze` that gives a batch of one image fewer axes than others."""
    return node.op_type == "If" or (node.op_type == "Squeeze" and len(node.inputs) == 1)


def _gives(graph: ir.Graph, images: Planes, wanted: Planes) -> bool:
    """Whether the graph gives these outputs, for the first image alone and for all as a batch."""
    limit = BATCH_TOLERANCE * np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max()
    with suppress(Exception):  # ONNX Runtime's errors have no common base class
        session, name = session_of(graph), graph.inputs[0].name
        found = [session.run(None, {name: each})[0].ravel() for each in (images[:1], images)]
        expected = np.concatenate([wanted[0].ravel(), wanted.ravel()])
        return np.allclose(np.concatenate(found), expected, rtol=0, atol=limit, equal_nan=True)
    return False


def _set_input_shape(graph: ir.Graph, shape: list[int | str]) -> None:
    """Set the input's shape, and forget the shapes that followed from the old one."""
    graph.inputs[0].shape = ir.Shape(shape)
    for node in graph:
        for value in node.outputs:
            value.shape = None


def _with_shapes(graph: ir.Graph, shape: list[int | str]) -> ir.Graph:
    """The graph with this input shape, and with the shapes of all its values."""
    _set_input_shape(graph, shape)
    infer = partial(onnx.shape_inference.infer_shapes, data_prop=True)
    return _through_onnx(ir.Model(graph, ir_version=IR_VERSION), infer).graph


def _through_onnx(model: ir.Model, change: Callable[[Any], onnx.ModelProto]) -> ir.Model:
    """Apply a function of `onnx`, without copying the weights to it and back. Uses up `model`."""
    graph = model.graph
    tensors = {name: value.const_value for name, value in graph.initializers.items()}
    large = {name: tensor for name, tensor in tensors.items() if tensor and tensor.size > LARGE}
    for name in large:
        graph.inputs.append(graph.initializers.pop(name))
    changed = ir.from_proto(change(ir.to_proto(model)))
    for value in list(changed.graph.inputs[1:]):
        changed.graph.inputs.remove(value)
        value.const_value = large[str(value.name)]
        changed.graph.register_initializer(value)
    return changed
