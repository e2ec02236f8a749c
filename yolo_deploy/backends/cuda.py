"""CUDA's runtime API over cuda-bindings: checked calls, and buffers that are allocated once."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.backends import driver
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.spec.tensors import TensorType

ALIGNMENT = 256  # of every address that TensorRT is given

Types = Mapping[str, TensorType]

capture_lock = threading.Lock()  # CUDA graphs are captured one at a time


def aligned(size: int) -> int:
    """The next multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Cuda:
    """The runtime API on one GPU, with each status checked."""

    def __init__(self, index: int) -> None:
        self.api, self.index = require("cuda.bindings.runtime"), index
        self.driver = require("cuda.bindings.driver")
        self.thread_local = self.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        driver.start()
        with RuntimeFailure.explaining("cannot load CUDA", RuntimeError):
            count = self.call(self.api.cudaGetDeviceCount)
        if index >= count:
            raise RuntimeFailure(f"cuda:{index} is not available: there are {count} GPUs")

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
        """Return what a function of `api` or `driver` returns, or raise `RuntimeFailure`."""
        status, *values = function(*arguments)
        if int(status):
            of_api = isinstance(status, self.api.cudaError_t)
            describe = self.api.cudaGetErrorString if of_api else self.driver.cuGetErrorString
            raise RuntimeFailure(f"{describe(status)[1].decode()} ({function.__name__})")
        return values[0] if values else None

    def allocate(self, size: int, cleanup: ExitStack) -> int:
        """The address of new memory on the GPU, which `cleanup` frees."""
        address: int = self.call(self.api.cudaMalloc, max(size, ALIGNMENT))
        cleanup.callback(self.api.cudaFree, address)
        return address

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use this GPU. Both settings belong to the thread, and the application gets them back."""
        previous = self.call(self.api.cudaGetDevice)
        had_context = int(self.driver.cuCtxGetCurrent()[1] or 0)
        # By default, a graph that ONNX Runtime is capturing on another thread fails our calls.
        mode = self.call(self.api.cudaThreadExchangeStreamCaptureMode, self.thread_local)
        try:
            self.call(self.api.cudaSetDevice, self.index)
            yield
        finally:
            self.api.cudaThreadExchangeStreamCaptureMode(mode)
            if previous != self.index and had_context:
                self.call(self.api.cudaSetDevice, previous)
            elif previous != self.index:  # going to GPU 0 would take memory there
                self.driver.cuCtxSetCurrent(0)


class Buffer:
    """Pinned memory on the host, and its twin on the GPU. `cleanup` frees both."""

    def __init__(self, cuda: Cuda, size: int, cleanup: ExitStack) -> None:
        self.host: int = cuda.call(cuda.api.cudaMallocHost, size)
        cleanup.callback(cuda.api.cudaFreeHost, self.host)
        self.device = cuda.allocate(size, cleanup)
        self.memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.host))


class Block(Buffer):
    """Tensors side by side in a buffer, with room for `max_batch` images.

    If `packed`, a smaller batch's tensors lie together at the start, for one short copy.
    """

    def __init__(
        self, cuda: Cuda, types: Types, max_batch: int, cleanup: ExitStack, packed: bool
    ) -> None:
        self.types, self.max_batch, self.packed = types, max_batch, packed
        super().__init__(cuda, self.layout(max_batch)[1], cleanup)

    def layout(self, batch: int) -> tuple[dict[str, int], int]:
        """Each tensor's offset, and the size of them all."""
        offsets, end, room = {}, 0, batch if self.packed else self.max_batch
        for name, (dtype, shape) in self.types.items():
            offsets[name] = end
            end += aligned(room * math.prod(shape) * np.dtype(dtype).itemsize)
        return offsets, end

    def arrays(self, batch: int) -> dict[str, NDArray[Any]]:
        """Each tensor of a batch, as a view of the pinned buffer."""
        offsets, _ = self.layout(batch)
        return {
            name: np.ndarray((batch, *shape), dtype, self.memory, offsets[name])
            for name, (dtype, shape) in self.types.items()
        }

    def addresses(self, batch: int) -> dict[str, int]:
        """Where each tensor of a batch lies on the GPU."""
        offsets, _ = self.layout(batch)
        return {name: self.device + offset for name, offset in offsets.items()}
