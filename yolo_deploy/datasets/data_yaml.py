"""A data.yaml: the class names of YOLO text labels, and where the images of each split are."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from yolo_deploy.datasets import folders, yolo
from yolo_deploy.datasets.box_coordinates import Stated
from yolo_deploy.datasets.dataset import SPLIT_KINDS, DataSet
from yolo_deploy.datasets.yolo_files import declared_names
from yolo_deploy.errors import InputError, listed
from yolo_deploy.files import read_lines
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.spec.names import read_document

UNSET = ("", "null", "~", "None")


def find(path: Path) -> DataSet | None:
    """The data that a YAML file describes. `path` may also be its folder."""
    if path.is_file():
        return _open(path) if folders.with_suffix([path], ".yaml", ".yml") else None
    files = folders.with_suffix(folders.children(path), ".yaml", ".yml")
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    files = usual or list(filter(declared_names, files))  # a CI file has a `test` key too
    files = [file for file in files if _sources(read_document(file))]
    if len(files) > 1:
        raise InputError(f"name one of {listed([str(file) for file in files])} with --data")
    return _open(files[0]) if files else None


def _open(path: Path) -> DataSet:
    document = read_document(path)
    if not isinstance(document, dict) or not (sources := _sources(document)):
        raise InputError(f"{path} must give the images under `train`, `val` or `test`")
    base = document.get("path", "")
    if not all(isinstance(each, str) for each in chain([base], *sources.values())):
        raise InputError(f"{path}: `path` must be a path, and a split a path or a list of paths")
    homes = [path.parent]
    if base not in UNSET:
        homes.insert(0, folders.locate(base, [path.parent]) or path.parent / base)

    # Roboflow names a test folder even when it writes none.
    if len(sources) > 1 and not any(folders.locate(s, homes) for s in sources.get("test", [])):
        sources.pop("test", None)
    splits = {name: partial(_read, path, homes, written) for name, written in sources.items()}
    return DataSet(path, splits)


def _sources(document: Any) -> dict[str, list[str]]:
    """The folders or list files of each split, as they are written."""
    entries = document.items() if isinstance(document, dict) else ()
    return {
        name: value if isinstance(value, list) else [value]
        for name, value in entries
        if name.lower() in SPLIT_KINDS and isinstance(value, str | list) and value not in UNSET
    }


def _read(path: Path, homes: list[Path], sources: list[str]) -> list[Stated]:
    images = []
    for written in dict.fromkeys(sources):
        source = _locate(written, homes, path)
        if source.is_dir():
            found = folders.with_suffix(folders.walk(source), *SUFFIXES)
            images += folders.in_role_folder(found, source, folders.IMAGE_FOLDERS) or found
        else:
            near = [source.parent, *homes]
            images += [_locate(line, near, source) for line in read_lines(source)]
    return yolo.read_images(list(dict.fromkeys(images)), path.parent, declared_names(path))


def _locate(written: str, homes: list[Path], named_in: Path) -> Path:
    found = folders.locate(written, homes)
    if not found:
        raise InputError(f"{named_in} names {written!r}, which is not in {homes[0].absolute()}")
    # Roboflow writes ../train/images for the folder beside the file.
    beside = named_in.parent / written.removeprefix("../")
    if written.startswith("../") and beside.exists() and not beside.samefile(found):
        raise InputError(f"{named_in}: {written!r} could be {beside} or {found}; write which")
    return found
