"""`yolo-deploy eval`"""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show, show_json, show_prose, show_table, steps
from yolo_deploy.datasets import open_labels
from yolo_deploy.errors import CheckError, UsageError, counted
from yolo_deploy.measure import plots
from yolo_deploy.measure.accuracy import Accuracy
from yolo_deploy.measure.evaluation import Evaluation, evaluate_model
from yolo_deploy.measure.models import models_of
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.tolerances import LOW_CONF

FORMS = ("11-point", "area", "0.5:0.95")


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Artifacts or checkpoints.")],
    data: flags.Data,
    split: flags.Split = None,
    conf: Annotated[
        float | None, Option(help=f"The threshold for the mAP. [default: {LOW_CONF}]")
    ] = None,
    iou: flags.Iou = None,
    min_map: Annotated[
        float | None, Option(help="Fail below this 11-point mAP, from 0 to 1.")
    ] = None,
    plot: flags.Plot = None,
    runtime: Annotated[
        list[str] | None, Option(help="Repeat it to compare runtimes. [default: as in predict]")
    ] = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Print each model's AP and mAP, and the threshold to ship it with."""
    if min_map is not None and not 0 <= min_map <= 1:
        raise UsageError(f"--min-map must be from 0 to 1, not {min_map}")
    if plot:
        plots.check_plot(plot)
    labels = open_labels(data)
    split = labels.split_to_score(split)
    samples = labels.read(split)

    runtimes = flags.split_commas(runtime)
    ways = models_of(models, options, runtimes, precision, device=device, threads=threads)
    with steps("Evaluating") as on_step:
        results = [evaluate_model(model, samples, conf, iou, on_step) for model in ways]
    too_low = [result for result in results if result.map_11point < (min_map or 0)]

    if json:
        first = results[0].map_11point
        reports = [x.to_dict() | {"difference_11point": x.map_11point - first} for x in results]
        show_json(reports[0] | {"split": split, "results": reports, "passed": not too_low})
    else:
        tags = [f"[{number}] " for number in range(1, len(results) + 1)] if results[1:] else [""]
        for tag, result in zip(tags, results, strict=True):
            show_prose(
                f"{tag}{result.title} on {counted(len(samples), 'image')}, {labels.describe(split)}"
            )
        if len(results) == 1:
            _show_classes(results[0].accuracy)
        else:
            _show_comparison(tags, [result.accuracy for result in results])
        _show_thresholds(tags, results)
        for tag, result in zip(tags, results, strict=True):
            show_prose(f"\n{tag}{_advice(result, options)}")
    if plot:
        plots.plot_curves([(result.title, result.accuracy) for result in results], plot)
    if too_low:
        reached = "; ".join(f"{each.title} has mAP {each.map_11point:.4f}" for each in too_low)
        raise CheckError(f"{reached}, below --min-map {min_map}")


def _show_classes(accuracy: Accuracy) -> None:
    figures = {
        name: (curve.objects, curve.ap_11point, curve.ap_area, accuracy.ap_50_95[name])
        for name, curve in accuracy.curves.items()
    }
    rows = [*figures.items(), ("mAP", (accuracy.pooled.objects, *_means(accuracy)))]
    show_table(
        ["class", "objects", *FORMS],
        [[name, objects, *(f"{ap:.4f}" for ap in aps)] for name, (objects, *aps) in rows],
    )


def _show_comparison(tags: Sequence[str], scored: Sequence[Accuracy]) -> None:
    """A column for each model: each class's 11-point AP, and then every form of mAP."""
    rows = []
    for name, curve in scored[0].curves.items():
        # Labels without names take each model's own, which may differ.
        aps = [each.curves[name].ap_11point if name in each.curves else math.nan for each in scored]
        rows.append([name, curve.objects, *_with_differences(aps)])
    for form, *means in zip(FORMS, *map(_means, scored), strict=True):
        rows.append([f"mAP {form}", scored[0].pooled.objects, *_with_differences(means)])
    show_table(["class", "objects", *(tag.strip() for tag in tags)], rows, narrow=True)


def _means(accuracy: Accuracy) -> tuple[float, float, float]:
    return accuracy.map_11point, accuracy.map_area, accuracy.map_50_95


def _with_differences(values: Sequence[float]) -> list[str]:
    first, *others = values
    return [f"{first:.4f}", *(f"{value:.4f} ({value - first:+.4f})" for value in others)]


def _show_thresholds(tags: Sequence[str], results: Sequence[Evaluation]) -> None:
    rows = [
        [
            tag + name,
            f"{point.conf:g}",
            *(f"{value:.3f}" for value in (point.precision, point.recall, point.f1)),
            f"{point.images_with_detections} of {result.accuracy.images}",
        ]
        for tag, result in zip(tags, results, strict=True)
        for name, point in result.points.items()
    ]
    show("")
    show_table(["threshold", "conf", "precision", "recall", "F1", "images with boxes"], rows)


def _advice(result: Evaluation, options: CheckpointOptions) -> str:
    default, best = result.default, result.best
    if not best:
        return "Its thresholds are fixed. To find the best one, evaluate its checkpoint."
    if not best.f1:
        return (
            "It finds no object at any threshold. Check its dialect, and the order of its classes."
        )
    if result.recommended == default:
        return f"Ship the default threshold, conf {default.conf:g}: no other is clearly better."

    lines = []
    if default.recall < best.recall / 2:
        lines.append(
            f"Its scores are low: at the default conf {default.conf:g} it finds something in "
            f"{default.images_with_detections} of {counted(result.accuracy.images, 'image')}, "
            f"and {default.recall:.0%} of the objects."
        )
    lines.append(f"Ship conf {best.conf:g}, which lifts F1 from {default.f1:.3f} to {best.f1:.3f}.")
    return "\n".join([*lines, _how_to_store(result, best.conf, options)])


def _how_to_store(result: Evaluation, conf: float, options: CheckpointOptions) -> str:
    model, metadata = Path(result.model), result.metadata
    is_checkpoint = FileKind.of(model) is FileKind.CHECKPOINT
    if metadata.tuning:
        source = metadata.tuning.source
        return f"To store it, export {source} with --conf {conf:g}, and optimize the result."
    is_converted = not is_checkpoint and metadata.precision != "fp32"
    if metadata.engine or is_converted:
        return f"To store it, add --conf {conf:g} to the export command that wrote {model.name}."
    output = model.with_name(f"{model.stem}-conf.onnx")
    described = _as_flags(options) if is_checkpoint else []
    words = ["yolo-deploy", "export", str(model), *described, "-o", str(output)]
    return f"To store it as the default:\n  {shlex.join(words)} --conf {conf:g}"


def _as_flags(options: CheckpointOptions) -> list[str]:
    words = []
    for name, given in options.items():
        if isinstance(given, dict):
            name, given = "model_arg", [f"{key}={value!r}" for key, value in given.items()]
        for value in given if isinstance(given, list) else [given]:
            if value is not None:
                words += [f"--{name.replace('_', '-')}", str(value)]
    return words
