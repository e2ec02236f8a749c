"""Where YOLO text labels keep their files: each image's label file, and the class names."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from yolo_deploy.datasets import folders
from yolo_deploy.errors import InputError, counted, listed
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.spec.names import names_by_id, read_document, read_names

log = logging.getLogger(__name__)

ClassNames = Mapping[int, str]  # empty if the data has none

# These match in any letter case. Where a folder has several, the earliest name is used.
NAME_FILES = (
    "classes.txt",
    "classes.names",
    "obj.names",
    "labels.txt",
    "_darknet.labels",
    "data.yaml",
    "dataset.yaml",
)
OTHER_NAME_SUFFIXES = (".names", ".yaml", ".yml")
LABEL_LINE = re.compile(rb"\d(\s+[-+.\de]+){4}")


class _Category(msgspec.Struct):
    id: int
    name: str


class _Notes(msgspec.Struct):
    """Label Studio's notes.json. Its classes.txt is not in the order of ids that a user chose."""

    categories: list[_Category]


def label_files(images: Sequence[Path]) -> dict[Path, Path]:
    """The label file of each image that has one."""

    @cache
    def labels_for(folder: Path) -> dict[str, Path]:
        texts = reversed(_texts_for(folder))  # so the first folder's file wins
        by_name = {folders.bare_name(path.name): path for path in texts}
        return {name.lower(): path for name, path in by_name.items()} | by_name

    found = {}
    for image in images:
        labels, name = labels_for(image.parent), folders.bare_name(image.name)
        if label := labels.get(name) or labels.get(name.lower()):
            found[image] = label
    return found


def check_unlabelled(unlabelled: Sequence[Path], labelled: int) -> None:
    """An image without a label file has no objects, unless its file was renamed or misplaced.

    Raises `InputError` where the label files that have no image make that likely.
    """
    homes = {image.parent for image in unlabelled}
    homes |= {top for home in homes if (top := _images_folder(home))}
    if not (strays := sorted(path for home in homes for path in _without_image(home))):
        return
    by_name = {_name(image): image for image in unlabelled}
    for stray in strays:
        if image := by_name.get(_name(stray)):
            raise InputError(
                f"{stray} has no image, and {image} has no label file. If they belong together, "
                "give the labels the same subfolders as the images."
            )
    doubt = (
        f"there is no image for {counted(len(strays), 'label file')}, such as {strays[0]}, and no "
        f"label file for {counted(len(unlabelled), 'image')}, such as {unlabelled[0]}"
    )
    if min(len(strays), len(unlabelled)) > labelled:
        raise InputError(f"{doubt}. Give each label file its image's name, or remove it.")
    log.warning("%s. Such an image is taken to have no objects.", doubt)


def _without_image(folder: Path) -> list[Path]:
    """The label files for this folder of images that hold boxes and match none of the images."""
    names = set(map(_name, folders.with_suffix(folders.children(folder), *SUFFIXES)))
    texts = [path for path in _texts_for(folder) if _name(path) not in names]
    return [path for path in texts if LABEL_LINE.search(path.read_bytes()[:200])]


def _name(path: Path) -> str:
    return folders.bare_name(path.name).lower()


def _texts_for(folder: Path) -> list[Path]:
    files = [path for place in _label_folders(folder) for path in folders.children(place)]
    return folders.with_suffix(files, ".txt")


def _label_folders(folder: Path) -> list[Path]:
    """Where a folder's labels may be: `labels/val` for `images/val`, and then the folder itself."""
    if not (top := _images_folder(folder)):
        return [*folders.subfolders(folder, ("labels",)), folder]
    mirrored = folders.subfolders(top.parent, ("labels", *folders.LABEL_FOLDERS))
    for step in folder.relative_to(top).parts:
        mirrored = [inner for outer in mirrored for inner in _subfolders_named(outer, step)]
    return [*dict.fromkeys(mirrored), folder]


def _subfolders_named(folder: Path, name: str) -> list[Path]:
    exact = folder / name
    return [exact] if exact.is_dir() else folders.subfolders(folder, [name.lower()])


def _images_folder(folder: Path) -> Path | None:
    above = (folder, *folder.parents)
    return next((each for each in above if each.name.lower() in folders.IMAGE_FOLDERS), None)


def nearest_names(folder: Path, root: Path) -> ClassNames:
    """The names that a file in the labels' folder, or above it up to `root`, gives."""
    folder, top = folder.absolute(), root.absolute()
    while folders.names_a_split(top.name) or top.name.lower() in folders.ROLE_FOLDERS:
        top = top.parent  # the root is a part of a data set, such as valid/images
    places = (folder, *(above for above in folder.parents if above.is_relative_to(top)))
    return next(filter(None, map(_names_in, places)), {})


def _names_in(folder: Path) -> ClassNames:
    files = folders.children(folder)
    usual = (path for name in NAME_FILES for path in files if path.name.lower() == name)
    if names := next(filter(None, map(declared_names, usual)), None):
        return names
    others = folders.with_suffix(files, *OTHER_NAME_SUFFIXES)
    offered = {str(path): names for path in others if (names := declared_names(path))}
    names = next(iter(offered.values()), {})
    if any(other != names for other in offered.values()):
        raise InputError(
            f"{listed(list(offered))} give different class names. "
            "List the right ones in a classes.txt beside them."
        )
    return names


def declared_names(path: Path) -> ClassNames:
    """The names in a list of classes or in a YAML file, which may have none."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return _with_ids(read_names(path), path.with_name("notes.json"))
    document = read_document(path) if re.search(b"names|kpt_shape", path.read_bytes()) else None
    if isinstance(document, dict) and "kpt_shape" in document:  # its lines can pass for polygons
        raise InputError(f"{path} describes keypoint labels; export them as boxes")
    if not isinstance(document, dict) or not document.get("names"):
        return {}
    try:
        return names_by_id(document["names"])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _with_ids(names: Sequence[str], notes: Path) -> ClassNames:
    """A name's id is its place in the list, unless Label Studio's notes number the same list."""
    with suppress(InputError, msgspec.ValidationError):  # there are none, or not Label Studio's
        categories = msgspec.convert(read_document(notes), _Notes).categories
        if [category.name for category in categories] == list(names):
            return dict(sorted((category.id, category.name) for category in categories))
    return dict(enumerate(names))
