"""Finding the dialect of the user's detect function by watching it run.

1. `preprocessing` solves the resize and the normalisation from what the network is given.
2. `decoding` plants `outputs` in place of the network's, and finds how they become boxes.
3. `rules` finds the thresholds and the rules of NMS, and tests each of them on purpose.
4. `proof` compares the result with the function, on the user's photos and on new outputs.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from yolo_deploy.files import scratch_folder
from yolo_deploy.identification.search import OnSearchStep
from yolo_deploy.identification.search_space import changed, describe_change
from yolo_deploy.identification.watching.decoding import (
    answers_to,
    find_decoding,
    require_photo_pixels,
)
from yolo_deploy.identification.watching.function import (
    Answer,
    DecodingError,
    DetectFunction,
    ImageWriter,
    NoDialectError,
    RulesError,
)
from yolo_deploy.identification.watching.outputs import Outputs
from yolo_deploy.identification.watching.preprocessing import solve_preprocessing
from yolo_deploy.identification.watching.proof import Proof, Prover
from yolo_deploy.identification.watching.rules import Rules, RuleSearch
from yolo_deploy.spec.spec import Size, Spec

__all__ = ["DecodingError", "DetectFunction", "ImageWriter", "NoDialectError", "Proof", "watch"]

PROBE_SIDE = 800  # so that boxes which are rounded to pixels still say much
MOST_BLIND_CALLS = 16
MOST_PROOFS = 3


def watch(
    function: DetectFunction,
    photos: Sequence[Path],
    names: Sequence[str] | None = None,
    given: Spec | None = None,
    on_step: OnSearchStep = lambda step: None,
) -> Proof:
    """Find the function's dialect and thresholds, and prove them. Or prove a `given` spec.

    Raises:
        NoDialectError: No dialect gives the function's boxes, or the given one does not.
        InputError: The function fails, or returns something other than detections.
    """
    with scratch_folder() as folder:
        images = ImageWriter(folder, photos[0])
        on_step("Solving the preprocessing")
        preprocessing = solve_preprocessing(function, images)

        on_step("Finding the decoding")
        size = function.network.size
        probe = _blank(images, size, times=max(math.ceil(PROBE_SIDE / min(size)), 2))
        outputs = Outputs(function, function.input_for(photos[0]), seed=0)
        answers = answers_to(function, probe, outputs.blind(), MOST_BLIND_CALLS)
        require_photo_pixels(function, answers[0], _blank(images, size, times=1))
        spec, answers = find_decoding(function, preprocessing, names, outputs, answers, given)

        on_step("Testing the rules for the list")
        search = RuleSearch(function, outputs, spec, answers)
        found = search.find()

        on_step("Comparing on your photos, and on new planted outputs")
        prover = Prover(outputs, photos, images)
        if given:
            return _prove_given(prover, given, found, search.answers)
        return _prove_found(prover, search, found)


def _prove_found(prover: Prover, search: RuleSearch, found: Rules) -> Proof:
    """A failed proof may show a rule that the search missed. The next is on new outputs."""
    failures = []
    for _ in range(MOST_PROOFS):
        try:
            return prover.prove(found, search.answers)
        except (DecodingError, RulesError) as error:
            failures.append(error)
        if not (failures[-1].answer and search.fits(found)):
            break
        search.answers.append(failures[-1].answer)
        if not search.fits(found := search.find()):
            break
    raise failures[0]


def _prove_given(prover: Prover, given: Spec, found: Rules, earlier: Sequence[Answer]) -> Proof:
    """Prove a spec at the function's own thresholds. A failure names the keys that differ."""
    try:
        return prover.prove(found._replace(spec=given), earlier)
    except NoDialectError as error:
        change = describe_change(given, changed(found.spec, {"name": given.dialect.name}))
        hint = f"\nThe dialect that comes closest to your function has {change}." if change else ""
        raise type(error)(f"{error}{hint}", found.spec) from None


def _blank(images: ImageWriter, size: Size, times: int) -> Path:
    """A grey image with the input's proportions, which no letterbox pads."""
    return images.save(np.full((times * size.height, times * size.width, 3), 128, np.uint8))
