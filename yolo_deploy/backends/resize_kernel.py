"""The GPU's resize: one kernel, in Python, for the integer rules in docs/formats.md.

This is the only file that imports numba-cuda.
"""

import functools
import inspect
import re
from typing import Any, NamedTuple

from cuda.core import Program, ProgramOptions
from numba import cuda, types

from yolo_deploy.images.filters import DARKNET_BITS, PILLOW_BITS

FILTERS = ("pillow", "opencv", "darknet")
PILLOW, OPENCV, DARKNET = range(len(FILTERS))
PILLOW_HALF = 1 << PILLOW_BITS - 1
DARKNET_HALF = 1 << 2 * DARKNET_BITS - 1

Pointer = Any  # indexed as an array is


def resize(
    frame: Pointer,
    taps: Pointer,
    pixels: Pointer,
    origin: int,
    row_step: int,
    pixel_step: int,
    channel_step: int,
    frame_width: int,
    frame_height: int,
    left: int,
    top: int,
    width: int,
    height: int,
    padding: int,
    method: int,
    taps_across: int,
    taps_down: int,
    down_first: int,
) -> None:
    """Fill a packed RGB `frame` with an image of any strides. Each thread works out one byte.

    The image's first red byte is `pixels[origin]`. It is resized to `width` by `height`, placed
    at `left` and `top`, and surrounded by the colour `padding`, whose lowest byte is red. `taps`
    holds pairs of a source index and a weight: `taps_across` pairs for each column of the result,
    and then `taps_down` pairs for each row.
    """
    for byte in range(cuda.grid(1), 3 * frame_width * frame_height, cuda.gridsize(1)):
        channel = byte % 3
        x = byte // 3 % frame_width - left
        y = byte // 3 // frame_width - top
        if not (0 <= x < width and 0 <= y < height):
            frame[byte] = (padding >> 8 * channel) & 255
            continue

        across = x * taps_across, taps_across, pixel_step
        down = width * taps_across + y * taps_down, taps_down, row_step
        inner_start, inner_count, inner_step = down if down_first else across
        outer_start, outer_count, outer_step = across if down_first else down

        total = 0
        for outer in range(outer_start, outer_start + outer_count):
            line = origin + channel * channel_step + taps[2 * outer] * outer_step
            value = 0
            for inner in range(inner_start, inner_start + inner_count):
                value += pixels[line + taps[2 * inner] * inner_step] * taps[2 * inner + 1]
            weight = taps[2 * outer + 1]
            if method == PILLOW:
                total += min((value + PILLOW_HALF) >> PILLOW_BITS, 255) * weight
            elif method == OPENCV:
                total += ((value >> 4) * weight) >> 16
            else:  # each product and each sum is rounded to FP32, as on the host
                total += types.int64(types.float32(value * weight))

        if method == PILLOW:
            frame[byte] = min((total + PILLOW_HALF) >> PILLOW_BITS, 255)
        elif method == OPENCV:
            frame[byte] = (total + 2) >> 2
        else:
            raised = types.float32(total) + types.float32(DARKNET_HALF)
            frame[byte] = types.int64(raised) >> 2 * DARKNET_BITS


class MachineCode(NamedTuple):
    """The kernel as a CUDA driver loads it."""

    cubin: bytes
    name: bytes


@functools.cache
def machine_code(architecture: str) -> MachineCode:
    """Compile the kernel for an architecture such as "8.9". This needs no GPU.

    It does not stop at PTX, which a driver refuses if the compiler is newer than itself.
    """
    major, minor = map(int, architecture.split("."))
    pointers = [types.CPointer(kind) for kind in (types.uint8, types.int32, types.uint8)]
    numbers = [types.int64] * (len(inspect.signature(resize).parameters) - len(pointers))
    ptx, _ = cuda.compile_ptx(resize, types.void(*pointers, *numbers), cc=(major, minor))
    cubin = Program(ptx, "ptx", ProgramOptions(arch=f"sm_{major}{minor}")).compile("cubin")
    (name,) = re.findall(r"\.entry (\w+)", ptx)
    return MachineCode(bytes(cubin.code), name.encode())
