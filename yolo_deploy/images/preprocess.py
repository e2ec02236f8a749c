"""From a caller's image to the network's input, and from the network's boxes back to that image.

YOLOv1 projects train with Pillow's, OpenCV's or Darknet's resize. One grey level moves scores by up
to 0.02, so `resize` calls the project's own library. Its short cuts change no pixel, except the one
that is asked for with `fast`.
"""

import importlib.util
import math
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import PIL
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image

from yolo_deploy.errors import InputError
from yolo_deploy.extras import require
from yolo_deploy.images.read import (
    MAX_PIXELS,
    HostImage,
    Pixels,
    Turned,
    extent,
    pixels_of,
    size_of,
)
from yolo_deploy.images.taps import OPENCV_FILTERS, PILLOW_FILTERS, filter_for, float_taps
from yolo_deploy.spec.spec import Dialect, Filter, Size

# A smaller strip is not worth waking a thread for, and a larger one falls out of the CPU's cache.
LEAST_STRIP_PIXELS, MOST_STRIP_PIXELS = 80_000, 700_000
SLIVER_ROWS = 10_000
PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))

Boxes = NDArray[np.floating[Any]]
Strip = Pixels | Image.Image  # an array is `[H, W]`, `[H, W, 3]` or `[H, W, 4]`
Stretch = Callable[[Strip, Size], Pixels]
Level = TypeVar("Level", np.uint8, np.float32)
Piece = TypeVar("Piece")
Output = TypeVar("Output")
Tasks = queue.SimpleQueue[Callable[[], None] | None]


def to_network_input(
    image: HostImage,
    input_size: Size,
    dialect: Dialect,
    resizer: Callable[[Any, Size, Filter], Pixels] | None = None,
) -> Pixels:
    """Stretch or letterbox an RGB image to the network's input size, as the dialect says.

    The `resizer` is `resize` by default. With `resample`, the pixels are those of the graph. A
    dialect with `float_resize` uses no resizer: its pixels are `project_pixels`, rounded.

    Raises:
        InputError: The dialect pads first, and the padded image would be too large.
    """
    if dialect.float_resize and size_of(image) != input_size:
        return _rounded(project_pixels(pixels_of(image), input_size, dialect))
    stretch = resizer or resize
    return _framed(image, input_size, dialect, lambda x, size: stretch(x, size, dialect.resize))


def project_pixels(image: Pixels, input_size: Size, dialect: Dialect) -> NDArray[np.float32]:
    """The RGB grey levels `[H, W, 3]` that the dialect's own project gives to its normalisation.

    They are unrounded where the project resizes floats, and else those of `to_network_input`.
    If OpenCV is not installed, its filters come from `resample`.
    """
    method = dialect.resize
    if dialect.float_resize or method == "darknet":
        return _framed(
            image, input_size, dialect, lambda x, size: _in_floats(pixels_of(x), size, method)
        )
    lacks_library = method in OPENCV_FILTERS and importlib.util.find_spec("cv2") is None
    pixels = to_network_input(image, input_size, dialect, resample if lacks_library else resize)
    return pixels.astype(np.float32)


def _framed(
    image: HostImage,
    input_size: Size,
    dialect: Dialect,
    stretch: Callable[[HostImage, Size], NDArray[Level]],
) -> NDArray[Level]:
    """Stretch an image, with the dialect's padding before or after."""
    if dialect.pad_first:
        canvas = canvas_for(size_of(image), input_size, dialect)
        return stretch(_padded(pixels_of(image), canvas, dialect.pad_value), input_size)
    size, left, top, _, _ = place(size_of(image), input_size, dialect)
    return _padded(stretch(image, size), Canvas(input_size, left, top), dialect.pad_value)


def _padded(image: NDArray[Level], canvas: "Canvas", colour: Sequence[int]) -> NDArray[Level]:
    """The image on a canvas of this colour. An image that fills the canvas is not copied."""
    (width, height), left, top = canvas
    if size_of(image) == canvas.size:
        return image
    bottom, right = top + image.shape[0], left + image.shape[1]
    # Whole rows are quick to copy, if their channels lie in memory in the image's own order.
    order = -1 if image.strides[2] < 0 else 1
    padded = np.empty((height, width, 3), image.dtype)
    row = np.full((width, 3), colour[::order], image.dtype)
    padded[:top] = padded[bottom:] = row
    padded[top:bottom, :left] = row[:left]
    padded[top:bottom, right:] = row[right:]
    padded[top:bottom, left:right] = image[..., ::order]
    return padded[..., ::order]


