"""`compare`: the measurements of `bench` and `eval` and the box matching, put side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from yolo_deploy.comparing.gates import MAX_LOSS, MAX_SLOWDOWN, MIN_AGREEMENT, Limits
from yolo_deploy.comparing.report import check_report, write_report
from yolo_deploy.comparing.result import Change, ModelComparison
from yolo_deploy.datasets import Sample, read_labels
from yolo_deploy.errors import InputError, UsageError, listed, option
from yolo_deploy.files import StrPath
from yolo_deploy.images.find import Images, listed_images
from yolo_deploy.images.read import ImageLike
from yolo_deploy.intervals import Interval, ratio_of
from yolo_deploy.measure.accuracy import Accuracy, accuracy_of, paired_changes
from yolo_deploy.measure.agreement import BoxAgreement, Runs
from yolo_deploy.measure.bench import SECONDS, Measurement, Workload, for_batches, time_models
from yolo_deploy.measure.models import ModelSource, distinct_names, models_of
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH
from yolo_deploy.spec.options import CheckpointOptions, ImageSize, check_keywords, parse_size
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.tolerances import LOW_CONF
from yolo_deploy.timing import OnStep

FRESH_LOADS = 3  # the interval of the memory is their range


def compare(
    old: ModelSource,
    new: ModelSource,
    *,
    images: Images | None = None,
    data: StrPath | None = None,
    split: str | None = None,
    max_slowdown: float = MAX_SLOWDOWN,
    max_loss: float = MAX_LOSS,
    min_agreement: float = MIN_AGREEMENT,
    conf: float | None = None,
    report: StrPath | Sequence[StrPath] = (),
    batch: int = DEFAULT_MAX_BATCH,
    frame_size: ImageSize | None = None,
    seconds: float = SECONDS,
    max_seconds: float | None = None,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    on_step: OnStep = lambda step, done: None,
    **checkpoint: Unpack[CheckpointOptions],
) -> ModelComparison:
    """Measure two models side by side, and judge whether the new one may replace the old one.

    A gate that fails raises nothing, so look at `passed` in the result.

    Args:
        old, new: Anything that `load` takes.
        images: Your photos: a file, a folder, a glob or a list.
        data, split: In place of `images`, labelled images as in `evaluate`. They add the mAP.
        max_slowdown: How much longer a call with one image may take: 0.1 is 10%, and `inf` is any.
        max_loss: How far the 11-point mAP may fall. With 1 there is no such gate.
        min_agreement: The share of each model's boxes that the other must find. With 0 there is no
            such gate, which suits a model that was trained again.
        conf: The threshold at which the boxes are matched. By default each model has its own.
        report: An `.html` or `.md` file to write, or several.
        batch: The batch size for the throughput.
        frame_size: Time generated frames of this (width, height), in place of the photos.
        seconds, max_seconds: As in `bench`.
        runtime, device, precision, threads: As in `load`, for both models.
        on_step: Called with what is being done, and the share of that step which is over.
        checkpoint: As in `load`, for either model that is a checkpoint.

    Raises:
        InputError: An argument is wrong, or a model, a label or an image cannot be read.
        RuntimeFailure: A runtime is missing or fails.
    """
    check_keywords("compare", checkpoint)
    limits = Limits(max_slowdown, max_loss, min_agreement)
    if (images is None) == (data is None):
        raise UsageError(f"give either {option('images')}, or labelled ones with {option('data')}")
    if data is None and (split is not None or max_loss != MAX_LOSS):
        raise UsageError(f"{option('split')} and {option('max_loss')} go with {option('data')}")
    reports = [Path(x) for x in ([report] if isinstance(report, str | os.PathLike) else report)]
    for path in reports:
        check_report(path)

    samples = [] if data is None else read_labels(Path(data), split)
    if not len(photos := [each.image for each in samples] or listed_images(images)):
        raise InputError("there are no images to compare the models on")
    workload = Workload(
        batches=list(dict.fromkeys([1, batch])),
        photos=() if frame_size else photos,
        frame_size=parse_size("frame_size", frame_size),
        seconds=seconds,
        max_seconds=max_seconds,
        profile=bool(reports),
        fresh_loads=FRESH_LOADS,
    )
    models = models_of([old, new], checkpoint, runtime, precision, device=device, threads=threads)
    models = [for_batches(model, workload) for model in models]
    with ExitStack() as stack:
        opened = [(model, stack.enter_context(model.open())) for model in models]
        runners = [runner for _, runner in opened]
        runs = [Runs(model.name, runner, photos, on_step) for model, runner in opened]
        accuracies = _score(runs, samples) if samples else []
        agreement = BoxAgreement.of(runs[0], runs[1], conf)
        benchmark = time_models(opened, runners[0], workload, on_step)

    old_lone, new_lone = (each for each in benchmark.results if each.batch == 1)
    old_full, new_full = (each for each in benchmark.results if each.batch == batch)
    bias = benchmark.conditions.bias
    latency = ratio_of(new_lone.rounds_ms, old_lone.rounds_ms, bias)
    rate = ratio_of(new_full.rounds_images_per_second, old_full.rounds_images_per_second, bias)
    on_step("Working out the intervals", 1)
    mean_ap, aps = _accuracy_changes(*accuracies) if accuracies else (None, {})

    map_change = mean_ap.change if mean_ap else None
    comparison = ModelComparison(
        gates=limits.gates(
            latency, benchmark.conditions, agreement.share, map_change, len(samples)
        ),
        latency_ms=_relative(old_lone.p50_ms, new_lone.p50_ms, latency),
        images_per_second=_relative(old_full.images_per_second, new_full.images_per_second, rate),
        batch=batch,
        peak_memory_mb=_memory_change(old_lone, new_lone),
        file_mb=_size_change(old_lone.file_mb, new_lone.file_mb),
        agreement=agreement,
        map_11point=mean_ap,
        ap_11point=aps,
        notes=_notes(runners[0], runners[1], bool(samples)),
        benchmark=benchmark,
        accuracies=accuracies,
        images=photos,
        image_names=_names(photos),
    )
    for path in reports:
        write_report(comparison, path)
    return comparison


def _score(runs: Sequence[Runs], samples: Sequence[Sample]) -> list[Accuracy]:
    """Both models are scored at one threshold, even if one of them has its own built in."""
    conf = _scoring_conf([each.runner for each in runs])

    def found(model: Runs) -> Iterator[Found]:  # lazy, so that an unknown class fails at once
        for each in model.at(conf):
            each = each[each.confidence > conf] if model.runner.metadata.fixed_thresholds else each
            yield Found(each.xyxy, each.confidence, each.class_id)

    return [accuracy_of(samples, each.runner.spec.names, found(each)) for each in runs]


def _scoring_conf(runners: Sequence[Runner]) -> float:
    fixed = (each.metadata.fixed_thresholds for each in runners)
    return max((thresholds[0] for thresholds in fixed if thresholds), default=LOW_CONF)


def _accuracy_changes(old: Accuracy, new: Accuracy) -> tuple[Change, dict[str, Change]]:
    mean, by_class = paired_changes(old, new)
    aps = {
        name: Change(old.curves[name].ap_11point, new.curves[name].ap_11point, change)
        for name, change in by_class.items()
    }
    return Change(old.map_11point, new.map_11point, mean), aps


def _relative(old: float, new: float, ratio: Interval) -> Change:
    return Change(old, new, ratio.map(lambda each: each - 1))


def _memory_change(old: Measurement, new: Measurement) -> Change | None:
    if not (old.peak_memory_mb and new.peak_memory_mb):
        return None
    changes = [after - before for after in new.loads_memory_mb for before in old.loads_memory_mb]
    change = Interval(new.peak_memory_mb - old.peak_memory_mb, min(changes), max(changes))
    return Change(old.peak_memory_mb, new.peak_memory_mb, change)


def _size_change(old: float | None, new: float | None) -> Change | None:
    return Change(old, new, Interval(*[new - old] * 3)) if old and new else None


def _notes(old: Runner, new: Runner, has_labels: bool) -> list[str]:
    """What an application would notice, whatever the boxes are."""
    before, after, notes = old.spec.names, new.spec.names, []
    if gone := [name for name in before if name not in after]:
        notes.append(f"Boxes are matched by class name, and the new model lacks {listed(gone)}.")
    if added := [name for name in after if name not in before]:
        notes.append(f"The new model adds the classes {listed(added)}.")
    if moved := [x for x in before if x in after and before.index(x) != after.index(x)]:
        notes.append(f"These classes have other ids in the new model: {listed(moved)}.")
    settings: dict[str, Callable[[Runner], object]] = {
        "default conf threshold": lambda runner: runner.thresholds()[0],
        "default IoU threshold": lambda runner: runner.thresholds()[1],
        "limit on the number of boxes": lambda runner: runner.metadata.max_det,
        "frame size that it takes": lambda runner: runner.metadata.source_size or "any",
    }
    for name, read in settings.items():
        if read(old) != read(new):
            notes.append(f"The {name} changes from {read(old)} to {read(new)}.")
    if has_labels and (conf := _scoring_conf([old, new])) != LOW_CONF:
        notes.append(f"A threshold is fixed, so both mAPs count only the boxes over conf {conf:g}.")
    return notes


def _names(photos: Sequence[ImageLike]) -> list[str]:
    paths = [Path(each) for each in photos if isinstance(each, str | os.PathLike)]
    if len(paths) == len(photos):
        return distinct_names(paths)
    return [f"image {number}" for number in range(1, len(photos) + 1)]
