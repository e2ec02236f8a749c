"""The names, types and shapes of the graph's tensors."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.spec.metadata import Metadata

IMAGES = "images"
THRESHOLDS = "thresholds"
NETWORK_OUTPUT = "network_output"
OUTPUTS = (
    "num_detections", "detection_boxes", "detection_scores", "detection_classes", NETWORK_OUTPUT,
)  # fmt: skip

# Inside the graph
RESIZED = "resized"
NETWORK_INPUT = "network_input"
NETWORK_PREFIX = "network/"


class Outputs(NamedTuple):
    """The graph's outputs for a batch, in the order of `OUTPUTS`."""

    counts: NDArray[np.int32]
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    classes: NDArray[np.int32]
    network_output: NDArray[np.float32]


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # of one image, without the batch axis


def input_types(metadata: Metadata) -> dict[str, TensorType]:
    width, height = metadata.input_size
    types = {IMAGES: TensorType("uint8", (height, width, 3))}
    if not metadata.fixed_thresholds:
        types[THRESHOLDS] = TensorType("float32", (2,))
    return types


def output_types(metadata: Metadata) -> dict[str, TensorType]:
    rows = metadata.rows
    types = [
        TensorType("int32", (1,)),
        TensorType("float32", (rows, 4)),
        TensorType("float32", (rows,)),
        TensorType("int32", (rows,)),
        TensorType("float32", (metadata.spec.output_width,)),
    ]
    return dict(zip(OUTPUTS, types, strict=True))


def without_wrappers(path: str) -> str:
    """A submodule's path as the user's network has it, for a layer's name."""
    return re.sub(r"^(module(\.|$))+", "", path)
