"""Image files with several frames: animated GIF, PNG, WebP and AVIF, and TIFF's pages.

Pillow reads them, and not FFmpeg. FFmpeg has no decoder for animated WebP, gives only the first
frame of some GIFs, and paints transparent pixels white.
"""

import itertools
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from yolo_deploy.errors import InputError
from yolo_deploy.images.file_formats import (
    allow_missing_end_marker,
    is_animated,
    open_image,
    pillow_errors,
)
from yolo_deploy.images.read import naming, read_picture
from yolo_deploy.video.frame import Frame, OnSound, Video

ANIMATION_SUFFIXES = {".gif", ".png", ".apng", ".webp", ".avif"}
DEFAULT_MILLISECONDS = 100  # browsers show a frame that states no duration for this long


def is_animation(path: Path) -> bool:
    """Whether an image file is meant to be played. False if the file cannot be read."""
    if path.suffix.lower() in ANIMATION_SUFFIXES and path.is_file():
        with suppress(InputError, OSError), path.open("rb") as file:
            return is_animated(open_image(file))
    return False


class Animation(Video):
    """An image file as a video. A still image has one frame."""

    def __init__(self, path: Path, max_pixels: int | None) -> None:
        self.name, self.stem, self._max_pixels = str(path), path.stem, max_pixels
        with InputError.explaining(f"cannot read {path}", OSError):
            self._file = path.open("rb")

    def frames(self, on_sound: OnSound | None = None) -> Generator[Frame, None, None]:
        """Yield each frame as a viewer composes it."""
        time = 0.0
        with naming(self.name):
            picture = allow_missing_end_marker(open_image(self._file))
        for number in itertools.count():
            with naming(f"frame {number} of {self.name}"):
                if not _seek(picture, number):
                    return
                pixels = np.array(read_picture(picture, max_pixels=self._max_pixels))
            duration = (picture.info.get("duration") or DEFAULT_MILLISECONDS) / 1000
            yield Frame.of(pixels, number, time, duration, live=False)
            time += duration

    def close(self) -> None:
        self._file.close()


def _seek(picture: Image.Image, number: int) -> bool:
    """Go to a frame, and say whether there is one. A phone's JPEG has previews, and no frames."""
    with pillow_errors(), suppress(EOFError):
        picture.seek(number)
        return number == 0 or picture.format != "MPO"
    return False
