"""Holding an artifact against its source, in every runtime that may serve it."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import structs

from yolo_deploy.backends import table
from yolo_deploy.errors import InputError, RuntimeFailure, counted
from yolo_deploy.export.images import at_network_size, sampled
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.images.preprocess import to_frame
from yolo_deploy.images.read import ImageLike
from yolo_deploy.images.resize import resample
from yolo_deploy.images.views import Pixels
from yolo_deploy.runner.fingerprint import take_fingerprint
from yolo_deploy.runner.loading import run_artifact
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Expected, Metadata
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tensors import IMAGES, RESIZED
from yolo_deploy.verify.baseline import Baseline, digest
from yolo_deploy.verify.expected import check_expected, read_expected
from yolo_deploy.verify.parity import ParityError, check_parity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checker:
    """What artifacts must equal: a baseline, which may itself have given the user's detections."""

    baseline: Baseline
    tolerance: float
    expected: Expected | None  # the record of the baseline's pass of `--expect`
    photos: Sequence[Path] = ()  # those of `--expect`, on which artifacts are compared too

    @classmethod
    def of(
        cls, baseline: Baseline, metadata: Metadata, expect: StrPath | None, tolerance: float
    ) -> Self:
        """Checks the options and runs `--expect` now, before the slow work."""
        if not 0 < tolerance < math.inf:
            raise InputError(f"tolerance must be a positive number, not {tolerance}")
        if not expect:
            return cls(baseline, tolerance, metadata.expected)
        file = read_expected(expect, metadata.max_det)
        log.info("Comparing %s with the detections in %s", baseline.name, file.path.name)
        record = check_expected(baseline, metadata, file)
        return cls(baseline, tolerance, record, [photo.path.resolve() for photo in file.photos])

    def by_runtime(
        self, path: Path, metadata: Metadata, images: Sequence[ImageLike]
    ) -> list[Metadata]:
        """The records of a pass in each runtime that `load` may use, the default first.

        The default runtime must not disagree. Another that does is recorded as failed, and a
        runtime that cannot load the file is recorded as unverified, unless none can.
        """
        passes, unloadable, failed = [], {}, {}
        rows = table.usable(FileKind.of(path), metadata)
        ways: list[tuple[str | None, str | None]] = [(row.runtime, row.device) for row in rows]
        for runtime, device in ways or [(None, None)]:  # with none, loading says what to install
            where = f"{runtime} on {device}"
            try:
                runner = run_artifact(path, metadata, runtime, device, metadata.precision)
            except RuntimeFailure as error:
                unloadable[where] = error
                continue
            try:
                with runner:
                    passes.append(self.in_runner(runner, path, images))
                metadata = passes[0]  # the other runtimes are compared with the default's record
            except (ParityError, RuntimeFailure) as error:
                if not passes or runtime == ways[0][0]:
                    raise
                failed[where] = (
                    str(error).partition("\n")[0].removeprefix(f"parity failed: in {where}, ")
                )
        if not passes:
            raise next(iter(unloadable.values()))
        for where, failure in unloadable.items():
            log.warning("It is marked unverified in %s, which cannot load it: %s", where, failure)
        for where, reason in failed.items():
            log.warning("The file gives wrong results in %s: %s", where, reason)
        gaps = {"unverified_in": tuple(unloadable), "failed_in": tuple(failed)}
        return [
            structs.replace(each, parity=each.parity and structs.replace(each.parity, **gaps))
            for each in passes
        ]

    def in_runner(
        self,
        runner: Runner,
        path: Path,
        images: Sequence[ImageLike],
        batch_sizes: Sequence[int] | None = None,
    ) -> Metadata:
        """The runner's metadata with the records of a pass. Raises `InputError` otherwise."""
        metadata, where = runner.metadata, f"{runner.runtime} on {runner.device}"
        images = [*images, *self._further_photos(images, metadata)]
        count = counted(len(images), "image")
        log.info("Checking against %s in %s, with %s", self.baseline.name, where, count)
        resize = _graph_resize(path, runner.spec) if metadata.source_size else None
        parity = check_parity(runner, self.baseline, images, self.tolerance, resize, batch_sizes)
        return structs.replace(
            metadata, parity=parity, expected=self.expected, fingerprint=take_fingerprint(runner)
        )

    def _further_photos(self, images: Sequence[ImageLike], metadata: Metadata) -> list[ImageLike]:
        """The photos of `--expect` that are not among the images and did not calibrate INT8."""
        given = {Path(image).resolve() for image in images if isinstance(image, str | os.PathLike)}
        return [
            photo
            for photo in sampled([each for each in dict.fromkeys(self.photos) if each not in given])
            if digest(at_network_size(photo, metadata.spec)) not in metadata.calibration
        ]


def combined(passes: Sequence[Metadata]) -> Metadata:
    """The first's metadata, with a record that names every runtime and has the worst figures."""
    records = [each.parity for each in passes if each.parity]
    first = records[0]
    resize_errors = [each.resize_error for each in records if each.resize_error is not None]
    parity = structs.replace(
        min(records, key=lambda record: record.agreement or 0),
        runtime=first.runtime,
        device=first.device,
        precision=first.precision,
        faint_misses=first.faint_misses,
        runtimes=tuple(dict.fromkeys(name for record in records for name in record.runtimes)),
        unverified_in=records[-1].unverified_in,
        failed_in=records[-1].failed_in,
        score_error=max(record.score_error for record in records),
        box_error=max(record.box_error for record in records),
        resize_error=max(resize_errors, default=None),
    )
    # Other runtimes are held to the fingerprint of the precision that the file is stored in.
    stored = (x for x in passes if x.parity and x.parity.precision == x.precision)
    return structs.replace(
        passes[0], parity=parity, fingerprint=next(stored, passes[0]).fingerprint
    )


def _graph_resize(path: Path, spec: Spec) -> Callable[[Pixels], Pixels]:
    # An engine shows no inner tensor, but the sums are exact, so NumPy's are the same.
    if FileKind.of(path) is FileKind.ENGINE:
        return lambda frame: to_frame(frame, spec.size, spec.dialect, resample)
    require("onnx_ir")
    from yolo_deploy.passes.onnx_file import read_part, session_of

    session = session_of(read_part(path, IMAGES, RESIZED))
    return lambda frame: session.run(None, {IMAGES: frame[None]})[0][0].astype(np.uint8)
