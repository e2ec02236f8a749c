"""Scoring one network under many specs, and telling a real difference from chance."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from yolo_deploy.datasets import Sample
from yolo_deploy.identify.network import Outputs
from yolo_deploy.images.preprocess import from_frame
from yolo_deploy.images.read import read_picture
from yolo_deploy.measure.accuracy import EVAL_CONF, Curve, evaluate, match
from yolo_deploy.measure.pairs import HIT, IGNORED, Detected, Outcomes, Truth
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import Size, Spec

FIRST_LOOK = 40  # images; a comparison doubles them until it is clear
FOLDS = 20
# In standard errors. Stopping early asks for more, since each look is another chance to err.
CLEAR_EARLY, CLEAR_AT_LAST = 3.5, 2.0


class LabelScores:
    """Average precision on the first so many of some labelled images."""

    def __init__(self, outputs: Outputs, samples: Sequence[Sample]) -> None:
        self.outputs, self.samples = outputs, samples
        self.size_of = cache(lambda image: Size(*read_picture(image).size))
        self._found: dict[Spec, list[Found]] = {}

    def map_11point(self, spec: Spec, count: int) -> float:
        """VOC's mAP."""
        return evaluate(self.samples[:count], spec.names, self._detect(spec, count)).map_11point

    def pooled_ap(self, spec: Spec) -> float:
        """AP with the classes pooled, at a first look."""
        return float(self._jackknife(spec, FIRST_LOOK).mean())

    def compare(self, first: Spec, second: Spec) -> int:
        """1 if the first is better, -1 if it is worse, and 0 if these images cannot tell."""
        count = FIRST_LOOK
        while True:
            gains = self._jackknife(first, count) - self._jackknife(second, count)
            error = gains.std() * np.sqrt(len(gains) - 1)
            last = count >= len(self.samples)
            if abs(gains.mean()) > (CLEAR_AT_LAST if last else CLEAR_EARLY) * error + 1e-3:
                return int(np.sign(gains.mean()))
            if last:
                return 0
            count *= 2

    def hit_scores(self, spec: Spec, count: int) -> Floats:
        """The scores of the detections that found an object."""
        detected, _, outcomes = self._match(spec, count)
        return detected.scores[np.flatnonzero(outcomes == HIT)]

    def _match(self, spec: Spec, count: int) -> tuple[Detected, Truth, Outcomes]:
        detected = Detected.of(self._detect(spec, count))
        truth = Truth.of(self.samples[:count], spec.names)
        return detected, truth, match(detected, truth)

    def _jackknife(self, spec: Spec, count: int) -> Floats:
        """AP with each fold of the images left out. Classes are pooled: rare ones are noisy."""
        detected, truth, outcomes = self._match(spec, count)
        values = []
        for fold in range(min(FOLDS, count, len(self.samples))):
            rows = (detected.images % FOLDS != fold) & (outcomes != IGNORED)
            objects = int(((truth.images % FOLDS != fold) & ~truth.difficult).sum())
            curve = Curve.of(detected.scores[rows], outcomes[rows] == HIT, max(objects, 1))
            values.append(curve.ap_area)
        return np.array(values)

    def _detect(self, spec: Spec, count: int) -> list[Found]:
        found = self._found.setdefault(spec, [])
        images = [sample.image for sample in self.samples[len(found) : count]]
        for image, output in zip(images, self.outputs.of(images, spec.dialect), strict=True):
            size, detected = (
                self.size_of(image),
                reference.detect(output, spec, EVAL_CONF, spec.dialect.iou),
            )
            boxes = from_frame(detected.boxes, size, spec.size, spec.dialect)
            found.append(detected._replace(boxes=boxes).in_pixels(size))
        return found[:count]
