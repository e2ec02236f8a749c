"""The GPU's resize: one kernel, written in Python, for the rules in docs/reference/resizing.md.

This is the only file that imports numba-cuda.
"""

import functools
import inspect
import math
import re
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.core import Program, ProgramOptions
from numba import cuda, types

from yolo_deploy.backends import driver
from yolo_deploy.backends.cuda_api import Cuda, Stream
from yolo_deploy.images.preprocess import canvas_for, goes_down_first, place
from yolo_deploy.images.read import Pixels
from yolo_deploy.images.taps import FLOAT_BITS, PILLOW_BITS, Taps, filter_for, integer_taps
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Size

THREADS_PER_BLOCK = 256
# The kinds of arithmetic, and the one that each filter uses without `float_resize`
PILLOW, OPENCV, FLOATS = range(3)
ARITHMETIC = {
    "pillow": PILLOW,
    "pillow-bicubic": PILLOW,
    "opencv": OPENCV,
    "opencv-area": FLOATS,
    "darknet": FLOATS,
}
IN_PADDING = -1  # the source index of a tap that lies outside the image; it has every bit set
PILLOW_HALF = 1 << PILLOW_BITS - 1
FLOAT_HALF = 1 << 2 * FLOAT_BITS - 1

Pointer = Any  # the kernel indexes a pointer like an array


class GpuResize:
    """The kernel for one model, loaded on the current GPU. `cleanup` unloads it."""

    def __init__(self, gpu: Cuda, metadata: Metadata, cleanup: ExitStack) -> None:
        self.target_size, self.dialect = metadata.input_size, metadata.spec.dialect
        self.test_sizes = _test_sizes(metadata)
        cubin, name = compile_kernel(driver.gpus()[gpu.index].architecture)
        self._kernel = gpu.load_kernel(cubin, name, cleanup)
        self._blocks = math.ceil(3 * math.prod(self.target_size) / THREADS_PER_BLOCK)

    def parameters(self, image: Size) -> tuple[Pixels, tuple[int, ...]]:
        """The `kernel_parameters` for an image of this size."""
        return kernel_parameters(image, self.target_size, self.dialect)

    def launch(self, stream: Stream, *arguments: int) -> None:
        """Enqueue `resize_kernel` with these arguments. A pointer is given as its address."""
        stream.launch_kernel(self._kernel, self._blocks, THREADS_PER_BLOCK, arguments)


def _test_sizes(metadata: Metadata) -> list[Size]:
    """The image sizes on which a backend compares the kernel with the host's resize."""
    if metadata.source_size:  # the model takes no other size
        return [metadata.source_size]
    # Pillow may order its two passes one way for a wide image, and the other way for a tall one.
    width, height = metadata.input_size
    return [Size(2 * width + 101, height + 37), Size(width + 37, 2 * height + 101)]


@functools.lru_cache(maxsize=64)
def kernel_parameters(
    image: Size, target: Size, dialect: Dialect
) -> tuple[Pixels, tuple[int, ...]]:
    """The bytes of the kernel's `taps`, and its arguments from `target_width` on."""
    canvas = canvas_for(image, target, dialect)
    size, left, top, _, _ = place(image, target, dialect)
    method, in_floats = filter_for(canvas.size, size, dialect.resize), dialect.float_resize
    across = integer_taps(canvas.size.width, size.width, method, in_floats)
    down = integer_taps(canvas.size.height, size.height, method, in_floats)
    both = _in_image(across, canvas.left, image.width), _in_image(down, canvas.top, image.height)
    table = np.concatenate([np.transpose(taps).ravel() for taps in both], dtype=np.int32)
    padding = int.from_bytes(dialect.pad_value, "little")
    arithmetic = FLOATS if in_floats else ARITHMETIC[method]
    down_first = int(goes_down_first(canvas.size, size, method, in_floats))
    passes = arithmetic, len(across.weight), len(down.weight), down_first
    return table.view(np.uint8), (*target, left, top, *size, padding, *passes)


