"""Whether this machine has an NVIDIA driver and GPUs, and opening one of the GPUs.

The questions go to the driver through ctypes, because they need answers where no CUDA package is
installed: that is how a user with a GPU is told what to install. Work on a GPU is in `cuda_api`.
"""

import ctypes
import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import require

if TYPE_CHECKING:
    from yolo_deploy.backends.cuda_api import Cuda

# cuInit returns these where there is no GPU, or where CUDA_VISIBLE_DEVICES hides them all.
STUB_LIBRARY, NO_DEVICE = 34, 100
NOT_INITIALIZED = 3  # cuInit returns this in a fork of a process that has used CUDA
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # members of CUdevice_attribute


class Gpu(NamedTuple):
    """A GPU as the driver describes it."""

    name: str
    architecture: str  # its compute capability, as in "7.5"

    def __str__(self) -> str:
        return f"{self.name} (SM {self.architecture})"


def open_gpu(index: int) -> "Cuda":
    """The GPU `cuda:index`, ready for work.

    Raises:
        RuntimeFailure: cuda-bindings is missing, the driver fails, or there is no such GPU.
    """
    require("cuda.bindings.runtime")
    from yolo_deploy.backends.cuda_api import Cuda

    start()
    return Cuda(index)


def start() -> None:
    """Start the driver, or raise `RuntimeFailure` with the cause."""
    require_gpu()
    status = open_library().cuInit(0)
    if status == NOT_INITIALIZED:
        raise RuntimeFailure(
            "CUDA cannot start, as happens in a fork of a process that has used CUDA: "
            'start workers with the "spawn" method.'
        )
    if status:
        raise RuntimeFailure(f"NVIDIA's driver cannot start: CUDA error {status}. Try nvidia-smi.")


def require_gpu() -> None:
    """Raise `RuntimeFailure` unless there is a GPU."""
    if not gpu_present():
        raise RuntimeFailure("there is no usable CUDA GPU: none is visible, or it has no driver")


def gpu_present() -> bool:
    """Whether there is a GPU, even if its driver is too old or fails to start."""
    library = open_library()
    return library is not None and library.cuInit(0) not in (STUB_LIBRARY, NO_DEVICE)


def gpus() -> list[Gpu]:
    """The GPUs in the order of `cuda:N`. Empty if the driver is missing or fails to start."""
    library = open_library()
    if library is None or library.cuInit(0):
        return []
    return [_describe(index) for index in range(_query("cuDeviceGetCount"))]


def newest_cuda() -> tuple[int, int] | None:
    """The newest CUDA release that the driver supports, as in (12, 4). None without a driver."""
    library, version = open_library(), ctypes.c_int(0)
    if library is None or library.cuDriverGetVersion(ctypes.pointer(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def open_library() -> Any:
    """The driver's shared library, or None where no driver is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _describe(index: int) -> Gpu:
    device, name = _query("cuDeviceGet", index), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major = _query("cuDeviceGetAttribute", CAPABILITY_MAJOR, device)
    minor = _query("cuDeviceGetAttribute", CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), f"{major}.{minor}")


def _query(function: str, *arguments: int) -> int:
    """Call a function that writes an integer to its first argument, and return that integer."""
    answer = ctypes.c_int(0)
    _call(function, ctypes.pointer(answer), *arguments)
    return answer.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(open_library(), function)(*arguments):
        raise RuntimeFailure(f"NVIDIA's driver failed with CUDA error {status} ({function})")
