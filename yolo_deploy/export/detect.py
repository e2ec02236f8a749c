"""`detect=`: the network, the dialect and the thresholds, from the user's own detect function."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from yolo_deploy.errors import CheckError, InputError, listed, option
from yolo_deploy.files import scratch_folder, staged
from yolo_deploy.identification.search import OnSearchStep
from yolo_deploy.identification.watching import (
    DecodingError,
    DetectFunction,
    ImageWriter,
    NoDialectError,
    Proof,
    watch,
)
from yolo_deploy.identification.watching.function import Floats32, RulesError
from yolo_deploy.images.find import Images, listed_images, spread
from yolo_deploy.networks.checkpoint import Checkpoint, module_network
from yolo_deploy.networks.decoder import DecodedNetwork
from yolo_deploy.networks.probe import Network, output_layers
from yolo_deploy.networks.user_module import imported
from yolo_deploy.networks.watch import WatchedFunction
from yolo_deploy.spec.dialects import DialectFile, to_toml
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH, DEFAULT_MAX_DET, Metadata
from yolo_deploy.spec.names import default_names
from yolo_deploy.spec.options import CheckpointOptions, Detect, check_types
from yolo_deploy.spec.spec import Dialect, Size, Spec

log = logging.getLogger(__name__)

MOST_PHOTOS = 32
ROOM = 3  # an export has room for this many times the longest list in the user's photos
NOT_NEEDED = ("model", "model_args", "weights_key", "imgsz", "cfg")


class Watched(NamedTuple):
    """What watching a function has shown."""

    checkpoint: Checkpoint  # a copy of its network, with the proven spec
    proof: Proof
    layers: Sequence[str]  # those that give the raw grid, unless `forward` does
    notes: Sequence[str]  # sentences on what a function cannot show

    def metadata(self) -> Metadata:
        """The defaults under which an artifact gives the function's list."""
        rules, longest = self.proof.rules, self.proof.record.longest_list or 0
        return Metadata(
            spec=self.checkpoint.spec,
            conf=rules.conf,
            max_det=rules.max_det or max(DEFAULT_MAX_DET, ROOM * longest),
            max_batch=1 if self.checkpoint.batch_fault else DEFAULT_MAX_BATCH,
            expected=self.proof.record,
        )


def watch_function(
    detect: Detect,
    images: Images | None,
    options: CheckpointOptions,
    *,
    given: Spec | None = None,
    beside: Path | None = None,
    on_step: OnSearchStep = log.info,
) -> Watched:
    """Find and prove the function's dialect, or prove the one in the options, or a `given` spec.

    If none fits, the closest dialect is written to a new file `beside` this path.

    Raises `InputError`, which says what differs.
    """
    if extra := [option(name) for name in NOT_NEEDED if options.get(name) is not None]:
        raise InputError(
            f"{option('detect')} takes no {listed(extra)}: the function shows its network, its "
            "weights and its input size"
        )
    check_types(options)
    photos = _photos(images)
    try:
        with _function(detect) as (function, name):
            on_step(f"Watching {name} run")
            watched = _first_runs(function, name, photos[0])
            return _at_best_layers(watched, photos, options, given, on_step)
    except NoDialectError as error:
        claim = (
            "the dialect is not that of" if given or options.get("dialect") else "no dialect fits"
        )
        advice = _advice(error, beside)
        raise CheckError(f"{claim} {name}, since {error}{advice}") from None


def _photos(images: Images | None) -> Sequence[Path]:
    found = listed_images(images)
    files = [Path(each).absolute() for each in found if isinstance(each, str | os.PathLike)]
    if not files or len(files) < len(found):
        raise InputError(
            f"{option('detect')} needs {option('images')}: some of your photos, as files, on which "
            "to compare the result with your function"
        )
    return spread(files, MOST_PHOTOS)


@contextmanager
def _function(detect: Detect) -> Iterator[tuple[Callable[[str], Any], str]]:
    """The function and its name. One that is named by its file has its project at hand."""
    if isinstance(detect, str):
        with imported(detect, "detect") as code:
            yield code.function, f"{code.file.name}:{code.name}" if code.file else detect
    elif callable(detect):
        yield detect, f"{getattr(detect, '__name__', type(detect).__name__)}()"
    else:
        raise InputError(
            f"{option('detect')} takes a function or FILE.py:NAME, not {type(detect).__name__}"
        )


