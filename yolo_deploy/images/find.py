"""Finding the image and video files that a user's paths, folders and globs name."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from yolo_deploy.errors import InputError, counted, listed
from yolo_deploy.files import StrPath
from yolo_deploy.images.read import SUFFIXES, ImageLike
from yolo_deploy.images.urls import refuse_url

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Images = StrPath | Iterable[ImageLike]

# These lie beside photos as a matter of course. Any other file that is left out gets named.
NOT_MEDIA = {
    ".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".md", ".names", ".cache",
    ".db", ".ini", ".xmp", ".aae", ".log", ".py",
}  # fmt: skip


def find_files(source: StrPath, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """A file itself, or the sorted files that a folder holds at any depth or a glob matches.

    `suffixes` are in lower case, with their dot, and default to those of the images that a Runner
    reads. Hidden files are left out, and a file comes once however many links lead to it. Other
    files that may be photos or videos, such as HEIC, are named in a logged warning.

    Raises `InputError` if there is no such file, or none with these suffixes.
    """
    refuse_url(source)
    source = Path(source)
    if source.is_dir():
        pattern = Path(glob.escape(str(source)), "**")
    elif source.exists():
        return [source]
    elif not glob.has_magic(str(pattern := source.expanduser())):
        raise InputError(f"cannot read {source}: there is no such file or folder")

    # Reading a pipe would never end. A broken link stays, so that it is reported.
    files = [path for path in _matches(pattern) if path.is_file() or not path.exists()]
    found = _each_once([file for file in files if file.suffix.lower() in suffixes])
    accounted_for = {*suffixes, *NOT_MEDIA}
    skipped = _each_once([file for file in files if file.suffix.lower() not in accounted_for])
    if not found:
        only = f", only {_describe(skipped)}" if skipped else ""
        raise InputError(f"found no images in {source}{only}")
    if skipped:
        log.warning("%s: skipped %s", source, _describe(skipped))
    return found


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield `top` and each folder under it, with the names of its files.

    Hidden files and folders are left out. Links are followed, unless they would make a loop.
    """

    def warn(error: OSError) -> None:
        log.warning("skipped %s: %s", error.filename, error.strerror)

    for path, subfolders, files in os.walk(top, onerror=warn, followlinks=True):
        folder = Path(path)
        visible = filter(is_visible, subfolders)
        subfolders[:] = [name for name in visible if not _is_loop(folder / name, top)]
        yield folder, list(filter(is_visible, files))


def is_visible(name: str) -> bool:
    """Whether a file or folder is neither hidden nor left behind by a macOS archive."""
    return not name.startswith(".") and name != "__MACOSX"


def listed_images(images: Images | None) -> Sequence[ImageLike]:
    """The files that a path, a folder or a glob names, or the images themselves."""
    if isinstance(images, str | os.PathLike):
        return find_files(Path(images))
    return [] if images is None else list(images)


def image_name(image: ImageLike, number: int) -> str:
    """What a message calls an image: its path, or else its number in the list."""
    return str(image) if isinstance(image, str | os.PathLike) else f"image {number}"


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At most so many items, evenly from first to last."""
    if len(items) <= most:
        return items
    return [items[index] for index in np.linspace(0, len(items) - 1, most).astype(int)]


def _is_loop(folder: Path, top: Path) -> bool:
    """Whether a folder is a link to, or above, a folder that the walk from `top` came through."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    came_through = folder.parents[: len(folder.parts) - len(top.parts)]
    return any(parent.resolve().is_relative_to(target) for parent in came_through)


def _matches(pattern: Path) -> Iterator[Path]:
    """The paths that a glob matches. `glob`'s own `**` would go round a loop of links."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.iglob(str(pattern)))
        return
    split = pattern.parts.index("**")
    rest = pattern.parts[split + 1 :] or ("*",)
    for top in filter(Path.is_dir, _matches(Path(*pattern.parts[:split]))):
        for folder, _ in walk(top):
            yield from _matches(Path(glob.escape(str(folder)), *rest))


def _each_once(files: list[Path]) -> list[Path]:
    """Of several paths to one file, keep the one that goes through the fewest links."""

    def links_in(path: Path) -> int:
        return sum(step.is_symlink() for step in (path, *path.parents))

    paths_to = defaultdict(list)
    for file in sorted(files, key=str):
        paths_to[os.path.realpath(file)].append(file)
    kept = [min(paths, key=links_in) if paths[1:] else paths[0] for paths in paths_to.values()]
    return sorted(kept, key=str)


def _describe(skipped: list[Path]) -> str:
    """Count the skipped files, and name them, starting with one of each suffix."""
    one_of_each = {file.suffix.lower(): file for file in reversed(skipped)}
    names = [file.name for file in dict.fromkeys([*sorted(one_of_each.values()), *skipped])]
    return f"{counted(len(skipped), 'file')} in formats that are not read here: {listed(names)}"
