"""From a module to ONNX, and from ONNX to a TensorRT engine, through the parity gate."""

from yolo_deploy.export.job import to_engine, to_onnx

__all__ = ["to_engine", "to_onnx"]
