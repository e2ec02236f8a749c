"""Animated GIF, PNG, WebP and AVIF files, frame by frame."""

import itertools
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from yolo_deploy.errors import InputError
from yolo_deploy.images.files import is_animated, open_image, pillow_errors
from yolo_deploy.images.read import naming, read_picture
from yolo_deploy.video.frame import Footage, Frame

ANIMATED_SUFFIXES = {".gif", ".png", ".apng", ".webp", ".avif"}
DEFAULT_MILLISECONDS = 100  # browsers show a frame that states no duration for this long


def is_animation(path: Path) -> bool:
    """Whether an image file has several frames. One that cannot be read has not."""
    if path.suffix.lower() in ANIMATED_SUFFIXES and path.is_file():
        with suppress(InputError, OSError), path.open("rb") as file:
            return is_animated(open_image(file))
    return False


class Animation(Footage):
    """Read by Pillow, so that it needs no extra."""

    def __init__(self, path: Path) -> None:
        self.name, self.stem = str(path), path.stem
        with InputError.explaining(f"cannot read {path}", OSError):
            self._file = path.open("rb")

    def frames(self) -> Generator[Frame, None, None]:
        """Yield each frame as a viewer composes it."""
        time = 0.0
        with naming(self.name):
            picture = open_image(self._file)
        for number in itertools.count():
            with naming(f"frame {number} of {self.name}"):
                if not _seek(picture, number):
                    return
                pixels = np.array(read_picture(picture, max_pixels=self.max_pixels))
            duration = (picture.info.get("duration") or DEFAULT_MILLISECONDS) / 1000
            yield Frame.of(pixels, number, time, duration, live=False)
            time += duration

    def close(self) -> None:
        """Close the file."""
        self._file.close()


def _seek(picture: Image.Image, number: int) -> bool:
    """Go to a frame, and say whether there is one."""
    with pillow_errors(), suppress(EOFError):
        picture.seek(number)
        return True
    return False
