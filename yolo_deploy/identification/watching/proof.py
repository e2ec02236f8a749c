"""The proof that a dialect is the function's, on photos and outputs that the search did not use.

Each stage is compared on its own, from the function's own numbers, so that no error hides in the
noise of an earlier stage: the pixels, the network, the boxes and scores, and the list.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_deploy.checks.comparison import Comparison, DecodedPhoto
from yolo_deploy.checks.expected import describe_lists, describe_values
from yolo_deploy.checks.expected_file import has_area
from yolo_deploy.checks.matching import ListCounts
from yolo_deploy.errors import InputError, counted
from yolo_deploy.identification.watching.function import (
    Answer,
    DecodingError,
    DetectFunction,
    Floats32,
    ImageWriter,
    NoDialectError,
    RulesError,
    compare,
)
from yolo_deploy.identification.watching.outputs import Outputs
from yolo_deploy.identification.watching.preprocessing import input_error
from yolo_deploy.identification.watching.rules import Rules
from yolo_deploy.images.preprocess import from_network_input, to_network_input
from yolo_deploy.images.read import read_header, read_picture
from yolo_deploy.spec import reference
from yolo_deploy.spec.metadata import Expected
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.spec import Size, Spec
from yolo_deploy.spec.tolerances import FUNCTION_GREY_LEVELS, FUNCTION_NETWORK

CROWDS, MOST_MARGINAL, UNSURE = 16, 8, 2
LARGE = Size(2080, 1170)  # some code shrinks an image that is larger than a screen
UPRIGHT = 1  # in EXIF


class Proof(NamedTuple):
    """Rules that gave all the function's answers."""

    rules: Rules
    record: Expected
    planted: list[Floats32]  # outputs of which the rules make the function's lists


class Prover:
    """Holds rules to the function, which it asks about the photos only once."""

    def __init__(self, outputs: Outputs, photos: Sequence[Path], images: ImageWriter) -> None:
        self.function, self.outputs, self.images = outputs.function, outputs, images
        self.real = [self.function.ask(photo) for photo in photos]

    def prove(self, rules: Rules, earlier: Sequence[Answer]) -> Proof:
        """Compare on the photos, on the search's `earlier` answers, and on new planted outputs.

        Raises `NoDialectError`, which names the first stage that differs.
        """
        function, real = self.function, self.real
        _check_inputs(function, real, rules)
        _check_network(function, real[0])
        # What differs in a photo is easier to recognise than what differs in a planted output.
        _check_lists([*real, *earlier], rules)

        outputs = _fresh(rules, self.outputs)
        sizes = [LARGE, *(_odd_size(self.outputs, rules.spec) for _ in outputs[1:])]
        planted = list(map(function.ask, map(self.images.noise, sizes), outputs))
        with suppress(InputError):  # much code fails on an empty list
            faint = self.outputs.faint(rules.spec, rules.least_conf)
            planted.append(function.ask(planted[-1].image, faint))
        _check_inputs(function, planted, rules)
        _check_lists([*planted, *earlier], rules)

        record = _record(function, real, planted, rules)
        return Proof(rules, record, [each.output for each in planted])


def _fresh(rules: Rules, outputs: Outputs) -> list[Floats32]:
    """Crowds, and outputs that show the filters and limits which no dialect has."""
    spec, function = rules.spec, outputs.function

    def crowding(raw: Floats32) -> tuple[bool, int]:
        """Whether there is a list at all, and how many boxes NMS takes from it."""
        output, uncapped = function.output(raw), rules._replace(max_det=None)
        kept, every = (
            len(x.detect(output).scores) for x in (uncapped, uncapped.with_value("iou", 1))
        )
        return kept > 0, every - kept or kept

    crowds = sorted(itertools.islice(outputs.crowds(spec), 3 * CROWDS), key=crowding)[-CROWDS:]
    marginal = itertools.islice(outputs.marginal(spec, rules.least_conf), MOST_MARGINAL)
    unsure = [outputs.unsure(spec, rules.least_conf) for _ in range(UNSURE)]
    extremes = [outputs.throng(spec), outputs.separate(spec), outputs.large(spec)]
    return [*crowds, *extremes, *marginal, *unsure]


def _odd_size(outputs: Outputs, spec: Spec) -> Size:
    """A random size near that of a small photo, or of the network's input if that is larger."""
    sides = np.maximum(spec.size, 320) * outputs.rng.uniform(0.8, 1.5, 2)
    return Size(*sides.astype(int).tolist())


# The stages


def _check_inputs(function: DetectFunction, answers: Sequence[Answer], rules: Rules) -> None:
    for answer in answers:
        errors = input_error(np.asarray(read_picture(answer.image)), answer.planes, rules.spec)
        if errors.max() <= FUNCTION_GREY_LEVELS:
            continue
        hint = (
            "A dialect can stretch or pad an image, with a bilinear filter or Pillow's bicubic "
            "one, and then scale each channel. It cannot crop, or adapt to an image's colours."
        )
        if read_header(answer.image)[1] != UPRIGHT:
            hint = (
                "That photo has an EXIF tag that turns it, and a Runner obeys the tag. Pillow does "
                "so only in `ImageOps.exif_transpose`, so add that call to your function."
            )
        ours = answer._replace(output=_our_output(function, answer, rules.spec))
        raise NoDialectError(
            f"the preprocessing differs: in {answer.image.name} ({answer.size}), the network's "
            f"input is up to {errors.max():.0f} grey levels from ours, and {errors.mean():.1f} on "
            f"average. {hint}{'' if answer.is_planted else _side_by_side(ours, rules)}",
            rules.spec,
        )


