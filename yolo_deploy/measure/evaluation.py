"""All that `eval` reports: several models' mAP and thresholds on the same labelled images."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolo_deploy.datasets import Sample
from yolo_deploy.datasets.sample import are_unnamed
from yolo_deploy.errors import InputError, listed
from yolo_deploy.measure.accuracy import EVAL_CONF, Accuracy, score
from yolo_deploy.measure.thresholds import OperatingPoint, Thresholds, whole_run
from yolo_deploy.runner.loading import is_reference, load_among
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.options import CheckpointOptions

log = logging.getLogger(__name__)

WORTHWHILE_GAIN = 0.01  # in F1: less is within the noise of a few hundred images

# Called as a run over the images starts, with its title. It returns what to call after each image.
Watcher = Callable[[str], Callable[[], None]]


@dataclass(frozen=True)
class Evaluation:
    """One model in one runtime."""

    model: Path
    metadata: Metadata
    runtime: str
    device: str
    precision: str
    accuracy: Accuracy
    default: OperatingPoint  # what a call without `conf` gives
    best: OperatingPoint | None  # None if the model's thresholds are fixed
    given: OperatingPoint | None  # at the caller's `conf`

    @property
    def title(self) -> str:
        """`model.onnx (openvino, fp32)`."""
        return f"{self.model.name} ({self.runtime}, {self.precision})"

    @property
    def points(self) -> dict[str, OperatingPoint]:
        """The operating points that it has, by name."""
        named = {"default": self.default, "best": self.best, "given": self.given}
        return {name: point for name, point in named.items() if point}

    @property
    def recommended(self) -> OperatingPoint:
        """The best point or, if that gains next to nothing, the default."""
        if self.best and self.best.f1 - self.default.f1 >= WORTHWHILE_GAIN:
            return self.best
        return self.default

    def to_dict(self, first: "Evaluation") -> dict[str, Any]:
        """The figures for JSON, with the difference from the `first` model's."""
        accuracy = self.accuracy
        return {
            "model": str(self.model),
            "runtime": self.runtime,
            "device": self.device,
            "precision": self.precision,
            "images": accuracy.images,
            "map_11point": accuracy.map_11point,
            "map_area": accuracy.map_area,
            "map_50_95": accuracy.map_50_95,
            "difference_11point": accuracy.map_11point - first.accuracy.map_11point,
            "thresholds": {name: point._asdict() for name, point in self.points.items()},
            "recommended_conf": self.recommended.conf,
            "classes": {
                name: {
                    "objects": curve.objects,
                    "ap_11point": curve.ap_11point,
                    "ap_area": curve.ap_area,
                    "ap_50_95": accuracy.ap_50_95[name],
                }
                for name, curve in accuracy.curves.items()
            },
        }


def evaluate_models(
    models: Sequence[Path],
    samples: Sequence[Sample],
    options: CheckpointOptions,
    *,
    runtimes: Sequence[str] = (),
    device: str | None = None,
    precision: str | None = None,
    conf: float | None = None,
    iou: float | None = None,
    watch: Watcher = lambda title: lambda: None,
) -> list[Evaluation]:
    """Evaluate each model in each runtime. A checkpoint beside artifacts runs once, in PyTorch."""
    evaluations = []
    for path in models:
        chosen: Sequence[str | None] = () if is_reference(path, models) else runtimes
        for runtime in chosen or [None]:
            with load_among(path, models, options, runtime, precision, device=device) as runner:
                evaluations.append(_evaluate(path, runner, samples, conf, iou, watch))
    return evaluations


def require_map(evaluations: Sequence[Evaluation], least: float) -> None:
    """Raise `InputError` if a model's 11-point mAP is below `least`."""
    for evaluation in evaluations:
        if (reached := evaluation.accuracy.map_11point) < least:
            raise InputError(f"{evaluation.title} has mAP {reached:.4f}, below --min-map {least}")


def _evaluate(
    path: Path,
    runner: Runner,
    samples: Sequence[Sample],
    conf: float | None,
    iou: float | None,
    watch: Watcher,
) -> Evaluation:
    def run(at: float | None) -> Accuracy:
        title = path.name if at is None else f"{path.name} at conf {at:g}"
        return score(runner, samples, at, iou, watch(title))

    if are_unnamed(samples):
        order = listed([f"{index} {name}" for index, name in enumerate(runner.spec.names)], 3)
        log.info(
            "The labels have no class names, so they are taken in the model's order: %s", order
        )

    accuracy = run(conf)
    if fixed := runner.metadata.fixed_thresholds:
        log.info(
            "%s has conf fixed at %s, so its mAP leaves out weaker boxes.", path.name, fixed[0]
        )
        default, best = whole_run(accuracy, fixed[0]), None
    else:
        lowest = accuracy if conf in (None, EVAL_CONF) else run(EVAL_CONF)
        thresholds = Thresholds(runner.spec.dialect, lowest, run)
        default, best = thresholds.at(runner.metadata.conf), thresholds.best()
    given = None if conf is None else whole_run(accuracy, conf)
    return Evaluation(
        path,
        runner.metadata,
        runner.runtime,
        runner.device,
        runner.precision,
        accuracy,
        default,
        best,
        given,
    )
