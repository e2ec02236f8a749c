"""Finding the function's rules for its list, and testing each of them on purpose.

The rules that fit the answers so far are only a guess. So for each rival rule that fits too, an
output is sought on which the two make different lists, and the function is asked about it. Each
threshold is tested with a box, or a pair of boxes, just under it and just over it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from yolo_deploy.checks.comparison import Comparison, DecodedPhoto
from yolo_deploy.checks.expected import list_rules
from yolo_deploy.checks.expected_file import has_area
from yolo_deploy.identification import search_space
from yolo_deploy.identification.detections import closest_list_rules
from yolo_deploy.identification.search import polished
from yolo_deploy.identification.search_space import (
    DEFAULT,
    LIST_KEYS,
    changed,
    product,
    values_of,
    variants,
)
from yolo_deploy.identification.watching.decoding import answers_to
from yolo_deploy.identification.watching.function import (
    Answer,
    DetectFunction,
    Floats32,
    compare,
    evidence_of,
    gives_values,
)
from yolo_deploy.identification.watching.outputs import Outputs
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.spec import Dialect, Spec

POOL, QUICK_POOL = 200, 40  # outputs to choose from. Some rules differ in one of 50.
MORE_CROWDS = 3
MOST_GUESSES, MOST_ROUNDS = 16, 6
MOST_PROBES = 16  # of one threshold
FINE, COARSE = 1e-4, 1e-2  # how closely a threshold is found: as a rule, and with rounded boxes
ROUND_STEPS = np.arange(10) / 100
NARROWING, LEAST_NARROWING, MOST_NUDGES = 4.0, 1.2, 50


class Rules(NamedTuple):
    """A spec, and the two settings for the list that are no part of a dialect."""

    spec: Spec
    conf: float
    max_det: int | None = None  # None if the function's list has no limit

    @property
    def least_conf(self) -> float:
        """The conf that a box needs if its class value is 1."""
        return max(self.conf, self.value("min_box_conf"))

    def value(self, key: str) -> float:
        """A threshold: `conf`, `iou` or `min_box_conf`."""
        return self.conf if key == "conf" else getattr(self.spec.dialect, key) or 0.0

    def with_value(self, key: str, value: float) -> "Rules":
        """The same rules with another value for a threshold."""
        value = float(np.clip(value, 0, 1))
        if key == "conf":
            return self._replace(conf=value)
        return self._replace(spec=changed(self.spec, {key: value}))

    def detect(self, output: Floats32) -> Found:
        """The list that these rules make of an output."""
        spec, conf, most = _on_conf_if_possible(self)
        found = reference.detect(output, spec, conf, spec.dialect.iou, most or spec.candidate_count)
        return found.rows(has_area(found.boxes))

    def differences(self, comparison: Comparison, photo: DecodedPhoto, *, strict: bool) -> int:
        """How many boxes are in only one of a photo's lists. If `strict`, near ties count too."""
        spec, conf, _ = _on_conf_if_possible(self)
        lists = comparison.list_of(photo, spec.dialect, conf)
        return lists.missing + lists.extra + strict * lists.near_ties