def _check_network(function: DetectFunction, answer: Answer) -> None:
    error = np.abs(function.network.run(answer.planes[None].copy())[0] - answer.raw).max()
    if not error <= FUNCTION_NETWORK * np.abs(answer.raw).max():
        raise InputError(
            f"the network differs: on the same input, a copy of it is up to {error:.2g} from what "
            f"it gave inside {function.name}. Its weights must be the same in every call, and it "
            "must use no random numbers."
        )


def _check_lists(answers: Sequence[Answer], rules: Rules) -> None:
    """Compare the boxes and scores, and then which of them are kept."""
    spec = rules.spec
    comparison = compare(answers, spec, rules.max_det)
    if wrong := comparison.wrong_values():
        number = comparison.first_wrong_photo()
        decoded = comparison.photos[number]
        example = _two_boxes(answers[number], decoded.found(decoded.theirs))
        message = f"the decoding differs: {describe_values(wrong, comparison)}.{example}"
        raise DecodingError(message, spec, answers[number])
    lists = [comparison.list_of(each, spec.dialect, rules.conf) for each in comparison.photos]
    if wrong_lists := [n for n, each in enumerate(lists) if each.missing or each.extra]:
        raise RulesError(
            f"the rules for the list differ: {describe_lists(ListCounts.total(lists))}, at conf "
            f"{rules.conf:.3g} and iou {spec.dialect.iou:.3g}."
            + _side_by_side(answers[wrong_lists[0]], rules),
            spec,
            answers[wrong_lists[0]],
        )


def _record(
    function: DetectFunction, real: Sequence[Answer], planted: Sequence[Answer], rules: Rules
) -> Expected:
    """The figures for the photos are from our own pixels, which are whole grey levels."""
    spec, lists, errors = rules.spec, ListCounts(), (0.0, 0.0)
    if any(len(each.photo(None).found.scores) for each in real):
        ours = Comparison(
            [
                DecodedPhoto(each.photo(rules.max_det), _our_output(function, each, spec), spec)
                for each in real
            ]
        )
        lists = ListCounts.total([ours.list_of(x, spec.dialect, rules.conf) for x in ours.photos])
        errors = ours.score_error, ours.box_error
    pixels = (
        input_error(np.asarray(read_picture(each.image)), each.planes, spec, rounded=True)
        for each in real
    )
    return Expected(
        file=function.name,
        images=len(real),
        boxes=lists.same,
        conf=rules.conf,
        score_error=errors[0],
        box_error=errors[1],
        near_ties=lists.near_ties + lists.missing + lists.extra,
        untested=(),
        max_det=rules.max_det,
        longest_list=max(len(each.found.scores) for each in real),
        pixel_error=round(max(float(each.max()) for each in pixels), 2),
        planted_outputs=len(planted),
        planted_boxes=sum(len(each.photo(None).found.scores) for each in planted),
    )


def _our_output(function: DetectFunction, answer: Answer, spec: Spec) -> Floats32:
    pixels = to_network_input(read_picture(answer.image), spec.size, spec.dialect)
    return function.output(function.network.run(reference.normalise(pixels[None], spec.dialect))[0])


# Showing a difference


def _side_by_side(answer: Answer, rules: Rules) -> str:
    """The box that differs most between the function's list and ours, for this answer's output."""
    spec, ours = rules.spec, rules.detect(answer.output)
    boxes = from_network_input(ours.boxes, answer.size, spec.size, spec.dialect)
    return _two_boxes(answer, ours._replace(boxes=boxes).rows(has_area(boxes)))


def _two_boxes(answer: Answer, ours: Found) -> str:
    """Two lines: the box that lies furthest from the other list, and its nearest in that list."""
    theirs, size = answer.photo(None).found, answer.size
    place = "a planted output" if answer.is_planted else answer.image.name
    if not len(theirs.scores) or not len(ours.scores):
        yours = counted(len(theirs.scores), "detection")
        return f"\nIn {place}, you have {yours} and we have {len(ours.scores)}."
    distance = np.abs(theirs.boxes[:, None] - ours.boxes).max(axis=-1)
    distance += 0.2 * np.abs(theirs.scores[:, None] - ours.scores)
    distance += 0.05 * (theirs.classes[:, None] != ours.classes)
    if distance.min(axis=1).max() >= distance.min(axis=0).max():
        row = distance.min(axis=1).argmax()
        labels, rows = ("yours", "our nearest"), (row, distance[row].argmin())
    else:
        row = distance.min(axis=0).argmax()
        labels, rows = ("your nearest", "ours"), (distance[:, row].argmin(), row)
    lines = (
        f"\n  {label:>12}: {_numbers(found.in_pixels(size).boxes[n])}, "
        f"score {found.scores[n]:.4f}, class {found.classes[n]}"
        for label, found, n in zip(labels, (theirs, ours), rows, strict=True)
    )
    return f"\nIn {place}:{''.join(lines)}"


def _numbers(box: Iterable[float]) -> str:
    return "box " + " ".join(f"{side:6.1f}" for side in box)
