"""How the user's own detections compare with a network's: box by box, and then as lists.

The boxes and scores show how much noise lies between the user's code and ours. Only that much
noise may excuse a difference in the lists, so where the values agree exactly, the lists must too.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.checks.expected_file import ExpectedFile as ExpectedFile
from yolo_deploy.checks.expected_file import Photo as Photo
from yolo_deploy.checks.expected_file import read_expected as read_expected
from yolo_deploy.checks.matching import ListCounts, ListRules, Noise, Offered, Places
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Ints
from yolo_deploy.spec.spec import Dialect, Spec
from yolo_deploy.spec.tolerances import (
    FEWEST_EXPECTED_BOXES,
    MOST_NEAR_TIES,
    PIXEL_NOISE,
    ROUNDING,
    UNSEEN_NOISE,
    Limits,
)


class DecodedPhoto(Offered):
    """Every box and score that the network offers for a photo, and the nearest to the user's."""

    def __init__(self, photo: Photo, output: Floats, spec: Spec) -> None:
        super().__init__(output, spec, photo.size)
        self.photo, self.output = photo, output
        self.theirs = self.trace(photo.found)

    def box_errors(self, places: Places | None = None) -> Floats:
        """`[n, 4]`: our boxes less the user's."""
        cell, box, _ = places or self.theirs
        errors: Floats = self.boxes[cell, box] - self.photo.found.boxes
        return errors

    def score_errors(self, places: Places | None = None) -> Floats:
        """`[n]`: our scores less the user's, relative to a raw score that is larger than 1."""
        wanted = self.photo.found.scores
        errors: Floats = self.scores[places or self.theirs] - wanted
        return errors / np.maximum(np.abs(wanted), 1)

    def class_gaps(self) -> Floats:
        """`[n]`: how far each of the user's classes is from being its cell's top class."""
        cell, _, label = self.theirs
        top = self.grid.classes[cell].argmax(axis=1)
        gaps: Floats = self.grid.classes[cell, top] - self.grid.classes[cell, label]
        if self.spec.dialect.activations["classes"] != "clamp":
            return gaps
        # A tie that a clamp makes goes to the first class, until a value is back within 0..1.
        raw = reference.split_fields(self.output, self.spec)["classes"]
        beyond = np.maximum(raw[cell, top] - 1, -raw[cell, label]).clip(0)
        return np.where((gaps == 0) & (top != label), beyond, gaps)

    def ranks(self) -> Ints:
        """`[n]`: each of the user's boxes' place by score among all of the photo's."""
        best = self.scores.max(axis=-1).ravel()
        ranks: Ints = 1 + (best > self.scores[self.theirs][:, None]).sum(axis=1)
        return ranks

    def overlaps(self, first: Places, second: Places, dialect: Dialect) -> Floats:
        """`[n, m]`: the overlaps that NMS sees, or -1 for a pair that it does not compare."""
        boxes = reference.nms_boxes(self.grid.boxes, dialect, self.spec.size)
        one, other = boxes[first.cell, first.box], boxes[second.cell, second.box]
        shared = reference.overlap(one[:, None], other, dialect.overlap)
        compared = (first.label[:, None] == second.label) | (dialect.nms_scope == "all")
        return np.where(compared, shared, -1)


def differences(lists: ListCounts) -> int:
    """Boxes that only one list has. Near ties count only if they are too many to be chance."""
    many = lists.near_ties > max(2, MOST_NEAR_TIES * lists.same)
    return lists.missing + lists.extra + (lists.near_ties if many else 0)


def _noise_limits(scores: Floats, score_error: float) -> Limits:
    # Where every score is small, a fixed limit would let any of them pass.
    score_limit = min(PIXEL_NOISE.scores, float(np.abs(scores).max()) / 4) + ROUNDING
    # Noise that leaves the scores alone does not move the boxes far.
    moved = np.clip(4 * score_error / score_limit, 0.25, 1)
    return Limits(score_limit, float(PIXEL_NOISE.boxes * moved))


