"""Finding the dialect of a trained network, from how well each explains labelled images."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from yolo_deploy.datasets.sample import Sample, class_names
from yolo_deploy.errors import InputError, listed
from yolo_deploy.identify import variations
from yolo_deploy.identify.geometry import propose_for_labels
from yolo_deploy.identify.label_scores import FIRST_LOOK, LabelScores
from yolo_deploy.identify.network import Network, Outputs, shapes
from yolo_deploy.identify.objects import Objects, targets
from yolo_deploy.identify.variations import (
    FEEDING_KEYS,
    LIST_KEYS,
    changed,
    describe_change,
    values_of,
    variants,
)
from yolo_deploy.spec.dialects import BUILT_IN, read_dialect
from yolo_deploy.spec.metadata import DEFAULT_CONF
from yolo_deploy.spec.spec import VOC_NAMES, Spec

RANKING_IMAGES = 100
NOTHING_FITS = 0.05  # mAP
FEWEST_OBJECTS = 30
FEWEST_CONFIDENT = 0.1  # of the objects found, the share that must pass the default conf
LABEL_NOISE = 0.05  # summed over a box's sides, as a fraction of the image
ODD_LAYOUT_COST = 0.01  # in AP
RULES_KEEP = 0.7  # of the default rules' AP; a project's own rules cost less than that
AS_GOOD = 0.05  # in the cost of a proposal


class Identity(NamedTuple):
    """The spec that explains some labels best."""

    spec: Spec
    map_11point: float
    images: int  # that the mAP is of
    ranking: list[tuple[str, float]]  # each built-in dialect as it stands and its mAP, best first
    failure: str | None  # why the spec is not to be used
    indistinguishable: Sequence[str] = ()  # other settings that do as well


def identify_from_labels(
    network: Network,
    samples: Sequence[Sample],
    names: Sequence[str] | None = None,
    max_images: int = 200,
    on_step: Callable[[str], None] = lambda step: None,
) -> Identity:
    """Find how a network is fed and read. Labels cannot show the rules of NMS."""
    forms = _named_shapes(network, class_names(samples), names)
    chosen = random.Random(0).sample(list(samples), min(max_images, len(samples)))
    scores = LabelScores(Outputs(network), [_with_names(each, forms[0].names) for each in chosen])

    ranking = {}
    for spec in _known_specs(network, forms[0]):
        on_step(f"Trying {spec.dialect.name}")
        ranking[spec] = scores.map_11point(spec, RANKING_IMAGES)
    ranked = sorted(ranking, key=lambda spec: -ranking[spec])

    on_step("Finding the layout and the encodings")
    feedings = list(variations.scales(forms[0].dialect))
    if ranking[ranked[0]] >= NOTHING_FITS:
        feedings.insert(0, values_of(ranked[0].dialect, FEEDING_KEYS))
    best = _best_decoding(scores, forms, feedings)
    others: list[str] = []
    if scores.map_11point(_in_found_order(scores, best), FIRST_LOOK) > 0:
        on_step("Finding the preprocessing and the order of the classes")
        best = _best_order(scores, best, ranked)
        best, others = _best_feeding(scores, _with_list_rules(scores, best, ranked))
        forms = [structs.replace(form, names=best.names) for form in forms]
        best = _best_decoding(scores, forms, [values_of(best.dialect, FEEDING_KEYS)])
        best = _with_list_rules(scores, _best_order(scores, best, ranked), ranked)

    accuracy = scores.map_11point(best, RANKING_IMAGES)
    listed_order = best.names in {spec.names for spec in ranked}
    return Identity(
        best,
        accuracy,
        min(len(chosen), RANKING_IMAGES),
        [(spec.dialect.name, ranking[spec]) for spec in ranked],
        _objection(scores, best, accuracy, listed_order=listed_order),
        others,
    )


def _named_shapes(
    network: Network, labelled: Sequence[str], names: Sequence[str] | None
) -> list[Spec]:
    """The shapes that the output may have, with the user's class names or else the data's."""
    if names:
        return shapes(network, names)
    forms = shapes(network, None, len(labelled))
    nameless = all(name.isdecimal() for name in labelled)
    voc = [form for form in forms if form.names == VOC_NAMES]
    if voc and (nameless or set(labelled) <= set(VOC_NAMES)):
        return voc
    fewest = min(len(form.names) for form in forms)
    if fewest != len(labelled):
        raise InputError(
            f"the labels have {len(labelled)} classes, and the network has {fewest} or more. "
            "Give all of the network's with --names."
        )
    return shapes(network, labelled)


def _with_names(sample: Sample, names: Sequence[str]) -> Sample:
    """Labels by index would follow the classes when those are put in another order."""
    return dataclasses.replace(sample, labels=tuple(names[at] for at in sample.class_ids(names)))


def _known_specs(network: Network, form: Spec) -> list[Spec]:
    """Each built-in dialect that can read this shape, and the checkpoint's own."""
    known = [read_dialect(name) for name in sorted(BUILT_IN)]
    if network.known:
        known.append(network.known)
    shape = values_of(form.dialect, ["boxes", "channels_first"])
    if form.dialect.channels == "grey":
        shape |= {"channels": "grey"}
    specs: dict[str, Spec] = {}
    for conventions in known:
        own_order = set(conventions.names or ()) == set(form.names)
        names = conventions.names if own_order else form.names
        spec = structs.replace(form, dialect=conventions.dialect, names=names)
        specs |= {each.dialect.name: each for each in variants(spec, [shape])}
    return list(specs.values())