def from_network_input(boxes: Boxes, original: Size, input_size: Size, dialect: Dialect) -> Boxes:
    """Undo a letterbox on clipped xyxy boxes `[n, 4]`.

    They come as fractions of the network's input, and leave as fractions of the original image.
    """
    if not dialect.letterbox:
        return boxes
    placement = place(original, input_size, dialect)
    fractions: Boxes = boxes * placement.scale + placement.shift
    return fractions.clip(0, 1)


class Placement(NamedTuple):
    """Where the resized image lies in the network's input. One that was padded first fills it.

    An xyxy box in fractions of the input, times `scale` plus `shift`, is in fractions of the image.
    """

    size: Size
    left: int
    top: int
    scale: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    shift: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)


def place(image: Size, input_size: Size, dialect: Dialect) -> Placement:
    """A stretch fills the network's input. A letterbox fills as much as the proportions allow."""
    if not dialect.letterbox:
        return Placement(input_size, 0, 0)
    if dialect.pad_first:
        padded, left, top = canvas_for(image, input_size, dialect)
        scale = (padded.width / image.width, padded.height / image.height)
        shift = (-left / image.width, -top / image.height)
        return Placement(input_size, 0, 0, scale * 2, shift * 2)
    ratio = min(input_size.width / image.width, input_size.height / image.height)
    width, height = ratio * image.width, ratio * image.height
    whole = round if dialect.letterbox_rounding == "nearest" else int
    size = Size(max(whole(width), 1), max(whole(height), 1))
    left, top = 0, 0
    if dialect.letterbox_align == "centre":
        left, top = (input_size.width - size.width) // 2, (input_size.height - size.height) // 2
    scale = (input_size.width / width, input_size.height / height)
    shift = (-left / width, -top / height)
    return Placement(size, left, top, scale * 2, shift * 2)


class Canvas(NamedTuple):
    """The size of a padded image, and where the image itself starts in it."""

    size: Size
    left: int
    top: int


def canvas_for(
    image: Size, input_size: Size, dialect: Dialect, max_pixels: int | None = None
) -> Canvas:
    """What is resized: the image, which `pad_first` pads to the proportions of the input.

    Raises:
        InputError: The padded image would have more than `max_pixels` or `MAX_PIXELS`.
    """
    if not dialect.pad_first:
        return Canvas(image, 0, 0)
    whole = round if dialect.letterbox_rounding == "nearest" else int
    width = max(whole(image.height * input_size.width / input_size.height), image.width)
    height = max(whole(image.width * input_size.height / input_size.width), image.height)
    left, top = 0, 0
    if dialect.letterbox_align == "centre":
        left, top = (width - image.width) // 2, (height - image.height) // 2
        if dialect.letterbox_rounding == "down":  # the margins are equal, so an odd pixel is lost
            width, height = image.width + 2 * left, image.height + 2 * top
    if width * height > (limit := min(max_pixels or MAX_PIXELS, MAX_PIXELS)):
        raise InputError(
            f"the image is {image}, and the dialect's `pad_first` would pad it to "
            f"{width}x{height}, which is over the limit of {limit:,} pixels. Scale it down."
        )
    return Canvas(Size(width, height), left, top)


# The resize on the host


