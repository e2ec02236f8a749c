"""`identify`: from a network and some evidence to a dialect that every function takes.

Each kind of evidence has a function that returns a `Search`. `conclude` makes that the result.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from yolo_deploy.datasets import Sample, read_labels
from yolo_deploy.datasets.sample import class_names
from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.export.raw import open_raw
from yolo_deploy.files import StrPath
from yolo_deploy.identification import (
    Identification,
    identify_from_detections,
    identify_from_labels,
)
from yolo_deploy.identification.network import shapes
from yolo_deploy.identification.search import OnStep
from yolo_deploy.runner.load import path_or_module
from yolo_deploy.spec.dialects import to_toml
from yolo_deploy.spec.metadata import check_count
from yolo_deploy.spec.names import read_names
from yolo_deploy.spec.options import CheckpointOptions, Expect, check_keywords
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.expected_file import ExpectedFile, read_expected

if TYPE_CHECKING:
    from torch import nn

    from yolo_deploy.export.raw import Raw

DEFAULT_MAX_IMAGES = 200


@dataclass(frozen=True)
class Identified:
    """A dialect that fits the evidence."""

    dialect: dict[str, Any]  # for `dialect=`, with the input size and the class names
    toml: str  # the same, as the text of a dialect file
    summary: str  # a sentence on how well it fits
    untested: tuple[str, ...]  # the keys for which another value fits as well
    notes: tuple[str, ...]  # sentences on what else the evidence leaves open


class Search(NamedTuple):
    """The outcome of a search, whether or not a dialect fits."""

    found: Identification
    notes: Sequence[str] = ()  # what this kind of evidence cannot show
    advice: str = ""  # sentences to add if no dialect fits


def identify(
    source: "StrPath | nn.Module",
    *,
    expect: Expect | None = None,
    data: StrPath | None = None,
    split: str | None = None,
    max_images: int = DEFAULT_MAX_IMAGES,
    on_step: OnStep = lambda step: None,
    **options: Unpack[CheckpointOptions],
) -> Identified:
    """Find a network's dialect, from your own code's detections or from labelled images.

    Args:
        source: A checkpoint, a bare `.onnx` file, a `.pt2` file, or a module, which is not changed.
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
    return conclude(search(source, options, expect, data, split, max_images, on_step))


def search(
    source: "StrPath | nn.Module",
    options: CheckpointOptions,
    expect: Expect | None,
    data: StrPath | None,
    split: str | None,
    max_images: int,
    on_step: OnStep,
) -> Search:
    """Read the one kind of evidence that is given, open the network, and search."""
    model = path_or_module(source)
    if expect is not None and data is None:
        expected = read_expected(expect)
        return from_detections(open_raw(model, options), options, expected, on_step)
    if data is not None and expect is None:
        check_count("max_images", max_images)
        with InputError.explaining(f"{option('data')} takes a path", TypeError):
            folder = Path(data)
        samples = read_labels(folder, split)
        return from_labels(open_raw(model, options), options, samples, max_images, on_step)
    raise InputError(
        f"give either {option('expect')}, with your own code's detections, or {option('data')}"
    )


def conclude(search: Search) -> Identified:
    """The result of a search. Raises `InputError` if no dialect fits."""
    found = search.found
    if found.failure:
        raise InputError(f"no dialect fits: {found.failure}.{search.advice}")
    text = f"# {found.summary}\n{to_toml(found.spec, found.untested)}"
    alike = [f"On these images, it cannot be told apart from: {x}" for x in found.indistinguishable]
    notes = (*alike, *search.notes)
    return Identified(tomllib.loads(text), text, found.summary, tuple(found.untested), notes)


def from_detections(
    network: "Raw",
    options: CheckpointOptions,
    expected: ExpectedFile,
    on_step: OnStep = lambda step: None,
) -> Search:
    """Search for the dialect under which the network gives these detections."""
    names = _known_names(network, options)
    _require_grid(network, names, expected.least_classes)
    found = identify_from_detections(network, expected, names, on_step)
    notes = guessed_names(network, options, expected, found.spec)
    return Search(found, notes, network.no_grid_advice() if found.failure else "")


def from_labels(
    network: "Raw",
    options: CheckpointOptions,
    samples: Sequence[Sample],
    max_images: int,
    on_step: OnStep,
) -> Search:
    """Search for the dialect that explains these labels best."""
    names = _known_names(network, options)
    _require_grid(network, names, 1 if names else len(class_names(samples)))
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


def _known_names(network: "Raw", options: CheckpointOptions) -> tuple[str, ...] | None:
    """The class names, if the user or the checkpoint gives them."""
    if network.known:
        return network.known.names
    return None if (given := options.get("names")) is None else read_names(given)


def _require_grid(network: "Raw", names: Sequence[str] | None, least_classes: int) -> None:
    """Raise `InputError`, with the way to the raw grid, if the output can be no grid."""
    try:
        shapes(network, names, least_classes)
    except InputError as error:
        raise InputError(f"{error}{network.no_grid_advice()}") from error