def _first_runs(function: Callable[[str], Any], name: str, photo: Path) -> WatchedFunction:
    with scratch_folder() as folder:
        images = ImageWriter(folder, photo)
        shapes = [images.noise(size) for size in (Size(640, 480), Size(375, 500))]
        return WatchedFunction(function, name, [photo, *shapes])


def _at_best_layers(
    watched: WatchedFunction,
    photos: Sequence[Path],
    options: CheckpointOptions,
    given: Spec | None,
    on_step: OnSearchStep,
) -> Watched:
    """Try each place where the raw grid may come out, until the decoding fits at one."""
    places: Sequence[Sequence[str]]
    places = [output_layers(options)] if options.get("output_layer") else watched.grid_layers()
    if options.get("decode") and () in places:  # a decode function takes what `forward` returns
        places = [()]
    failures = []
    for layers in places:
        try:
            return _at_layers(watched, layers, photos, options, given, on_step)
        except DecodingError as error:
            failures.append(error)
    raise next((each for each in failures if each.closest), failures[0])


def _at_layers(
    watched: WatchedFunction,
    layers: Sequence[str],
    photos: Sequence[Path],
    options: CheckpointOptions,
    given: Spec | None,
    on_step: OnSearchStep,
) -> Watched:
    described = options | {"imgsz": watched.size, "output_layer": list(layers)}
    network = module_network(watched.module, described)
    bare = network.bare if isinstance(network, DecodedNetwork) else network
    names = given.names if given else network.class_names(options)
    if network.known and not given:
        given = network.spec()
    if given and (given.size, given.output_width) != (network.size, math.prod(network.shape)):
        raise DecodingError(
            f"the network differs: it takes {network.size} and gives {math.prod(network.shape)} "
            f"values, and not {given.size} and {given.output_width}."
        )

    function = DetectFunction(
        name=watched.name,
        network=bare,
        input_for=watched.input_for,
        call=functools.partial(watched.call, layers),
        decoder=_Decoder(network, names) if isinstance(network, DecodedNetwork) else None,
    )
    proof = watch(function, photos, names, given, on_step)
    proof = proof._replace(record=structs.replace(proof.record, network=_describe(bare, layers)))
    spec = proof.rules.spec
    guess = (
        f"Class ids do not show the class names, so these are a guess: {listed(spec.names, 3)}. "
        f"Check them, or give {option('names')}."
    )
    checkpoint = Checkpoint(network.module, spec, watched.name, batch_fault=network.batch_fault)
    return Watched(checkpoint, proof, layers, [] if names else [guess])


def _describe(network: Network, layers: Sequence[str]) -> str:
    return f"{network.name} up to {' and '.join(layers)}" if layers else network.name


@dataclass(frozen=True)
class _Decoder:
    network: DecodedNetwork
    names: Sequence[str] | None

    def spec(self, dialect: Dialect) -> Spec:
        names = tuple(self.names or default_names(self.network.classes))
        return replace(self.network, known=DialectFile(dialect, names)).spec()

    def rows(self, output: Floats32) -> Floats32:
        rows: Floats32 = self.network.decode_rows(output[None].copy())[0]
        return rows


def _advice(error: NoDialectError, beside: Path | None) -> str:
    lines = []
    if isinstance(error, DecodingError) and not (error.closest and error.closest.dialect.decoded):
        lines.append(f"For any other decoding, give your tensor function with {option('decode')}.")
    if isinstance(error, RulesError):
        lines.append(
            "No dialect has a filter on size or class, a limit on the boxes before NMS, a fallback "
            "for an empty list, or an NMS that rounds boxes or adds 1 to their sides in the "
            "photo's pixels. Does your function?"
        )
    if error.closest and beside:
        path = _write_new(beside, to_toml(error.closest))
        lines.append(f"The closest dialect is in {path}, to edit and give as {option('dialect')}.")
    return "".join(f"\n{line}" for line in lines)


def _write_new(beside: Path, text: str) -> Path:
    """Write NAME-closest.toml, with a number if that exists: it may hold the user's edits."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (beside.with_name(f"{beside.stem}-closest{suffix}.toml") for suffix in suffixes)
    path = next(each for each in paths if not os.path.lexists(each))
    with staged(path) as scratch:
        scratch.write_text(f"# This does NOT give your function's boxes.\n{text}", "utf-8")
    return path
