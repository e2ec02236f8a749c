"""Finding the image and video files that a user's paths, folders and globs name."""

import glob
import logging
import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from yolo_deploy.errors import InputError, counted, listed
from yolo_deploy.files import StrPath
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.images.urls import refuse_url

log = logging.getLogger(__name__)

Item = TypeVar("Item")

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


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """At most so many items, evenly from first to last."""
    if len(items) <= most:
        return items
    return [items[index] for index in np.linspace(0, len(items) - 1, most).astype(int)]


def _matches(pattern: Path) -> Iterator[Path]:
    """`glob`, but for its `**`, which goes round a loop of links until the path is too long."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.iglob(str(pattern)))
        return
    split = pattern.parts.index("**")
    rest = pattern.parts[split + 1 :] or ("*",)
    for top in filter(Path.is_dir, _matches(Path(*pattern.parts[:split]))):
        for folder in _folders(top):
            yield from _matches(Path(glob.escape(str(folder)), *rest))


def _folders(top: Path) -> Iterator[Path]:
    """`top` and each folder under it, once. Links wait, so that real paths come first."""
    seen = set(top.resolve().parents)  # a link that leads up is a loop too
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            log.warning("skipped %s: %s", folder, error.strerror)
            continue
        yield folder
        for entry in entries:
            if not entry.name.startswith(".") and os.path.isdir(entry):
                add = waiting.append if entry.is_symlink() else waiting.appendleft
                add(folder / entry.name)


def _each_once(files: list[Path]) -> list[Path]:
    by_real_path: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: (file.is_symlink(), str(file))):
        by_real_path.setdefault(os.path.realpath(file), file)
    return sorted(by_real_path.values(), key=str)


def _describe(skipped: list[Path]) -> str:
    """The count, and names that show every kind first."""
    one_of_each = {file.suffix.lower(): file for file in reversed(skipped)}
    names = [file.name for file in dict.fromkeys([*sorted(one_of_each.values()), *skipped])]
    return f"{counted(len(skipped), 'file')} in formats that are not read here: {listed(names)}"
