"""All that `eval` reports: several models' mAP, and the best conf threshold of each."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolo_deploy.datasets import Sample
from yolo_deploy.datasets.sample import are_unnamed
from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.measure.accuracy import Accuracy, Curve, score
from yolo_deploy.measure.models import is_reference, load_among
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Dialect
from yolo_deploy.spec.tolerances import LOW_CONF

log = logging.getLogger(__name__)

WORTHWHILE_GAIN = 0.01  # in F1: less is within the noise of a few hundred images

# Called as a run over the images starts, with its title. It returns what to call after each image.
Watcher = Callable[[str], Callable[[], None]]
STEP = 1.25  # between the thresholds that are tried, where each takes a run


class OperatingPoint(NamedTuple):
    """How a model does at one threshold, over all classes, at an IoU of 0.5."""

    conf: float
    precision: float
    recall: float
    f1: float
    images_with_detections: int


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
            limit = option("min_map", least)
            raise InputError(f"{evaluation.title} has mAP {reached:.4f}, below {limit}")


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
        lowest = accuracy if conf in (None, LOW_CONF) else run(LOW_CONF)
        thresholds = ThresholdSearch(runner.spec.dialect, lowest, run)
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


class ThresholdSearch:
    """A model's operating points, from its run at `LOW_CONF` and, where need be, more runs."""

    def __init__(
        self, dialect: Dialect, lowest: Accuracy, run: Callable[[float], Accuracy]
    ) -> None:
        self._lowest, self._run = lowest, run
        self._tests_score = dialect.score == "conf" or dialect.threshold_on == "score"
        ranks_by_score = dialect.score == "conf" or dialect.rank_by == "score"
        # Otherwise a higher threshold does more than drop the lowest scores from the list.
        self._drops_lowest = self._tests_score and ranks_by_score
        self._known: dict[float, OperatingPoint] = {}

    def at(self, conf: float) -> OperatingPoint:
        """What a call with this `conf` gives."""
        if conf not in self._known:
            if self._drops_lowest and conf >= LOW_CONF:
                self._known[conf] = operating_point(self._lowest, conf)
            else:
                self._known[conf] = whole_run(self._run(conf), conf)
        return self._known[conf]

    def best(self) -> OperatingPoint:
        """The point with the highest F1.

        If the threshold tests the conf, the scores do not show which boxes pass it. The model then
        runs at thresholds a step higher and lower, for as long as that raises the F1.
        """
        self.at(best_conf(self._lowest.pooled))
        while True:
            best = max(self._known.values(), key=lambda point: point.f1)
            near = {float(f"{best.conf * factor:.2g}") for factor in (STEP, 1 / STEP)}
            untried = [conf for conf in sorted(near) if conf < 1 and self._is_new(conf)]
            if self._tests_score or not untried or not best.f1:
                return best
            for conf in untried:
                self.at(conf)

    def _is_new(self, conf: float) -> bool:
        return conf >= LOW_CONF and all(abs(conf - known) > 0.1 * conf for known in self._known)


def operating_point(accuracy: Accuracy, conf: float) -> OperatingPoint:
    """Count the detections whose score is above `conf`."""
    curve, limit = accuracy.pooled, np.float32(conf)  # as the graph compares
    detected = accuracy.detected
    images = int(np.count_nonzero(np.bincount(detected.images[detected.scores > limit])))
    if not (kept := int((curve.scores > limit).sum())):
        return OperatingPoint(conf, 0.0, 0.0, 0.0, images)
    precision, recall = curve.precision[kept - 1], curve.recall[kept - 1]
    f1 = _f1(precision, recall)
    return OperatingPoint(conf, float(precision), float(recall), float(f1), images)


def whole_run(accuracy: Accuracy, conf: float) -> OperatingPoint:
    """Count every detection of a run that was made at `conf`."""
    return operating_point(accuracy, -np.inf)._replace(conf=conf)


def best_conf(curve: Curve) -> float:
    """The threshold with the best F1: a round number just below the last score worth keeping."""
    scores = curve.scores.astype(np.float64)
    following = np.append(scores[1:], LOW_CONF)
    f1 = _f1(curve.precision, curve.recall)
    f1 *= scores > following  # no threshold can part equal scores
    if not f1.any():
        return LOW_CONF
    low, high = following[f1.argmax()], min(scores[f1.argmax()], 1.0)
    rounded = (round(float(low + high) / 2, digits) for digits in range(2, 10))
    return next((conf for conf in rounded if low < np.float32(conf) < high), min(float(low), 1.0))


def _f1(precision: Floats, recall: Floats) -> Floats:
    f1: Floats = 2 * precision * recall / np.maximum(precision + recall, 1e-30)
    return f1
