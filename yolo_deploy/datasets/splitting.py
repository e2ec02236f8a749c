"""Dividing a folder's files into splits: by list files, by subfolders, or a file for each."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from yolo_deploy.datasets import folders
from yolo_deploy.datasets.box_coordinates import Stated
from yolo_deploy.datasets.dataset import SPLIT_KINDS, DataSet, Reader, split_kind
from yolo_deploy.errors import InputError, listed
from yolo_deploy.files import read_lines

# What may follow the image on a line: VOC's flag for one class, or the annotation's path.
LINE_END = re.compile(r"\s+(-?1|0|\S+\.xml)$")


def split_folder(
    root: Path,
    items: Sequence[Path],
    other_files: Sequence[Path],
    read: Callable[[Sequence[Path]], list[Stated]],
) -> DataSet:
    """For formats with a file for each image: `read` takes the `items` that are in a split."""
    splits: dict[str, Reader] = {
        name: partial(read, members) for name, members in _by_subfolder(root, items).items()
    }

    def read_listed(lists: Sequence[Path]) -> list[Stated]:
        return read(_listed_items(root, items, lists))

    for name, lists in _split_lists(root, other_files).items():
        splits[name] = partial(read_listed, lists)
    return DataSet(root, splits, None if splits else partial(read, items))


def split_files(path: Path, files: Sequence[Path], read: Callable[[Path], list[Stated]]) -> DataSet:
    """For formats with a file for each split. `path` is one of the `files`, or their folder."""
    splits = {}
    for file in files:
        by_folder = folders.names_a_split(file.parent.name) and not split_kind(file.stem)
        name = file.parent.name if by_folder else file.stem
        splits[f"{file.parent.name}/{file.name}" if name in splits else name] = partial(read, file)
    if path.is_file():
        return DataSet(
            path, {n: r for n, r in splits.items() if split_kind(n)}, partial(read, path)
        )
    return DataSet(path, splits)


def _by_subfolder(root: Path, items: Sequence[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for item in items:
        if names := list(filter(folders.names_a_split, folders.steps_below(root, item)[:-1])):
            found[names[0]].append(item)
    # Beside folders such as cat/ and dog/, a lone train/ holds trains.
    if list(map(split_kind, found)) == ["train"] and sum(map(len, found.values())) < len(items):
        return {}
    return found


def _split_lists(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The lists of each split. An empty list, as tools leave them, makes no split."""
    lists, of_one_class = defaultdict(list), defaultdict(list)
    for path in folders.with_suffix(files, ".txt"):
        above = [part.lower() for part in folders.steps_below(root, path)[:-1]]
        in_image_sets = above[-1:] == ["imagesets"] or above[-2:] == ["imagesets", "main"]
        near_top = len(above) < 2 and not folders.ROLE_FOLDERS.intersection(above)
        is_list = in_image_sets or (near_top and folders.names_a_split(path.stem))
        if is_list and (lines := read_lines(path)):
            lists[path.stem].append(path)
            class_name, _, split = path.stem.rpartition("_")
            if class_name and split in SPLIT_KINDS and all(map(LINE_END.search, lines)):
                of_one_class[split].append(path)
    # Some tools write only cat_val.txt, dog_val.txt and so on, which make up val.
    return {**of_one_class, **lists}


def _listed_items(root: Path, items: Sequence[Path], lists: Sequence[Path]) -> list[Path]:
    by_name: dict[str, list[tuple[folders.Key, Path]]] = defaultdict(list)
    for item in items:
        key = folders.key_below(root, item)
        by_name[key[-1]].append((key, item))

    def matches(line: str, home: folders.Key) -> list[Path]:
        wanted = folders.key(line)
        namesakes = by_name[wanted[-1]]
        for ending in (home + wanted, *folders.endings(wanted)):
            if exact := [item for key, item in namesakes if key == ending]:
                return exact
        return [item for key, item in namesakes if key[-len(wanted) :] == wanted]

    chosen = []
    for path in lists:
        above = folders.key_below(root, path)[:-1]
        home = above[: above.index("imagesets")] if "imagesets" in above else above
        for line in read_lines(path):
            found = matches(line, home) or matches(LINE_END.sub("", line).strip('"'), home)
            if not found:
                raise InputError(f"{path} lists {line!r}, and {root} has no such labelled image")
            if len(found) > 1:
                raise InputError(f"{path}: {line!r} could be {listed(list(map(str, found)))}")
            chosen += found
    return list(dict.fromkeys(chosen))
