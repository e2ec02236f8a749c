"""YOLOv1 from a PyTorch checkpoint to ONNX and TensorRT, behind one Runner."""

from yolo_deploy import export
from yolo_deploy.detections import Detections
from yolo_deploy.errors import YoloDeployError
from yolo_deploy.extras import silence_telemetry
from yolo_deploy.metadata import VERSION as __version__
from yolo_deploy.options import BUNDLED
from yolo_deploy.runtimes.loading import load
from yolo_deploy.runtimes.runner import Runner

__all__ = ["BUNDLED", "Detections", "Runner", "YoloDeployError", "__version__", "export", "load"]

silence_telemetry()
