"""`identify`: from a network and some evidence to a dialect that every function takes.

Each kind of evidence has a function that returns a `Search`. `conclude` makes that the result.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from msgspec import structs

from yolo_deploy.checks.expected_file import ExpectedFile, read_expected
from yolo_deploy.datasets import Sample, read_labels
from yolo_deploy.datasets.sample import class_names
from yolo_deploy.errors import InputError, counted, listed, option
from yolo_deploy.export.raw import open_raw
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.identification import (
    Identification,
    identify_from_detections,
    identify_from_labels,
)
from yolo_deploy.identification.network import shapes
from yolo_deploy.identification.search import OnSearchStep
from yolo_deploy.runner.load import path_or_module
from yolo_deploy.spec.dialects import to_toml
from yolo_deploy.spec.metadata import check_count
from yolo_deploy.spec.options import CheckpointOptions, Detect, Expect, check_keywords
from yolo_deploy.spec.spec import Spec

if TYPE_CHECKING:
    from torch import nn

    from yolo_deploy.export.raw import Raw
    from yolo_deploy.images.find import Images

DEFAULT_MAX_IMAGES = 200


@dataclass(frozen=True)
class Identified:
    """A dialect that fits the evidence."""

    dialect: dict[str, Any]  # for `dialect=`, with the input size and the class names
    toml: str  # the same, as the text of a dialect file
    summary: str  # a sentence on how well it fits
    untested: tuple[str, ...]  # the keys for which another value fits as well
    notes: tuple[str, ...]  # sentences on what else the evidence leaves open


class Evidence(NamedTuple):
    """What the user gave to identify a dialect by, as the arguments of `identify`."""

    detect: Detect | None
    images: "Images | None"
    expect: Expect | None
    data: StrPath | None
    split: str | None
    max_images: int


class Search(NamedTuple):
    """The outcome of a search, whether or not a dialect fits."""

    found: Identification
    notes: Sequence[str] = ()  # what this kind of evidence cannot show
    advice: str = ""  # sentences to add if no dialect fits


def identify(
    source: "StrPath | nn.Module | None" = None,
    *,
    detect: Detect | None = None,
    images: "Images | None" = None,
    expect: Expect | None = None,
    data: StrPath | None = None,
    split: str | None = None,
    max_images: int = DEFAULT_MAX_IMAGES,
    on_step: OnSearchStep = lambda step: None,
    **options: Unpack[CheckpointOptions],
) -> Identified:
    """Find a network's dialect, from your detect function, its detections, or labelled images.

    Args:
        source: A checkpoint, a bare `.onnx` file, a `.pt2` file, or a module, which is not changed.
        detect: In place of `source`, your function, as `export.from_detect` takes it.
        images: With `detect`, some of your photos.
        expect: What your own code found in a dozen photos: a `.jsonl` file, or its lines as dicts.
        data: Labelled images, as for `yolo-deploy eval`, in place of `expect`.
        split: The part of `data` to use. The default is test, or else val.
        max_images: The most images of `data` that a close call may use.
        on_step: Called with what is being done.
        options: How to build the network, as in `load`. A `dialect` is tried first.

    Raises:
        InputError: An argument is wrong, or no dialect fits.
    """
    check_keywords("identify", options)
    evidence = Evidence(detect, images, expect, data, split, max_images)
    return conclude(search(source, options, evidence, on_step))


def search(
    source: "StrPath | nn.Module | None",
    options: CheckpointOptions,
    evidence: Evidence,
    on_step: OnSearchStep,
    output: Path | None = None,
) -> Search:
    """Read the one kind of evidence that is given, open the network, and search.

    If no dialect fits a detect function, the closest one is written beside `output`.
    """
    detect, images, expect, data, split, max_images = evidence
    kinds = sum(each is not None for each in (detect, expect, data))
    if kinds != 1 or (source is None) == (detect is None) or (images and detect is None):
        raise InputError(
            f"give either {option('detect')} with {option('images')}, or a checkpoint with either "
            f"{option('expect')}, which holds your own code's detections, or {option('data')}"
        )
    if source is None:
        return from_function(detect, images, options, on_step, output)
    model = path_or_module(source)
    if expect is not None:
        expected = read_expected(expect)
        return from_detections(open_raw(model, options), options, expected, on_step)
    check_count("max_images", max_images)
    with InputError.explaining(f"{option('data')} takes a path", TypeError):
        folder = Path(data or "")
    samples = read_labels(folder, split)
    return from_labels(open_raw(model, options), options, samples, max_images, on_step)


def conclude(search: Search) -> Identified:
    """The result of a search. Raises `InputError` if no dialect fits."""
    found = search.found
    if found.failure:
        raise InputError(f"no dialect fits: {found.failure}.{search.advice}")
    text = f"# {found.summary}\n{to_toml(found.spec, found.untested)}"
    alike = [f"On these images, it cannot be told apart from: {x}" for x in found.indistinguishable]
    notes = (*alike, *search.notes)
    return Identified(tomllib.loads(text), text, found.summary, tuple(found.untested), notes)


def from_function(
    detect: Any,
    images: "Images | None",
    options: CheckpointOptions,
    on_step: OnSearchStep,
    output: Path | None,
) -> Search:
    """Watch the user's detect function. Raises `InputError` if no dialect fits."""
    require("torch")
    from yolo_deploy.export.detect import watch_function

    watched = watch_function(detect, images, options, beside=output, on_step=on_step)
    record = watched.proof.record
    summary = (
        f"Gives the detections of {record.file} at conf {record.conf:g}, in "
        f"{counted(record.images, 'photo')} and {record.planted_outputs} planted outputs."
    )
    beyond = {
        "conf": record.conf,
        "max_det": record.max_det,
        "output_layer": ",".join(watched.layers) or None,
    }
    flags = [option(name, value) for name, value in beyond.items() if value is not None]
    notes = [f"A dialect does not hold everything, so give an export {' '.join(flags)} too."]
    figures = structs.asdict(record) | beyond
    found = Identification(watched.checkpoint.spec, None, summary, figures)
    return Search(found, [*notes, *watched.notes])


