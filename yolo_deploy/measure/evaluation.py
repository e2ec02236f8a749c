"""`evaluate`: a model's mAP, and its best conf threshold."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from yolo_deploy.datasets import Sample, read_labels
from yolo_deploy.datasets.sample import are_unnamed
from yolo_deploy.errors import listed
from yolo_deploy.files import StrPath
from yolo_deploy.measure.accuracy import Accuracy, Curve, score
from yolo_deploy.measure.models import Model, ModelSource, models_of
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.options import CheckpointOptions, check_keywords
from yolo_deploy.spec.spec import Dialect
from yolo_deploy.spec.tolerances import LOW_CONF
from yolo_deploy.timing import OnStep

log = logging.getLogger(__name__)

WORTHWHILE_GAIN = 0.01  # in F1: less is within the noise of a few hundred images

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
    """What `evaluate` returns: the accuracy of one model in one runtime."""

    model: str  # the path as it was given
    name: str  # tells the model from others that were evaluated with it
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
        return f"{self.name} ({self.runtime}, {self.precision})"

    @property
    def map_11point(self) -> float:
        """The mAP by the rules of VOC 2007."""
        return self.accuracy.map_11point

    @property
    def map_area(self) -> float:
        """The mAP by the rules of VOC from 2010."""
        return self.accuracy.map_area

    @property
    def map_50_95(self) -> float:
        """The mAP by the rules of COCO."""
        return self.accuracy.map_50_95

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

    def to_dict(self) -> dict[str, Any]:
        """The figures for JSON."""
        accuracy = self.accuracy
        return {
            "model": self.model,
            "name": self.name,
            "runtime": self.runtime,
            "device": self.device,
            "precision": self.precision,
            "images": accuracy.images,
            "map_11point": accuracy.map_11point,
            "map_area": accuracy.map_area,
            "map_50_95": accuracy.map_50_95,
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


def evaluate(
    path: ModelSource,
    data: StrPath,
    *,
    split: str | None = None,
    conf: float | None = None,
    iou: float | None = None,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    on_step: OnStep = lambda step, done: None,
    **checkpoint: Unpack[CheckpointOptions],
) -> Evaluation:
    """Measure a model's mAP on labelled images, and find the conf threshold with the best F1.

    Args:
        path: The model, as `load` takes it.
        data: A VOC or YOLO folder, a data.yaml, a CSV index or a COCO JSON file.
        split: The part of the data to use. The default is test, or else val.
        conf, iou: The thresholds for the mAP. The defaults are 0.001 and the dialect's.
        runtime, device, precision, threads: As in `load`.
        on_step: Called with what is being done, and the share of that step which is over.
        checkpoint: As in `load`, for a checkpoint.

    Raises:
        InputError: An argument is wrong, or the model, a label or an image cannot be read.
        RuntimeFailure: The runtime is missing or fails.
    """
    check_keywords("evaluate", checkpoint)
    first, *_ = models_of([path], checkpoint, runtime, precision, device=device, threads=threads)
    return evaluate_model(first, read_labels(Path(data), split), conf, iou, on_step)


def evaluate_model(
    model: Model, samples: Sequence[Sample], conf: float | None, iou: float | None, on_step: OnStep
) -> Evaluation:
    """`evaluate`, for labels that have been read."""
    with model.open() as runner:
        return _evaluate(model, runner, samples, conf, iou, on_step)


def _evaluate(
    model: Model,
    runner: Runner,
    samples: Sequence[Sample],
    conf: float | None,
    iou: float | None,
    on_step: OnStep,
) -> Evaluation:
    def run(at: float | None) -> Accuracy:
        title = model.name if at is None else f"{model.name} at conf {at:g}"
        done = itertools.count(1)
        return score(runner, samples, at, iou, lambda: on_step(title, next(done) / len(samples)))

    if are_unnamed(samples):
        order = listed([f"{index} {name}" for index, name in enumerate(runner.spec.names)], 3)
        log.info(
            "The labels have no class names, so they are taken in the model's order: %s", order
        )

    accuracy = run(conf)
    if fixed := runner.metadata.fixed_thresholds:
        log.info(
            "%s has conf fixed at %s, so its mAP leaves out weaker boxes.", model.name, fixed[0]
        )
        default, best = whole_run(accuracy, fixed[0]), None
    else:
        lowest = accuracy if conf in (None, LOW_CONF) else run(LOW_CONF)
        thresholds = ThresholdSearch(runner.spec.dialect, lowest, run)
        default, best = thresholds.at(runner.metadata.conf), thresholds.best()
    given = None if conf is None else whole_run(accuracy, conf)
    return Evaluation(
        str(model.path or model.name),
        model.name,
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
        self._dialect, self._lowest, self._run = dialect, lowest, run
        self._known: dict[float, OperatingPoint] = {}

    def at(self, conf: float) -> OperatingPoint:
        """What a call with this `conf` gives."""
        if conf not in self._known:
            if self._dialect.threshold_only_cuts and conf >= LOW_CONF:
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
            if self._dialect.tests_score or not untried or not best.f1:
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
    precision, recall, f1 = (float(x[kept - 1]) for x in (curve.precision, curve.recall, curve.f1))
    return OperatingPoint(conf, precision, recall, f1, images)


def whole_run(accuracy: Accuracy, conf: float) -> OperatingPoint:
    """Count every detection of a run that was made at `conf`."""
    return operating_point(accuracy, -np.inf)._replace(conf=conf)


def best_conf(curve: Curve) -> float:
    """The threshold with the best F1: a round number just below the last score worth keeping."""
    scores = curve.scores.astype(np.float64)
    following = np.append(scores[1:], LOW_CONF)
    f1 = curve.f1 * (scores > following)  # no threshold can part equal scores
    if not f1.any():
        return LOW_CONF
    low, high = following[f1.argmax()], min(scores[f1.argmax()], 1.0)
    rounded = (round(float(low + high) / 2, digits) for digits in range(2, 10))
    return next((conf for conf in rounded if low < np.float32(conf) < high), min(float(low), 1.0))
