"""Evidence from labelled images, for a trained network whose own code cannot be run.

Labels are only near the network's boxes, so a spec is better only if its average precision (AP)
is higher by more than chance. Labels show the order of the classes, which detections cannot. They
do not show the rules for the list, so those are borrowed from a related built-in dialect.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import numpy as np
from msgspec import structs

from yolo_deploy.datasets.sample import Sample, class_names
from yolo_deploy.errors import InputError, counted, listed, option
from yolo_deploy.identification import search_space
from yolo_deploy.identification.geometry import ImageTarget, nearest_cells
from yolo_deploy.identification.network import OutputCache, RawNetwork, shapes
from yolo_deploy.identification.search import (
    Evidence,
    Fit,
    GetOutputs,
    Identification,
    OnSearchStep,
    search,
)
from yolo_deploy.identification.search_space import LIST_KEYS, changed, product, values_of, variants
from yolo_deploy.images.preprocess import from_network_input, place
from yolo_deploy.images.read import read_picture
from yolo_deploy.measure.accuracy import (
    HIT,
    IGNORED,
    Curve,
    Detected,
    MatchOutcomes,
    Truth,
    accuracy_of,
    match,
)
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import BUILT_IN, read_dialect
from yolo_deploy.spec.metadata import DEFAULT_CONF
from yolo_deploy.spec.reference import Floats, Found, Ints
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Size, Spec
from yolo_deploy.spec.tolerances import LOW_CONF

RANKING_IMAGES = 100
FIRST_LOOK = 40  # images; a comparison doubles them until it is clear
FOLDS = 20
# In standard errors. Stopping early asks for more, since each look is another chance to err.
CLEAR_EARLY, CLEAR_AT_LAST = 3.5, 2.0

# In AP with the classes pooled.
CLOSE_AP = 0.2  # no wrong layout reaches this
ODD_LAYOUT_COST = 0.01  # among thousands of layouts, one may gain this much by luck
AP_FLOOR = 0.02  # keeps the log of a poor AP finite
RULES_KEEP = 0.7  # borrowed rules must keep this share of the default rules' AP

# What a spec needs in order to be accepted.
LEAST_MAP = 0.05
FEWEST_OBJECTS = 30
FEWEST_CONFIDENT = 0.1  # of the objects found, the share that must pass the default conf


def identify_from_labels(
    network: RawNetwork,
    samples: Sequence[Sample],
    names: Sequence[str] | None = None,
    max_images: int = 200,
    on_step: OnSearchStep = lambda step: None,
) -> Identification:
    """Rank the built-in dialects, and search for the dialect that explains these labels best.

    Raises `InputError` if the network's output is no grid with the labels' classes.
    """
    candidates = _named_shapes(network, class_names(samples), names)
    known = _known_specs(network, candidates[0])
    chosen = random.Random(0).sample(list(samples), min(max_images, len(samples)))
    evidence = LabelEvidence(OutputCache(network).get, chosen, candidates[0].names, known)

    on_step("Trying the built-in dialects")
    best = evidence.ranking[0]
    first_guess = best.dialect if evidence.map_11point(best) >= LEAST_MAP else None
    return search(evidence, [candidates], first_guess, on_step)


def _named_shapes(
    network: RawNetwork, labelled: Sequence[str], names: Sequence[str] | None
) -> list[Spec]:
    """The shapes that the output may have, with the user's class names or else the data's."""
    if names:
        return shapes(network, names)
    candidates = shapes(network, None, len(labelled))
    nameless = all(name.isdecimal() for name in labelled)
    voc = [shape for shape in candidates if shape.names == VOC_NAMES]
    if voc and (nameless or set(labelled) <= set(VOC_NAMES)):
        return voc
    fewest = min(len(shape.names) for shape in candidates)
    if fewest != len(labelled):
        raise InputError(
            f"the labels have {len(labelled)} classes, and the network has {fewest} or more. "
            f"Give all of the network's with {option('names')}."
        )
    return shapes(network, labelled)


def _known_specs(network: RawNetwork, shape: Spec) -> list[Spec]:
    """Each built-in dialect that can read this shape, and the checkpoint's own."""
    known = [read_dialect(name) for name in sorted(BUILT_IN)]
    if network.known:
        known.append(network.known)
    fixed = values_of(shape.dialect, ["boxes", "channels_first"])
    if shape.dialect.channels == "grey":
        fixed |= {"channels": "grey"}
    specs: dict[str, Spec] = {}
    for conventions in known:
        own_order = set(conventions.names or ()) == set(shape.names)
        names = conventions.names if own_order else shape.names
        spec = structs.replace(shape, dialect=conventions.dialect, names=names)
        specs |= {each.dialect.name: each for each in variants(spec, [fixed])}
    return list(specs.values())


