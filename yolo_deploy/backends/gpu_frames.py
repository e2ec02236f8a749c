"""Images that arrive as DLPack tensors, such as PyTorch's, CuPy's or a hardware decoder's frames.

NumPy reads a tensor on the CPU. cuda.core reads a tensor on a GPU, and is imported only then.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolo_deploy.backends import driver
from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.extras import install_command, require
from yolo_deploy.images.read import Color, HostImage, Pixels, channels_of, extent, read_image
from yolo_deploy.images.read import snapshot as snapshot_host_image

CUDA_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged
DEFAULT_STREAM = 1  # DLPack's number for CUDA's legacy default stream
OLDEST_CUDA_CORE = (1, 2)  # older ones ignore DLPack's byte_offset, and point at the wrong pixels


@dataclass(frozen=True)
class GpuFrame:
    """A uint8 tensor on a GPU. Whoever reads it must first wait for that GPU's default stream."""

    gpu: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object  # keeps the memory alive

    def __array__(self, dtype: object = None, copy: object = None) -> Pixels:
        """Copy the tensor to the host."""
        if 0 in self.shape:
            return np.empty(self.shape, np.uint8)
        origin, size = extent(self.shape, self.strides)
        cuda = driver.open_gpu(self.gpu)
        with cuda.current():
            memory = cuda.copy_to_host(self.address - origin, size)
        return np.ndarray(self.shape, np.uint8, memory, origin, self.strides)

    def as_rgb(self, color: Color) -> "GpuFrame":
        """An RGB view `[H, W, 3]`. Raises `InputError` unless the tensor has an image's shape."""
        address = self.address
        step = self.strides[2] if channels_of(self.shape, "uint8") > 1 else 0
        if color == "bgr":
            address, step = address + 2 * step, -step
        shape, strides = (*self.shape[:2], 3), (*self.strides[:2], step)
        return replace(self, address=address, shape=shape, strides=strides)


def read_rgb(image: Any, color: Color, gpu: int | None) -> HostImage | GpuFrame:
    """Read any image as RGB. A tensor on this `gpu` stays there, and others go to the host.

    Raises:
        InputError: The image cannot be read.
        RuntimeFailure: The image is on a GPU, and cuda.core is missing or CUDA fails.
    """
    image = _view(image)
    if isinstance(image, GpuFrame):
        if image.gpu == gpu:
            return image.as_rgb(color)
        image = np.asarray(image)
    read = read_image(image)
    return read[..., ::-1] if color == "bgr" and isinstance(read, np.ndarray) else read


def borrow(image: Any) -> Any:
    """Make an image safe to read on another thread, without copying it or waiting for it.

    A GPU tensor is ordered after the current stream of the thread that exports it, so the
    caller's thread must be the one to export it.
    """
    with suppress(YoloDeployError):  # the error is raised again when the image is read
        return _view(image)
    return image


def snapshot(image: Any) -> Any:
    """Copy an image to the host, so that the caller may reuse its buffer."""
    image = borrow(image)
    return np.asarray(image) if isinstance(image, GpuFrame) else snapshot_host_image(image)


def is_tensor(image: object) -> bool:
    """Whether an image is a DLPack tensor other than a NumPy array."""
    return hasattr(image, "__dlpack__") and not isinstance(image, np.ndarray)


def _view(image: Any) -> Any:
    """A tensor as an array or a `GpuFrame`, uncopied. Any other image is returned as it is."""
    if not is_tensor(image):
        return image
    refusals = BufferError, RuntimeError, TypeError, ValueError  # each library raises its own kind
    with InputError.explaining("cannot read the tensor as a uint8 image", *refusals):
        device_type, gpu = image.__dlpack_device__()
        if device_type in CUDA_DEVICE_TYPES:
            return _view_on_gpu(image, gpu)
        return np.from_dlpack(image)


def _view_on_gpu(tensor: object, gpu: int) -> GpuFrame:
    version = require("cuda.core", "resize-cu13").__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_CUDA_CORE:
        raise RuntimeFailure(
            f"cuda-core {version} is too old to read a tensor on a GPU; 1.2 or later is needed. "
            f"Run {install_command('resize-cu13')}."
        )
    from cuda.core.utils import StridedMemoryView

    with driver.open_gpu(gpu).current():  # PyTorch exports a tensor only from its current GPU
        view = StridedMemoryView.from_dlpack(tensor, DEFAULT_STREAM)
    if view.dtype != np.uint8:
        raise InputError(f"an image tensor must be uint8 in 0..255, and this one is {view.dtype}")
    shape = view.shape
    # DLPack lets a contiguous tensor leave its strides out.
    strides = view.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return GpuFrame(gpu, view.ptr, shape, strides, view)
