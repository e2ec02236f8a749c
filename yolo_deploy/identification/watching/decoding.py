"""Finding the layout, the encodings and the scoring from the function's answers to planted outputs.

The search itself is the one that `identify` runs on detections. Here its evidence is chosen: random
outputs give a first guess, and crowds that are encoded with the guess then confirm or correct it.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from yolo_deploy.checks.comparison import Comparison
from yolo_deploy.checks.forms import (
    FORMS,
    FRACTIONS,
    SWAPPED,
    WANTED,
    are_fractions,
    in_network_pixels,
)
from yolo_deploy.errors import InputError, option
from yolo_deploy.identification.detections import DetectionEvidence
from yolo_deploy.identification.network import shapes
from yolo_deploy.identification.search import best_decoding, polished
from yolo_deploy.identification.search_space import PREPROCESSING_KEYS, Change, changed, values_of
from yolo_deploy.identification.watching.function import (
    Answer,
    DecodingError,
    DetectFunction,
    Floats32,
    NoDialectError,
    compare,
    evidence_of,
    gives_values,
    least_classes,
)
from yolo_deploy.identification.watching.outputs import Outputs, reflected
from yolo_deploy.spec.spec import Dialect, Spec
from yolo_deploy.spec.tolerances import FUNCTION_LIMITS

ENOUGH_BOXES, FEWEST_ANSWERS = 40, 4
CONFIRMING_CROWDS = 3
SOME = 0.3  # a guess that gives fewer of the boxes is not worth confirming


def answers_to(
    function: DetectFunction, image: Path, outputs: Iterator[Floats32], most_calls: int
) -> list[Answer]:
    """Plant outputs until the answers hold enough boxes. Raises `InputError` if they hold none."""
    answers: list[Answer] = []
    failure = InputError(f"{function.name} finds no box, whatever its network gives")
    for output in itertools.islice(outputs, most_calls):
        try:
            answer = function.ask(image, output)
        except InputError as error:  # much code fails on an empty list
            failure = error
            continue
        answers += [answer] if len(answer.found.scores) else []
        if len(answers) >= FEWEST_ANSWERS and sum(map(_inside, answers)) >= ENOUGH_BOXES:
            break
    if not answers:
        raise failure
    return answers


def require_photo_pixels(function: DetectFunction, answer: Answer, smaller: Path) -> None:
    """Raise `NoDialectError` if the same output gives the same boxes in a smaller image."""
    boxes, other = answer.found.boxes, function.ask(smaller, answer.raw).found.boxes
    if boxes.shape == other.shape and np.allclose(boxes, other):
        size = function.network.size
        raise _wrong_form(FRACTIONS if are_fractions(boxes) else in_network_pixels(size))


def find_decoding(
    function: DetectFunction,
    preprocessing: Dialect,
    names: Sequence[str] | None,
    outputs: Outputs,
    blind: Sequence[Answer],
    given: Spec | None,
) -> tuple[Spec, list[Answer]]:
    """The spec that comes nearest to the function's boxes and scores, and the answers to judge by.

    A `given` spec is tried first. Raises `NoDialectError` if the boxes are in another form, or if
    the output is no grid.
    """
    if function.decoder:
        spec = function.decoder.spec(preprocessing)
        return spec, answers_to(function, blind[0].image, outputs.crowds(spec), CONFIRMING_CROWDS)

    fed = values_of(preprocessing, PREPROCESSING_KEYS)
    search = _DecodingSearch(function, fed, names, outputs, list(blind))
    found = (given and search.confirm(changed(given, fed))) or search.attempt()
    if found:
        return found
    for form, read in FORMS.items():
        answers = [each._replace(found=read(each.found)) for each in blind]
        if _DecodingSearch(function._replace(read=read), fed, None, outputs, answers).attempt():
            raise _wrong_form(form)
    with suppress(InputError):  # a clamp hides the layout, except in values that it leaves alone
        mild = answers_to(function, blind[0].image, map(reflected, outputs.blind()), len(blind))
        if found := _DecodingSearch(function, fed, names, outputs, mild).attempt():
            return found
    if found := search.attempt() or search.attempt(thorough=True):
        return found
    if not search.guesses:
        raise _no_grid(function, names, search.answers)
    return min(search.guesses, key=evidence_of(blind).sample.cost), list(blind)


@dataclass
class _DecodingSearch:
    """Guesses from the answers so far. The crowds that refute a guess become further evidence."""

    function: DetectFunction
    preprocessing: Change
    names: Sequence[str] | None
    outputs: Outputs
    answers: list[Answer]
    guesses: list[Spec] = field(default_factory=list)

    def attempt(self, *, thorough: bool = False) -> tuple[Spec, list[Answer]] | None:
        """Guess among the shapes with the fewest classes first, until a guess is confirmed."""
        evidence = evidence_of(self.answers)
        try:
            candidates = shapes(self.function.network, self.names, least_classes(self.answers))
        except InputError:
            return None
        candidates.sort(key=_class_count)
        for _, group in itertools.groupby(
            candidates if evidence.sample.photos else [], _class_count
        ):
            fed = [changed(each, self.preprocessing) for each in group]
            self.guesses.append(guess := best_decoding(evidence, fed, thorough=thorough))
            if _share_of_boxes(evidence, guess) > SOME and (found := self.confirm(guess)):
                return found
        return None

    def confirm(self, spec: Spec) -> tuple[Spec, list[Answer]] | None:
        """The spec, polished, and the answers to its crowds, if it gives their boxes and scores."""
        image, crowds = self.answers[0].image, self.outputs.crowds(spec)
        try:
            answers = answers_to(self.function, image, crowds, CONFIRMING_CROWDS)
        except InputError:  # the guess is so wrong that its crowds hold nothing
            return None
        self.answers += answers
        if not any(map(_inside, answers)) or least_classes(answers) > len(spec.names):
            return None
        spec = polished(evidence_of(answers), spec)
        self.guesses.append(spec)
        return (spec, answers) if gives_values(compare(answers, spec)) else None


def _class_count(spec: Spec) -> int:
    return len(spec.names)


def _share_of_boxes(evidence: DetectionEvidence, spec: Spec) -> float:
    """The share of the function's boxes that the spec gives too, whatever their scores."""
    comparison = Comparison(evidence.sample.decode(spec), FUNCTION_LIMITS)
    return 1 - comparison.wrong_values()["boxes"] / comparison.count


def _no_grid(
    function: DetectFunction, names: Sequence[str] | None, answers: Sequence[Answer]
) -> DecodingError:
    classes = len(names) if names else f"at least {least_classes(answers)}"
    return DecodingError(
        f"the decoding differs: the network's output, {list(function.network.shape)}, is no grid "
        f"of boxes and {classes} classes."
    )


def _wrong_form(form: str) -> NoDialectError:
    message = f"{form}. The function must return {WANTED}."
    if form == SWAPPED:  # on a square grid, the two look the same
        message += f" If it does, its grid goes column by column, which needs {option('decode')}."
    return NoDialectError(message)


def _inside(answer: Answer) -> int:
    """How many of an answer's boxes touch no edge of the image, and so show all four sides."""
    boxes = answer.photo(None).found.boxes
    return int(np.sum(((boxes > 0) & (boxes < 1)).all(axis=1)))
