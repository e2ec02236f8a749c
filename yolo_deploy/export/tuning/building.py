"""Writing a variant, and checking it in each way that it could be served."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from yolo_deploy.backends import table
from yolo_deploy.backends.trt_library import Library
from yolo_deploy.errors import RuntimeFailure, YoloDeployError
from yolo_deploy.export import writer
from yolo_deploy.export.check import Checker, combined
from yolo_deploy.export.lowering import Attempt
from yolo_deploy.export.tuning.candidates import Candidate, Passed
from yolo_deploy.export.tuning.variants import LOOP, Variant
from yolo_deploy.runner.loading import run_artifact
from yolo_deploy.spec.metadata import Metadata


@dataclass(frozen=True)
class CandidateBuilder:
    """What every variant of one model is built and checked with."""

    metadata: Metadata
    checker: Checker
    trt: Library | None  # for engines
    rows: list[table.Row]  # the runtimes to choose from
    batch: int
    threads: int | None
    lower_precisions: bool

    def build(self, variant: Variant, path: Path) -> list[Passed | Candidate]:
        """Each way to run the variant, as passed or as dropped. Raises if the file is no good."""
        metadata = structs.replace(self.metadata, precision=variant.precision)

        def write(attempt: Attempt) -> list[Passed | Candidate]:
            if self.trt:
                return [self._engine(variant, attempt, path, metadata, self.trt)]
            written = writer.write_graph(attempt, path, metadata, for_cpu=LOOP in variant.passes)
            return self._onnx(variant, attempt, path, written)

        def everywhere(results: list[Passed | Candidate]) -> bool:
            return any(isinstance(x, Passed) and not x.metadata.failed_in for x in results)

        return writer.first_that_passes(variant.attempts(), write, everywhere)

    def dropped(self, variant: Variant, error: YoloDeployError) -> Candidate:
        """The one row of a variant that could not be written."""
        row = self._rows_to_time(variant)[0]
        return _candidate(variant, row.runtime, row.device, variant.precision, error)

    def _rows_to_time(self, variant: Variant) -> list[table.Row]:
        """The plain export is only the yardstick, so it takes each device's default runtime."""
        if variant.device:
            return [row for row in self.rows if row.device == variant.device]
        return list({row.device: row for row in reversed(self.rows)}.values())[::-1]

    def _engine(
        self, variant: Variant, attempt: Attempt, path: Path, metadata: Metadata, trt: Library
    ) -> Passed:
        settings = writer.EngineSettings(trt, variant.level, throughput=self.batch > 1)
        checked = writer.write_engine(attempt, path, metadata, self.checker, settings)
        if not checked.parity:
            raise RuntimeFailure(f"{trt.name} cannot run its engines on this GPU")
        return self._passed(variant, attempt, path, checked, [])

    def _onnx(
        self, variant: Variant, attempt: Attempt, path: Path, metadata: Metadata
    ) -> list[Passed | Candidate]:
        """The file must be right wherever `load` may run it, also where it is not timed."""
        passes = self.checker.by_runtime(path, metadata, attempt.images)
        results: list[Passed | Candidate] = []
        for row in self._rows_to_time(variant):
            own = [
                x
                for x in passes
                if x.parity and (x.parity.runtime, x.parity.device) == (row.runtime, row.device)
            ]
            if not own:
                continue
            results.append(self._passed(variant, attempt, path, own[0], passes))
            for precision in row.precisions(variant.precision)[1:] if self.lower_precisions else ():
                way = row.runtime, row.device, precision
                try:
                    with run_artifact(path, metadata, *way) as runner:
                        checked = self.checker.in_runner(runner, path, attempt.images)
                    results.append(self._passed(variant, attempt, path, checked, passes))
                except YoloDeployError as error:
                    results.append(_candidate(variant, *way, error))
        return results

    def _passed(
        self,
        variant: Variant,
        attempt: Attempt,
        path: Path,
        checked: Metadata,
        others: list[Metadata],
    ) -> Passed:
        assert checked.parity
        parity = checked.parity
        candidate = _candidate(variant, parity.runtime, parity.device, parity.precision)
        candidate.agreement = parity.agreement
        candidate.file_mb = sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6
        return Passed(candidate, path, combined([checked, *others]), self.threads, attempt.images)


def _candidate(
    variant: Variant, runtime: str, device: str, precision: str, error: Exception | None = None
) -> Candidate:
    reason = str(error).partition("\n")[0] if error else None
    return Candidate(
        runtime=runtime, device=device, precision=precision, passes=variant.passes, dropped=reason
    )
