"""INT8 through ONNX Runtime's quantizer, in the Q/DQ form that the target runs fast."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from yolo_deploy.errors import YoloDeployError, explained
from yolo_deploy.export import onnx_graph
from yolo_deploy.export.quiet import quiet
from yolo_deploy.extras import require
from yolo_deploy.resize import Pixels
from yolo_deploy.tensors import IMAGES, NETWORK_PREFIX, THRESHOLDS

log = logging.getLogger(__name__)

WEIGHTED = ["Conv", "Gemm", "MatMul"]


def to_int8(
    model: onnx.ModelProto, keep: set[str], images: Iterable[Pixels], work: Path, *, tensorrt: bool
) -> onnx.ModelProto:
    quantization = require("onnxruntime.quantization")
    layers = onnx_graph.layers(model)
    weighted = [name for name, node in layers.items() if node.op_type in WEIGHTED]
    # The first layer sees raw pixels and the last writes coordinates. Rounding either costs the
    # most accuracy, and they take little of the time.
    names = list(layers)
    inner = names[names.index(weighted[0]) + 1 : names.index(weighted[-1])] if weighted else []
    chosen = [name for name in inner if name not in keep]
    if not set(chosen) & set(weighted):
        raise YoloDeployError(
            "no layer is left to quantise, since the first and last stay in float"
        )
    log.info("Left in float: %s", ", ".join(name for name in weighted if name not in chosen))

    ports = [port.name for port in model.graph.input]
    feeds = ({IMAGES: image[None], THRESHOLDS: np.ones((1, 2), np.float32)} for image in images)
    batches = ({port: feed[port] for port in ports} for feed in feeds)
    # TensorRT takes only symmetric INT8 on the inputs of weighted layers, with float biases.
    # ONNX Runtime is fast only with uint8 activations on both sides of them.
    form = (
        {
            "op_types_to_quantize": WEIGHTED,
            "activation_type": quantization.QuantType.QInt8,
            "extra_options": {
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": WEIGHTED,
            },
        }
        if tensorrt
        else {"activation_type": quantization.QuantType.QUInt8}
    )
    source, target = work / "float.onnx", work / "int8.onnx"
    onnx_graph.save(model, source)
    with quiet(), explained("quantisation failed", Exception):
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            per_channel=True,
            nodes_to_quantize=[NETWORK_PREFIX + name for name in chosen],
            use_external_data_format=True,
            calibration_providers=["CPUExecutionProvider"],
            **form,
        )
    return onnx_graph.load(target)