class LabelEvidence(Evidence):
    """Labelled images, the class names in the order that is expected, and the known dialects."""

    precise = False

    def __init__(
        self,
        get_outputs: GetOutputs,
        samples: Sequence[Sample],
        names: tuple[str, ...],
        known: Sequence[Spec],
    ) -> None:
        self.get_outputs, self.names, self.known = get_outputs, names, known
        # Labels that are indices become names, or they would move when the classes are reordered.
        self.samples = [
            dataclasses.replace(each, labels=tuple(names[at] for at in each.class_ids(names)))
            for each in samples
        ]
        self._size_of = cache(lambda image: Size(*read_picture(image).size))
        self._jackknife = cache(self._ap_without_each_fold)
        self._found: dict[Spec, list[Found]] = {}

    @cached_property
    def ranking(self) -> list[Spec]:
        """The known dialects as they stand, by falling mAP."""
        return sorted(self.known, key=self.map_11point, reverse=True)

    def targets(self, dialect: Dialect) -> list[ImageTarget]:
        targets = [
            ImageTarget(output, size, (box / np.tile(size, 2)).clip(0, 1))
            for sample, size, output in self._with_outputs(self.samples[:FIRST_LOOK], dialect)
            for box in sample.boxes[~sample.difficult]
        ]
        if not targets:
            raise InputError(f"the first {FIRST_LOOK} images hold no object to find")
        return targets

    def with_scoring(self, spec: Spec) -> Spec:
        """With the activations that give probabilities, and the classes in the order they show."""
        confs = variants(spec, product(conf_activation=["none", "sigmoid"]))
        spec = min(confs, key=lambda each: self._objects(each, FIRST_LOOK).conf_error)
        classes = variants(spec, product(class_activation=["none", "sigmoid", "softmax"]))
        objects = min(
            (self._objects(each, FIRST_LOOK) for each in classes), key=_Objects.class_error
        )
        return objects.spec_in_voted_order()

    def cost(self, spec: Spec) -> float:
        """Minus the log of the AP on the first images."""
        is_odd = not isinstance(spec.dialect.layout, str)
        return -math.log(AP_FLOOR + self._pooled_ap(spec) - ODD_LAYOUT_COST * is_odd)

    def fit(self, spec: Spec) -> Fit:
        if not self._pooled_ap(spec):
            return Fit.NONE
        return Fit.CLOSE if self._pooled_ap(spec) > CLOSE_AP else Fit.ROUGH

    def is_better(self, spec: Spec, other: Spec) -> bool:
        """A paired jackknife over AP, on images that double until the answer is clear."""
        if spec == other:
            return False
        count = FIRST_LOOK
        while True:
            gains = self._jackknife(spec, count) - self._jackknife(other, count)
            error = gains.std() * np.sqrt(len(gains) - 1)
            last = count >= len(self.samples)
            if abs(gains.mean()) > (CLEAR_AT_LAST if last else CLEAR_EARLY) * error + 1e-3:
                return bool(gains.mean() > 0)
            if last:
                return False
            count *= 2

    def fits_as_well(self, other: Spec, spec: Spec) -> bool:
        return not self.is_better(spec, other)

    def with_order_and_rules(self, spec: Spec) -> Spec:
        return self._with_borrowed_rules(self._with_class_order(spec))

    def conclude(self, spec: Spec) -> Identification:
        accuracy, images = self.map_11point(spec), min(len(self.samples), RANKING_IMAGES)
        summary = f"mAP {accuracy:.4f} on {counted(images, 'labelled image')}."
        ranking = [
            {"dialect": each.dialect.name, "map_11point": self.map_11point(each)}
            for each in self.ranking
        ]
        figures = {"map_11point": accuracy, "images": images, "ranking": ranking}
        return Identification(spec, self._objection(spec, accuracy), summary, figures, LIST_KEYS)

    def map_11point(self, spec: Spec) -> float:
        """VOC's mAP, on the images that the ranking uses."""
        found = self._detect(spec, RANKING_IMAGES)
        return accuracy_of(self.samples[:RANKING_IMAGES], spec.names, found).map_11point

    def _with_class_order(self, spec: Spec) -> Spec:
        """The best of the known orders of the classes, unless the labels clearly show another."""
        best = spec = structs.replace(spec, names=self.names)
        orders = dict.fromkeys([self.names, *(each.names for each in self.ranking)])
        # Red and blue swapped can look like two classes swapped, and is the likelier.
        swapped = variants(spec, search_space.channel_changes(spec.dialect)[:1])
        for each, names in itertools.product([spec, *swapped], orders):
            if self.is_better(other := structs.replace(each, names=names), best):
                best = other
        voted = self._objects(spec, len(self.samples)).spec_in_voted_order()
        return voted if self.is_better(voted, best) else best

    def _with_borrowed_rules(self, spec: Spec) -> Spec:
        """With the score and NMS of the nearest known dialect of this layout, unless AP falls."""
        forks = {
            each.dialect: changed(spec, values_of(each.dialect, (*LIST_KEYS, "score")))
            for each in self.ranking
            if each.dialect.groups == spec.dialect.groups
        }
        if not forks:
            return spec
        nearest = min(forks, key=lambda each: search_space.distance(each, forks[each].dialect))
        fork = forks[nearest]
        if (nearest.class_activation, fork.dialect.class_activation) == ("clamp", "none"):
            fork = changed(fork, {"class_activation": "clamp"})  # labels cannot tell these apart
        return fork if self._pooled_ap(fork) >= RULES_KEEP * self._pooled_ap(spec) else spec

    def _objection(self, spec: Spec, accuracy: float) -> str | None:
        """Why the best spec is still not to be trusted, if there is a reason."""
        if accuracy < LEAST_MAP:
            return (
                f"the best mAP is {accuracy:.3f}. Check {option('imgsz')}, and that the network "
                "was trained on such images"
            )
        objects = self._objects(spec, len(self.samples))
        if len(objects.labels) < FEWEST_OBJECTS:
            return f"it takes {FEWEST_OBJECTS} objects to tell, and there are {len(objects.labels)}"
        if gain := objects.gain_from_rescaling():
            return (
                "the best one's boxes are always off in the same way (rescaling them gains "
                f"{gain:.2f} of IoU), so the network encodes them in a way that a dialect "
                "cannot say"
            )
        detected, _, outcomes = self._match(spec, len(self.samples))
        hits = detected.scores[np.flatnonzero(outcomes == HIT)]
        if (hits > DEFAULT_CONF).sum() < FEWEST_CONFIDENT * len(hits):
            return (
                f"the best one finds next to nothing at conf {DEFAULT_CONF}, so its scores are off"
            )
        order_is_known = any(spec.names == each.names for each in self.known)
        if not order_is_known and (unsettled := objects.unsettled_classes()):
            return (
                "the network has its classes in another order, and these images do not settle the "
                f"places of {listed(unsettled)}. Give the order with {option('names')}, or raise "
                f"{option('max_images')}"
            )
        return None

    def _pooled_ap(self, spec: Spec) -> float:
        return float(self._jackknife(spec, FIRST_LOOK).mean())

    def _ap_without_each_fold(self, spec: Spec, count: int) -> Floats:
        """AP with each fold of the images left out. Classes are pooled: rare ones are noisy."""
        detected, truth, outcomes = self._match(spec, count)
        values = []
        for fold in range(min(FOLDS, count, len(self.samples))):
            rows = (detected.images % FOLDS != fold) & (outcomes != IGNORED)
            objects = int(((truth.images % FOLDS != fold) & ~truth.difficult).sum())
            curve = Curve.of(
                detected.scores[rows], outcomes[rows] == HIT, detected.images[rows], max(objects, 1)
            )
            values.append(curve.ap_area)
        return np.array(values)

    def _match(self, spec: Spec, count: int) -> tuple[Detected, Truth, MatchOutcomes]:
        detected = Detected.of(self._detect(spec, count))
        truth = Truth.of(self.samples[:count], spec.names)
        return detected, truth, match(detected, truth)

    def _detect(self, spec: Spec, count: int) -> list[Found]:
        """The spec's detections in the first `count` images, in pixels."""
        # The order of the names changes no detection, so all orders share one list.
        found = self._found.setdefault(structs.replace(spec, names=self.names), [])
        for _, size, output in self._with_outputs(self.samples[len(found) : count], spec.dialect):
            detected = reference.detect(output, spec, LOW_CONF, spec.dialect.iou)
            boxes = from_network_input(detected.boxes, size, spec.size, spec.dialect)
            found.append(detected._replace(boxes=boxes).in_pixels(size))
        return found[:count]

    def _objects(self, spec: Spec, count: int) -> "_Objects":
        return _Objects(spec, self._with_outputs(self.samples[:count], spec.dialect))

    def _with_outputs(
        self, samples: Sequence[Sample], dialect: Dialect
    ) -> Iterator[tuple[Sample, Size, Floats]]:
        images = [sample.image for sample in samples]
        outputs = self.get_outputs(images, dialect)
        return zip(samples, map(self._size_of, images), outputs, strict=True)


