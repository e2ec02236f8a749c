"""Comparing two lists of detections.

`pair` matches the rows of two lists. `agreement` counts how many detections of two models match.
`Offered.compare` asks whether a list is the one that a plain greedy NMS makes from a network's
output.

Noise can tip a close call in NMS, such as which of two nearly equal scores is the higher. One rule
allows for that, in the parity check and in `--expect`: NMS runs again, with the values of the
disputed boxes moved by the noise in favour of the list, and must then give exactly that list.
"""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.images.preprocess import from_network_input
from yolo_deploy.spec import reference
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.reference import Floats, Found, Ints, overlap
from yolo_deploy.spec.spec import Dialect, Size, Spec
from yolo_deploy.spec.tolerances import (
    LOWEST_THRESHOLD,
    MOST_OVERLAP_NOISE,
    PARTNER_IOU,
    PARTNER_SLACK,
    PARTNER_SLACK_SHARE,
    ROUNDING,
)

SCORE_WEIGHT = 0.2  # noise moves a score further than it moves a box


class Agreement(NamedTuple):
    """Each side's detections over `conf`, and how many of them have a partner on the other."""

    conf: float
    reference: int
    reference_matched: int
    own: int
    own_matched: int


class Noise(NamedTuple):
    """How far each kind of value may be from the reference's. The default is FP32 rounding."""

    scores: float = ROUNDING
    factors: float = ROUNDING  # a conf or a class value
    threshold: float = ROUNDING  # the score or the conf of a box that is near the threshold
    boxes: float = ROUNDING  # in fractions of the image


class ListRules(NamedTuple):
    """How a list is made."""

    dialect: Dialect
    conf: float
    iou: float
    max_det: int
    keeps_empty: bool  # whether the list holds boxes that have no area inside the image


class Places(NamedTuple):
    """The cell, the box in it and the class that each of some detections comes from."""

    cell: Ints
    box: Ints
    label: Ints

    def rows(self, which: reference.Rows | list[int]) -> "Places":
        """The places of some of the detections."""
        return Places(*(column[which] for column in self))


class ListCounts(NamedTuple):
    """How a given list compares with the loop's, in boxes."""

    same: int = 0
    near_ties: int = 0  # boxes that only one list has, and that the noise explains
    missing: int = 0  # other boxes that only the given list has
    extra: int = 0  # other boxes that only the loop's list has

    @classmethod
    def total(cls, images: Sequence["ListCounts"]) -> "ListCounts":
        """The sum over some images."""
        return cls(*map(sum, zip(*images, strict=True)))


def pair(cost: Floats) -> dict[int, int]:
    """Give rows of one list a row of another, each at most once and the cheapest pairs first.

    `cost` is `[n, m]`, and infinite for two rows that may not be paired.
    """
    allowed = np.isfinite(cost)
    pairs: dict[int, int] = {}
    taken = set()
    for row, column in np.argwhere(allowed)[cost[allowed].argsort(kind="stable")].tolist():
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return pairs


def same_rows(first: Found, second: Found, noise: Noise) -> NDArray[np.bool_]:
    """`[n, m]`: which rows are equal but for the noise."""
    down = Found(first.boxes[:, None], first.scores[:, None], first.classes[:, None])
    return _same(down, second, noise)


def agreement(reference: Sequence[Found], own: Sequence[Found], conf: float) -> Agreement:
    """Compare each image's two lists, which must reach well below `conf`."""
    counts = [
        (*_count_partners(theirs, ours, conf), *_count_partners(ours, theirs, conf))
        for theirs, ours in zip(reference, own, strict=True)
    ]
    return Agreement(conf, *np.sum(counts, axis=0).tolist())


def judging_threshold(reference: Sequence[Found], conf: float) -> float:
    """The threshold at which to count the detections that agree.

    It is `conf`, unless the reference passes that with fewer than one box in two images. It is
    then lowered until about one box an image passes.
    """
    scores = np.sort(np.concatenate([found.scores for found in reference]))[::-1]
    if len(scores) and 2 * (scores > conf).sum() < len(reference):
        weakest = float(scores[: len(reference)][-1])
        conf = min(conf, float(f"{0.95 * weakest:.2g}"))
    return max(conf, LOWEST_THRESHOLD)


