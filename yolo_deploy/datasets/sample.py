"""One labelled image, whatever format it came in."""

import filecmp
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.errors import InputError, listed, option


@dataclass(frozen=True)
class Sample:
    """An image and its objects."""

    image: Path
    annotation: Path  # the file that the labels came from
    boxes: NDArray[np.float64]  # [n, 4] xyxy in the upright image, with x2 and y2 past the object
    labels: tuple[str | int, ...]  # class names or, where the data has none, class indices
    difficult: NDArray[np.bool_]  # [n] neither a hit nor a miss; crowds are difficult
    crowd_rows: tuple[int, ...] = ()  # the boxes that hold a crowd, not one object
    class_order: tuple[str, ...] = ()  # the data's own list of classes, if it has one

    def class_ids(self, names: Sequence[str]) -> NDArray[np.int64]:
        """Each object's index in `names`. Raises `InputError` for a class that is not there."""
        return class_ids([self], names)


def class_ids(samples: Sequence[Sample], names: Sequence[str]) -> NDArray[np.int64]:
    """The index in `names` of every sample's objects. Raises `InputError` for an unknown class."""
    ids: dict[str | int, int] = {composed(name): index for index, name in enumerate(names)}
    ids |= {index: index for index in range(len(names))}
    found = []
    for sample in samples:
        for label in sample.labels:
            if label not in ids:
                raise InputError(f"{sample.annotation}: {_unknown_class(label, names)}")
            found.append(ids[label])
    return np.array(found, dtype=np.int64)


def _unknown_class(label: str | int, names: Sequence[str]) -> str:
    if isinstance(label, int):
        return f"there is no class {label}; the model's classes are 0 to {len(names) - 1}"
    for name in names:
        if composed(name).casefold() == label.casefold():
            return f"the class {label!r} differs only in letter case from the model's {name!r}"
    return f"unknown class {label!r}; the model's classes are {listed(names)}"


def are_unnamed(samples: Sequence[Sample]) -> bool:
    """Whether the labels give their classes by index alone."""
    return any(isinstance(label, int) for sample in samples for label in sample.labels)


def class_names(samples: Sequence[Sample]) -> tuple[str, ...]:
    """The classes of the data: in its own order if it has one, or else sorted.

    Classes without names are called "0", "1" and so on. Raises `InputError` if two names differ
    only in letter case.
    """
    seen_in = {label: sample.annotation for sample in samples for label in sample.labels}
    spellings: dict[str, str] = {}
    for name in sorted(label for label in seen_in if isinstance(label, str)):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"the classes {other!r} (in {seen_in[other]}) and {name!r} (in {seen_in[name]}) "
                "differ only in letter case. Spell them alike or, if they are two classes, list "
                f"both in {option('names')}."
            )
    names = dict.fromkeys([*samples[0].class_order, *spellings.values()])
    count = 1 + max((label for label in seen_in if isinstance(label, int)), default=-1)
    return tuple(names or map(str, range(count)))


def without(samples: Sequence[Sample], others: Sequence[Sample]) -> list[Sample]:
    """The samples whose image is not among `others`, nor a link to or same-named copy of one."""
    targets = {other.image.resolve() for other in others}
    namesakes = defaultdict(list)
    for other in others:
        namesakes[other.image.name].append(other.image)

    def among_others(image: Path) -> bool:
        copies = (filecmp.cmp(image, other, shallow=False) for other in namesakes[image.name])
        return image.resolve() in targets or any(copies)

    return [sample for sample in samples if not among_others(sample.image)]


def composed(text: str) -> str:
    """The text in Unicode's NFC form. macOS spells an accented letter as two code points."""
    return unicodedata.normalize("NFC", text)