def resize(
    image: HostImage,
    size: Size,
    method: Filter,
    fast: bool = False,
    threads: "Threads | None" = None,
) -> Pixels:
    """Stretch an RGB image. A packed array that already fits is returned uncopied.

    With `fast`, Pillow's bilinear filter comes from a SIMD library, and is within one grey level.
    """
    threads = threads or ONE_THREAD
    method = filter_for(size_of(image), size, method)
    fast = fast and method == "pillow"

    def stretch(strip: Strip) -> Pixels:
        if size_of(strip) == size:
            return np.asarray(strip)
        if method in PILLOW_FILTERS:
            down_first = goes_down_first(size_of(strip), size, method)
            if fast or _strip_count(strip, threads) > 1 or is_sliver(size_of(strip), size):
                return _two_passes(strip, size, method, down_first, fast, threads)
            return _pillow(strip, size, method)
        if method in OPENCV_FILTERS:
            cv2 = require("cv2")
            how = cv2.INTER_LINEAR if method == "opencv" else cv2.INTER_AREA
            return np.asarray(cv2.resize(np.asarray(strip), size, interpolation=how))
        return resample(np.asarray(strip), size, method)

    if not isinstance(image, Turned):
        return stretch(image) if isinstance(image, Image.Image) else _as_stored(image, stretch)
    if method not in PILLOW_FILTERS:  # the other filters round a mirrored image differently
        return stretch(image.upright())
    # The small image is turned in place of the large one.
    down_first = goes_down_first(size_of(image), size, method) != image.sideways
    stored_size = Size(size.height, size.width) if image.sideways else size
    small = _two_passes(image.stored, stored_size, method, down_first, fast, threads)
    return pixels_of(Turned(Image.fromarray(small), image.orientation))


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


def with_fourth_channel(view: Pixels) -> Pixels | None:
    """The array `[H, W, 4]` of which a view is the first three channels, if there is one."""
    whole = view.base
    if view.strides[1:] != (4, 1) or not isinstance(whole, np.ndarray) or _end(view) >= _end(whole):
        return None
    return as_strided(view, (*view.shape[:2], 4), view.strides, writeable=False)


def _end(array: Pixels) -> int:
    """The address just past an array's last byte."""
    origin, size = extent(array.shape, array.strides)
    return array.ctypes.data - origin + size


def goes_down_first(source: Size, target: Size, method: Filter, in_floats: bool = False) -> bool:
    """Whether the height is resized before the width. Only Pillow does so, by its version's rule.

    Pillow rounds between its two passes, so their order can move a pixel by one grey level. With
    the bicubic filter it also clamps there, which can move a pixel at a sharp edge by more.
    """
    if method not in PILLOW_FILTERS:
        return False
    if is_sliver(source, target):
        return True
    lost_columns, lost_rows = source.width - target.width, source.height - target.height
    if in_floats or lost_rows <= 0 or PILLOW_VERSION < (12, 2):
        return False
    if PILLOW_VERSION < (13, 0):
        return source.height > 100 * source.width
    return lost_rows > 2 * lost_columns


def is_sliver(source: Size, target: Size) -> bool:
    """Whether an image is so tall and thin that widening it first would multiply its pixels.

    Pillow before 12.2 does that all the same, and needs 7 GB for an image of 1 x 4,000,000.
    """
    tallest = max(SLIVER_ROWS, 100 * source.width, 2 * target.height)
    return source.width < target.width and source.height > tallest


def _two_passes(
    image: Strip, size: Size, method: Filter, down_first: bool, fast: bool, threads: "Threads"
) -> Pixels:
    """Pillow's resize, one axis at a time.

    The first pass has most of the work. The second is always exact, so that two errors of one grey
    level can never add up.
    """
    exact = partial(_pillow, method=method)
    first: Stretch = _simd if fast and _has_simd() else exact
    if down_first:
        return _across(_down(image, size.height, first, threads), size.width, exact, threads)
    return _down(_across(image, size.width, first, threads), size.height, exact, threads)


def _across(image: Strip, new_width: int, stretch: Stretch, threads: "Threads") -> Pixels:
    """Resize only the width, in strips of rows."""
    width, height = size_of(image)
    boxes = [(0, top, width, bottom) for top, bottom in _spans(height, image, threads)]
    strips = threads.map(lambda x: stretch(_crop(image, x), Size(new_width, x[3] - x[1])), boxes)
    return np.concatenate(strips)


def _down(image: Strip, new_height: int, stretch: Stretch, threads: "Threads") -> Pixels:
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


