"""Scoring detections on labelled images: average precision by the rules of VOC and of COCO."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.datasets import Sample
from yolo_deploy.datasets.sample import class_ids
from yolo_deploy.errors import InputError
from yolo_deploy.intervals import Array, Interval, bootstrap, with_unseen
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.reference import Floats, Found, Ints, overlap
from yolo_deploy.spec.tolerances import LOW_CONF

HIT, IGNORED, FALSE_ALARM = 1, 0, -1
PAIRS_AT_ONCE = 2**17  # bounds the memory that crowded images take

Flags = NDArray[np.bool_]
MatchOutcomes = NDArray[np.int8]  # each is HIT, IGNORED or FALSE_ALARM
MATCH_IOU = 0.5
VOC_RECALLS = np.arange(11) / 10
COCO_IOUS = np.linspace(0.5, 0.95, 10)
COCO_RECALLS = np.linspace(0, 1, 101)
COCO_MOST_DETECTIONS = 100  # of one class in one image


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


@dataclass(frozen=True)
class Curve:
    """Precision and recall after each detection, by falling score."""

    objects: int
    scores: Floats
    recall: Floats
    precision: Floats
    hits: Flags
    images: Ints  # that each detection is in

    @classmethod
    def of(cls, scores: Floats, hits: Flags, images: Ints, objects: int) -> Self:
        """From the detections that count, and the number of objects to find.

        Detections with equal scores keep their order.
        """
        order = np.argsort(-scores, kind="stable")
        found = np.cumsum(hits[order])
        precision = found / np.arange(1, len(found) + 1)
        return cls(objects, scores[order], found / objects, precision, hits[order], images[order])

    @property
    def f1(self) -> Floats:
        """The harmonic mean of precision and recall, after each detection."""
        total = np.maximum(self.precision + self.recall, 1e-30)
        f1: Floats = 2 * self.precision * self.recall / total
        return f1

    @cached_property
    def ap_11point(self) -> float:
        """The mean of the best precision at a recall of 0, 0.1 and so on up to 1 (VOC 2007)."""
        starts = np.searchsorted(self.recall, VOC_RECALLS)
        return float(np.mean([self.precision[start:].max(initial=0) for start in starts]))

    def resampled_ap(self, draws: Array, objects: Array) -> Array:
        """`ap_11point` for each of some draws of the images, or NaN for one with no object.

        Args:
            draws: `[draws, images]`: how often each draw holds each image.
            objects: The number of objects to find in each image.
        """
        hits, total = np.flatnonzero(self.hits), draws @ objects
        if not len(hits):
            return np.where(total > 0, 0.0, np.nan)
        # Precision peaks at the hits, so the false alarms between two hits are summed at once.
        counted = draws.astype(np.float32).take(self.images[: hits[-1] + 1], axis=1)
        made = np.add.reduceat(counted, [0, *hits[:-1] + 1], axis=1).cumsum(axis=1, dtype=float)
        found = counted[:, hits].cumsum(axis=1, dtype=float)
        precision, recall = found / made.clip(min=1), found / total.clip(min=1)[:, None]
        best = [precision.max(axis=1, where=recall >= level, initial=0) for level in VOC_RECALLS]
        return np.where(total > 0, np.mean(best, axis=0), np.nan)

    @cached_property
    def ap_area(self) -> float:
        """The area under the curve's envelope (VOC 2010 and later)."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(np.diff(self.recall, prepend=0) @ envelope)


@dataclass(frozen=True)
class Accuracy:
    """One model's detections on labelled images, and their scores."""

    images: int  # how many there are
    names: Sequence[str]
    detected: Detected
    truth: Truth
    curves: dict[str, Curve]  # a class with no object to find has no AP, and is left out
    pooled: Curve  # of all detections together, whatever their class

    @property
    def map_11point(self) -> float:
        """The mean over the classes of the 11-point AP, at an IoU of 0.5."""
        return float(np.mean([curve.ap_11point for curve in self.curves.values()]))

    @property
    def map_area(self) -> float:
        """The mean over the classes of the area form of AP, at an IoU of 0.5."""
        return float(np.mean([curve.ap_area for curve in self.curves.values()]))

    def resampled(self, draws: Array) -> Array:
        """`[draws, classes + 1]`: each curve's 11-point AP and then the mAP, for a bootstrap."""
        truth, aps = self.truth, []
        for name, curve in self.curves.items():
            wanted = (truth.classes == self.names.index(name)) & ~truth.difficult
            objects = np.bincount(truth.images[wanted], minlength=self.images)
            aps.append(curve.resampled_ap(draws, objects.astype(np.float64)))
        present = np.isfinite(aps).sum(axis=0)
        mean = np.where(present, np.nansum(aps, axis=0) / present.clip(min=1), np.nan)
        return np.column_stack([*aps, mean])

    @cached_property
    def ap_50_95(self) -> dict[str, float]:
        """Each class's AP by COCO's rules, averaged over IoUs from 0.5 to 0.95."""
        return coco_ap(self.detected, self.truth, self.names)

    @property
    def map_50_95(self) -> float:
        """The mean over the classes of `ap_50_95`."""
        return float(np.mean(list(self.ap_50_95.values())))


