"""PyTorch on the CPU in FP32, and the devices and settings that it shares with the GPU."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from yolo_deploy import fork
from yolo_deploy.backends import driver, torch_profile
from yolo_deploy.backends.base import Backend, InputImage, LayerSeconds, RunOptions, Thresholds
from yolo_deploy.backends.torch_detector import Detector
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.images.read import Pixels
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.tensors import IMAGES, Outputs

_lock = fork.lock_per_process()  # PyTorch's settings are global, and a module may keep state


class TorchBackend(Backend):
    """Eager FP32 with the user's module unchanged, one call at a time."""

    runtime = "torch"

    def __init__(self, network: nn.Module, metadata: Metadata, settings: RunOptions) -> None:
        super().__init__(network, metadata, settings)
        if settings.threads or torch.get_num_threads() > usable_cores():
            torch.set_num_threads(settings.threads or usable_cores())
        self.detector = Detector(network, metadata).cpu()

    @classmethod
    def probe(cls, package: str) -> str:
        return str(torch.__version__)

    def run(self, images: Sequence[InputImage], thresholds: Thresholds, slot: int) -> Outputs:
        arrays = self.feed(images, thresholds)[IMAGES], thresholds
        with (
            RuntimeFailure.explaining("PyTorch failed", RuntimeError),
            full_precision(),
            torch.inference_mode(),
        ):
            outputs = self.detector(*(torch.tensor(array, device="cpu") for array in arrays))
            return Outputs(*(output.numpy() for output in outputs))

    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        arrays = self.feed(images, thresholds)[IMAGES], thresholds
        with RuntimeFailure.explaining("PyTorch failed", RuntimeError), full_precision():
            inputs = [torch.tensor(array, device="cpu") for array in arrays]
            return torch_profile.layer_seconds(self.detector, inputs, runs)


def best_device() -> str:
    """`cuda` if PyTorch can use a GPU, and else `cpu`."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def torch_device(settings: RunOptions) -> torch.device:
    """The device that the settings name. Raises `RuntimeFailure` if PyTorch cannot use it."""
    if settings.gpu is None:
        return torch.device("cpu")
    driver.start()
    # A PyTorch that was built without CUDA raises AssertionError.
    with RuntimeFailure.explaining("PyTorch cannot start CUDA", RuntimeError, AssertionError):
        torch.cuda.init()
    if settings.gpu >= (count := torch.cuda.device_count()):
        raise RuntimeFailure(f"{settings.device} is not available: PyTorch sees {count} GPUs")
    return torch.device("cuda", settings.gpu)


@contextmanager
def full_precision(benchmark: bool = False) -> Iterator[None]:
    """Infer with FP32 accumulation, no TF32 and no autocast, whatever the application has set.

    With `benchmark`, cuDNN times its algorithms for each new shape. All settings are put back.
    """
    backends: Any = torch.backends
    cudnn, matmul, mkldnn = backends.cudnn, backends.cuda.matmul, backends.mkldnn
    with _lock(), torch.no_grad(), ExitStack() as undo:
        # `allow_tf32` and `cudnn.flags` raise once the application has used `fp32_precision`.
        for operation in (cudnn.conv, matmul, mkldnn.conv, mkldnn.matmul):
            if operation.fp32_precision not in ("ieee", "none"):
                undo.callback(_restore_precision, operation, operation.fp32_precision)
                operation.fp32_precision = "ieee"
        for owner, name, value in (
            (matmul, "allow_fp16_reduced_precision_reduction", False),
            (matmul, "allow_fp16_accumulation", False),
            (cudnn, "benchmark", benchmark),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _restore_precision(operation: Any, value: str) -> None:
    """Put a setting back. If it was inherited from `torch.backends`, it is inherited again."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != value:
        operation.fp32_precision = value
