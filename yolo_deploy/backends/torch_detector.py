"""The whole detector as one module: uint8 pixels in, final detections out."""

import torch
from torch import Tensor, nn

from yolo_deploy.backends.interpreter import Interpreter
from yolo_deploy.graph.detector import back, front
from yolo_deploy.spec.metadata import Metadata


class Flat(nn.Module):
    """Runs a network at its own precision, between FP32 tensors, and flattens its output."""

    def __init__(self, module: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype
        self.memory_format = torch.contiguous_format

    def forward(self, planes: Tensor) -> Tensor:
        """FP32 `[N, C, H, W]` to FP32 `[N, width]`."""
        planes = planes.to(self.dtype).contiguous(memory_format=self.memory_format)
        output: Tensor = self.module(planes)
        return output.flatten(1).float()


class Detector(nn.Module):
    """A network between the same stages that an exported graph has."""

    def __init__(
        self, network: nn.Module, metadata: Metadata, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.front = Interpreter(front(metadata))
        self.network = Flat(network, dtype)
        self.back = Interpreter(back(metadata))
        self.eval()

    def forward(self, images: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
        """uint8 `[N, H, W, 3]` and `[N, 2]` thresholds to the graph's five outputs."""
        output = self.network(*self.front(images))
        return *self.back(output, thresholds), output
