"""The objects and detections of many images as flat arrays, and the pairs that may match."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.datasets.sample import Sample, class_ids
from yolo_deploy.spec.reference import Floats, Found, Ints

HIT, IGNORED, FALSE_ALARM = 1, 0, -1
PAIRS_AT_ONCE = 2**17  # bounds the memory that crowded images take

Flags = NDArray[np.bool_]
Outcomes = NDArray[np.int8]  # each is HIT, IGNORED or FALSE_ALARM


class Truth(NamedTuple):
    """The labelled objects of all images, with a row for each, image by image."""

    images: Ints
    boxes: Floats
    classes: Ints
    difficult: Flags
    crowds: Flags

    @classmethod
    def of(cls, samples: Sequence[Sample], names: Sequence[str]) -> Self:
        """Raises `InputError` for a class that is not in `names`."""
        counts = [len(sample.labels) for sample in samples]
        images = np.repeat(np.arange(len(samples)), counts)
        boxes = np.concatenate([sample.boxes for sample in samples])
        difficult = np.concatenate([sample.difficult for sample in samples])
        starts = zip(samples, itertools.accumulate(counts, initial=0), strict=False)
        crowds = np.zeros(len(images), bool)
        crowds[[start + row for sample, start in starts for row in sample.crowd_rows]] = True
        return cls(images, boxes, class_ids(samples, names), difficult, crowds)

    def to_find(self, class_count: int) -> list[int]:
        """The number of objects in each class, without the difficult ones."""
        return list(map(int, np.bincount(self.classes[~self.difficult], minlength=class_count)))


class Detected(NamedTuple):
    """The detections of all images, with a row for each: image by image, then by falling score."""

    images: Ints
    boxes: Floats
    scores: Floats
    classes: Ints

    @classmethod
    def of(cls, found: Sequence[Found]) -> Self:
        """Join the detections of each image."""
        images = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])
        return cls(images, *map(np.concatenate, zip(*found, strict=True)))

    def by_class(self, rows: Ints, class_count: int) -> list[Ints]:
        """Divide these rows among the classes. Each class's rows keep their order."""
        classes = self.classes[rows].astype(np.min_scalar_type(class_count))  # for a radix sort
        ends = np.bincount(classes, minlength=class_count).cumsum()
        return np.split(rows[np.argsort(classes, kind="stable")], ends[:-1])


def nearby(detected: Detected, truth: Truth) -> Iterator[tuple[Ints, Ints]]:
    """Yield pairs of rows: a detection, and an object of its image and class that is near it.

    Every pair whose boxes intersect is among them. The pairs come in the order of the detections,
    in batches of about `PAIRS_AT_ONCE`, and all the pairs of one detection are in one batch.
    """
    class_count = 1 + int(max(each.classes.max(initial=0) for each in (detected, truth)))

    def edges(table: Detected | Truth, column: int) -> NDArray[np.complex128]:
        """Keys that sort by image and class, and then by an edge, as complex numbers do."""
        keys = (table.images * class_count + table.classes).astype(np.complex128)
        keys.imag = table.boxes[:, column]
        return keys

    # With the objects sorted by their left edge, those in a detection's reach are one range.
    order = np.argsort(lefts := edges(truth, 0))
    rights = np.maximum.accumulate(edges(truth, 2)[order])
    firsts = np.searchsorted(rights, edges(detected, 0))
    counts = np.searchsorted(lefts[order], edges(detected, 2)) - firsts
    tops, bottoms = truth.boxes[order, 1], truth.boxes[order, 3]

    paired = np.flatnonzero(counts > 0)
    batch_numbers = counts[paired].cumsum() // PAIRS_AT_ONCE
    for batch in np.split(paired, np.flatnonzero(np.diff(batch_numbers)) + 1):
        repeats = counts[batch]
        starts = repeats.cumsum() - repeats
        places = np.arange(repeats.sum()) + (firsts[batch] - starts).repeat(repeats)
        top, bottom = (detected.boxes[batch, column].repeat(repeats) for column in (1, 3))
        kept = np.flatnonzero((top < bottoms[places]) & (bottom > tops[places]))
        yield batch.repeat(repeats)[kept], order[places[kept]]


def first_of_each(values: Ints) -> Ints:
    """The index at which each distinct value first occurs."""
    return np.unique(values, return_index=True)[1]
