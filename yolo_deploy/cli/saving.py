"""The annotated copies and label files of `predict`. An existing file is never replaced."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from yolo_deploy.errors import InputError
from yolo_deploy.files import FreshNames, require_writable, staged
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.read import read_picture
from yolo_deploy.video.frame import Video

if TYPE_CHECKING:
    from yolo_deploy.video.write import VideoWriter

KEPT_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp"}  # copies of other kinds are PNG
AHEAD = 2  # the images that are worked on while one is saved; each is held at its full size


class AnnotatedImage(NamedTuple):
    """What was found in an image, and the image with those boxes drawn on it."""

    found: Detections
    picture: Image.Image


def annotate(
    files: Iterable[Path],
    predict: Callable[[Image.Image], Detections],
    max_pixels: int | None = None,
    font: Path | None = None,
) -> Generator[AnnotatedImage | InputError, None, None]:
    """Yield each file's result or its error, in order, while threads work on the next files.

    Each file is decoded once, for both the model and the drawing. `Runner.stream` cannot do this:
    it does not hand back the pictures that it decodes.
    """

    def work(file: Path) -> AnnotatedImage | InputError:
        try:
            picture = read_picture(file, max_pixels=max_pixels)
            found = predict(picture)
            return AnnotatedImage(found, found.draw(picture, font=font))
        except InputError as error:
            return error

    with ThreadPoolExecutor(AHEAD, thread_name_prefix="yolo-deploy-annotate") as threads:
        futures = (threads.submit(work, file) for file in files)
        started = deque(itertools.islice(futures, AHEAD))
        while started:
            result = started.popleft().result()
            started.extend(itertools.islice(futures, 1))
            yield result


class Copies:
    """A folder of annotated images and videos. A name that is taken gets `-2`, `-3` and so on."""

    def __init__(self, folder: Path) -> None:
        require_writable(folder / "annotated")
        self._names = FreshNames(folder)

    def save_image(self, file: Path, picture: Image.Image) -> Path:
        """Save `picture` as the annotated copy of `file`, and return the copy's path."""
        suffix = file.suffix if file.suffix.lower() in KEPT_SUFFIXES else ".png"
        with (
            self._names.claim(file.stem, suffix) as copy,
            InputError.explaining(f"cannot write {copy}", OSError, ValueError),
            staged(copy) as scratch,
        ):
            # For PNG, level 1 is four times as fast as the default, and files are a little larger.
            picture.save(scratch, quality=92, compress_level=1)
        return copy

    @contextmanager
    def save_video(self, video: Video) -> Iterator[tuple[Path, "VideoWriter"]]:
        """Yield the path of a video's annotated copy, and the writer that fills it."""
        from yolo_deploy.video.write import write_video  # needs PyAV, which images do not

        with self._names.claim(video.stem, ".mp4") as copy, write_video(copy, video) as writer:
            yield copy, writer


class LabelFiles:
    """A folder of YOLO label files, laid out as the images under `root` are."""

    def __init__(self, folder: Path, root: Path, names: Sequence[str]) -> None:
        self._folder, self._root = folder, root
        _create(folder / "classes.txt", "".join(f"{name}\n" for name in names))

    def save_image(self, file: Path, found: Detections) -> Path:
        """Write the label file that tools pair with `file`, and return its path."""
        relative = Path(os.path.relpath(file, self._root))
        return _create(self._folder / relative.with_suffix(".txt"), found.to_yolo())

    def new_video_folder(self, stem: str) -> Path:
        """Create an empty folder for the label files of one video."""
        with (
            InputError.explaining(f"cannot write to {self._folder}", OSError),
            FreshNames(self._folder).claim(stem, "") as folder,
        ):
            folder.mkdir()
        return folder

    @staticmethod
    def save_frame(folder: Path, number: int, found: Detections) -> Path:
        """Write one frame's label file into a video's folder, and return its path."""
        return _create(folder / f"{number:06}.txt", found.to_yolo())


def _create(path: Path, text: str) -> Path:
    """Write a label file. Tools pair it with its image by name, so it never gets a `-2`."""
    content = text.encode()
    with InputError.explaining(f"cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(path):
            if path.read_bytes() != content:
                raise InputError(
                    f"{path} exists with other contents, and is kept. Save to another folder."
                )
            return path
        file = path.open("xb")
        try:
            with file:
                file.write(content)
        except BaseException:
            path.unlink()
            raise
    return path
