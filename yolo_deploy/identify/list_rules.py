"""Finding the rules that pick the user's list from the boxes that the network offers."""

import numpy as np

from yolo_deploy.identify.variations import (
    DEFAULT,
    LIST_KEYS,
    changed,
    distance,
    oddity,
    only,
    product,
    values_of,
    variants,
)
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.expected.comparison import Comparison, differences
from yolo_deploy.verify.expected.untested import list_rules
from yolo_deploy.verify.selection import Lists

# Tenths and then twentieths, each from the middle outwards.
ROUND_VALUES = [
    step / 20 for step in sorted(range(1, 21), key=lambda step: (step % 2, abs(step - 10)))
]


def find_list_rules(comparison: Comparison, spec: Spec) -> tuple[Spec, Lists]:
    """The rules that give the user's lists or, if none do, those that come closest.

    A rule differs from its usual value, the dialect's default, only where the lists demand it.
    """
    # With a threshold on the conf, a least conf could only repeat it.
    floors = [None] if spec.dialect.score == "conf" else [None, comparison.least_conf()]
    spec = changed(spec, values_of(DEFAULT, LIST_KEYS))
    rules = variants(spec, product(**list_rules(spec), min_box_conf=floors))
    best, fewest = spec, np.inf
    for rule in sorted(rules, key=_unusualness):
        rule = changed(rule, {"iou": comparison.least_iou(rule.dialect)})
        if (count := differences(comparison.lists(rule.dialect, fewest))) < fewest:
            best, fewest = rule, count
        if not fewest:
            break

    best = _rounded(comparison, best, "iou")
    if best.dialect.min_box_conf is not None:
        best = _rounded(comparison, best, "min_box_conf")
    return best, comparison.lists(best.dialect)


def _unusualness(rule: Spec) -> tuple[int, float, int]:
    changes = distance(only(rule.dialect, LIST_KEYS), DEFAULT)
    return changes, rule.dialect.min_box_conf or 0, oddity(rule)


def _rounded(comparison: Comparison, spec: Spec, key: str) -> Spec:
    """The roundest value of a threshold that does as well."""
    value, lists = getattr(spec.dialect, key), comparison.lists(spec.dialect)
    beside = [round(value + side * 10**-digits, digits) for digits in (2, 3) for side in (0, 1, -1)]
    for each in variants(spec, ({key: near} for near in [*ROUND_VALUES, *beside])):
        tried = comparison.lists(each.dialect, differences(lists) + 1)
        if differences(tried) <= differences(lists) and tried.near_ties <= lists.near_ties + 1:
            return each
    return spec
