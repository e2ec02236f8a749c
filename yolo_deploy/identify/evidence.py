"""How near a spec comes to the user's detections, box by box."""

from collections.abc import Iterable, Sequence

import numpy as np

from yolo_deploy.identify.network import Outputs
from yolo_deploy.identify.variations import oddity
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.expected.decoded import Decoded
from yolo_deploy.verify.expected.file import Photo

EXACT = 3e-6  # an error that FP32 alone can make
ODDITY_COST = 0.3  # for each key that differs from a built-in dialect, shared among the boxes
RANK_COST = 0.5
BOX_WEIGHT = 2  # four sides are harder to hit by luck than one score
SAMPLE_PHOTOS = range(4, 9)
SAMPLE_BOXES = 30
BOXES_A_PHOTO = 10


class Evidence:
    """Some photos, the user's detections in them, and the network to hold against those."""

    def __init__(self, outputs: Outputs, photos: Sequence[Photo]) -> None:
        self.outputs, self.photos = outputs, photos
        self._costs: dict[Spec, float] = {}

    def sample(self) -> "Evidence":
        """A few photos and boxes, which are enough to steer by and quicker to run."""
        chosen: list[Photo] = []
        for photo in sorted(self.photos, key=lambda photo: -len(photo.found.scores)):
            boxes = sum(len(each.found.scores) for each in chosen)
            enough = boxes >= SAMPLE_BOXES and len(chosen) >= SAMPLE_PHOTOS[0]
            if enough or len(chosen) == SAMPLE_PHOTOS[-1] or not len(photo.found.scores):
                break
            step = -(-len(photo.found.scores) // BOXES_A_PHOTO)
            chosen.append(photo._replace(found=photo.found.rows(np.s_[::step])))
        return Evidence(self.outputs, chosen)

    def decode(self, spec: Spec) -> list[Decoded]:
        """Each photo, as this spec feeds and reads the network."""
        outputs = self.outputs.of([photo.path for photo in self.photos], spec.dialect)
        return [Decoded(*pair, spec) for pair in zip(self.photos, outputs, strict=True)]

    def cost(self, spec: Spec) -> float:
        """The mean log of the errors. Any part that is exactly right gains much, at any scale.

        Among many boxes, some are near the user's by luck. But those are not the ones with the
        highest scores, so a box also costs the log of its rank.
        """
        if spec not in self._costs:
            decoded = self.decode(spec)
            boxes, scores = _errors(decoded)
            ranks = np.concatenate([each.ranks() for each in decoded])
            logs = BOX_WEIGHT * _log(boxes) + _log(scores) + RANK_COST * np.log(ranks)
            self._costs[spec] = float(logs.sum() + ODDITY_COST * oddity(spec)) / len(logs)
        return self._costs[spec]

    def error(self, spec: Spec) -> float:
        """The mean error. Unlike the cost, it gains little from fitting a few boxes by chance."""
        boxes, scores = _errors(self.decode(spec))
        return float(boxes.mean() + scores.mean()) + EXACT

    def is_exact(self, spec: Spec) -> bool:
        """Whether nothing but FP32 rounding is left to mend."""
        return self.error(spec) < 2 * EXACT

    def best(self, specs: Iterable[Spec]) -> Spec:
        """The first of those with the least cost."""
        return min(specs, key=self.cost)


def _log(errors: Floats) -> Floats:
    """With a floor at the smaller errors, so that one lucky hit gains little."""
    logs: Floats = np.log(errors + np.sort(errors)[len(errors) // 3] + EXACT)
    return logs


def _errors(decoded: Sequence[Decoded]) -> tuple[Floats, Floats]:
    """How far each of the user's boxes and scores is from the nearest of the network's."""
    boxes = np.abs(np.concatenate([each.box_errors() for each in decoded])).max(axis=1)
    scores = np.abs(np.concatenate([each.score_errors() for each in decoded]))
    if decoded[0].spec.dialect.score == "conf":  # such a score says nothing of the class
        scores += np.concatenate([each.class_gaps() for each in decoded])
    return boxes, scores