def from_detections(
    network: "Raw",
    options: CheckpointOptions,
    expected: ExpectedFile,
    on_step: OnSearchStep = lambda step: None,
) -> Search:
    """Search for the dialect under which the network gives these detections."""
    names = network.class_names(options)
    _require_grid(network, options, names, expected.least_classes)
    found = identify_from_detections(network, expected, names, on_step)
    notes = guessed_names(network, options, expected, found.spec)
    hint = expected.xywh_hint or expected.unscaled_hint(network.size)
    return Search(found, notes, (hint or network.no_grid_advice()) if found.failure else "")


def from_labels(
    network: "Raw",
    options: CheckpointOptions,
    samples: Sequence[Sample],
    max_images: int,
    on_step: OnSearchStep,
) -> Search:
    """Search for the dialect that explains these labels best."""
    names = network.class_names(options)
    _require_grid(network, options, names, 1 if names else len(class_names(samples)))
    found = identify_from_labels(network, samples, names, max_images, on_step)
    notes = []
    if names and names != found.spec.names:
        notes.append(
            "The classes are in another order than you gave. "
            f"Use the file without {option('names')}."
        )
    notes.append(
        "Labels do not show how your code scores and suppresses boxes, so those rules are a "
        "guess. `identify --expect` finds them."
    )
    return Search(found, notes, network.no_grid_advice() if found.failure else "")


def guessed_names(
    network: "Raw", options: CheckpointOptions, expected: ExpectedFile, spec: Spec
) -> list[str]:
    """A note that the spec's class names are a guess, unless something has stated them all."""
    in_dialect = network.known and network.known.names and not network.assumed
    in_detections = len(expected.class_names) == len(spec.names)
    if in_dialect or in_detections or options.get("names") is not None:
        return []
    return [
        "Detections do not show the class names, so these are a guess: "
        f"{listed(spec.names, 3)}. Check them, or give {option('names')}."
    ]


def _require_grid(
    network: "Raw", options: CheckpointOptions, names: Sequence[str] | None, least_classes: int
) -> None:
    """Raise `InputError`, with the way to the raw grid, if the output can be no grid."""
    if options.get("decode") is not None:
        raise InputError(
            f"with {option('decode')}, only {option('detect')} can find the rest of a dialect. "
            f"Give that, or state the preprocessing and the rules of NMS with {option('dialect')}."
        )
    try:
        shapes(network, names, least_classes)
    except InputError as error:
        raise InputError(f"{error}{network.no_grid_advice()}") from error