def score(
    runner: Runner,
    samples: Sequence[Sample],
    conf: float | None = None,
    iou: float | None = None,
    on_image: Callable[[], None] = lambda: None,
) -> Accuracy:
    """Run a model on labelled images and score it. `on_image` is called after each image.

    `conf` defaults to `LOW_CONF`, unless the model's is fixed, and `iou` to the dialect's.
    """
    if conf is None and not runner.metadata.fixed_thresholds:
        conf = LOW_CONF

    def detect() -> Iterator[Found]:
        with closing(runner.stream([sample.image for sample in samples], conf, iou)) as stream:
            for detections in stream:
                on_image()
                yield Found(detections.xyxy, detections.confidence, detections.class_id)

    return accuracy_of(samples, runner.spec.names, detect())


def accuracy_of(
    samples: Sequence[Sample], names: Sequence[str], found: Iterable[Found]
) -> Accuracy:
    """Score each sample's detections, which are in pixels and by falling score.

    Raises `InputError`, before it takes any of `found`, for an unknown class or no objects.
    """
    truth = Truth.of(samples, names)
    objects = truth.to_find(len(names))
    if not any(objects):
        raise InputError("the labels hold no object to find, so there is no mAP")

    detected = Detected.of([each for _, each in zip(samples, found, strict=True)])
    outcomes = match(detected, truth)
    # Equal scores go by file name, so the order in which a format lists images changes nothing.
    files = [sample.image.name for sample in samples]
    places = np.argsort(sorted(range(len(files)), key=files.__getitem__))
    counted = np.flatnonzero(outcomes != IGNORED)
    counted = counted[np.argsort(places[detected.images[counted]], kind="stable")]

    def curve(rows: Ints, count: int) -> Curve:
        return Curve.of(detected.scores[rows], outcomes[rows] == HIT, detected.images[rows], count)

    classes = detected.by_class(counted, len(names))
    curves = {
        name: curve(rows, count)
        for name, rows, count in zip(names, classes, objects, strict=True)
        if count
    }
    pooled = curve(np.concatenate(classes), sum(objects))
    return Accuracy(len(samples), names, detected, truth, curves, pooled)


def paired_changes(old: Accuracy, new: Accuracy) -> tuple[Interval, dict[str, Interval]]:
    """The change in the 11-point mAP, and in the AP of each class that both models have.

    Both are scored on each draw of the images, which cancels the luck of the draw. A bootstrap sees
    only the differences that these images show, so few objects make an interval wider than that.
    """
    names = [name for name in old.curves if name in new.curves]
    before, after = ([*map(list(each.curves).index, names), -1] for each in (old, new))
    *changes, mean = bootstrap(
        lambda draws: new.resampled(draws)[:, after] - old.resampled(draws)[:, before], old.images
    )
    by_class = zip(names, changes, strict=True)
    return with_unseen(mean, old.pooled.objects), {
        name: with_unseen(change, old.curves[name].objects) for name, change in by_class
    }


def match(detected: Detected, truth: Truth) -> MatchOutcomes:
    """Each detection's outcome. A hit is the first detection to find its nearest object.

    A detection is ignored if its nearest object is difficult, or if it is no hit and lies in a
    crowd.
    """
    outcomes = np.full(len(detected.scores), FALSE_ALARM, np.int8)
    nearest = np.full(len(detected.scores), -1)
    for rows, objects in nearby(detected, truth):
        boxes, theirs = detected.boxes.take(rows, 0), truth.boxes.take(objects, 0)
        crowds = truth.crowds[objects]
        covered = _coco_overlap(boxes[crowds], theirs[crowds], crowds[crowds])
        outcomes[rows[crowds][covered >= MATCH_IOU]] = IGNORED

        near = overlap(boxes, theirs)
        close = np.flatnonzero(~crowds & (near >= MATCH_IOU))
        close = close[np.lexsort((objects[close], -near[close]))]  # of equals, the first object
        best = close[first_of_each(rows[close])]
        nearest[rows[best]] = objects[best]

    matched = np.flatnonzero(nearest >= 0)
    outcomes[matched[first_of_each(nearest[matched])]] = HIT
    outcomes[matched[truth.difficult[nearest[matched]]]] = IGNORED
    return outcomes