class RuleSearch:
    """Plants outputs until one set of rules is left that gives all the function's answers."""

    def __init__(
        self, function: DetectFunction, outputs: Outputs, spec: Spec, answers: Sequence[Answer]
    ) -> None:
        """`answers` are to crowds, and `spec` should give their boxes and scores."""
        self.function, self.outputs, self.spec = function, outputs, spec
        self.answers = list(answers)
        self.pool = list(itertools.islice(outputs.crowds(spec), POOL))
        self._compared = functools.lru_cache(maxsize=4)(
            lambda spec, most, count: compare(self.answers, spec, most)
        )
        self._list = functools.lru_cache(maxsize=2 * POOL)(
            lambda rules, raw: rules.detect(function.output(np.frombuffer(raw, np.float32)))
        )

    def find(self) -> Rules:
        """The rules that pass every test or, if none do, those that come closest."""
        spec = self._polished()
        if not gives_values(comparison := self._compare(spec, None)):
            return Rules(spec, comparison.threshold(spec.dialect))
        more = [
            self.outputs.separate(spec),
            *itertools.islice(self.outputs.crowds(spec), MORE_CROWDS),
        ]
        self.answers += answers_to(self.function, self.answers[0].image, iter(more), len(more))

        for _ in range(MOST_GUESSES):
            rules = self._guess()
            self.spec = rules.spec
            if not self.fits(rules):
                break
            if self._survives_rivals(rules, thorough=False):
                # Until one threshold is exact, it can take the blame for another.
                for key in 2 * _thresholds(rules):
                    rules = self._with_exact_threshold(rules, key)
                if self._survives_rivals(rules, thorough=True):
                    break
        return _on_conf_if_possible(rules)

    # Rules

    def _guess(self) -> Rules:
        """The most usual rules that fit the answers so far or, if none do, the closest."""
        spec = self._polished()
        if self.fits(closest := self._rules_for(spec)):
            return closest
        # A clamp may so far have changed only a box that NMS then dropped.
        alike = (x for x in _other_decodings(closest.spec) if gives_values(self._compare(x, None)))
        errors = self._errors(closest)
        # A search takes seconds, so it is kept for the decodings that change some list.
        telling = (x for x in alike if self._errors(closest._replace(spec=x)) != errors)
        others = itertools.chain(_conf_and_class_swapped(closest.spec), telling)
        return next(filter(self.fits, map(self._rules_for, others)), closest)

    def _errors(self, rules: Rules) -> list[int]:
        """For each answer so far, how many boxes are in only one of the two lists."""
        comparison = self._compare(rules.spec, rules.max_det)
        return [rules.differences(comparison, each, strict=False) for each in comparison.photos]

    def _polished(self) -> Spec:
        """The spec so far, corrected if a new answer has refuted its encodings."""
        if self.spec.dialect.decoded or gives_values(self._compare(self.spec, None)):
            return self.spec
        return polished(evidence_of(self.answers), self.spec)

    def _rules_for(self, spec: Spec) -> Rules:
        longest = max(len(answer.found.scores) for answer in self.answers)
        comparison = self._compare(spec, longest)
        spec = closest_list_rules(comparison, spec, threshold_on=["score"])
        # The weakest box that was kept may be one that a limit has cut from the list.
        weakest = max(comparison.threshold(spec.dialect), 0)
        guesses = [Rules(spec, float(share * weakest), longest) for share in np.linspace(1, 0, 21)]
        rules = next(filter(self.fits, guesses), None)
        if rules is None:
            return guesses[0]
        if self.fits(unlimited := rules._replace(max_det=None)):
            rules = unlimited
        for key in _thresholds(rules):
            rounded = rules.with_value(key, _roundest(*self._fitting_range(rules, key, FINE)))
            rules = rounded if self.fits(rounded) else rules
        return rules

    def _survives_rivals(self, rules: Rules, *, thorough: bool) -> bool:
        """Plant an output against each rival that fits so far. False once the rules fail one."""
        pool, most_changes = (self.pool, 2) if thorough else (self.pool[:QUICK_POOL], 1)
        alike = set()
        for _ in range(MOST_ROUNDS):  # a rival that has lost may fit again with another `iou`
            known = len(self.answers)
            for rival in filter(self.fits, self._rivals(rules, most_changes)):
                if not self.fits(rules):
                    return False
                if rival not in alike and not self._plant(self._telling(pool, rules, rival)):
                    alike.add(rival)
            if len(self.answers) == known:
                break
        if _may_have_floor(rules.spec.dialect):
            # A floor just over the threshold shows only in a box whose class value is nearly 1.
            floor = rules.with_value("min_box_conf", rules.conf + COARSE)
            if self.fits(floor):
                self._plant(self._deciding(rules, "min_box_conf", rules.conf, rules.conf + COARSE))
        return self.fits(rules)

    def _rivals(self, rules: Rules, most_changes: int) -> Iterator[Rules]:
        """The rules with a few things changed, each with an `iou` that makes up for the change."""
        spec, comparison = rules.spec, self._compare(rules.spec, rules.max_det)
        values = list_rules(spec)
        values.pop("threshold_on", None)
        for other in variants(spec, product(**values)):
            if 0 < search_space.distance(other.dialect, spec.dialect) <= most_changes:
                least = comparison.least_iou(other.dialect)
                ious = [spec.dialect.iou, least, *np.round(least + ROUND_STEPS, 2)]
                rivals = (rules._replace(spec=other).with_value("iou", iou) for iou in ious)
                yield from itertools.islice(filter(self.fits, rivals), 1)
        if _may_have_floor(spec.dialect):
            yield rules.with_value("min_box_conf", 0)
        yield from (rules._replace(spec=other) for other in _other_decodings(spec))
        yield from (rules._replace(spec=other) for other in _conf_and_class_swapped(spec))

    # Thresholds

    def _with_exact_threshold(self, rules: Rules, key: str) -> Rules:
        """Test the roundest value that fits from either side, until no other value is left."""
        comparison = self._compare(rules.spec, rules.max_det)
        # NMS may see boxes that were rounded to pixels, and then an overlap is never exact.
        exact = key != "iou" or comparison.box_error < FINE
        step = FINE if exact else COARSE

        def errors_in_last(value: float) -> int:
            comparison = self._compare(rules.spec, rules.max_det)
            other = rules.with_value(key, value)
            return other.differences(comparison, comparison.photos[-1], strict=exact)

        low, high = self._fitting_range(rules, key, step)
        tried: list[float] = []
        while len(tried) < MOST_PROBES:
            value = _roundest(low, high)
            sides = [x for x in (value - step, value + step) if low <= x <= high and x not in tried]
            if not sides:
                break
            tried.append(sides[0])
            between = np.linspace(value, sides[0], 5)[[1, 3]]
            if self._plant(self._deciding(rules, key, between.min(), between.max())):
                best = min((value, sides[0], low, high), key=errors_in_last)
                least = errors_in_last(best)
                low, high = (
                    _edge(lambda x: errors_in_last(x) <= least, best, end, step)  # noqa: B023
                    for end in (low, high)
                )
        # A round value just outside the range would fail an answer that is already known.
        roundest, middle = (
            rules.with_value(key, x) for x in (_roundest(low, high), (low + high) / 2)
        )
        return next(filter(self.fits, [roundest, middle, rules]), roundest)

    def _fitting_range(self, rules: Rules, key: str, step: float) -> tuple[float, float]:
        """The least and the greatest value of a threshold that give every answer so far."""

        def fits(value: float) -> bool:
            return self.fits(rules.with_value(key, value))

        return _edge(fits, rules.value(key), 0, step), _edge(fits, rules.value(key), 1, step)

    def _deciding(self, rules: Rules, key: str, low: float, high: float) -> Floats32 | None:
        """An output whose list changes as a threshold goes from low to high, or nearly so.

        It starts from an output whose list changes over a wide span. Random nudges then move the
        deciding score or overlap into ever narrower ones.
        """
        rng, middle = self.outputs.rng, (low + high) / 2
        best, width, narrowing = None, 2.0, NARROWING
        while width > high - middle and narrowing > LEAST_NARROWING:
            narrower = max(width / narrowing, high - middle)
            tries: Iterable[Floats32] = (
                rng.permutation(self.pool[:QUICK_POOL]) if narrower > COARSE else []
            )
            if best is not None:
                scales = min(width / (middle + FINE), 1) * 10 ** rng.uniform(-1.7, 0, MOST_NUDGES)
                nudged = map(functools.partial(self.outputs.near, best), scales)
                tries = itertools.chain([best], tries, nudged)
            ends = (rules.with_value(key, middle + side * narrower) for side in (-1, 1))
            if (output := self._telling(tries, *ends)) is None:
                narrowing **= 0.5
            else:
                best, width = output, narrower
                narrowing = min(narrowing**1.5, NARROWING)
        return best

    # Outputs and answers

    def _telling(self, outputs: Iterable[Floats32], one: Rules, other: Rules) -> Floats32 | None:
        """The first output of which the two make different lists, neither of them empty."""
        for raw in outputs:
            lists = self._list(one, raw.tobytes()), self._list(other, raw.tobytes())
            if not _same(*lists) and all(len(each.scores) for each in lists):
                return raw
        return None

    def _plant(self, output: Floats32 | None) -> bool:
        """Ask the function about an output, if there is one and it is new."""
        if output is None or any(output is answer.raw for answer in self.answers):
            return False
        self.answers.append(self.function.ask(self.answers[0].image, output))
        return True

    def fits(self, rules: Rules) -> bool:
        """Whether the rules give every answer so far."""
        comparison = self._compare(rules.spec, rules.max_det)
        newest_first = reversed(comparison.photos)
        errors = (rules.differences(comparison, photo, strict=False) for photo in newest_first)
        return not any(errors) and gives_values(comparison)

    def _compare(self, spec: Spec, most: int | None) -> Comparison:
        """The comparison of all the answers, which the rules for the list do not change."""
        decoding = changed(spec, values_of(DEFAULT, LIST_KEYS))
        return self._compared(decoding, most, len(self.answers))