def _in_image(taps: Taps, start: int, length: int) -> Taps:
    """Taps on a padded image as taps on the image itself, so that no padded copy is needed."""
    index = taps.source - start
    return Taps(np.where((index >= 0) & (index < length), index, IN_PADDING), taps.weight)


def resize_kernel(
    target: Pointer,
    taps: Pointer,
    pixels: Pointer,
    origin: int,
    row_step: int,
    pixel_step: int,
    channel_step: int,
    target_width: int,
    target_height: int,
    left: int,
    top: int,
    width: int,
    height: int,
    padding: int,
    arithmetic: int,
    taps_across: int,
    taps_down: int,
    down_first: int,
) -> None:
    """Fill a contiguous RGB `target` from an image of any strides. Each thread writes one byte.

    The image's first red byte is `pixels[origin]`. It is resized to `width` by `height`, placed
    at `left` and `top`, and surrounded by the colour `padding`, whose lowest byte is red. `taps`
    holds pairs of a source index and a weight: `taps_across` pairs for each column of the result,
    and then `taps_down` pairs for each row. A tap that is `IN_PADDING` reads that colour.
    """
    for byte in range(cuda.grid(1), 3 * target_width * target_height, cuda.gridsize(1)):
        channel = byte % 3
        x = byte // 3 % target_width - left
        y = byte // 3 // target_width - top
        pad = (padding >> 8 * channel) & 255
        if not (0 <= x < width and 0 <= y < height):
            target[byte] = pad
            continue

        across = x * taps_across, taps_across, pixel_step
        down = width * taps_across + y * taps_down, taps_down, row_step
        inner_start, inner_count, inner_step = down if down_first else across
        outer_start, outer_count, outer_step = across if down_first else down

        total = 0
        for outer in range(outer_start, outer_start + outer_count):
            line = taps[2 * outer]
            start = origin + channel * channel_step + line * outer_step
            value = 0
            for inner in range(inner_start, inner_start + inner_count):
                index = taps[2 * inner]
                pixel = pad if (line | index) == IN_PADDING else pixels[start + index * inner_step]
                value += pixel * taps[2 * inner + 1]
            weight = taps[2 * outer + 1]
            if arithmetic == PILLOW:
                total += min(max((value + PILLOW_HALF) >> PILLOW_BITS, 0), 255) * weight
            elif arithmetic == OPENCV:
                total += ((value >> 4) * weight) >> 16
            else:  # each product and each sum is rounded to FP32, as on the host
                total += types.int64(types.float32(value * weight))
                total = types.int64(types.float32(total))

        if arithmetic == PILLOW:
            level = (total + PILLOW_HALF) >> PILLOW_BITS
        elif arithmetic == OPENCV:
            level = (total + 2) >> 2
        else:
            raised = types.float32(total) + types.float32(FLOAT_HALF)
            level = types.int64(raised) >> 2 * FLOAT_BITS
        target[byte] = min(max(level, 0), 255)


@functools.cache
def compile_kernel(architecture: str) -> tuple[bytes, bytes]:
    """The kernel's cubin and its name there, for an architecture such as "8.9". It needs no GPU.

    PTX would not do, because a driver refuses PTX from a compiler that is newer than the driver.
    """
    major, minor = map(int, architecture.split("."))
    pointers = [types.CPointer(kind) for kind in (types.uint8, types.int32, types.uint8)]
    numbers = [types.int64] * (len(inspect.signature(resize_kernel).parameters) - len(pointers))
    ptx, _ = cuda.compile_ptx(resize_kernel, types.void(*pointers, *numbers), cc=(major, minor))
    cubin = Program(ptx, "ptx", ProgramOptions(arch=f"sm_{major}{minor}")).compile("cubin")
    (name,) = re.findall(r"\.entry (\w+)", ptx)
    return bytes(cubin.code), name.encode()