def coco_ap(detected: Detected, truth: Truth, names: Sequence[str]) -> dict[str, float]:
    """The AP by COCO's rules of each class that has objects. Difficult objects count as crowds.

    Equal scores go by the order of the images.
    """
    classes = detected.by_class(np.arange(len(detected.scores)), len(names))
    ranks = np.empty_like(detected.images)  # from 0, among the detections of one image and class
    for rows in classes:
        images = detected.images[rows]
        ranks[rows] = np.arange(len(rows)) - np.searchsorted(images, images)
    outcomes = _match_as_coco(detected, truth, ranks)

    precisions = {}
    for name, rows, objects in zip(names, classes, truth.to_find(len(names)), strict=True):
        if objects:
            rows = rows[ranks[rows] < COCO_MOST_DETECTIONS]
            rows = rows[np.argsort(-detected.scores[rows], kind="stable")]
            precisions[name] = _coco_precision(outcomes.take(rows, axis=0), objects)
    return precisions


def _match_as_coco(detected: Detected, truth: Truth, ranks: Ints) -> MatchOutcomes:
    """`[detections, IoUs]`: each detection in turn takes the nearest object that is still free."""
    outcomes = np.full((len(ranks), len(COCO_IOUS)), FALSE_ALARM, np.int8)
    free = np.ones((len(truth.boxes), len(COCO_IOUS)), bool)
    for rows, objects in nearby(detected, truth):
        crowds = truth.difficult[objects]
        near = _coco_overlap(detected.boxes.take(rows, 0), truth.boxes.take(objects, 0), crowds)
        pairs, ious = np.nonzero(near[crowds, None] >= COCO_IOUS)
        outcomes[rows[crowds][pairs], ious] = IGNORED

        close = np.flatnonzero(
            ~crowds & (near >= COCO_IOUS[0]) & (ranks[rows] < COCO_MOST_DETECTIONS)
        )
        # The nearest object comes first. Of equally near ones pycocotools takes the last.
        close = close[np.lexsort((-objects[close], -near[close], ranks[rows[close]]))]
        # Detections of one rank differ in image or class, so they never want the same object.
        for turn in np.split(close, np.flatnonzero(np.diff(ranks[rows[close]])) + 1):
            pairs, ious = np.nonzero((near[turn, None] >= COCO_IOUS) & free[objects[turn]])
            nearest = first_of_each(rows[turn[pairs]] * len(COCO_IOUS) + ious)
            taken, ious = turn[pairs[nearest]], ious[nearest]
            free[objects[taken], ious] = False
            outcomes[rows[taken], ious] = HIT
    return outcomes


def _coco_precision(outcomes: MatchOutcomes, objects: int) -> float:
    """The AP of one class, from its `[detections, IoUs]` by falling score."""
    precisions = []
    for at_one_iou in outcomes.T.copy():
        # Precision peaks at the hits, so the false alarms between them need no value.
        places = np.flatnonzero(at_one_iou[at_one_iou != IGNORED] == HIT) + 1
        hits = np.arange(1, len(places) + 1)
        precision = np.append(hits / places, 0)  # 0 for a recall not reached
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        precisions.append(envelope[np.searchsorted(hits / objects, COCO_RECALLS)])
    return float(np.mean(precisions))


def _coco_overlap(boxes: Floats, objects: Floats, crowds: Flags) -> Floats:
    """The IoU of each box with the object in its row or, with a crowd, the box's share in it."""
    left, top, right, bottom = boxes.T.astype(np.float64)
    x1, y1, x2, y2 = objects.T
    width = np.minimum(right, x2) - np.maximum(left, x1)
    height = np.minimum(bottom, y2) - np.maximum(top, y1)
    shared = width.clip(min=0) * height.clip(min=0)
    own, other = (right - left) * (bottom - top), (x2 - x1) * (y2 - y1)
    ratio: Floats = shared / np.where(crowds, own, own + other - shared).clip(min=1e-30)
    return ratio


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
