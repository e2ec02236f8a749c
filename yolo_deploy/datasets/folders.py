"""What the names of a data set's folders mean, and finding images and labels in them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath

from yolo_deploy.datasets.sample import composed
from yolo_deploy.errors import counted
from yolo_deploy.images import find
from yolo_deploy.images.read import SUFFIXES

log = logging.getLogger(__name__)

# These match in any letter case. Where a data set has several, the earliest name is used.
IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img", "photos")
LABEL_FOLDERS = ("annotations", "labels", "annotation", "label", "xmls", "xml")
ROLE_FOLDERS = {*IMAGE_FOLDERS, *LABEL_FOLDERS}
SPLIT_KINDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
FILLER_WORDS = {"set", "data", "list", "files", "ids", "split"}

Key = tuple[str, ...]


def split_kind(name: str) -> str | None:
    """Train, trainval, val or test, for a name such as `Valid` or `instances_val2017`."""
    kinds = {SPLIT_KINDS[word] for word in _words(name) if word in SPLIT_KINDS}
    if kinds == {"train", "val"}:
        return "trainval"
    return kinds.pop() if len(kinds) == 1 else None


@lru_cache(maxsize=256)  # it is asked of the folders of every file
def names_a_split(name: str) -> bool:
    """Whether a folder or list is a split: `valid` and `train2017` are, and `train_log` is not."""
    rest = set(_words(name)) - SPLIT_KINDS.keys() - ROLE_FOLDERS - FILLER_WORDS
    return bool(split_kind(name)) and not rest


def _words(name: str) -> list[str]:
    """The runs of letters in a name, in lower case."""
    return re.findall(r"[^\W\d_]+", name.casefold())


def walk(root: Path) -> list[Path]:
    """The files under a folder, sorted. Nothing, if it is no folder."""
    found = find.walk(root) if root.is_dir() else ()
    return sorted((folder / name for folder, names in found for name in names), key=str)


def children(folder: Path) -> list[Path]:
    """What a folder holds, sorted and without hidden items. Nothing, if it is no folder."""
    return sorted(path for path in folder.glob("*") if find.is_visible(path.name))


def subfolders(folder: Path, names: Sequence[str]) -> list[Path]:
    """The folders in `folder` that have these names in any letter case, in the names' order."""
    found = children(folder)
    return [path for name in names for path in found if path.name.lower() == name and path.is_dir()]


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    """The files that end in one of these suffixes, in any letter case."""
    return [path for path in files if path.suffix.lower() in suffixes]


def steps_below(root: Path, path: Path) -> Key:
    """The steps from `root` to a path that `walk` found in it. `relative_to` is far slower."""
    return path.parts[len(root.parts) :]


def in_role_folder(files: list[Path], root: Path, names: Sequence[str]) -> list[Path]:
    """The files under the first of these folder names that holds any."""
    folders = [set(map(str.lower, steps_below(root, path)[:-1])) for path in files]
    for name in names:
        if found := [path for path, above in zip(files, folders, strict=True) if name in above]:
            return found
    return []


def warn_of_unused(images: Sequence[Path], remedy: str) -> None:
    """Warn that these images are left out, since nothing shows that anyone has labelled them."""
    if images:
        log.warning(
            "left out %s with no label file, such as %s. If an image has no objects, %s.",
            counted(len(images), "image"),
            images[0],
            remedy,
        )


def bare_name(name: str) -> str:
    """What an image's file name shares with its label's: `a` for `a.JPG`, `a.txt`, `a.jpg.xml`."""
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in SUFFIXES or suffix.lower() in (".xml", ".txt"):
        return bare_name(stem)
    return composed(name)


def key(relative: str) -> Key:
    """What an image's path shares with its label's: `images/a/1.jpg` is `labels/a/1.xml`."""
    *folders, name = parts(relative) or ("",)
    kept = [composed(part).lower() for part in folders if part.lower() not in ROLE_FOLDERS]
    return (*kept, bare_name(name))


def key_below(root: Path, path: Path) -> Key:
    """The `key` of a path that `walk` found in `root`."""
    return key("/".join(steps_below(root, path)))


def parts(written: str) -> tuple[str, ...]:
    """The steps of a path that was written on any system."""
    return PurePosixPath(written.strip().replace("\\", "/")).parts


def locate(written: str, folders: Sequence[Path]) -> Path | None:
    """The file or folder that a path in a label file means, in the first folder that has it.

    A path from another machine or working folder is found by its end.
    """
    for ending in endings(parts(written) or (".",)):
        relative = str(PurePosixPath(*ending))
        spellings = dict.fromkeys(
            [relative, composed(relative), unicodedata.normalize("NFD", relative)]
        )
        for path in (folder / spelling for folder in folders for spelling in spellings):
            if os.path.exists(path):
                return path
    return None


def endings(steps: Key) -> Iterator[Key]:
    """Yield a path's steps, then all but the first, and so on down to the file's name.

    A split's folder near the end is never dropped, since `val/1.jpg` is not `train/1.jpg`.
    """
    for start, step in enumerate(steps):
        yield steps[start:]
        if len(steps) - start <= 3 and names_a_split(step):
            return
