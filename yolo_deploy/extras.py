"""Importing optional packages: without their telemetry, and with the install command if absent."""

import importlib
import importlib.metadata
import os
import sys
from contextlib import suppress
from typing import Any

from yolo_deploy.errors import RuntimeFailure

EXTRA_OF = {
    "torch": "export",
    "onnx_ir": "onnx",
    "onnx": "onnx",
    "av": "video",
    "cv2": "opencv",
    "onnxscript": "export",
    "timm": "export",
    "torchvision": "train",
    "onnxruntime": "cpu",
    "onnxruntime.quantization": "cpu",
    "openvino": "openvino",
    "tensorrt": "gpu",
    "tensorrt-rtx": "rtx",
    "cuda.bindings.runtime": "gpu",
    "numba_cuda": "resize-cu13",
    "matplotlib.figure": "plot",
    "jinja2": "plot",
}
DISTRIBUTIONS = (
    "torch", "onnxruntime", "onnxruntime-gpu", "openvino", "tensorrt", "tensorrt-cu12",
    "tensorrt-cu13", "tensorrt-rtx", "cuda-bindings", "numba-cuda", "numpy", "pillow",
    "cykooz-resizer",
)  # fmt: skip


def silence_telemetry() -> None:
    """Stop ONNX Runtime, OpenVINO and the Hub from reporting usage, if not yet imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # OpenVINO falls back to a stub that sends nothing, if it cannot import this package.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def install_command(extra: str) -> str:
    """How to install an extra, for a message."""
    return f'pip install ".[{extra}]" in a checkout of yolo-deploy'


def require(module: str, extra: str | None = None) -> Any:
    """Import an optional module, or raise `RuntimeFailure` with the extra that installs it."""
    try:
        return importlib.import_module(module.replace("-", "_"))
    except (ImportError, OSError) as error:
        command = install_command(extra or EXTRA_OF[module])
        raise RuntimeFailure(f"cannot import {module} ({error}). Run {command}.") from error


def is_broken(package: str) -> bool:
    """Whether a package is installed, but cannot be imported."""
    module = package.replace("-", "_")
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        return not (isinstance(error, ModuleNotFoundError) and error.name == module)
    return False


def versions() -> dict[str, str]:
    """The version of each installed package that bears on results or speed."""
    found = {}
    for name in DISTRIBUTIONS:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