def _count_partners(side: Found, other: Found, conf: float) -> tuple[int, int]:
    """How many of one side's boxes are over `conf`, and how many of those have a partner."""
    side = side.rows(side.scores > conf)
    other = other.rows(other.scores >= least_partner_score(conf))
    return len(side.scores), int(has_partner(side, other).sum())


def least_partner_score(conf: float) -> float:
    """How far under a threshold the partner of a box that is over it may score."""
    return conf - min(PARTNER_SLACK, PARTNER_SLACK_SHARE * conf)


def has_partner(side: Found, other: Found, score_gap: float = np.inf) -> NDArray[np.bool_]:
    """Which of one side's boxes get a box of their class, and in their place, from the other."""
    shared = overlap(side.boxes[:, None], other.boxes)
    close = (shared >= PARTNER_IOU) & (side.classes[:, None] == other.classes)
    close &= np.abs(side.scores[:, None] - other.scores) <= score_gap
    alike = close | same_rows(side, other, Noise())  # boxes with no area overlap nothing
    return np.isin(np.arange(len(side.scores)), list(pair(np.where(alike, -shared, np.inf))))


def selection_fault(
    output: Floats, found: Found, metadata: Metadata, thresholds: tuple[float, float]
) -> str | None:
    """What is wrong with a runtime's detections, given its own network output, or None."""
    offered = Offered(output, metadata.spec, metadata.input_size)
    places = offered.trace(found)
    rules = ListRules(metadata.spec.dialect, *thresholds, metadata.rows, keeps_empty=True)
    lists = offered.compare(places, rules, Noise())
    if unknown := int((~_same(offered.found(places), found, Noise())).sum()):
        fault = f"{unknown} have a box or a score that the network's output does not hold"
    elif lists.missing or lists.extra:
        fault = f"a plain greedy loop drops {lists.missing}, and it keeps {lists.extra} others"
    elif (np.diff(found.scores) > 0).any():
        fault = "some are not in order of falling score"
    else:
        return None
    return f"decode or NMS is wrong: of the runtime's {len(found.scores)} detections, {fault}"


