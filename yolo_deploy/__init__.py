"""YOLOv1 from a PyTorch checkpoint to ONNX and TensorRT, behind one Runner."""

import importlib
from typing import TYPE_CHECKING

from yolo_deploy.errors import YoloDeployError
from yolo_deploy.extras import silence_telemetry

__version__ = "0.1.0"
__all__ = ["BUNDLED", "Detections", "Runner", "YoloDeployError", "__version__", "export", "load"]

silence_telemetry()

if TYPE_CHECKING:
    from yolo_deploy import export
    from yolo_deploy.detections import Detections
    from yolo_deploy.options import BUNDLED
    from yolo_deploy.runtimes.loading import load
    from yolo_deploy.runtimes.runner import Runner
else:
    _HOMES = {
        "BUNDLED": "options",
        "Detections": "detections",
        "Runner": "runtimes.runner",
        "load": "runtimes.loading",
    }

    def __getattr__(name: str) -> object:
        """Import on first use, so that `yolo-deploy --help` does not wait for NumPy."""
        if name == "export":
            return importlib.import_module("yolo_deploy.export")
        if name in _HOMES:
            return getattr(importlib.import_module(f"yolo_deploy.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'yolo_deploy' has no attribute {name!r}")
