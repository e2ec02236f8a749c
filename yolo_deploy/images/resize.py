"""The three resizes that YOLOv1 projects train with, on the host.

Each calls the project's own library, because one grey level moves scores by up to 0.02. The short
cuts here change no pixel, except the one that is asked for with `fast`.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np
from PIL import Image

from yolo_deploy.extras import require
from yolo_deploy.images.filters import float_taps, goes_down_first, is_sliver
from yolo_deploy.images.threads import ONE_THREAD, Threads
from yolo_deploy.images.views import (
    HostImage,
    Pixels,
    Turned,
    pixels_of,
    size_of,
    with_fourth_channel,
)
from yolo_deploy.spec.spec import Filter, Size

# A smaller strip is not worth waking a thread for, and a larger one falls out of the CPU's cache.
LEAST_STRIP_PIXELS, MOST_STRIP_PIXELS = 80_000, 700_000

Strip = Pixels | Image.Image  # an array is `[H, W]`, `[H, W, 3]` or `[H, W, 4]`
Stretch = Callable[[Strip, Size], Pixels]


def resize(
    image: HostImage, size: Size, method: Filter, fast: bool = False, threads: Threads = ONE_THREAD
) -> Pixels:
    """Stretch an RGB image. A packed array that already fits is returned uncopied.

    With `fast`, Pillow's filter comes from a SIMD library, and is within one grey level.
    """

    def stretch(strip: Strip) -> Pixels:
        if size_of(strip) == size:
            return np.asarray(strip)
        if method == "pillow":
            down_first = goes_down_first(size_of(strip), size, method)
            if fast or _strip_count(strip, threads) > 1 or is_sliver(size_of(strip), size):
                return _two_passes(strip, size, down_first, fast, threads)
            return _pillow(strip, size)
        if method == "opencv":
            cv2 = require("cv2")
            return np.asarray(cv2.resize(np.asarray(strip), size, interpolation=cv2.INTER_LINEAR))
        return resample(np.asarray(strip), size, method)

    if not isinstance(image, Turned):
        return stretch(image) if isinstance(image, Image.Image) else _as_stored(image, stretch)
    if method != "pillow":  # the others do not round a mirrored image alike
        return stretch(image.upright())
    # The small image is turned in place of the large one.
    down_first = goes_down_first(size_of(image), size, method) != image.sideways
    stored_size = Size(size.height, size.width) if image.sideways else size
    small = _two_passes(image.stored, stored_size, down_first, fast, threads)
    return pixels_of(Turned(Image.fromarray(small), image.orientation))


def resample(image: Pixels, size: Size, method: Filter) -> Pixels:
    """Resize as the graph does: across, then down. Only Pillow rounds between the two.

    The result is within one grey level of the library's own.
    """
    across = float_taps(image.shape[1], size.width, method)
    down = float_taps(image.shape[0], size.height, method)
    channels = math.prod(image.shape[2:])
    # Only the rows that are needed are read, and each as one long run of values.
    rows, place = np.unique(down.source, return_inverse=True)
    values = image[rows].reshape(len(rows), -1)
    channel = np.arange(size.width * channels) % channels
    columns = channels * across.source.repeat(channels, axis=1) + channel
    weights = across.weight.repeat(channels, axis=1)
    wide = np.einsum("htw,tw->hw", values.take(columns, axis=1), weights)
    if method == "pillow":
        wide = np.floor(wide + 0.5)
    terms = wide[place.reshape(down.source.shape)] * down.weight[..., None]
    resized: Pixels = (terms.sum(0) + 0.5).astype(np.uint8)
    return resized.reshape(size.height, size.width, *image.shape[2:])


def _as_stored(view: Pixels, stretch: Callable[[Pixels], Pixels]) -> Pixels:
    """Resize the channels as they lie in memory, and make RGB of the small result."""
    _, pixel_step, channel_step = view.strides
    if channel_step == 0:  # grey
        planes = [stretch(view[..., 0])] * 3
    elif abs(channel_step) > 1 and pixel_step == 1:  # planar
        planes = [stretch(view[..., channel]) for channel in range(3)]
    else:
        order = -1 if channel_step < 0 else 1  # BGR or RGB
        stored = view[..., ::order]
        four = with_fourth_channel(stored)
        small = stretch(stored if four is None else four)
        if order == 1 and four is None:
            return small
        planes = [small[..., channel] for channel in range(3)][::order]
    return np.stack(planes, axis=2)  # which is quicker than copying a strided view


def _two_passes(image: Strip, size: Size, down_first: bool, fast: bool, threads: Threads) -> Pixels:
    """Pillow's resize, one axis at a time.

    The first pass has most of the work. The second is always exact, so that two errors of one grey
    level can never add up.
    """
    first = _simd if fast and _has_simd() else _pillow
    if down_first:
        return _across(_down(image, size.height, first, threads), size.width, _pillow, threads)
    return _down(_across(image, size.width, first, threads), size.height, _pillow, threads)


def _across(image: Strip, new_width: int, stretch: Stretch, threads: Threads) -> Pixels:
    """Resize only the width, in strips of rows."""
    width, height = size_of(image)
    boxes = [(0, top, width, bottom) for top, bottom in _spans(height, image, threads)]
    strips = threads.map(lambda x: stretch(_crop(image, x), Size(new_width, x[3] - x[1])), boxes)
    return np.concatenate(strips)


def _down(image: Strip, new_height: int, stretch: Stretch, threads: Threads) -> Pixels:
    """Resize only the height, in strips of columns."""
    width, height = size_of(image)
    shape = (new_height, width, *_channels(image))
    if isinstance(image, np.ndarray) and image.flags.c_contiguous and image[0].size % 4 == 0:
        # Each byte of a row is resized on its own, and Pillow is quickest with four to a pixel.
        width = image[0].size // 4
        image = image.reshape(height, width, 4)
    boxes = [(left, 0, right, height) for left, right in _spans(width, image, threads)]
    strips = threads.map(lambda x: stretch(_crop(image, x), Size(x[2] - x[0], new_height)), boxes)
    return np.concatenate(strips, axis=1).reshape(shape)


def _spans(length: int, image: Strip, threads: Threads) -> Iterator[tuple[int, int]]:
    """Where each of an image's strips starts and ends, along a side of this length."""
    count = min(_strip_count(image, threads), length)
    return pairwise(length * index // count for index in range(count + 1))


def _strip_count(image: Strip, threads: Threads) -> int:
    """The same number of strips for each thread that is worth using."""
    pixels = math.prod(size_of(image))
    sharing = max(min(threads.count, pixels // LEAST_STRIP_PIXELS), 1)
    return sharing * math.ceil(pixels / sharing / MOST_STRIP_PIXELS)


def _crop(image: Strip, box: tuple[int, int, int, int]) -> Strip:
    left, top, right, bottom = box
    return image.crop(box) if isinstance(image, Image.Image) else image[top:bottom, left:right]


def _channels(image: Strip) -> tuple[int, ...]:
    """The shape of one pixel."""
    return image.shape[2:] if isinstance(image, np.ndarray) else (3,)


def _pillow(image: Strip, size: Size) -> Pixels:
    if isinstance(image, np.ndarray):
        # As RGBA, the colours would be multiplied by the fourth channel.
        mode = {(): "L", (3,): "RGB", (4,): "RGBX"}[image.shape[2:]]
        memory = np.ascontiguousarray(image)
        image = Image.frombuffer(mode, size_of(image), memory, "raw", mode, 0, 1)
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


@cache
def _has_simd() -> bool:
    """The library has no wheel for Linux on ARM, so it is not installed there."""
    return importlib.util.find_spec("cykooz_resizer") is not None


def _simd(image: Strip, size: Size) -> Pixels:
    import cykooz_resizer as simd

    channels = _channels(image)
    kind = {(): simd.PixelType.U8, (3,): simd.PixelType.U8x3, (4,): simd.PixelType.U8x4}[channels]
    source = simd.ImageData(*size_of(image), kind, image.tobytes())
    target = simd.ImageData(*size, kind)
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    simd.Resizer().resize(source, target, simd.ResizeOptions(bilinear, use_alpha=False))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(size.height, size.width, *channels)
