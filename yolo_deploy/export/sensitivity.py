"""Finding the layers that INT8 hurts, by rounding one layer's weights at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from yolo_deploy.export import onnx_graph
from yolo_deploy.resize import Pixels
from yolo_deploy.runtimes.onnx_runtime import open_session
from yolo_deploy.tensors import NETWORK_OUTPUT

OUTLIER = 6  # times the median layer's squared error
MOST = 0.25  # of the layers, so that the model stays fast


def sensitive_layers(
    model: onnx.ModelProto, names: Sequence[str], images: Sequence[Pixels], work: Path
) -> set[str]:
    """The few of these weighted layers whose rounding moves the output by far the most."""
    graph, layers = model.graph, onnx_graph.layers(model)
    stored = {weight.name: weight for weight in graph.initializer}
    weights = {name: stored[key] for name in names if (key := layers[name].input[1]) in stored}
    feed = onnx_graph.feed(model, images)

    # A weight that is also listed as an input can be replaced for one run.
    for weight in {weight.name: weight for weight in weights.values()}.values():
        graph.input.append(
            helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
    onnx_graph.save(model, probe := work / "probe.onnx")
    del graph.input[len(feed) :]
    session = open_session(probe)
    probe.unlink()

    (exact,), errors = session.run([NETWORK_OUTPUT], feed), {}
    for name, weight in weights.items():
        rounded = _rounded(layers[name], numpy_helper.to_array(weight))
        (output,) = session.run([NETWORK_OUTPUT], feed | {weight.name: rounded})
        errors[name] = float(np.mean((output - exact) ** 2))
    worst = sorted(errors, key=lambda name: -errors[name])[: int(MOST * len(errors))]
    return {name for name in worst if errors[name] > OUTLIER * np.median(list(errors.values()))}


def _rounded(node: onnx.NodeProto, weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """Symmetric INT8 with a scale for each output channel, as the quantizer will make it."""
    outputs_first = node.op_type == "Conv" or any(
        a.name == "transB" and a.i for a in node.attribute
    )
    axes = range(1, weight.ndim) if outputs_first else range(weight.ndim - 1)
    step = np.maximum(np.abs(weight).max(axis=tuple(axes), keepdims=True), 1e-30) / 127
    return np.asarray(np.round(weight / step) * step, np.float32)
