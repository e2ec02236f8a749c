"""A data set's splits: how its files are divided, and which split a command means."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from yolo_deploy.datasets import folders
from yolo_deploy.datasets.annotation import RawAnnotation
from yolo_deploy.datasets.box_coordinates import upright_samples
from yolo_deploy.datasets.folders import SPLIT_KINDS, split_kind
from yolo_deploy.datasets.sample import Sample
from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.files import read_lines

Reader = Callable[[], list[RawAnnotation]]

# What may follow the image on a line of a list: VOC's flag for one class, or the annotation's path.
LINE_END = re.compile(r"\s+(-?1|0|\S+\.xml)$")


@dataclass(frozen=True)
class DataSet:
    """The splits that a path offers. No label is read until `read`."""

    path: Path
    splits: Mapping[str, Reader]
    whole: Reader | None = None  # set if the path is one label file, or a folder without splits

    def read(self, split: str | None) -> list[Sample]:
        """The samples of one of `splits` or, for None, of the `whole` path."""
        reader = self.splits[split] if split else self.whole
        assert reader, "a path that only holds splits needs one to be chosen"
        if not (annotations := reader()):
            raise InputError(f"{self.describe(split)} holds no images")
        first: dict[Path, Sample] = {}
        for sample, *_ in annotations:
            if (other := first.setdefault(sample.image, sample)) is not sample:
                files = listed(sorted({str(other.annotation), str(sample.annotation)}))
                raise InputError(f"{sample.image} is labelled twice, in {files}")
        return upright_samples(annotations)

    def describe(self, split: str | None) -> str:
        """For messages: `the val split of DIR`."""
        return f"the {split} split of {self.path}" if split else str(self.path)

    def split_to_score(self, asked: str | None) -> str | None:
        """The split that was asked for, or else test, or else val."""
        return self._choose(asked, "test", "val")

    def split_to_train(self, asked: str | None) -> str | None:
        """The split that was asked for, or else trainval, or else train."""
        return self._choose(asked, "trainval", "train")

    def split_named(self, asked: str) -> str:
        """The data's own name for a split: `val` also finds `valid` and `instances_val2017`."""
        if asked in self.splits:
            return asked
        if (kind := SPLIT_KINDS.get(asked.casefold())) and (split := self.split_of_kind(kind)):
            return split
        found = [name for name in self.splits if name.endswith(f"_{asked}")]
        if len(found) == 1:
            return found[0]
        raise InputError(f"{self.path} has no split {asked!r}; {self._describe_splits()}")

    def split_of_kind(self, *kinds: str) -> str | None:
        """The split of the first of these kinds that the data has."""
        for kind in kinds:
            found = [name for name in self.splits if split_kind(name) == kind]
            found = [name for name in found if name.casefold() in SPLIT_KINDS] or found
            if len(found) > 1 and kind not in found:
                raise InputError(
                    f"{self.path} has several {kind} splits; name one: {listed(found)}"
                )
            if found:
                return kind if kind in found else found[0]
        return None

    def _choose(self, asked: str | None, *kinds: str) -> str | None:
        if asked is not None:
            return self.split_named(asked)
        if self.whole:
            return None
        if split := self.split_of_kind(*kinds):
            return split
        first, *others = self.splits
        if not others and not split_kind(first):  # such as `default`
            return first
        raise InputError(
            f"{self.path} has no {' or '.join(kinds)} split; {self._describe_splits()}. "
            f"Name one with {option('split')}."
        )

    def _describe_splits(self) -> str:
        if not self.splits:
            return "it has no splits, and all of it is used when none is named"
        return f"it has {listed(sorted(self.splits, key=lambda name: (len(name), name)), 12)}"


def split_folder(
    root: Path,
    items: Sequence[Path],
    other_files: Sequence[Path],
    read: Callable[[Sequence[Path]], list[RawAnnotation]],
) -> DataSet:
    """Divide a folder by its subfolders and list files, for formats with a file for each image.

    `items` has one path for each image, and `read` is called with those that are in a split. The
    lists, such as `val.txt`, are sought among `other_files`.
    """
    splits: dict[str, Reader] = {
        name: partial(read, members) for name, members in _by_subfolder(root, items).items()
    }

    def read_listed(lists: Sequence[Path]) -> list[RawAnnotation]:
        return read(_listed_items(root, items, lists))

    for name, lists in _split_lists(root, other_files).items():
        splits[name] = partial(read_listed, lists)
    return DataSet(root, splits, None if splits else partial(read, items))


def split_files(
    path: Path, files: Sequence[Path], read: Callable[[Path], list[RawAnnotation]]
) -> DataSet:
    """Make a split of each file, as COCO and CSV do. `path` is one of them, or their folder."""
    splits = {}
    for file in files:
        by_folder = folders.names_a_split(file.parent.name) and not split_kind(file.stem)
        name = file.parent.name if by_folder else file.stem
        splits[f"{file.parent.name}/{file.name}" if name in splits else name] = partial(read, file)
    if path.is_file():
        beside = {name: reader for name, reader in splits.items() if split_kind(name)}
        return DataSet(path, beside, whole=partial(read, path))
    return DataSet(path, splits)


def _by_subfolder(root: Path, items: Sequence[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for item in items:
        if names := list(filter(folders.names_a_split, folders.steps_below(root, item)[:-1])):
            found[names[0]].append(item)
    # Beside folders such as cat/ and dog/, a lone train/ holds photos of trains, and is no split.
    if list(map(split_kind, found)) == ["train"] and sum(map(len, found.values())) < len(items):
        return {}
    return found


def _split_lists(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """The list files of each split. Tools leave empty lists behind, and those make no split."""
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
    """The items that these list files name. Raises `InputError` unless each line names one."""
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