def _other_decodings(spec: Spec) -> Iterator[Spec]:
    """The spec with any one change to its encodings or its scoring."""
    changes = [] if spec.dialect.decoded else search_space.decoding_changes(spec.dialect)
    return (other for other in variants(spec, changes) if other != spec)


def _conf_and_class_swapped(spec: Spec) -> Iterator[Spec]:
    """With one box and one class, the score cannot show which of its two factors is the conf."""
    dialect, swap = spec.dialect, {"conf": "classes", "classes": "conf"}
    if dialect.boxes > 1 or len(spec.names) > 1 or dialect.decoded or dialect.score == "conf":
        return
    change = {
        "layout": tuple(swap.get(field, field) for group in dialect.groups for field in group),
        "conf_activation": dialect.activations["classes"],
        "class_activation": dialect.activations["conf"],
    }
    if dialect.layout != "blocks" and change["conf_activation"] != "softmax":
        yield from variants(spec, [change])


def _thresholds(rules: Rules) -> list[str]:
    return ["conf", "iou", *([] if rules.spec.dialect.min_box_conf is None else ["min_box_conf"])]


def _may_have_floor(dialect: Dialect) -> bool:
    """Whether the dialect has no `min_box_conf`, and one would differ from the threshold."""
    return dialect.min_box_conf is None and dialect.score != "conf" and not dialect.decoded


def _on_conf_if_possible(rules: Rules) -> Rules:
    """A floor for the conf with no threshold on the score is a threshold on the conf."""
    floor = rules.spec.dialect.min_box_conf
    if rules.conf or not floor:
        return rules
    spec = changed(rules.spec, {"threshold_on": "conf", "min_box_conf": None})
    return rules._replace(spec=spec, conf=floor)


def _same(one: Found, other: Found) -> bool:
    return len(one.scores) == len(other.scores) and all(
        np.allclose(a, b, atol=COARSE) for a, b in zip(one, other, strict=True)
    )


def _edge(fits: Callable[[float], bool], inside: float, end: float, step: float) -> float:
    """The furthest value that fits, going from one that does towards the end."""
    if fits(end):
        return end
    while abs(end - inside) > step / 8:
        middle = (inside + end) / 2
        inside, end = (middle, end) if fits(middle) else (inside, middle)
    return inside


def _roundest(low: float, high: float) -> float:
    """Of the numbers from low to high with the fewest digits, the one nearest to the middle."""
    rounded = (round((low + high) / 2, digits) for digits in itertools.count())
    return next(value for value in rounded if low - FINE / 4 <= value <= high + FINE / 4)
