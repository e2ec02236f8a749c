"""An image as an RGB view `[H, W, 3]` of its memory, whatever its channels and strides are.

BGR is a view with a negative channel stride, and grey is one with a channel stride of 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image

from yolo_deploy.spec.spec import Size

Pixels = NDArray[np.uint8]

TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Turned(NamedTuple):
    """An RGB picture as its file stores it, with an EXIF orientation from 2 to 8."""

    stored: Image.Image
    orientation: int

    @property
    def sideways(self) -> bool:
        """Whether the stored picture's width is the upright picture's height."""
        return self.orientation >= 5

    def upright(self) -> Image.Image:
        """A copy that is turned as the orientation says."""
        picture = self.stored.transpose(TO_UPRIGHT[self.orientation])
        picture.info = {}  # or it would be turned again
        return picture


class Shaped(Protocol):
    """An array `[H, W, ...]`, on the host or on a GPU."""

    @property
    def shape(self) -> tuple[int, ...]: ...


# An image that has been read, in the form that it costs no copy to reach
HostImage = Pixels | Image.Image | Turned


def size_of(image: HostImage | Shaped) -> Size:
    """The width and height of the upright image."""
    if isinstance(image, Turned):
        return Size(*image.stored.size[:: -1 if image.sideways else 1])
    return Size(*image.size) if isinstance(image, Image.Image) else Size(*image.shape[1::-1])


def pixels_of(image: HostImage) -> Pixels:
    """The upright image as an array. An array is not copied."""
    return np.asarray(image.upright() if isinstance(image, Turned) else image)


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How many bytes of a view lie before its first element, and how many it spans in all."""
    spans = [(side - 1) * step for side, step in zip(shape, strides, strict=True)]
    return -sum(span for span in spans if span < 0), sum(map(abs, spans)) + 1


def is_dense(view: Pixels) -> bool:
    """Whether a view uses at least half of the bytes that it spans, unlike a narrow crop.

    Copying all those bytes in one run is then far quicker than copying the view.
    """
    return view.flags.c_contiguous or 0 < extent(view.shape, view.strides)[1] <= 2 * view.size


def memory_of(view: Pixels) -> tuple[Pixels, int]:
    """All the bytes that a view spans, uncopied, and the index there of its first element."""
    if view.flags.c_contiguous:
        return view.reshape(-1), 0
    origin, size = extent(view.shape, view.strides)
    rising = view[tuple(slice(None, None, -1 if step < 0 else 1) for step in view.strides)]
    return as_strided(rising, (size,), (1,), writeable=False), origin


def with_fourth_channel(view: Pixels) -> Pixels | None:
    """The array `[H, W, 4]` of which a view is the first three channels, if there is one."""
    whole = view.base
    if view.strides[1:] != (4, 1) or not isinstance(whole, np.ndarray) or _end(view) >= _end(whole):
        return None
    return as_strided(view, (*view.shape[:2], 4), view.strides, writeable=False)


def _end(array: Pixels) -> int:
    origin, size = extent(array.shape, array.strides)
    return array.ctypes.data - origin + size