def _best_decoding(
    scores: LabelScores, forms: Sequence[Spec], feedings: Sequence[variations.Change]
) -> Spec:
    """The layout and encodings that put boxes on the objects, in the first feeding that does."""
    least, proposals = float("inf"), []
    for feeding in feedings:
        fed = [changed(form, feeding) for form in forms]
        if not (wanted := targets(scores, fed[0], FIRST_LOOK)):
            raise InputError(f"the first {FIRST_LOOK} images hold no object to find")
        found = [each for spec in fed for each in propose_for_labels(spec, wanted, LABEL_NOISE)]
        if (cost := min(cost for cost, _ in found)) < least - AS_GOOD:
            least, proposals = cost, found
    specs = [_with_activations(scores, spec) for cost, spec in proposals if cost < least + AS_GOOD]
    # An odd layout must earn its place: among thousands, one may do a little better by luck.
    return max(
        specs,
        key=lambda spec: (
            scores.pooled_ap(_in_found_order(scores, spec))
            - ODD_LAYOUT_COST * (not isinstance(spec.dialect.layout, str))
        ),
    )


def _with_activations(scores: LabelScores, spec: Spec) -> Spec:
    """With the activations that make the conf and the classes most like probabilities."""
    confs = variants(spec, variations.product(conf_activation=["none", "sigmoid"]))
    spec = min(confs, key=lambda each: Objects(scores, each, FIRST_LOOK).conf_error)
    classes = variants(spec, variations.product(class_activation=["none", "sigmoid", "softmax"]))
    return min(classes, key=lambda each: Objects(scores, each, FIRST_LOOK).class_error())


def _in_found_order(scores: LabelScores, spec: Spec, count: int = FIRST_LOOK) -> Spec:
    return structs.replace(spec, names=Objects(scores, spec, count).class_order())


def _best_order(scores: LabelScores, spec: Spec, known: Sequence[Spec]) -> Spec:
    """The best of the known orders of the classes, unless the labels clearly show another."""
    orders = dict.fromkeys([spec.names, *(each.names for each in known)])
    # Red and blue swapped can look like two classes swapped, and is the likelier.
    fed = [spec, *variants(spec, variations.channel_changes(spec.dialect)[:1])]
    best = spec
    for other in [structs.replace(each, names=names) for each in fed for names in orders]:
        if other != best and scores.compare(other, best) > 0:
            best = other
    found = _in_found_order(scores, spec, len(scores.samples))
    return found if found != best and scores.compare(found, best) > 0 else best


def _best_feeding(scores: LabelScores, best: Spec) -> tuple[Spec, list[str]]:
    """Take each change that beats chance. Also returns those that make no clear difference."""
    while True:
        undecided = []
        others = dict.fromkeys(variants(best, variations.feeding_changes(best.dialect)))
        for other in sorted(others, key=scores.pooled_ap, reverse=True):
            if (verdict := scores.compare(other, best) if other != best else -1) > 0:
                best = other
                break
            if verdict == 0:
                undecided.append(describe_change(best, other))
        else:
            return best, undecided


def _with_list_rules(scores: LabelScores, spec: Spec, known: Sequence[Spec]) -> Spec:
    """With the score and the NMS of the known dialect that it is a fork of, if those do no harm."""
    options = [
        (each.dialect, changed(spec, values_of(each.dialect, (*LIST_KEYS, "score"))))
        for each in known
        if each.dialect.groups == spec.dialect.groups
    ]
    if not options:
        return spec
    nearest, fork = min(options, key=lambda pair: variations.distance(pair[0], pair[1].dialect))
    if (nearest.class_activation, fork.dialect.class_activation) == ("clamp", "none"):
        fork = changed(fork, {"class_activation": "clamp"})  # labels cannot tell these apart
    return fork if scores.pooled_ap(fork) >= RULES_KEEP * scores.pooled_ap(spec) else spec


def _objection(
    scores: LabelScores, spec: Spec, accuracy: float, *, listed_order: bool
) -> str | None:
    """Why the best spec is still not to be trusted, if there is a reason."""
    if accuracy < NOTHING_FITS:
        return (
            f"the best mAP is {accuracy:.3f}. Check --imgsz, and that the network was trained on "
            "such images"
        )
    count = len(scores.samples)
    objects = Objects(scores, spec, count)
    if len(objects.labels) < FEWEST_OBJECTS:
        return f"it takes {FEWEST_OBJECTS} objects to tell, and there are {len(objects.labels)}"
    if gain := objects.bias():
        return (
            f"the best one's boxes are always off in the same way (rescaling them gains {gain:.2f} "
            "of IoU), so the network encodes them in a way that a dialect cannot say"
        )
    found = scores.hit_scores(spec, count)
    if (found > DEFAULT_CONF).sum() < FEWEST_CONFIDENT * len(found):
        return f"the best one finds next to nothing at conf {DEFAULT_CONF}, so its scores are off"
    if not listed_order and (unsettled := objects.unsettled_classes()):
        return (
            "the network has its classes in another order, and these images do not settle the "
            f"places of {listed(unsettled)}. Give the order with --names, or raise --max-images"
        )
    return None
