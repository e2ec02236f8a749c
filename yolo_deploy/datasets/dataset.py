"""A data set's splits, and which of them a command means."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from yolo_deploy.datasets.box_coordinates import Stated, place
from yolo_deploy.datasets.sample import Sample
from yolo_deploy.errors import InputError, listed

Reader = Callable[[], list[Stated]]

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


def words(name: str) -> list[str]:
    """The runs of letters in a name, in lower case."""
    return re.findall(r"[^\W\d_]+", name.casefold())


def split_kind(name: str) -> str | None:
    """Train, trainval, val or test, for a name such as `Valid` or `instances_val2017`."""
    kinds = {SPLIT_KINDS[word] for word in words(name) if word in SPLIT_KINDS}
    if kinds == {"train", "val"}:
        return "trainval"
    return kinds.pop() if len(kinds) == 1 else None


@dataclass(frozen=True)
class DataSet:
    """The splits that a path offers. No label is read until `read`."""

    path: Path
    splits: Mapping[str, Reader]
    whole: Reader | None = None  # what the path holds by itself: one file, or an unsplit folder

    def read(self, split: str | None) -> list[Sample]:
        """The samples of one of `splits` or, for None, of the path by itself."""
        reader = self.splits[split] if split else self.whole
        assert reader, "a path that only holds splits needs one to be chosen"
        if not (stated := reader()):
            raise InputError(f"{self.describe(split)} holds no images")
        first: dict[Path, Sample] = {}
        for sample, *_ in stated:
            if (other := first.setdefault(sample.image, sample)) is not sample:
                files = listed(sorted({str(other.annotation), str(sample.annotation)}))
                raise InputError(f"{sample.image} is labelled twice, in {files}")
        return place(stated)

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
        raise InputError(f"{self.path} has no split {asked!r}; {self._on_offer()}")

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
            f"{self.path} has no {' or '.join(kinds)} split; {self._on_offer()}. "
            "Name one with --split."
        )

    def _on_offer(self) -> str:
        if not self.splits:
            return "it has no splits, and all of it is used when none is named"
        return f"it has {listed(sorted(self.splits, key=lambda name: (len(name), name)), 12)}"
