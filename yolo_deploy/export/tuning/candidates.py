"""A candidate is one file, run in one way. This is what `optimize` learns of each."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from yolo_deploy.images.read import ImageLike
from yolo_deploy.runner.loading import run_artifact
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import Metadata


class Candidate(Struct, kw_only=True):
    """A row of the table. What was not measured is None."""

    runtime: str
    device: str
    precision: str
    passes: tuple[str, ...]
    latency_ms: float | None = None  # the median for a batch, from arrays to `Detections`
    speedup: float | None = None  # over the first candidate, which is what `export` writes
    file_mb: float | None = None
    peak_memory_mb: float | None = None
    agreement: float | None = None  # the lesser share of either side's boxes that match
    map_11point: float | None = None
    dropped: str | None = None  # why
    passed_over: str | None = None  # why it was not chosen, although its time is the lowest
    chosen: bool = False

    def __str__(self) -> str:
        return f"{' '.join([self.precision, *self.passes])} in {self.runtime} on {self.device}"


class Optimization(Struct, frozen=True, kw_only=True):
    """What `optimize` returns."""

    metadata: Metadata  # of the file that was written
    candidates: Sequence[Candidate]
    source_map_11point: float | None = None
    map_images: int | None = None


class Passed(Struct, frozen=True):
    """A candidate that passed its checks, with its file and the metadata that would go into it."""

    candidate: Candidate
    path: Path
    metadata: Metadata
    threads: int | None
    images: Sequence[ImageLike]  # those that it was checked on

    def __call__(self) -> Runner:
        """Load it."""
        way = self.candidate.runtime, self.candidate.device, self.candidate.precision
        return run_artifact(self.path, self.metadata, *way, self.threads)
