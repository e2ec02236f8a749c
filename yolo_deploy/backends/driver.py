"""NVIDIA's driver, called directly, so that it answers with no package installed."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from yolo_deploy.errors import RuntimeFailure

# cuInit's answers where there is no GPU, or where CUDA_VISIBLE_DEVICES hides them all
STUB_LIBRARY, NO_DEVICE = 34, 100
NOT_INITIALIZED = 3  # and in a child that was forked from a process that had used CUDA
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


class Gpu(NamedTuple):
    """A GPU as the driver describes it."""

    name: str
    architecture: str  # its compute capability, as in "7.5"

    def __str__(self) -> str:
        return f"{self.name} (SM {self.architecture})"


@functools.cache
def open_library() -> Any:
    """The driver's own library, or None where no driver is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def gpu_present() -> bool:
    """Whether there is a GPU. One whose driver is too old or fails to start still counts."""
    library = open_library()
    return library is not None and library.cuInit(0) not in (STUB_LIBRARY, NO_DEVICE)


def require_gpu() -> None:
    """Raise `RuntimeFailure` unless there is a GPU."""
    if not gpu_present():
        raise RuntimeFailure("there is no usable CUDA GPU: none is visible, or it has no driver")


def start() -> None:
    """Raise `RuntimeFailure`, with the cause, unless the driver starts."""
    require_gpu()
    status = open_library().cuInit(0)
    if status == NOT_INITIALIZED:
        raise RuntimeFailure(
            "CUDA cannot start. It never can in a fork of a process that has used it: "
            'start workers with the "spawn" method.'
        )
    if status:
        raise RuntimeFailure(f"NVIDIA's driver cannot start: CUDA error {status}. Try nvidia-smi.")


def gpus() -> list[Gpu]:
    """The GPUs in the order of `cuda:N`. Empty if the driver is missing or fails to start."""
    library = open_library()
    if library is None or library.cuInit(0):
        return []
    return [_describe(index) for index in range(_ask("cuDeviceGetCount"))]


def newest_cuda() -> tuple[int, int] | None:
    """The newest CUDA release that the driver knows, as in (12, 4). None without a driver."""
    library, version = open_library(), ctypes.c_int(0)
    if library is None or library.cuDriverGetVersion(ctypes.pointer(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


@contextmanager
def using(index: int) -> Iterator[None]:
    """Make a GPU this thread's current one, for every CUDA library in the process."""
    device, context = _ask("cuDeviceGet", index), ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.pointer(context))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


def download(target: int, source: int, size: int) -> None:
    """Copy bytes from the current GPU to the host, after the work of its default stream."""
    _call(
        "cuMemcpyDtoH_v2", ctypes.c_void_p(target), ctypes.c_uint64(source), ctypes.c_size_t(size)
    )


def _describe(index: int) -> Gpu:
    device, name = _ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major = _ask("cuDeviceGetAttribute", CAPABILITY_MAJOR, device)
    minor = _ask("cuDeviceGetAttribute", CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), f"{major}.{minor}")


def _ask(function: str, *arguments: int) -> int:
    """The integer that a function writes to its first argument."""
    answer = ctypes.c_int(0)
    _call(function, ctypes.pointer(answer), *arguments)
    return answer.value


def _call(function: str, *arguments: object) -> None:
    if (library := open_library()) is None:
        raise RuntimeFailure("there is no NVIDIA driver here")
    if status := getattr(library, function)(*arguments):
        raise RuntimeFailure(f"NVIDIA's driver failed with CUDA error {status} ({function})")