class Comparison:
    """The errors of the user's boxes and scores, and the noise that they show."""

    def __init__(self, photos: Sequence[DecodedPhoto], limits: Limits | None = None) -> None:
        """By default, the limits allow for noise in the pixels that the network was given."""
        self.photos = photos
        scores = np.concatenate([each.photo.found.scores for each in photos])
        score_errors = np.abs(np.concatenate([each.score_errors() for each in photos]))
        box_errors = np.abs(np.concatenate([each.box_errors() for each in photos])).max(axis=1)
        rounding = np.concatenate(
            [np.full(len(each.theirs.cell), each.photo.rounding) for each in photos]
        )
        self.count = len(scores)
        self.score_error, self.box_error = float(score_errors.max()), float(box_errors.max())

        self.score_limit, self.box_limit = limits or _noise_limits(scores, self.score_error)
        score_noise = min(self.score_error, self.score_limit)
        self._wrong_box = box_errors > self.box_limit + rounding
        self._wrong_score = score_errors > self.score_limit

        # A score is a conf times a class value, so each of those has more noise than it.
        top_conf = max(np.abs(each.grid.conf).max() for each in photos)
        top_score = max(np.abs(each.scores).max() for each in photos)
        factor = np.clip(min(top_conf, top_score / max(top_conf, ROUNDING)), ROUNDING, 1)
        # The errors of weak boxes are smaller than those of strong ones.
        weakest = np.argsort(scores)[: max(self.count // 2, FEWEST_EXPECTED_BOXES)]
        weak_noise = min(float(score_errors[weakest].max()), score_noise)
        self._factor = float(factor)
        self.noise = Noise(
            scores=UNSEEN_NOISE * score_noise + ROUNDING,
            factors=float(UNSEEN_NOISE * score_noise / factor) + ROUNDING,
            # The threshold is inferred from one box, so that box's error counts too.
            threshold=2 * UNSEEN_NOISE * weak_noise + ROUNDING,
            boxes=float(box_errors[~self._wrong_box].max(initial=0)) + ROUNDING,
        )

    @property
    def worst_photo(self) -> Photo:
        """The photo whose boxes, scores or classes are furthest from the user's."""

        def error(each: DecodedPhoto) -> float:
            errors = each.box_errors(), each.score_errors(), each.class_gaps()
            return max(float(np.abs(kind).max(initial=0)) for kind in errors)

        return max(self.photos, key=error).photo

    def wrong_values(self, *, any_class: bool = False) -> Counter[str]:
        """How many of the user's detections have a box, score or class that the network lacks.

        A class must be its cell's top one, unless the dialect or `any_class` allows them all.
        """
        faults = self._faults(any_class)
        return Counter(faults[faults != ""].tolist())

    def first_wrong_photo(self) -> int:
        """The index of the first photo that `wrong_values` finds a fault in."""
        ends = np.cumsum([len(each.theirs.cell) for each in self.photos])
        return int(ends.searchsorted((self._faults(False) != "").argmax(), "right"))

    def _faults(self, any_class: bool) -> NDArray[np.str_]:
        gaps = np.concatenate([each.class_gaps() for each in self.photos])
        wrong_class = gaps > 2 * self.noise.factors
        if any_class or self.photos[0].spec.dialect.candidates == "every-class":
            wrong_class[:] = False
        return np.select(
            [self._wrong_box, wrong_class, self._wrong_score], ["boxes", "classes", "scores"], ""
        )

    def threshold(self, dialect: Dialect) -> float:
        """The user's conf threshold, taken to be just under the least that they kept."""
        kept = np.concatenate(
            [each.value(dialect.threshold_on, each.theirs) for each in self.photos]
        )
        return float(kept.min()) - ROUNDING

    def least_conf(self) -> float:
        """The highest `min_box_conf` that lets all the user's boxes by."""
        confs = np.concatenate([each.value("conf", each.theirs) for each in self.photos])
        return float(np.clip(confs.min() - ROUNDING, 0, 1))

    def least_iou(self, dialect: Dialect) -> float:
        """The most that two of the user's boxes overlap. A higher threshold only lets more by."""
        overlaps = (each.overlaps(each.theirs, each.theirs, dialect) for each in self.photos)
        most = max(float(np.triu(pairs, 1).max(initial=0)) for pairs in overlaps)
        return min(most + ROUNDING, 1)

    def lists(self, dialect: Dialect, give_up_at: float = np.inf) -> ListCounts:
        """Compare with the lists that these rules make, stopping at this many differences."""
        conf, total = self.threshold(dialect), ListCounts()
        for photo in self.photos:
            total = ListCounts.total([total, self.list_of(photo, dialect, conf)])
            if total.missing + total.extra >= give_up_at:
                break
        return total

    def list_of(self, photo: DecodedPhoto, dialect: Dialect, conf: float) -> ListCounts:
        """Compare one photo's lists."""
        most = len(photo.theirs.cell) if photo.photo.truncated else photo.scores.size
        rules = ListRules(dialect, conf, dialect.iou, most, keeps_empty=False)
        noise = self.noise
        if dialect.threshold_on == "conf":
            noise = noise._replace(threshold=noise.threshold / self._factor)
        return photo.compare(photo.theirs, rules, noise)

    def fits(self, dialect: Dialect) -> bool:
        """Whether these rules make the user's lists."""
        return not differences(self.lists(dialect, give_up_at=1))
