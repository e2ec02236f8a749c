"""YOLOv1 from a PyTorch checkpoint to ONNX and TensorRT, behind one Runner."""

import importlib
from typing import TYPE_CHECKING

from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.extras import silence_telemetry

__version__ = "0.2.0"
__all__ = [
    "BUNDLED",
    "Detections",
    "Frame",
    "InputError",
    "Runner",
    "RuntimeFailure",
    "YoloDeployError",
    "__version__",
    "export",
    "find_files",
    "frames",
    "load",
    "read_picture",
]

silence_telemetry()

if TYPE_CHECKING:
    from yolo_deploy import export
    from yolo_deploy.images.detections import Detections
    from yolo_deploy.images.find import find_files
    from yolo_deploy.images.read import read_picture
    from yolo_deploy.runner.loading import load
    from yolo_deploy.runner.runner import Runner
    from yolo_deploy.spec.options import BUNDLED
    from yolo_deploy.video.frame import Frame
    from yolo_deploy.video.open import frames
else:
    _HOMES = {
        "BUNDLED": "spec.options",
        "Detections": "images.detections",
        "find_files": "images.find",
        "Frame": "video.frame",
        "frames": "video.open",
        "read_picture": "images.read",
        "Runner": "runner.runner",
        "load": "runner.loading",
    }

    def __getattr__(name: str) -> object:
        """Import on first use, so that `yolo-deploy --help` does not wait for NumPy."""
        if name == "export":
            return importlib.import_module("yolo_deploy.export")
        if name in _HOMES:
            return getattr(importlib.import_module(f"yolo_deploy.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'yolo_deploy' has no attribute {name!r}")
