"""The one step that a runtime implements: arrays in, arrays out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.backends.dlpack import GpuFrame
from yolo_deploy.errors import InputError
from yolo_deploy.images.views import Pixels
from yolo_deploy.spec.metadata import Metadata, check_count
from yolo_deploy.spec.tensors import IMAGES, THRESHOLDS, Outputs

Frame = Pixels | GpuFrame  # RGB `[H, W, 3]`, at the graph's input size unless `Backend.resizes`
Thresholds = NDArray[np.float32]  # `[N, 2]`: each image's conf and iou


@dataclass(frozen=True)
class Settings:
    """How a backend is asked to run."""

    device: str
    precision: str
    threads: int | None = None
    concurrency: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.device, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise InputError(f"device must be cpu, cuda or cuda:N, not {self.device!r}")
        check_count("concurrency", self.concurrency)
        if self.threads is not None:
            check_count("threads", self.threads)

    @property
    def gpu(self) -> int | None:
        """The index of the GPU, or None on the CPU."""
        return None if self.device == "cpu" else int(self.device.partition(":")[2] or 0)


class Backend(ABC):
    """One model, open in one runtime. Its class answers the backend table's questions."""

    runtime: str
    resizes = False  # whether it takes images of any size and strides, also on its own GPU

    def __init__(self, model: Any, metadata: Metadata, settings: Settings) -> None:
        """`model` is an artifact's path, or a checkpoint's network."""
        self.metadata, self.settings = metadata, settings

    @classmethod
    def precisions(cls, stored: str) -> tuple[str, ...]:
        """What a model of this stored precision can run in on this machine. `stored` leads."""
        return (stored,)

    @classmethod  # noqa: B027
    def check_installed(cls) -> None:
        """Raise `RuntimeFailure` if the installed package was built without this device."""

    @classmethod
    @abstractmethod
    def probe(cls, package: str) -> str:
        """Start the runtime on its device and return its version, or raise `RuntimeFailure`."""

    @abstractmethod
    def run(self, images: Sequence[Frame], thresholds: Thresholds, slot: int) -> Outputs:
        """Run 1 to `max_batch` checked images. The caller owns the result.

        `slot` is below `settings.concurrency`, and no two calls use one slot at the same time.
        """

    def device_seconds(
        self, images: Sequence[Frame], thresholds: Thresholds, slot: int
    ) -> float | None:
        """`run`, and return the GPU's time from the upload's end to the download's, or None."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector cannot."""

    def feed(self, images: Sequence[Frame], thresholds: Thresholds) -> dict[str, NDArray[Any]]:
        """The graph's inputs by name. A lone contiguous image is not copied."""
        lone = len(images) == 1
        batch = np.ascontiguousarray(images[0])[None] if lone else np.array(images, order="C")
        fixed = self.metadata.fixed_thresholds
        return {IMAGES: batch} if fixed else {IMAGES: batch, THRESHOLDS: thresholds}
