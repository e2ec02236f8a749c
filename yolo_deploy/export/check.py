"""Checking an artifact against its source, in every runtime that may run it."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from yolo_deploy.backends import table
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.checks.baseline import Baseline, digest
from yolo_deploy.checks.expected import check_expected
from yolo_deploy.checks.expected_file import read_expected
from yolo_deploy.checks.matching import selection_fault
from yolo_deploy.checks.parity import ParityError, check_parity
from yolo_deploy.errors import RuntimeFailure, counted
from yolo_deploy.export.images import (
    at_network_size,
    sampled,
)
from yolo_deploy.export.options import CheckOptions
from yolo_deploy.extras import require
from yolo_deploy.images.preprocess import resample, to_network_input
from yolo_deploy.images.read import ImageLike, Pixels
from yolo_deploy.runner.fingerprint import take_fingerprint
from yolo_deploy.runner.load import one_image_error, open_model
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Expected, Metadata, Parity
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tensors import IMAGES, NETWORK_OUTPUT, OUTPUTS, RESIZED, THRESHOLDS

log = logging.getLogger(__name__)


class Checker:
    """Compares artifacts with one baseline."""

    def __init__(self, baseline: Baseline, metadata: Metadata, options: CheckOptions) -> None:
        """With `options.expect`, the baseline itself must first give the user's detections."""
        if metadata.max_batch > 1 and (fault := baseline.batch_fault()):
            raise one_image_error(fault)
        self.baseline, self.tolerance = baseline, options.tolerance
        self.expected: Expected | None = metadata.expected
        self._has_no_photos = options.images is None and options.expect is None
        self._expect_photos: list[Path] = []  # artifacts are compared on these too
        if options.expect:
            file = read_expected(options.expect, metadata.max_det)
            log.info("Comparing %s with the detections in %s", baseline.name, file.path.name)
            self.expected = check_expected(baseline, metadata, file)
            self._expect_photos = list(dict.fromkeys(each.path.resolve() for each in file.photos))

    def in_every_runtime(
        self, path: Path, metadata: Metadata, images: Sequence[ImageLike]
    ) -> tuple[dict[str, Parity], bytes]:
        """Check a file in each runtime that `load` may use. The default runtime must pass.

        Returns:
            The record of each runtime that passed, the default first, and the file's fingerprint
            in that first runtime. Every record lists the runtimes that gave wrong results, and
            those that could not load the file.
        """
        passed: dict[str, Parity] = {}
        unloadable, failed = {}, {}
        rows = table.usable(FileKind.of(path), metadata)
        ways: list[tuple[str | None, str | None]] = [(row.runtime, row.device) for row in rows]
        for runtime, device in ways or [(None, None)]:  # with none, loading says what to install
            where = f"{runtime} on {device}"
            way = RunOptions(runtime=runtime, device=device, precision=metadata.precision)
            try:
                runner = open_model(path, metadata, way)
            except RuntimeFailure as error:
                unloadable[where] = error
                continue
            try:
                with runner:
                    parity = self.in_runner(runner, path, images)
                    if not passed:
                        fingerprint = take_fingerprint(runner)
                        # The other runtimes are compared with the first one's record.
                        metadata = structs.replace(metadata, parity=parity)
                passed[where] = parity
            except (ParityError, RuntimeFailure) as error:
                if not passed or runtime == ways[0][0]:
                    raise
                reason = str(error).partition("\n")[0]
                failed[where] = reason.removeprefix(f"parity failed: in {where}, ")

        if not passed:
            raise next(iter(unloadable.values()))
        for where, failure in unloadable.items():
            log.warning("It is marked unverified in %s, which cannot load it: %s", where, failure)
        for where, reason in failed.items():
            log.warning("The file gives wrong results in %s: %s", where, reason)
        gaps = {"unverified_in": tuple(unloadable), "failed_in": tuple(failed)}
        return {where: structs.replace(each, **gaps) for where, each in passed.items()}, fingerprint

    def in_runner(
        self,
        runner: Runner,
        path: Path,
        images: Sequence[ImageLike],
        batch_sizes: Sequence[int] | None = None,
    ) -> Parity:
        """Check the file at `path` as this Runner runs it. Raises `ParityError` if it fails."""
        metadata, where = runner.metadata, f"{runner.runtime} on {runner.device}"
        images = [*images, *self._further_photos(images, metadata)]
        count = counted(len(images), "image")
        log.info("Checking against %s in %s, with %s", self.baseline.name, where, count)
        if self.baseline.planted and FileKind.of(path) is FileKind.ONNX:
            _check_planted(path, metadata, self.baseline.planted)
        resize = _graph_resize(path, runner.spec) if metadata.source_size else None
        parity = check_parity(runner, self.baseline, images, self.tolerance, resize, batch_sizes)
        return structs.replace(parity, generated_images=self._has_no_photos)

    def _further_photos(self, images: Sequence[ImageLike], metadata: Metadata) -> list[ImageLike]:
        """The photos of `expect` that are not among the images and did not calibrate INT8."""
        given = {Path(image).resolve() for image in images if isinstance(image, str | os.PathLike)}
        return [
            photo
            for photo in sampled([each for each in self._expect_photos if each not in given])
            if digest(at_network_size(photo, metadata.spec)) not in metadata.calibration
        ]


def merge(*records: Parity) -> Parity:
    """One record with the worst figures of all, which names the first's runtime as its own.

    The runtimes that failed or were not checked are taken from the last record.
    """
    first, last = records[0], records[-1]
    resize_errors = [each.resize_error for each in records if each.resize_error is not None]
    return structs.replace(
        min(records, key=lambda record: record.agreement or 0),
        runtime=first.runtime,
        device=first.device,
        precision=first.precision,
        faint_misses=first.faint_misses,
        runtimes=tuple(dict.fromkeys(name for record in records for name in record.runtimes)),
        unverified_in=last.unverified_in,
        failed_in=last.failed_in,
        score_error=max(record.score_error for record in records),
        box_error=max(record.box_error for record in records),
        resize_error=max(resize_errors, default=None),
    )


def _check_planted(path: Path, metadata: Metadata, planted: Sequence[Floats]) -> None:
    """Hold the file's own decode and NMS nodes to the reference, on outputs that no image gives."""
    from yolo_deploy.passes.onnx_file import read_part, session_of

    thresholds = metadata.default_thresholds
    feed = {} if metadata.fixed_thresholds else {THRESHOLDS: np.array([thresholds], np.float32)}
    session = session_of(read_part(path, [NETWORK_OUTPUT, *feed], OUTPUTS[:-1]))
    for output in planted:
        counts, *rows = session.run(None, feed | {NETWORK_OUTPUT: output[None]})
        found = Found(*(each[0, : counts[0, 0]] for each in rows))
        if fault := selection_fault(output, found, metadata, thresholds):
            raise ParityError(f"parity failed: on a planted output, {fault}.")


def _graph_resize(path: Path, spec: Spec) -> Callable[[Pixels], Pixels]:
    """A function that resizes an image as the graph of a file with a `source_size` does."""
    # An engine shows no inner tensor, but the sums are exact, so NumPy's are the same.
    if FileKind.of(path) is FileKind.ENGINE:
        return lambda pixels: to_network_input(pixels, spec.size, spec.dialect, resample)
    require("onnx_ir")
    from yolo_deploy.passes.onnx_file import read_part, session_of

    session = session_of(read_part(path, [IMAGES], [RESIZED]))
    return lambda pixels: session.run(None, {IMAGES: pixels[None]})[0][0].astype(np.uint8)
