"""Finding the dialect that reproduces what the user's own code found.

The boxes and scores come first. The rules for the list come last, as they change no box.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from yolo_deploy.identify import variations
from yolo_deploy.identify.box_search import BoxSearch
from yolo_deploy.identify.evidence import Evidence
from yolo_deploy.identify.geometry import MOST_BOXES
from yolo_deploy.identify.list_rules import find_list_rules
from yolo_deploy.identify.network import Network, Outputs, shapes
from yolo_deploy.spec.spec import VOC_NAMES, Spec
from yolo_deploy.verify.expected import untested
from yolo_deploy.verify.expected.check import describe_lists, describe_values
from yolo_deploy.verify.expected.comparison import Comparison
from yolo_deploy.verify.expected.file import ExpectedFile

UNSEEN_CLASSES = 4
AS_GOOD = 2  # times the best spec's error


class Match(NamedTuple):
    """The spec that comes closest to the user's detections."""

    spec: Spec
    boxes: int
    conf: float  # the user's threshold, as inferred
    score_error: float
    box_error: float
    failure: str | None  # how far the search got, if it did not get there
    indistinguishable: Sequence[str] = ()  # other settings that give the same detections
    untested: Sequence[str] = ()  # the rules for the list that the detections leave open
    near_ties: int = 0  # boxes that only one list has, and that noise explains


def identify_from_detections(
    network: Network,
    expected: ExpectedFile,
    names: Sequence[str] | None = None,
    on_step: Callable[[str], None] = lambda step: None,
) -> Match:
    """Search all that a dialect can say for what gives these detections.

    Raises `InputError` if they cannot test a dialect, or if the network's output is no grid.
    """
    untested.require_boxes(expected)
    untested.require_resizing(expected, network.size)
    evidence = Evidence(Outputs(network), expected.photos)
    groups = _likeliest_first(shapes(network, names, expected.least_classes), expected)
    searches = [BoxSearch(evidence, group, on_step) for group in groups]
    known = network.known.dialect if network.known else None
    failures = []
    for search, spec in ((each, spec) for each in searches for spec in each.improvements(known)):
        match = _finish(search, spec)
        if not match.failure:
            on_step("Looking for other settings that fit")
            named = match.spec if names else _with_names(match.spec, expected.class_names)
            comparison = Comparison(evidence.decode(match.spec))
            return match._replace(
                spec=named,
                indistinguishable=_others(search, match.spec),
                untested=untested.untested_rules(comparison, match.spec),
                near_ties=comparison.lists(match.spec.dialect).near_ties,
            )
        failures.append(match)
        if evidence.is_exact(match.spec):  # no other start can mend the list
            break
    return min(failures, key=lambda match: evidence.cost(match.spec))


def _likeliest_first(forms: Sequence[Spec], expected: ExpectedFile) -> list[list[Spec]]:
    """The shapes with VOC's classes or about as many as were detected, and then the others."""
    most = 2 * expected.least_classes + UNSEEN_CLASSES
    likely = [
        form
        for form in forms
        if form.dialect.boxes <= MOST_BOXES and (len(form.names) <= most or form.names == VOC_NAMES)
    ]
    return [group for group in (likely, [form for form in forms if form not in likely]) if group]


def _finish(search: BoxSearch, spec: Spec) -> Match:
    """Settle a spec that is near enough, and find the rules for its list."""
    if Comparison(search.sample.decode(spec)).wrong_values(any_class=True):
        return _with_list_rules(search, spec)
    spec = search.settle(spec)
    if not (first := _with_list_rules(search, spec)).failure:
        return first
    # A layout that reads the same boxes and scores may still offer other boxes beside them.
    others = (_with_list_rules(search, other) for other in search.other_layouts(spec))
    return next((match for match in others if not match.failure), first)


def _with_list_rules(search: BoxSearch, spec: Spec) -> Match:
    comparison = Comparison(search.evidence.decode(spec))
    failure = None
    # The rules may yet take a box in every class, if the class counts in its score.
    if wrong := comparison.wrong_values(any_class=spec.dialect.score != "conf"):
        failure = f"{_stage_reached(wrong, comparison.count)} {describe_values(wrong, comparison)}"
    else:
        search.on_step("Finding the rules of NMS")
        spec, lists = find_list_rules(comparison, spec)
        if not _fits(search.evidence, spec):
            failure = f"the search got as far as NMS. At best {describe_lists(lists)}"
    conf = comparison.threshold(spec.dialect)
    return Match(
        spec, comparison.count, conf, comparison.score_error, comparison.box_error, failure
    )


def _stage_reached(wrong: Counter[str], count: int) -> str:
    if wrong["boxes"] > count / 2:
        return (
            "the search found no layout and preprocessing that give the boxes. Check --imgsz and "
            "the weights; a lower conf threshold would also give it more to go on. At best"
        )
    if wrong["boxes"]:
        return "the search found a layout, but no preprocessing that gives every box. At best"
    return "the search found the boxes, but nothing that gives their scores and classes. At best"


def _fits(evidence: Evidence, spec: Spec) -> bool:
    """Whether the check behind `--expect` would pass."""
    comparison = Comparison(evidence.decode(spec))
    return not comparison.wrong_values() and comparison.fits(spec.dialect)


def _others(search: BoxSearch, spec: Spec) -> list[str]:
    """Each single change that gives the user's detections as well as this spec does."""
    dialect, evidence = spec.dialect, search.evidence
    changes = variations.feeding_changes(dialect) + variations.decoding_changes(dialect)
    others = [*search.other_layouts(spec), *search.near(spec, changes)]
    others = [other for other in others if evidence.error(other) <= AS_GOOD * evidence.error(spec)]
    for key, values in untested.list_rules(spec).items():
        others += variations.variants(spec, ({key: value} for value in values))
    fitting = [
        variations.describe_change(spec, other)
        for other in dict.fromkeys(others)
        if other != spec and _fits(evidence, other)
    ]
    comparison = Comparison(evidence.decode(spec))
    for key in ("iou", "min_box_conf"):
        if getattr(dialect, key) is not None:
            low, high = untested.fitting_range(comparison, dialect, key)
            if low < high:
                fitting.append(f"any {key} from {low:g} to {high:g}")
    return fitting


def _with_names(spec: Spec, given: dict[int, str]) -> Spec:
    """With the class names that the detections give, and numbers for the rest if those differ."""
    if all(spec.names[index] == name for index, name in given.items()):
        return spec
    names = tuple(given.get(index, str(index)) for index in range(len(spec.names)))
    return structs.replace(spec, names=names) if len(set(names)) == len(names) else spec
