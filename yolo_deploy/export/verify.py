"""The checks of an export, run on an artifact that exists."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from yolo_deploy.errors import InputError
from yolo_deploy.export.check import Checker, combined
from yolo_deploy.export.images import Images, distinct, listed_images, or_generated
from yolo_deploy.export.source import open_source
from yolo_deploy.files import StrPath, require_writable
from yolo_deploy.images.read import ImageLike
from yolo_deploy.runner.loading import load, options_for, run_artifact
from yolo_deploy.spec.artifacts import read_metadata, sidecar, update_metadata
from yolo_deploy.spec.kinds import LIMITS, FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.baseline import Baseline
from yolo_deploy.verify.parity import ParityError

log = logging.getLogger(__name__)


class Way(NamedTuple):
    """How to run a file. None leaves the choice open."""

    runtime: str | None
    device: str | None
    precision: str | None


def verify(
    artifact: Path,
    against: Path | None,
    options: CheckpointOptions,
    *,
    expect: StrPath | None = None,
    images: Images | None = None,
    tolerance: float = 1.0,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    record: bool = False,
) -> Metadata:
    """Return the artifact's metadata with only this run's records, or raise `InputError`.

    With `record`, the records are stored in the artifact. An engine's sidecar takes them even
    without it, where it can be written.
    """
    if FileKind.of(artifact) is FileKind.CHECKPOINT:
        raise InputError(f"verify checks an .onnx or .engine file, not {artifact}")
    if not against and not expect:
        raise InputError("say what to compare with: --against SOURCE, --expect FILE.jsonl or both")
    stored = read_metadata(artifact)
    if record:
        _require_recordable(artifact)
    options = options_for(against or artifact, [against or artifact], options)
    metadata = structs.replace(stored, expected=None)
    if runtime and stored.parity:  # a runtime that failed before is tried again if it is named
        metadata = structs.replace(metadata, parity=structs.replace(stored.parity, failed_in=()))
    way = Way(runtime, device, precision)

    if against:
        baseline = _baseline(artifact, stored, against, options)
        checker = Checker.of(baseline, metadata, expect, tolerance)
        pictures = _unseen(listed_images(images), stored, baseline)
        checked = _check(checker, artifact, metadata, pictures, way)
    else:  # the file's own network stands in for its source
        precision = precision or stored.precision
        with load(artifact, runtime=runtime, device=device, precision=precision) as own:
            checker = Checker.of(Baseline.of(artifact.name, own), metadata, expect, tolerance)
            checked = _check(checker, artifact, metadata, [], way)
    failed_in = checked.failed_in
    if not against:  # a file that agrees with itself has passed no parity check
        checked = structs.replace(checked, parity=None)

    if record:
        update_metadata(artifact, _records(stored, checked))
    elif stored.engine:
        try:
            _require_recordable(artifact)
            update_metadata(artifact, _records(stored, checked))
        except InputError as error:
            log.warning("The engine passed, but that is not recorded: %s", error)
    if failed_in:
        raise ParityError(f"parity failed: it gives wrong results in {' and '.join(failed_in)}.")
    return checked


def _check(
    checker: Checker, artifact: Path, metadata: Metadata, images: Sequence[ImageLike], way: Way
) -> Metadata:
    """Check the one way that was asked for, or else every way in which `load` may run the file."""
    passes = [] if any(way) else checker.by_runtime(artifact, metadata, images)
    if any(way) or (metadata.tuning and metadata.tuning.precision != metadata.precision):
        with run_artifact(artifact, metadata, *way) as runner:
            passes.insert(0, checker.in_runner(runner, artifact, images))
    return combined(passes)


def _require_recordable(artifact: Path) -> None:
    path = sidecar(artifact) if FileKind.of(artifact) is FileKind.ENGINE else artifact
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only")
    require_writable(path.resolve())


def _records(stored: Metadata, checked: Metadata) -> dict[str, object]:
    """What this run adds to the metadata. A runtime that it did not try keeps its standing."""
    records: dict[str, object] = {"expected": checked.expected} if checked.expected else {}
    if not (parity := checked.parity):
        return records
    if before := stored.parity:
        tried = {*parity.passed_in, *parity.failed_in}
        parity = structs.replace(
            parity,
            passed_earlier=tuple(each for each in before.passed_in if each not in tried),
            failed_in=parity.failed_in + tuple(x for x in before.failed_in if x not in tried),
        )
    if parity.precision == stored.precision:
        records["fingerprint"] = checked.fingerprint
    return records | {"parity": parity}


def _baseline(
    artifact: Path, metadata: Metadata, against: Path, options: CheckpointOptions
) -> Baseline:
    source = open_source(against, options, metadata.spec)
    if differences := _differences(metadata.spec, source.metadata.spec):
        raise InputError(f"{artifact} and {against} differ in {', '.join(differences)}")
    if source.metadata.input_size not in (metadata.spec.size, metadata.input_size):
        raise InputError(f"{against} takes {source.metadata.input_size}, and {artifact} does not")
    return source.baseline()


def _unseen(
    images: Sequence[ImageLike], metadata: Metadata, baseline: Baseline
) -> Sequence[ImageLike]:
    """INT8 is judged on real images, each once, and on none that calibrated it."""
    if LIMITS[metadata.precision] and LIMITS[baseline.precision]:
        return or_generated(images, metadata)
    by_digest = distinct(images, metadata.spec)
    unseen = [image for key, image in by_digest.items() if key not in metadata.calibration]
    if not unseen:
        raise InputError("INT8 is judged on images that did not calibrate it: give --images DIR")
    return unseen


def _differences(first: Spec, second: Spec) -> list[str]:
    one, other = (structs.asdict(spec) | structs.asdict(spec.dialect) for spec in (first, second))
    return [key for key in one if key not in ("dialect", "name") and one[key] != other[key]]
