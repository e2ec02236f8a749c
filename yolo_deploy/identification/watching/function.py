"""The user's detect function as the search sees it, and the answers that it has given."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from yolo_deploy.checks.comparison import Comparison, DecodedPhoto
from yolo_deploy.checks.expected_file import Photo, photo_of
from yolo_deploy.errors import InputError
from yolo_deploy.identification.detections import DetectionEvidence
from yolo_deploy.identification.network import RawNetwork
from yolo_deploy.images.read import Pixels, read_header
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import Dialect, Size, Spec
from yolo_deploy.spec.tolerances import FUNCTION_LIMITS, NETWORK_PIXELS

Floats32 = NDArray[np.float32]
RESULT = "boxes `[n, 4]`, scores `[n]` and class ids `[n]`, as arrays, tensors or lists"


class NoDialectError(InputError):
    """No dialect gives the function's detections."""

    def __init__(
        self, message: str, closest: Spec | None = None, answer: "Answer | None" = None
    ) -> None:
        """`answer` is one that the `closest` spec does not give."""
        super().__init__(message)
        self.closest, self.answer = closest, answer


class DecodingError(NoDialectError):
    """No decoding gives the function's boxes, so perhaps another layer gives the raw grid."""


class RulesError(NoDialectError):
    """The decoding gives the function's boxes, but no rules keep the same ones."""


class Decoder(Protocol):
    """The user's own `decode` function, which takes the place of a dialect's decoding."""

    def spec(self, dialect: Dialect) -> Spec:
        """The spec of the network with the decoder behind it."""

    def rows(self, output: Floats32) -> Floats32:
        """The decoder's flat output for the network's flat output."""


class DetectFunction(NamedTuple):
    """A function from an image's path to its detections. `networks.watch` provides the calls."""

    name: str
    network: RawNetwork  # a copy of the one that the function runs
    input_for: Callable[[Path], Floats32]  # what the network is given for an image
    # With a planted output, or else the real one. It returns the input, the output and the result.
    call: Callable[[Path, Floats32 | None], tuple[Floats32, Floats32, Any]]
    decoder: Decoder | None = None
    read: Callable[[Found], Found] = lambda found: found  # to try its results in another form

    def ask(self, image: Path, planted: Floats32 | None = None) -> "Answer":
        """Run the function once. Raises `InputError` if it fails, or returns something else."""
        planes, raw, result = self.call(image, planted)
        size, _ = read_header(image)
        found = self.read(_detections(result, self.name))
        return Answer(image, size, planes, raw, self.output(raw), found, planted is not None)

    def output(self, raw: Floats32) -> Floats32:
        """What a spec decodes: the network's flat output, or what the decoder makes of it."""
        return self.decoder.rows(raw) if self.decoder else raw


class Answer(NamedTuple):
    """One call of the function."""

    image: Path
    size: Size
    planes: Floats32  # what the network was given
    raw: Floats32  # what the network gave, or what was planted in its place
    output: Floats32  # the same, after any decoder
    found: Found  # as the function returned them, which should be in pixels
    is_planted: bool

    def photo(self, most: int | None) -> Photo:
        """The detections for a comparison. A list of `most` boxes may have been cut short."""
        return photo_of(self.image, self.size, *self.found, most or len(self.found.scores) + 1)


def _detections(result: Any, name: str) -> Found:
    if not isinstance(result, tuple | list) or len(result) != 3:
        count = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise InputError(f"{name} must return {RESULT}, not a {type(result).__name__}{count}")
    with InputError.explaining(f"{name} must return {RESULT}", ValueError, TypeError):
        boxes, scores, classes = (np.array(_as_lists(each), float) for each in result)
    in_rows = boxes.shape[-1:] in [(4,), (0,)]
    if not (in_rows and boxes.size == 4 * scores.size == 4 * classes.size):
        shapes = ", ".join(str(list(each.shape)) for each in (boxes, scores, classes))
        raise InputError(f"{name} must return {RESULT}, and their shapes are {shapes}")
    if not all(np.isfinite(each).all() for each in (boxes, scores, classes)):
        raise InputError(f"{name} returns a box, a score or a class id that is not a finite number")
    if (classes != classes.round()).any() or (classes < 0).any():
        raise InputError(f"{name} must return {RESULT}, and its third value holds no class ids")
    return Found(boxes.reshape(-1, 4), scores.ravel(), classes.ravel().astype(int))


def _as_lists(value: Any) -> Any:
    """Plain numbers, also from a tensor that is on a GPU or has a gradient."""
    if isinstance(value, tuple | list):
        return [_as_lists(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def evidence_of(answers: Sequence[Answer]) -> DetectionEvidence:
    """The answers as evidence for the search. Their outputs do not depend on the preprocessing."""
    outputs: dict[Path, Floats] = {}
    photos = []
    for number, answer in enumerate(answers):
        outputs[path := Path(str(number))] = answer.output
        photos.append(answer.photo(None)._replace(path=path))
    return DetectionEvidence(lambda paths, dialect: [outputs[each] for each in paths], photos)


def least_classes(answers: Sequence[Answer]) -> int:
    """How many classes a network needs for these answers."""
    return 1 + max(int(each.found.classes.max(initial=0)) for each in answers)


def compare(answers: Sequence[Answer], spec: Spec, most: int | None = None) -> Comparison:
    """Compare the answers with their outputs as the spec reads them.

    Both sides start from the same numbers, so only the function's own rounding may set them apart.
    """
    if (highest := least_classes(answers) - 1) >= len(spec.names):
        raise DecodingError(
            f"the classes differ: the function gives the class id {highest}, and the network has "
            f"{len(spec.names)} classes, which count from 0."
        )
    photos = [DecodedPhoto(each.photo(most), each.output, spec) for each in answers]
    scores = np.concatenate([each.found.scores for each in answers])
    digits = next((n for n in (2, 3, 4) if np.allclose(scores, scores.round(n), 0, 1e-6)), np.inf)
    limits = FUNCTION_LIMITS._replace(
        scores=FUNCTION_LIMITS.scores + 10.0**-digits,
        boxes=min(FUNCTION_LIMITS.boxes, NETWORK_PIXELS / min(spec.size)),
    )
    return Comparison(photos, limits)


def gives_values(comparison: Comparison) -> bool:
    """Whether the spec offers each of the function's boxes and scores, whatever the rules."""
    # The rules may yet take a box in every class, if the class counts in its score.
    return not comparison.wrong_values(any_class=comparison.photos[0].spec.dialect.score != "conf")


class ImageWriter:
    """Saves generated images in the format of the user's photos, which their code may assume."""

    def __init__(self, folder: Path, photo: Path) -> None:
        self.folder, self.count = folder, 0
        self.suffix = ".jpg" if photo.suffix.lower() in (".jpg", ".jpeg") else ".png"

    def save(self, pixels: Pixels) -> Path:
        """Write RGB pixels to a new file. JPEG changes them a little."""
        self.count += 1
        path = self.folder / f"generated-{self.count}{self.suffix}"
        Image.fromarray(pixels).save(path, quality=95, subsampling=0, compress_level=1)
        return path

    def noise(self, size: Size) -> Path:
        """An image in which every pixel differs from its neighbours, so that no filter hides."""
        rng = np.random.default_rng(size)
        return self.save(rng.integers(40, 216, (size.height, size.width, 3), np.uint8))
