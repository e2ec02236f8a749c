"""Loading the resize kernel for one model, and launching it on frames of any size."""

import ctypes
import functools
import math
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from yolo_deploy.backends import driver
from yolo_deploy.backends.cuda import Cuda
from yolo_deploy.extras import require
from yolo_deploy.images.filters import goes_down_first, integer_taps
from yolo_deploy.images.letterbox import place
from yolo_deploy.images.views import Pixels
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Size

THREADS_PER_BLOCK = 256


class Plan(NamedTuple):
    """What the kernel needs for images of one size."""

    taps: Pixels  # the bytes of its table
    arguments: tuple[int, ...]  # its last ones, from `frame_width` on


@functools.lru_cache(maxsize=64)
def plan(image: Size, frame: Size, dialect: Dialect) -> Plan:
    """How the kernel makes the pixels that `framing.to_frame` makes."""
    from yolo_deploy.backends.resize_kernel import FILTERS

    size, left, top, _, _ = place(image, frame, dialect)
    across = integer_taps(image.width, size.width, dialect.resize)
    down = integer_taps(image.height, size.height, dialect.resize)
    table = np.concatenate([np.transpose(taps).ravel() for taps in (across, down)], dtype=np.int32)
    padding = int.from_bytes(dialect.pad_value, "little")
    down_first = int(goes_down_first(image, size, dialect.resize))
    method = FILTERS.index(dialect.resize), len(across.weight), len(down.weight), down_first
    return Plan(table.view(np.uint8), (*frame, left, top, *size, padding, *method))


class GpuResize:
    """The kernel, loaded on the current GPU. `cleanup` unloads it."""

    def __init__(self, cuda: Cuda, metadata: Metadata, cleanup: ExitStack) -> None:
        require("numba_cuda")
        from yolo_deploy.backends.resize_kernel import machine_code

        self.cuda, self.frame, self.dialect = cuda, metadata.input_size, metadata.spec.dialect
        cubin, name = machine_code(driver.gpus()[cuda.index].architecture)
        module = cuda.call(cuda.driver.cuModuleLoadData, cubin)
        cleanup.callback(cuda.driver.cuModuleUnload, module)
        self._kernel = cuda.call(cuda.driver.cuModuleGetFunction, module, name)
        blocks = math.ceil(3 * math.prod(self.frame) / THREADS_PER_BLOCK)
        self._dimensions = blocks, 1, 1, THREADS_PER_BLOCK, 1, 1

    def launch(self, stream: int, *arguments: int) -> None:
        """Enqueue the kernel. Each of its arguments, addresses included, takes 64 bits."""
        parameters = arguments, (ctypes.c_int64,) * len(arguments)
        launch = self.cuda.driver.cuLaunchKernel
        self.cuda.call(launch, self._kernel, *self._dimensions, 0, stream, parameters, 0)
