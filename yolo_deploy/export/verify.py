"""`verify`: running an export's checks on a file that already exists."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from msgspec import structs

from yolo_deploy.backends.base import RunOptions
from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.parity import ParityError
from yolo_deploy.errors import CheckError, InputError, option
from yolo_deploy.export.blame import naming_layers
from yolo_deploy.export.check import Checker, merge
from yolo_deploy.export.images import distinct, or_generated
from yolo_deploy.export.options import VerifyOptions
from yolo_deploy.export.source import Source, open_function, open_source
from yolo_deploy.files import StrPath, require_writable
from yolo_deploy.images.find import Images, listed_images
from yolo_deploy.images.read import ImageLike
from yolo_deploy.runner.fingerprint import take_fingerprint
from yolo_deploy.runner.load import load, open_model, refuse_options
from yolo_deploy.spec.artifacts import read_metadata, sidecar, update_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata, Parity
from yolo_deploy.spec.options import CheckpointOptions, Detect, Expect, check_keywords
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tolerances import LIMITS

log = logging.getLogger(__name__)


def verify(
    path: StrPath,
    *,
    against: StrPath | None = None,
    expect: Expect | None = None,
    detect: Detect | None = None,
    images: Images | None = None,
    tolerance: float = 1.0,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    record: bool = False,
    **checkpoint: Unpack[CheckpointOptions],
) -> Metadata:
    """Check an `.onnx` or `.engine` file against its source, or against your own code.

    Args:
        path: The file to check.
        against: The checkpoint or `.onnx` file that it came from.
        expect: Your own code's detections, as a `.jsonl` file or a list of dicts.
        detect: Your detect function, in place of `against` and `expect`. It needs `images`.
        images: The photos to check on. The default is generated images.
        tolerance: Scales the parity check's limits.
        runtime, device, precision: Check only there. The default is every installed runtime.
        record: Store the result in the `.onnx` file. An engine's sidecar always takes it.
        checkpoint: As in `load`, if `against` is a checkpoint.

    Returns:
        The file's metadata, in which `parity` and `expected` hold only this run's results.

    Raises:
        CheckError: The file gives wrong results in some runtime.
        InputError: An argument is wrong, or a file cannot be read.
        RuntimeFailure: A runtime is missing or fails.
    """
    check_keywords("verify", checkpoint)
    options = VerifyOptions(
        against=Path(against) if against else None,
        expect=expect,
        detect=detect,
        images=None if images is None else listed_images(images),
        tolerance=tolerance,
        runtime=runtime,
        device=device,
        precision=precision,
        record=record,
    )
    return _verify(Path(path), options, checkpoint)


def _verify(path: Path, options: VerifyOptions, checkpoint: CheckpointOptions) -> Metadata:
    if FileKind.of(path) is FileKind.CHECKPOINT:
        raise InputError(f"verify checks an .onnx or .engine file, not {path}")
    stored, has_source = read_metadata(path), bool(options.against or options.detect)
    if options.record:
        _require_recordable(path)
    if not has_source:
        refuse_options(path, checkpoint)
    metadata = structs.replace(stored, expected=None)
    if options.runtime and stored.parity:  # a runtime that failed is tried again if it is named
        metadata = structs.replace(metadata, parity=structs.replace(stored.parity, failed_in=()))

    if has_source:
        source = _source(path, stored, options, checkpoint)
        baseline = source.baseline()
        if options.detect:
            metadata = structs.replace(metadata, expected=source.metadata.expected)
        checker = Checker(baseline, metadata, options)
        images = _images_to_verify(listed_images(options.images), stored, baseline)
        with naming_layers(source, path, stored):
            checked = _check_as_asked(checker, path, metadata, images, options)
    else:  # the file's own network stands in for its source
        precision = options.precision or stored.precision
        with load(path, runtime=options.runtime, device=options.device, precision=precision) as own:
            checker = Checker(Baseline.of(path.name, own), metadata, options)
            checked = _check_as_asked(checker, path, metadata, [], options)
    failed_in = checked.failed_in
    if not has_source:  # a file that agrees with itself has passed no parity check
        checked = structs.replace(checked, parity=None)

    if options.record:
        update_metadata(path, _records(stored, checked))
    elif stored.engine:
        try:
            _require_recordable(path)
            update_metadata(path, _records(stored, checked))
        except InputError as error:
            log.warning("The engine passed, but that is not recorded: %s", error)
    if failed_in:
        raise ParityError(f"parity failed: it gives wrong results in {' and '.join(failed_in)}.")
    return checked


def _source(
    path: Path, metadata: Metadata, options: VerifyOptions, checkpoint: CheckpointOptions
) -> Source:
    """What the file is compared with. Raises `CheckError` if that has another spec."""
    if not (against := options.against):
        assert options.detect
        refuse_options(path, {name: checkpoint.get(name) for name in ("dialect", "names")})
        return open_function(options.detect, options.images, checkpoint, given=metadata.own_spec)
    source = open_source(against, checkpoint, metadata.spec)
    if differences := _differences(metadata.spec, source.metadata.spec):
        raise CheckError(f"{path} and {against} differ in {', '.join(differences)}")
    if source.metadata.input_size not in (metadata.spec.size, metadata.input_size):
        raise InputError(f"{against} takes {source.metadata.input_size}, and {path} does not")
    return source


def _differences(first: Spec, second: Spec) -> list[str]:
    one, other = (structs.asdict(spec) | structs.asdict(spec.dialect) for spec in (first, second))
    return [key for key in one if key not in ("dialect", "name") and one[key] != other[key]]


def _images_to_verify(
    images: Sequence[ImageLike], metadata: Metadata, baseline: Baseline
) -> Sequence[ImageLike]:
    """INT8 is judged on real images, each once, and on none that calibrated it."""
    if LIMITS[metadata.precision] and LIMITS[baseline.precision]:
        return or_generated(images, metadata)
    by_digest = distinct(images, metadata.spec)
    unseen = [image for key, image in by_digest.items() if key not in metadata.calibration]
    if not unseen:
        raise InputError(
            f"INT8 is judged on images that did not calibrate it: give {option('images', 'DIR')}"
        )
    return unseen


def _check_as_asked(
    checker: Checker,
    path: Path,
    metadata: Metadata,
    images: Sequence[ImageLike],
    options: VerifyOptions,
) -> Metadata:
    """Check in the runtime, device and precision that were named, or else in every runtime."""
    named = options.runtime, options.device, options.precision
    records: list[Parity] = []
    if not any(named):
        parities, fingerprint = checker.in_every_runtime(path, metadata, images)
        records += parities.values()
    # A file that was tuned to run in another precision, such as BF16, is checked in that too.
    if any(named) or (metadata.tuning and metadata.tuning.precision != metadata.precision):
        way = RunOptions(
            runtime=options.runtime, device=options.device, precision=options.precision
        )
        with open_model(path, metadata, way) as runner:
            records.insert(0, checker.in_runner(runner, path, images))
            fingerprint = take_fingerprint(runner)
    return structs.replace(
        metadata, parity=merge(*records), expected=checker.expected, fingerprint=fingerprint
    )


def _require_recordable(path: Path) -> None:
    file = sidecar(path) if FileKind.of(path) is FileKind.ENGINE else path
    if not os.access(file, os.W_OK):
        raise InputError(f"{file} is read-only")
    require_writable(file.resolve())


def _records(stored: Metadata, checked: Metadata) -> dict[str, object]:
    """What this run adds to the metadata. A runtime that it did not try keeps its old outcome."""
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
    if parity.precision == stored.precision:  # `load` compares with the stored precision's
        records["fingerprint"] = checked.fingerprint
    return records | {"parity": parity}
