"""Evidence from the detections that the user's own code made with the network.

These are the network's own numbers, so the right dialect gives them to within FP32 rounding. They
also show what labels cannot: the rules for the list, and a mean and a std that are on no list.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from msgspec import structs

from yolo_deploy.checks.comparison import Comparison, DecodedPhoto, ExpectedFile, Photo, differences
from yolo_deploy.checks.expected import (
    describe_lists,
    describe_values,
    fitting_range,
    list_rules,
    require_boxes,
    require_resizing,
    untested_rules,
)
from yolo_deploy.checks.matching import ListCounts
from yolo_deploy.errors import counted, option
from yolo_deploy.identification import search_space
from yolo_deploy.identification.geometry import FP32_NOISE, MOST_BOXES, ImageTarget
from yolo_deploy.identification.network import OutputCache, RawNetwork, shapes
from yolo_deploy.identification.search import (
    Evidence,
    Fit,
    GetOutputs,
    Identification,
    OnSearchStep,
    search,
)
from yolo_deploy.identification.search_space import (
    DEFAULT,
    LIST_KEYS,
    changed,
    distance_to_builtin,
    normalisation,
    product,
    variants,
)
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Spec

UNSEEN_CLASSES = 4
CLOSE_ERROR = 0.01  # no wrong layout comes down to this
AS_GOOD = 2  # a spec with at most this many times the best one's error fits as well

# The parts of the cost.
BOX_WEIGHT = 2  # four sides are harder to hit by luck than one score
RANK_WEIGHT = 0.5
KEY_COST = 0.3  # for each key that differs from a built-in dialect, shared among the boxes

# The sample.
FEWEST_PHOTOS, MOST_PHOTOS = 4, 8
ENOUGH_BOXES = 30
BOXES_A_PHOTO = 10


def identify_from_detections(
    network: RawNetwork,
    expected: ExpectedFile,
    names: Sequence[str] | None = None,
    on_step: OnSearchStep = lambda step: None,
) -> Identification:
    """Search for the dialect under which the network gives these detections.

    Raises `InputError` if they cannot test a dialect, or if the network's output is no grid.
    """
    require_boxes(expected)
    require_resizing(expected, network.size)
    evidence = DetectionEvidence(OutputCache(network).get, expected.photos)
    groups = _likeliest_first(shapes(network, names, expected.least_classes), expected)
    first_guess = network.known.dialect if network.known else None
    found = search(evidence, groups, first_guess, on_step)
    return found if names else found._replace(spec=_with_names(found.spec, expected.class_names))


def _likeliest_first(candidates: Sequence[Spec], expected: ExpectedFile) -> list[list[Spec]]:
    """The shapes with VOC's classes or about as many as were detected, and then the others."""
    most = 2 * expected.least_classes + UNSEEN_CLASSES
    likely = [
        each
        for each in candidates
        if each.dialect.boxes <= MOST_BOXES and (len(each.names) <= most or each.names == VOC_NAMES)
    ]
    others = [each for each in candidates if each not in likely]
    return [group for group in (likely, others) if group]


def _with_names(spec: Spec, given: dict[int, str]) -> Spec:
    """With the class names that the detections give, and numbers for the rest if those differ."""
    if all(spec.names[index] == name for index, name in given.items()):
        return spec
    names = tuple(given.get(index, str(index)) for index in range(len(spec.names)))
    return structs.replace(spec, names=names) if len(set(names)) == len(names) else spec