def _spans(length: int, image: Strip, threads: "Threads") -> Iterator[tuple[int, int]]:
    """Where each of an image's strips starts and ends, along a side of this length."""
    count = min(_strip_count(image, threads), length)
    return pairwise(length * index // count for index in range(count + 1))


def _strip_count(image: Strip, threads: "Threads") -> int:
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


def _pillow(image: Strip, size: Size, method: Filter) -> Pixels:
    if isinstance(image, np.ndarray):
        # As RGBA, the colours would be multiplied by the fourth channel.
        mode = {(): "L", (3,): "RGB", (4,): "RGBX"}[image.shape[2:]]
        memory = np.ascontiguousarray(image)
        image = Image.frombuffer(mode, size_of(image), memory, "raw", mode, 0, 1)
    return np.asarray(image.resize(size, PILLOW_FILTERS[method]))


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


class Threads:
    """The calling thread and `count - 1` workers. The caller never waits for a free worker.

    A `ThreadPoolExecutor` would not do: it refuses work once the main thread has ended, and Ctrl-C
    in its caller can leave one of its locks held.
    """

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._tasks = Tasks()
        self._workers = [
            threading.Thread(target=_serve, args=[self._tasks], name="yolo-deploy", daemon=True)
            for _ in range(count - 1)
        ]
        self._stop = weakref.finalize(self, self._tasks.put, None)
        for worker in self._workers:
            worker.start()

    def map(self, work: Callable[[Piece], Output], pieces: Sequence[Piece]) -> list[Output]:
        """The result of `work` for each piece, in order."""
        waiting = deque(enumerate(pieces))
        done: queue.SimpleQueue[tuple[int, Output] | BaseException] = queue.SimpleQueue()

        def take_pieces() -> None:
            with suppress(IndexError):  # none is left
                while True:
                    index, piece = waiting.popleft()
                    try:
                        done.put((index, work(piece)))
                    except BaseException as error:  # a panic in Rust is no `Exception`
                        done.put(error)

        for _ in range(min(self.count, len(pieces)) - 1):
            self._tasks.put(take_pieces)
        take_pieces()
        results = {}
        for _ in pieces:
            if isinstance(outcome := done.get(), BaseException):
                raise outcome
            results[outcome[0]] = outcome[1]
        return [results[index] for index in range(len(pieces))]

    def close(self) -> None:
        """End the workers. After this, the calling thread does all the work."""
        self.count = 1
        self._stop()
        for worker in self._workers:
            worker.join()


def _serve(tasks: Tasks) -> None:
    while task := tasks.get():
        task()
        del task  # it holds the caller's image
    tasks.put(None)  # for the next worker


ONE_THREAD = Threads()


# The resize as weighted sums, which is how the graph and the GPU compute it


def resample(image: Pixels, size: Size, method: Filter) -> Pixels:
    """Resize as the graph does, to within one grey level of the library's own result."""
    if method == "pillow-bicubic":  # the graph is exact
        return resize(image, size, method)
    return _rounded(_weighted_sums(image, size, method, round_between=method == "pillow"))


def resize_as_on_gpu(image: Pixels, size: Size, method: Filter) -> Pixels:
    """The pixels of the GPU's kernel. Only its averages of areas are not exactly the library's."""
    averages = filter_for(size_of(image), size, method) == "opencv-area"
    return resample(image, size, method) if averages else resize(image, size, method)


def _in_floats(image: Pixels, size: Size, method: Filter) -> NDArray[np.float32]:
    """Resize with no rounding to grey levels."""
    if goes_down_first(size_of(image), size, method, in_floats=True):
        sideways = _weighted_sums(image.swapaxes(0, 1), Size(size.height, size.width), method)
        return np.ascontiguousarray(sideways.swapaxes(0, 1))
    return _weighted_sums(image, size, method)


def _weighted_sums(
    image: Pixels, size: Size, method: Filter, round_between: bool = False
) -> NDArray[np.float32]:
    """Resize across, and then down."""
    method = filter_for(size_of(image), size, method)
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
    if round_between:
        wide = np.floor(wide + 0.5)
    terms = wide[place.reshape(down.source.shape)] * down.weight[..., None]
    resized: NDArray[np.float32] = terms.sum(0)
    return resized.reshape(size.height, size.width, *image.shape[2:])


def _rounded(levels: NDArray[np.float32]) -> Pixels:
    """The nearest grey levels. The bicubic filter can overshoot them."""
    return (levels + 0.5).clip(0, 255).astype(np.uint8)
