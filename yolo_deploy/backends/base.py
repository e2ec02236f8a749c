"""The one step that a runtime implements: arrays in, arrays out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.backends.gpu_frames import GpuFrame
from yolo_deploy.errors import UsageError
from yolo_deploy.images.read import Pixels
from yolo_deploy.spec.metadata import Metadata, check_count
from yolo_deploy.spec.tensors import IMAGES, THRESHOLDS, Outputs
from yolo_deploy.spec.tolerances import LIMITS

# RGB `[H, W, 3]`. It has the graph's input size, unless `Backend.resizes` is set.
InputImage = Pixels | GpuFrame
Thresholds = NDArray[np.float32]  # `[N, 2]`: each image's conf and iou
LayerSeconds = dict[str, float]  # of one run, in running order, under the runtime's own names


@dataclass(frozen=True)
class RunOptions:
    """How to run a model. Each field is the argument of `yolo_deploy.load` of the same name.

    None leaves a choice open. A backend gets options whose runtime, device and precision are set.
    """

    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    concurrency: int = 1
    runtime: str | None = None

    def __post_init__(self) -> None:
        is_device = isinstance(self.device, str) and re.fullmatch(r"cpu|cuda(:\d+)?", self.device)
        if self.device is not None and not is_device:
            raise UsageError(f"device must be cpu, cuda or cuda:N, not {self.device!r}")
        if self.precision not in (None, *LIMITS):
            known = ", ".join(LIMITS)
            raise UsageError(f"precision must be one of {known}, not {self.precision!r}")
        check_count("concurrency", self.concurrency)
        if self.threads is not None:
            check_count("threads", self.threads)

    @property
    def gpu(self) -> int | None:
        """The index of the GPU, or None on the CPU."""
        kind, _, index = (self.device or "cpu").partition(":")
        return None if kind == "cpu" else int(index or 0)


class Backend(ABC):
    """One model, open in one runtime. The class methods say what the runtime can do here."""

    runtime: str
    resizes = False  # whether it takes images of any size and strides, also on its own GPU

    def __init__(self, model: Any, metadata: Metadata, settings: RunOptions) -> None:
        """`model` is an artifact's path, or a checkpoint's network."""
        self.metadata, self.settings = metadata, settings

    @classmethod
    def precisions(cls, stored: str) -> tuple[str, ...]:
        """The precisions that a model can run in on this machine. The stored one comes first."""
        return (stored,)

    @classmethod  # noqa: B027
    def check_installed(cls) -> None:
        """Raise `RuntimeFailure` if the installed package was built without this device."""

    @classmethod
    @abstractmethod
    def probe(cls, package: str) -> str:
        """Start the runtime on its device and return its version, or raise `RuntimeFailure`."""

    @abstractmethod
    def run(self, images: Sequence[InputImage], thresholds: Thresholds, slot: int) -> Outputs:
        """Run 1 to `max_batch` checked images. The caller owns the result.

        `slot` is below `settings.concurrency`, and no two calls use one slot at the same time.
        """

    def device_seconds(
        self, images: Sequence[InputImage], thresholds: Thresholds, slot: int
    ) -> float | None:
        """Run a batch, and return the GPU's time from the upload's end to the download's end.

        A backend on the CPU returns None.
        """
        return None

    @abstractmethod
    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        """Run a batch of the graph's input size several times, under the runtime's own profiler.

        A runtime that keeps only the mean of its runs gives one report.
        """

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector cannot."""

    def feed(self, images: Sequence[InputImage], thresholds: Thresholds) -> dict[str, NDArray[Any]]:
        """The graph's inputs by name. A lone contiguous image is not copied."""
        lone = len(images) == 1
        batch = np.ascontiguousarray(images[0])[None] if lone else np.array(images, order="C")
        fixed = self.metadata.fixed_thresholds
        return {IMAGES: batch} if fixed else {IMAGES: batch, THRESHOLDS: thresholds}