class Offered:
    """Every box and score that a network's output offers for one image."""

    def __init__(self, output: Floats, spec: Spec, image_size: Size) -> None:
        self.spec = spec
        self.grid = reference.decode(output, spec)
        # [cells, B, 4], clipped, in fractions of the image
        self.boxes = from_network_input(
            self.grid.boxes.clip(0, 1), image_size, spec.size, spec.dialect
        )
        by_class = self.grid.classes
        if spec.dialect.score == "conf":
            by_class = np.ones_like(by_class)
        self.scores = self.grid.conf[..., None] * by_class[:, None]  # [cells, B, C]

    def trace(self, found: Found) -> Places:
        """The cell and box that come nearest to each detection, in its box and its score."""
        distance = _furthest_side(self.boxes[:, :, None], found.boxes)  # [cells, B, n]
        distance += SCORE_WEIGHT * np.abs(self.scores[..., found.classes] - found.scores)
        distance += ~self.grid.sized[..., None]
        nearest = distance.reshape(self.grid.conf.size, -1).argmin(axis=0)
        cell, box = np.divmod(nearest, self.spec.dialect.boxes)
        return Places(cell, box, found.classes)

    def found(self, places: Places) -> Found:
        """The boxes, scores and classes at these places."""
        return Found(self.boxes[places.cell, places.box], self.scores[places], places.label)

    def value(self, kind: str, places: Places) -> Floats:
        """The "score" or the "conf" of these boxes, as `threshold_on` and `rank_by` name them."""
        if kind == "conf":
            return self.grid.conf[places.cell, places.box]
        return self.scores[places]

    def compare(self, given: Places, rules: ListRules, noise: Noise) -> ListCounts:
        """Compare a list with the loop's, and then again with the close calls made its way."""
        favour = np.zeros(self.scores.shape, np.int8)
        missing, extra = self._unpaired(given, self._select(rules, favour, noise), noise)
        same, disputed = len(given.cell) - missing, missing + len(extra.cell)
        best = ListCounts(same, 0, missing, len(extra.cell))
        while best.missing or best.extra:
            tried = favour.copy()
            favour[extra], favour[given] = -1, 1
            if (favour == tried).all():
                break
            missing, extra = self._unpaired(given, self._select(rules, favour, noise), noise)
            if (left := missing + len(extra.cell)) < best.missing + best.extra:
                best = ListCounts(same, disputed - left, missing, len(extra.cell))
        return best

    def _select(self, rules: ListRules, favour: NDArray[np.int8], noise: Noise) -> Places:
        """The loop's list, with the noise helping rows whose `favour` is 1 and hurting -1."""
        grid, dialect = self.grid, rules.dialect
        by_box, by_class = _strongest(favour, axis=2), _strongest(favour, axis=1)
        sides = (grid.boxes[..., 2:] - grid.boxes[..., :2]).min(axis=-1)
        grid = grid._replace(
            conf=_moved(grid.conf, by_box * noise.factors),
            classes=_moved(grid.classes, by_class * noise.factors),
            sized=grid.sized & ((by_box >= 0) | (sides > noise.boxes)),
        )
        rows = reference.candidates(grid, dialect)
        places = Places(rows.cells, rows.slots, rows.classes)
        lean = favour[places]

        scores = _moved(self.scores[places], lean * noise.scores).astype(np.float32)
        tested = _moved(self.value(dialect.threshold_on, places), lean * noise.threshold)
        # The smaller a box is, the more its noise changes an overlap.
        side = np.maximum(sides[rows.cells, rows.slots], ROUNDING)
        most_noise = MOST_OVERLAP_NOISE if rules.iou < 1 else 0  # without NMS, no call is close
        iou = np.float32(rules.iou) + lean * np.minimum(noise.boxes / side, most_noise)
        # No threshold makes two boxes overlap that lie apart. Only their noise can close the gap.
        margin = np.where(iou < 0, noise.boxes, 0)[:, None] * [-1, -1, 1, 1]
        rows = rows._replace(
            nms_boxes=rows.nms_boxes + margin,
            scores=scores,
            ranks=rows.ranks if dialect.rank_by == "conf" else scores,
            tested=tested.astype(np.float32),
        )

        most = rules.max_det if rules.keeps_empty else len(scores)
        conf = np.float32(rules.conf)
        kept = places.rows(reference.survivors(rows, dialect, conf, iou.clip(0), most))
        if not rules.keeps_empty:
            boxes = self.boxes[kept.cell, kept.box]
            visible = (boxes[:, 2:] - boxes[:, :2]).min(axis=1)
            kept = kept.rows(visible > -2 * noise.boxes * favour[kept])
        return kept.rows(np.s_[: rules.max_det])

    def _unpaired(self, given: Places, own: Places, noise: Noise) -> tuple[int, Places]:
        """How many given rows have no partner among our own, and our own rows that have none."""
        theirs, ours = (Counter(zip(*side, strict=True)) for side in (given, own))
        only_given, only_own = (
            Places(*np.array(list(rows.elements()), int).reshape(-1, 3).T)
            for rows in (theirs - ours, ours - theirs)
        )
        # Two places in the grid may offer the same detection.
        alike = same_rows(self.found(only_given), self.found(only_own), noise)
        pairs = pair(np.where(alike, 0, np.inf))
        lone = np.setdiff1d(np.arange(len(only_own.cell)), list(pairs.values())).astype(int)
        return len(alike) - len(pairs), only_own.rows(lone)


def _same(first: Found, second: Found, noise: Noise) -> NDArray[np.bool_]:
    scale = np.maximum(np.abs(first.scores), 1)
    same: NDArray[np.bool_] = (
        (first.classes == second.classes)
        & (np.abs(first.scores - second.scores) <= noise.scores * scale)
        & (_furthest_side(first.boxes, second.boxes) <= noise.boxes)
    )
    return same


def _furthest_side(first: Floats, second: Floats) -> Floats:
    """How far apart boxes lie, which broadcast. One side at a time takes less memory."""
    return reduce(np.maximum, (np.abs(first[..., side] - second[..., side]) for side in range(4)))


def _strongest(favour: NDArray[np.int8], axis: int) -> Ints:
    """Along an axis, 1 if any row is favoured, or else -1 if any is disfavoured, or else 0."""
    return np.where(favour.max(axis=axis) > 0, 1, favour.min(axis=axis))


def _moved(values: Floats, by: Floats) -> Floats:
    """The step is absolute up to 1 and relative above, since a raw output can be of any size."""
    moved: Floats = values + by * np.maximum(np.abs(values), 1)
    return moved