# What AP cannot show

CLEAR_VOTES = 2  # by which an order must beat the one with two classes swapped
CLEAR_GAIN = 0.03  # in mean IoU; regression to the mean leaves a right decoding far less
LEAST_IOU = 0.1  # a box with less has missed its object, and says nothing of an encoding
FEWEST_TO_CORRECT = 10
SMALLEST_SIDE = 1e-3


class _Objects:
    """Each labelled object, beside the most confident box and the classes of its cell.

    AP only ranks, and forgives a box that is half wrong. So this is what shows which activations
    give probabilities, the order of the classes, and boxes that are always off in the same way.
    """

    def __init__(self, spec: Spec, images: Iterator[tuple[Sample, Size, Floats]]) -> None:
        self.spec = spec
        rows, conf_errors = [], []
        for sample, size, output in images:
            grid = reference.decode(output, spec)
            placement = place(size, spec.size, spec.dialect)
            in_image = sample.boxes[~sample.difficult] / np.tile(size, 2)
            wanted = (in_image - placement.shift) / placement.scale
            cell = nearest_cells(wanted, spec, 1)[:, 0]
            box = grid.conf[cell].argmax(axis=1)
            labels = sample.class_ids(spec.names)[~sample.difficult]
            rows.append((wanted, labels, cell, box, grid.boxes[cell, box], grid.classes[cell]))
            conf_errors.append(grid.conf.max(axis=1) - np.isin(np.arange(spec.cells), cell))
        columns = map(np.concatenate, zip(*rows, strict=True))
        self.wanted, self.labels, self.cell, self.box, self.boxes, self.classes = columns
        self.conf_error = float(np.square(conf_errors).mean())

    def class_error(self) -> float:
        """How far the class values are from probabilities, in whatever order they come."""
        wanted = np.eye(len(self.spec.names))[self._outputs_of_classes()[self.labels]]
        return float(np.square(self.classes - wanted).mean())

    def spec_in_voted_order(self) -> Spec:
        """The spec, with each name moved to the output that is highest for objects of that name."""
        labels = self._outputs_of_classes().argsort()
        return structs.replace(self.spec, names=tuple(self.spec.names[label] for label in labels))

    def unsettled_classes(self) -> list[str]:
        """The classes that could swap places with another and fit about as well."""
        gains = _swap_gains(self._votes(), np.arange(len(self.spec.names)))
        np.fill_diagonal(gains, -CLEAR_VOTES)
        return [
            self.spec.names[label] for label in np.flatnonzero(gains.max(axis=1) > -CLEAR_VOTES)
        ]

    def gain_from_rescaling(self) -> float:
        """The mean IoU that rescaling and shifting the boxes gains, if that is clear, or else 0."""
        ours, wanted = self._in_cell(self.boxes.clip(0, 1)), self._in_cell(self.wanted)
        before, corrected = reference.overlap(_corners(ours), _corners(wanted)), ours.copy()
        on_object = before > LEAST_IOU
        for box, field in itertools.product(range(self.spec.dialect.boxes), range(4)):
            if (rows := on_object & (self.box == box)).sum() >= FEWEST_TO_CORRECT:
                line = np.column_stack([ours[rows, field], np.ones(rows.sum())])
                corrected[rows, field] = (
                    line @ np.linalg.lstsq(line, wanted[rows, field], rcond=None)[0]
                )
        gains = reference.overlap(_corners(corrected), _corners(wanted)) - before
        chance = 3 * gains.std() / np.sqrt(len(gains))
        return float(gains.mean()) if gains.mean() > max(CLEAR_GAIN, chance) else 0.0

    def _in_cell(self, boxes: Floats) -> Floats:
        """Each box's centre from its cell's corner, and the log of its size."""
        row, column = np.divmod(self.cell, self.spec.columns)
        corner = np.column_stack([column / self.spec.columns, row / self.spec.rows])
        low, high = boxes[:, :2], boxes[:, 2:]
        return np.hstack([(low + high) / 2 - corner, np.log(np.maximum(high - low, SMALLEST_SIDE))])

    def _votes(self) -> Floats:
        """`[label, output]`: how often each output is the top one for each class."""
        votes = np.zeros((len(self.spec.names),) * 2)
        np.add.at(votes, (self.labels, self.classes.argmax(axis=1)), 1)
        return votes

    def _outputs_of_classes(self) -> Ints:
        """The output for each class, found by swapping pairs for as long as that gains votes."""
        votes, order = self._votes(), np.arange(len(self.spec.names))
        while (gains := _swap_gains(votes, order)).max() > 0:
            one, other = np.unravel_index(gains.argmax(), gains.shape)
            order[[one, other]] = order[[other, one]]
        return order


def _swap_gains(votes: Floats, order: Ints) -> Floats:
    """`[label, label]`: the votes that are gained if two classes swap their outputs."""
    moved = votes[:, order] - votes[np.arange(len(order)), order][:, None]
    gains: Floats = moved + moved.T
    return gains


def _corners(in_cell: Floats) -> Floats:
    centre, half = in_cell[:, :2], np.exp(in_cell[:, 2:]) / 2
    return np.hstack([centre - half, centre + half])
