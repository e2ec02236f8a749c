"""What `compare` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from yolo_deploy.comparing.gates import Gate, Outcome
from yolo_deploy.images.read import ImageLike
from yolo_deploy.intervals import Interval
from yolo_deploy.measure.accuracy import Accuracy
from yolo_deploy.measure.agreement import BoxAgreement
from yolo_deploy.measure.bench import Benchmark, Measurement

MOST_DIFFERENT = 6  # photos


class Change(Struct, frozen=True):
    """One figure of both models."""

    old: float
    new: float
    change: Interval  # new over old less 1 for a time or a rate, and else new less old


@dataclass(frozen=True, kw_only=True)
class ModelComparison:
    """Two models' figures, the difference in each with its 95% interval, and the verdict."""

    gates: list[Gate]
    latency_ms: Change  # of a call with one image
    images_per_second: Change  # in batches of `batch`
    batch: int
    peak_memory_mb: Change | None  # None for a module, and off Linux
    file_mb: Change | None  # None for a module
    agreement: BoxAgreement
    map_11point: Change | None  # None without labels
    ap_11point: dict[str, Change]  # by class
    notes: list[str]  # differences that no gate measures

    benchmark: Benchmark
    accuracies: Sequence[Accuracy]  # the old model's and the new one's, if there are labels
    images: Sequence[ImageLike]
    image_names: Sequence[str]

    @property
    def passed(self) -> bool:
        """Whether no gate has failed. One that the data leaves undecided does not fail."""
        return self.verdict != "failed"

    @property
    def verdict(self) -> Outcome:
        """The worst of the gates' outcomes."""
        outcomes = {gate.outcome for gate in self.gates}
        worst_first: tuple[Outcome, ...] = "failed", "undecided"
        return next((each for each in worst_first if each in outcomes), "passed")

    @property
    def old(self) -> Measurement:
        """The old model's timing with one image a call."""
        return self.benchmark.results[0]

    @property
    def new(self) -> Measurement:
        """The new model's timing with one image a call."""
        return [each for each in self.benchmark.results if each.batch == 1][1]

    def to_dict(self) -> dict[str, Any]:
        """The verdict and the figures, for JSON."""
        boxes = self.agreement
        keys, confs = ("shared", "narrowly_missed", "found"), (boxes.old_conf, boxes.new_conf)
        old, new = (
            {"conf": conf} | dict(zip(keys, counts, strict=True))
            for conf, counts in zip(confs, boxes.counts.sum(0).astype(int).tolist(), strict=True)
        )
        figures: dict[str, Any] = msgspec.to_builtins(
            {
                "passed": self.passed,
                "verdict": self.verdict,
                "gates": self.gates,
                "notes": self.notes,
                "old": self.old.model,
                "new": self.new.model,
                "images": len(self.images),
                "latency_ms": self.latency_ms,
                "images_per_second": self.images_per_second,
                "batch": self.batch,
                "peak_memory_mb": self.peak_memory_mb,
                "file_mb": self.file_mb,
                "agreement": boxes.share,
                "boxes": {"old": old, "new": new},
                "most_different": [
                    self.image_names[photo.number] for photo in boxes.most_different(MOST_DIFFERENT)
                ],
                "map_11point": self.map_11point,
                "ap_11point": self.ap_11point,
                "bench": self.benchmark.to_dict(),
            }
        )
        return figures
