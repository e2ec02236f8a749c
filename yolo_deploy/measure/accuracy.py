"""Scoring detections on labelled images: average precision by the rules of the VOC devkit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from yolo_deploy.datasets import Sample
from yolo_deploy.errors import InputError
from yolo_deploy.measure import coco_ap
from yolo_deploy.measure.pairs import (
    FALSE_ALARM,
    HIT,
    IGNORED,
    Detected,
    Flags,
    Outcomes,
    Truth,
    first_of_each,
    nearby,
)
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.reference import Floats, Found, Ints, overlap

EVAL_CONF = 0.001
MATCH_IOU = 0.5


@dataclass(frozen=True)
class Curve:
    """Precision and recall after each detection, by falling score."""

    objects: int
    scores: Floats
    recall: Floats
    precision: Floats

    @classmethod
    def of(cls, scores: Floats, hits: Flags, objects: int) -> Self:
        """From the detections that count, and the number of objects to find.

        Detections with equal scores keep their order.
        """
        order = np.argsort(-scores, kind="stable")
        found = np.cumsum(hits[order])
        return cls(objects, scores[order], found / objects, found / np.arange(1, len(found) + 1))

    @cached_property
    def ap_11point(self) -> float:
        """The mean of the best precision at a recall of 0, 0.1 and so on up to 1 (VOC 2007)."""
        starts = np.searchsorted(self.recall, np.arange(11) / 10)
        return float(np.mean([self.precision[start:].max(initial=0) for start in starts]))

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

    @cached_property
    def ap_50_95(self) -> dict[str, float]:
        """Each class's AP by COCO's rules, averaged over IoUs from 0.5 to 0.95."""
        return coco_ap.by_class(self.detected, self.truth, self.names)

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

    `conf` defaults to `EVAL_CONF`, unless the model's is fixed, and `iou` to the dialect's.
    """
    if conf is None and not runner.metadata.fixed_thresholds:
        conf = EVAL_CONF

    def detect() -> Iterator[Found]:
        with closing(runner.stream([sample.image for sample in samples], conf, iou)) as stream:
            for detections in stream:
                on_image()
                yield Found(detections.xyxy, detections.confidence, detections.class_id)

    return evaluate(samples, runner.spec.names, detect())


def evaluate(samples: Sequence[Sample], names: Sequence[str], found: Iterable[Found]) -> Accuracy:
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
        return Curve.of(detected.scores[rows], outcomes[rows] == HIT, count)

    classes = detected.by_class(counted, len(names))
    curves = {
        name: curve(rows, count)
        for name, rows, count in zip(names, classes, objects, strict=True)
        if count
    }
    pooled = curve(np.concatenate(classes), sum(objects))
    return Accuracy(len(samples), names, detected, truth, curves, pooled)


def match(detected: Detected, truth: Truth) -> Outcomes:
    """Each detection's outcome. A hit is the first detection to find its nearest object.

    A detection is ignored if its nearest object is difficult, or if it is no hit and lies in a
    crowd.
    """
    outcomes = np.full(len(detected.scores), FALSE_ALARM, np.int8)
    nearest = np.full(len(detected.scores), -1)
    for rows, objects in nearby(detected, truth):
        boxes, theirs = detected.boxes.take(rows, 0), truth.boxes.take(objects, 0)
        crowds = truth.crowds[objects]
        covered = coco_ap.overlaps(boxes[crowds], theirs[crowds], crowds[crowds])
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
