"""Images that are DLPack tensors: PyTorch's, CuPy's, or a hardware decoder's frames."""

import ctypes
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolo_deploy.backends import driver
from yolo_deploy.errors import InputError, YoloDeployError
from yolo_deploy.images import read as images
from yolo_deploy.images.views import HostImage, Pixels, extent

CUDA_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged
UINT8 = (1, 8, 1)  # DLPack's type code, bits and lanes
DEFAULT_STREAM = 1  # both DLPack and CUDA give the legacy default stream this number


@dataclass(frozen=True)
class GpuFrame:
    """A uint8 tensor on a GPU. It is ready once the default stream's present work is done."""

    gpu: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    capsule: object  # keeps the memory alive

    def __array__(self, dtype: object = None, copy: object = None) -> Pixels:
        """A copy on the host."""
        if 0 in self.shape:
            return np.empty(self.shape, np.uint8)
        before, size = extent(self.shape, self.strides)
        memory = np.empty(size, np.uint8)
        with driver.using(self.gpu):
            driver.download(memory.ctypes.data, self.address - before, memory.size)
        return np.ndarray(self.shape, np.uint8, memory, before, self.strides)

    def as_rgb(self, color: images.Color) -> "GpuFrame":
        """An RGB view `[H, W, 3]`. Raises `InputError` unless it has the shape of an image."""
        address = self.address
        step = self.strides[2] if images.channels_of(self.shape, "uint8") > 1 else 0
        if color == "bgr":
            address, step = address + 2 * step, -step
        shape, strides = (*self.shape[:2], 3), (*self.strides[:2], step)
        return replace(self, address=address, shape=shape, strides=strides)


def is_tensor(image: object) -> bool:
    """Whether this is a DLPack tensor other than a NumPy array."""
    return hasattr(image, "__dlpack__") and not isinstance(image, np.ndarray)


def read_rgb(image: Any, color: images.Color, gpu: int | None) -> HostImage | GpuFrame:
    """Any image as RGB. A tensor that is on this `gpu` stays there.

    Raises:
        InputError: The image cannot be read.
    """
    image = _read(image)
    if isinstance(image, GpuFrame):
        if image.gpu == gpu:
            return image.as_rgb(color)
        image = np.asarray(image)
    read = images.read_image(image)
    return read[..., ::-1] if color == "bgr" and isinstance(read, np.ndarray) else read


def borrow(image: Any) -> Any:
    """Make an image safe to read on another thread, without copying it or waiting for it.

    A tensor waits for the current stream of the thread that reads it, so it is read here.
    """
    with suppress(YoloDeployError):  # a bad one fails later, in its turn
        return _read(image)
    return image


def snapshot(image: Any) -> Any:
    """A copy on the host of any image whose buffer may be reused."""
    image = borrow(image)
    return np.asarray(image) if isinstance(image, GpuFrame) else images.snapshot(image)


def _read(image: Any) -> Any:
    if not is_tensor(image):
        return image
    refusals = BufferError, RuntimeError, TypeError, ValueError  # libraries differ in their choice
    with InputError.explaining("cannot read the tensor as a uint8 image", *refusals):
        device_type, gpu = image.__dlpack_device__()
        if device_type not in CUDA_DEVICE_TYPES:
            return np.from_dlpack(image)
        with driver.using(gpu):  # PyTorch exports only from its current GPU
            return _unpack(image.__dlpack__(stream=DEFAULT_STREAM), gpu)


class _DLTensor(ctypes.Structure):
    """The start of what a capsule points to, as in dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _unpack(capsule: object, gpu: int) -> GpuFrame:
    """The capsule is not marked as used, so it frees the tensor when it is dropped."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if (tensor.code, tensor.bits, tensor.lanes) != UINT8:
        raise InputError("an image tensor must be uint8 in 0..255, and this one is not")
    shape = tuple(tensor.shape[: tensor.ndim])
    packed = tuple(math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim))
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed
    return GpuFrame(gpu, (tensor.data or 0) + tensor.byte_offset, shape, strides, capsule)