class DetectionEvidence(Evidence):
    """Some photos, and the user's detections in them."""

    precise = True

    def __init__(self, get_outputs: GetOutputs, photos: Sequence[Photo]) -> None:
        self.get_outputs, self.photos = get_outputs, photos
        self._measured = cache(self._measure)

    @cached_property
    def sample(self) -> "DetectionEvidence":
        """A few of the boxes in each of the photos that have the most."""
        chosen: list[Photo] = []
        for photo in sorted(self.photos, key=lambda photo: -len(photo.found.scores)):
            boxes = sum(len(each.found.scores) for each in chosen)
            enough = boxes >= ENOUGH_BOXES and len(chosen) >= FEWEST_PHOTOS
            if enough or len(chosen) == MOST_PHOTOS or not len(photo.found.scores):
                break
            step = -(-len(photo.found.scores) // BOXES_A_PHOTO)
            chosen.append(photo._replace(found=photo.found.rows(np.s_[::step])))
        return DetectionEvidence(self.get_outputs, chosen)

    def targets(self, dialect: Dialect) -> list[ImageTarget]:
        return [
            ImageTarget(output, photo.size, box)
            for photo, output in self._with_outputs(dialect)
            for box in photo.found.boxes
        ]

    def with_scoring(self, spec: Spec) -> Spec:
        return self.cheapest(variants(spec, search_space.SCORES))

    def cost(self, spec: Spec) -> float:
        """The mean log of the errors. Any part that is exactly right gains much, at any scale.

        Among many boxes, some are near the user's by luck. But those are not the ones with the
        highest scores, so a box also costs the log of its rank.
        """
        return self._measured(spec)[0]

    def error(self, spec: Spec) -> float:
        """The mean error. Unlike the cost, it gains little from fitting a few boxes by chance."""
        return self._measured(spec)[1]

    def fit(self, spec: Spec) -> Fit:
        if self.error(spec) < 2 * FP32_NOISE:
            return Fit.EXACT
        return Fit.CLOSE if self.error(spec) < CLOSE_ERROR else Fit.ROUGH

    def is_better(self, spec: Spec, other: Spec) -> bool:
        return self.cost(spec) < self.cost(other)

    def fits_as_well(self, other: Spec, spec: Spec) -> bool:
        return self.error(other) <= AS_GOOD * self.error(spec) and self._passes_check(other)

    def with_fitted_normalisation(self, spec: Spec) -> Spec:
        fitted = _fit_normalisation(self, spec)
        if spec.dialect.resize != "pillow-bicubic" or self.fit(fitted) is Fit.EXACT:
            return fitted
        # A sharper filter looks like more contrast, so it may have been chosen for a wrong std.
        bilinear = changed(fitted, {"resize": "pillow", "float_resize": False})
        return self.cheapest([fitted, _fit_normalisation(self, bilinear)])

    def with_round_normalisation(self, spec: Spec) -> Spec:
        return _round_normalisation(self, spec)

    def is_reproduced_by(self, spec: Spec) -> bool:
        return not Comparison(self.decode(spec)).wrong_values(any_class=True)

    def conclude(self, spec: Spec) -> Identification:
        """Find the rules for the list, and accept the spec if the check of `--expect` would."""
        comparison = Comparison(self.decode(spec))
        # The rules may yet take a box in every class, if the class counts in its score.
        if wrong := comparison.wrong_values(any_class=spec.dialect.score != "conf"):
            stage = _stage_reached(wrong, comparison.count)
            return _report(comparison, spec, f"{stage} {describe_values(wrong, comparison)}")

        spec, lists = find_list_rules(comparison, spec)
        if not self._passes_check(spec):
            failure = f"the search got as far as NMS. At best {describe_lists(lists)}"
            return _report(comparison, spec, failure)

        comparison = Comparison(self.decode(spec))
        found = _report(comparison, spec, failure=None)
        return found._replace(indistinguishable=self._other_rules(comparison, spec))

    def decode(self, spec: Spec) -> list[DecodedPhoto]:
        """Each photo's output as the spec reads it, with the user's boxes traced into it."""
        return [
            DecodedPhoto(photo, output, spec) for photo, output in self._with_outputs(spec.dialect)
        ]

    def cheapest(self, specs: Iterable[Spec]) -> Spec:
        """The first of the specs with the least cost."""
        return min(specs, key=self.cost)

    def _with_outputs(self, dialect: Dialect) -> Iterator[tuple[Photo, Floats]]:
        outputs = self.get_outputs([photo.path for photo in self.photos], dialect)
        return zip(self.photos, outputs, strict=True)

    def _measure(self, spec: Spec) -> tuple[float, float]:
        """The spec's cost and its error."""
        decoded = self.decode(spec)
        boxes = np.abs(np.concatenate([each.box_errors() for each in decoded])).max(axis=1)
        scores = np.abs(np.concatenate([each.score_errors() for each in decoded]))
        if spec.dialect.score == "conf":  # such a score says nothing of the class
            scores += np.concatenate([each.class_gaps() for each in decoded])
        ranks = np.concatenate([each.ranks() for each in decoded])
        logs = BOX_WEIGHT * _floored_log(boxes) + _floored_log(scores) + RANK_WEIGHT * np.log(ranks)
        cost = float(logs.sum() + KEY_COST * distance_to_builtin(spec)) / len(logs)
        return cost, float(boxes.mean() + scores.mean()) + FP32_NOISE

    def _passes_check(self, spec: Spec) -> bool:
        comparison = Comparison(self.decode(spec))
        return not comparison.wrong_values() and comparison.fits(spec.dialect)

    def _other_rules(self, comparison: Comparison, spec: Spec) -> list[str]:
        """Each single change to the rules for the list that gives the user's lists too."""
        rules = list_rules(spec)
        changes = [{key: value} for key, values in rules.items() for value in values]
        fitting = [
            search_space.describe_change(spec, other)
            for other in variants(spec, changes)
            if other != spec and self._passes_check(other)
        ]
        for key in ("iou", "min_box_conf"):
            if getattr(spec.dialect, key) is not None:
                low, high = fitting_range(comparison, spec.dialect, key)
                if low < high:
                    fitting.append(f"any {key} from {low:g} to {high:g}")
        return fitting


def _floored_log(errors: Floats) -> Floats:
    """The logs of the errors, with a floor at the smaller ones so that a lucky hit gains little."""
    logs: Floats = np.log(errors + np.sort(errors)[len(errors) // 3] + FP32_NOISE)
    return logs


def _report(comparison: Comparison, spec: Spec, failure: str | None) -> Identification:
    conf = comparison.threshold(spec.dialect)
    open_rules = [] if failure else untested_rules(comparison, spec)
    near_ties = 0 if failure else comparison.lists(spec.dialect).near_ties
    ties = f", except for {counted(near_ties, 'near tie')}" if near_ties else ""
    summary = (
        f"Gives your {counted(comparison.count, 'detection')} at conf {conf:.3g}, to within "
        f"{comparison.score_error:.1e} in scores and {comparison.box_error:.1e} in boxes{ties}."
    )
    figures = {
        "boxes": comparison.count,
        "conf": conf,
        "score_error": comparison.score_error,
        "box_error": comparison.box_error,
        "untested": open_rules,
        "near_ties": near_ties,
    }
    return Identification(spec, failure, summary, figures, open_rules)


def _stage_reached(wrong: Counter[str], count: int) -> str:
    if wrong["boxes"] > count / 2:
        return (
            "the search found no layout and preprocessing that give the boxes. "
            f"Check {option('imgsz')} and the weights; a lower conf threshold would also give it "
            "more to go on. At best"
        )
    if wrong["boxes"]:
        return "the search found a layout, but no preprocessing that gives every box. At best"
    return "the search found the boxes, but nothing that gives their scores and classes. At best"


# The rules for the list

FEW_DIFFERENCES, RULES_TO_REFIT = 8, 4
HIGHER_IOUS = np.arange(512) / 4000
# Tenths and then twentieths, each from the middle outwards.
ROUND_VALUES = [
    step / 20 for step in sorted(range(1, 21), key=lambda step: (step % 2, abs(step - 10)))
]


def find_list_rules(comparison: Comparison, spec: Spec) -> tuple[Spec, ListCounts]:
    """The closest rules with round thresholds, and how their lists compare with the user's."""
    best = _with_round_threshold(comparison, closest_list_rules(comparison, spec), "iou")
    if best.dialect.min_box_conf is not None:
        best = _with_round_threshold(comparison, best, "min_box_conf")
    return best, comparison.lists(best.dialect)


def closest_list_rules(comparison: Comparison, spec: Spec, **only: Sequence[Any]) -> Spec:
    """The rules that give the user's lists or, if none do, those that come closest.

    A rule differs from its usual value, the dialect's default, only where the lists demand it.
    `only` narrows the values that are tried for some keys.
    """
    # With a threshold on the conf, `min_box_conf` could only repeat it.
    by_conf = spec.dialect.score == "conf" or spec.dialect.decoded
    floors = [None] if by_conf else [None, comparison.least_conf()]
    spec = changed(spec, search_space.values_of(DEFAULT, LIST_KEYS))
    rules = variants(spec, product(**list_rules(spec) | only, min_box_conf=floors))
    tried = []
    for rule in sorted(rules, key=_unusualness):
        rule = changed(rule, {"iou": comparison.least_iou(rule.dialect)})
        if comparison.fits(rule.dialect):
            return rule
        tried.append(rule)

    def count(rule: Spec) -> int:
        return differences(comparison.lists(rule.dialect, give_up_at=FEW_DIFFERENCES))

    nearest = sorted(tried, key=count)[:RULES_TO_REFIT]
    return min((each for rule in nearest for each in _higher_ious(comparison, rule)), key=count)


def _higher_ious(comparison: Comparison, spec: Spec) -> Iterator[Spec]:
    """The spec, and the same with each `iou` that its lists may call for.

    A box may survive NMS and then be dropped, as under `one_per_cell`. The user's boxes may overlap
    such a box more than they overlap each other, so they can understate the threshold.
    """
    higher = (spec.dialect.iou + HIGHER_IOUS).clip(0, 1)

    def lacks_none(iou: float) -> bool:
        return not comparison.lists(structs.replace(spec.dialect, iou=iou)).missing

    least = bisect.bisect_left(higher[:-1].tolist(), True, key=lacks_none)
    return variants(
        spec, product(iou=[*higher[[0, least]].tolist(), *np.unique(higher.round(2)).tolist()])
    )


def _unusualness(rule: Spec) -> tuple[int, float, int]:
    """A sort key that puts the rules nearest to the defaults first."""
    changes = search_space.distance(search_space.only(rule.dialect, LIST_KEYS), DEFAULT)
    return changes, rule.dialect.min_box_conf or 0, distance_to_builtin(rule)


def _with_round_threshold(comparison: Comparison, spec: Spec, key: str) -> Spec:
    """The spec with the roundest value for this threshold that does as well as its own."""
    value, lists = getattr(spec.dialect, key), comparison.lists(spec.dialect)
    beside = [round(value + side * 10**-digits, digits) for digits in (2, 3) for side in (0, 1, -1)]
    for each in variants(spec, ({key: near} for near in [*ROUND_VALUES, *beside])):
        tried = comparison.lists(each.dialect, differences(lists) + 1)
        if differences(tried) <= differences(lists) and tried.near_ties <= lists.near_ties + 1:
            return each
    return spec


# A mean, a std and a pad value that are on no list

# These have an entry each for the mean, the log of the std and the pad value, in fractions of 255.
# Wide probes see past a network's small bumps, and narrow ones find what it is nearly blind to.
WIDE, NARROW = (0.005, 0.02, 4 / 255), (0.0005, 0.002, 2 / 255)
LEAPS = ([0], [0, -0.08, 0.08], [0, -0.1, 0.1])
LONGEST_STEPS = (0.25, 0.7, 0.5)
PAD_SCAN = product(pad_value=[(level,) * 3 for level in range(16, 256, 32)])
FINE_ERROR = 0.005  # below this, even the values that barely affect a network can be fitted
MOST_STEPS = 8
LEAST_STEP_GAIN = 0.2  # in cost
CLEARLY_LESS = 3  # a fitted value must have this many times less error than a common one
ROUNDING_LOSS = 1.5  # rounding may multiply the error by this much


def _fit_normalisation(evidence: DetectionEvidence, spec: Spec) -> Spec:
    """Move the mean, std and pad value for as long as that brings the detections nearer."""
    spec = _gauss_newton(evidence, spec, WIDE)
    if evidence.error(spec) > FINE_ERROR:
        # The contrast and the pad value barely affect a network, so small steps miss them.
        if spec.dialect.letterbox:
            spec = evidence.cheapest([spec, *variants(spec, PAD_SCAN)])
        while True:
            leapt = evidence.cheapest(_leaps(spec))
            if evidence.cost(leapt) >= evidence.cost(spec) - LEAST_STEP_GAIN:
                break
            spec = _gauss_newton(evidence, leapt, WIDE)
    return _gauss_newton(evidence, spec, NARROW)


def _round_normalisation(evidence: DetectionEvidence, fitted: Spec) -> Spec:
    """A common normalisation or, if the fitted one is clearly better, that one in few digits."""
    dialect, error = fitted.dialect, evidence.error(fitted)
    nearby = variants(fitted, search_space.nearby_normalisations(dialect))
    for common in sorted(nearby, key=evidence.cost):
        if evidence.error(common) < CLEARLY_LESS * error:
            return common
    rounded = round_normalisations(fitted)
    return next((each for each in rounded if evidence.error(each) < ROUNDING_LOSS * error), fitted)


def round_normalisations(spec: Spec) -> Iterator[Spec]:
    """The spec with its mean and std in ever more digits, as fractions and as grey levels."""
    mean, std = np.multiply([spec.dialect.mean, spec.dialect.std], spec.dialect.divisor)
    changes = (
        normalisation(divisor, (mean / divisor).round(places) + 0.0, (std / divisor).round(places))
        for digits in range(2, 8)
        for divisor, places in ((255.0, digits), (1.0, digits - 2))
    )
    return variants(spec, changes)


def _leaps(spec: Spec) -> Iterator[Spec]:
    """Long moves of the contrast and of the pad value, alone and together."""
    values = _values(spec)
    for leap in itertools.product(*LEAPS[: len(values)]):
        if any(leap):
            yield _with_values(spec, values + np.array(leap)[:, None])


def _gauss_newton(evidence: DetectionEvidence, spec: Spec, widths: Sequence[float]) -> Spec:
    """Take Gauss-Newton steps while they gain, with slopes from probes of these widths."""
    for _ in range(MOST_STEPS):
        if evidence.fit(spec) is Fit.EXACT:
            break
        values, before = _values(spec), evidence.cost(spec)
        step = _step(evidence, spec, values, widths)
        # Noise in the slopes makes a step too short more often than too long.
        moved = (_with_values(spec, values + step * length) for length in (1, 2, 0.4))
        spec = evidence.cheapest([spec, *moved])
        if evidence.cost(spec) > before - LEAST_STEP_GAIN:
            break
    return spec


def _values(spec: Spec) -> Floats:
    """`[2 or 3, channels]`: the mean, the log of the std, and a letterbox's pad value."""
    dialect = spec.dialect
    mean, std = np.multiply([dialect.mean, dialect.std], dialect.divisor / 255)
    rows = [mean, np.log(std)]
    if dialect.letterbox:
        rows.append(np.divide(dialect.pad_value, 255))
    return np.array(rows)[:, : dialect.input_channels]


def _with_values(spec: Spec, values: Floats) -> Spec:
    change = normalisation(255.0, values[0].clip(-1, 1), np.exp(values[1]))
    if spec.dialect.letterbox:
        pad_value = np.resize(values[2].clip(0, 1) * 255, 3).round().astype(int)
        change["pad_value"] = tuple(pad_value.tolist())
    return changed(spec, change)


def _step(
    evidence: DetectionEvidence, spec: Spec, values: Floats, widths: Sequence[float]
) -> Floats:
    """The change that would cancel the errors if they were linear in the values."""
    start = evidence.decode(spec)

    def errors(decoded: list[DecodedPhoto]) -> Floats:
        """`[n, 5]`, always for the cells and boxes that matched at the start."""
        rows = [
            np.column_stack([each.box_errors(first.theirs), each.score_errors(first.theirs)])
            for each, first in zip(decoded, start, strict=True)
        ]
        return np.concatenate(rows)

    # Each value moves alone, but the channels of the padding move as one until the fit is fine.
    directions = np.eye(values.size).reshape(-1, *values.shape)
    if spec.dialect.letterbox and evidence.error(spec) > FINE_ERROR:
        alone, padding = np.split(directions, [2 * values.shape[1]])
        directions = np.concatenate([alone, padding.sum(axis=0, keepdims=True)])
    inwards = np.where(values < 0.5, 1, -1)[:, :1]  # away from the end of a value's range
    probes = directions * inwards * np.array(widths)[: len(values), None]
    now = errors(start)
    slopes = [errors(evidence.decode(_with_values(spec, values + probe))) - now for probe in probes]

    # Boxes and scores are each weighted by their own noise. An outlier, which is probably
    # matched with the wrong cell, counts for less.
    sizes = np.column_stack([np.abs(now[:, :4]).max(axis=1)] * 4 + [np.abs(now[:, 4])])
    weights = 1 / (np.maximum(sizes, np.median(sizes, axis=0)) + FP32_NOISE)
    matrix = (np.array(slopes) * weights).reshape(len(probes), -1).T
    amounts = np.linalg.lstsq(matrix, -(now * weights).ravel(), rcond=1e-4)[0]
    step = np.tensordot(amounts, probes, 1)
    too_long = np.abs(step).max(axis=1) / LONGEST_STEPS[: len(step)]
    shortened: Floats = step / max(1, too_long.max())
    return shortened
