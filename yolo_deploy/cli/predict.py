"""`yolo-deploy predict`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import progress, say, show, show_json
from yolo_deploy.cli.prediction import Failure, Prediction, Result
from yolo_deploy.runner.loading import load
from yolo_deploy.spec.options import CheckpointOptions


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    path: Annotated[Path, Argument(metavar="MODEL", help="An artifact or a checkpoint.")],
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Images, videos, folders, globs, a camera's number, or an RTSP or HTTP URL.",
        ),
    ],
    conf: Annotated[float | None, Option(help="[default: the model's, or 0.25]")] = None,
    iou: Annotated[float | None, Option(help="[default: the dialect's]")] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Keep only these classes: names or ids.")
    ] = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write annotated copies here.")] = None,
    save_txt: Annotated[
        Path | None, Option(metavar="DIR", help="Write labels in YOLO's format here.")
    ] = None,
    font: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the names for --save in this font.")
    ] = None,
    max_pixels: Annotated[
        int | None,
        Option(help="Refuse larger images and frames. [default: Pillow's limit, 179 million]"),
    ] = None,
    runtime: flags.Runtime = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    threads: flags.Threads = None,
    json: Annotated[bool, Option("--json", help="Print a JSON line an image or frame.")] = False,
) -> None:
    with load(
        path,
        runtime=runtime,
        device=device,
        precision=precision,
        threads=threads,
        max_pixels=max_pixels,
        **options,
    ) as runner:
        prediction = Prediction(
            runner,
            sources,
            conf=conf,
            iou=iou,
            classes=_class_names(classes, runner.spec.names) if classes else None,
            save=save,
            save_txt=save_txt,
            font=font,
        )
        failures, truncated = _print_outcomes(prediction, json)
    if truncated:
        say(
            f"warning: {truncated} of the lists reached the model's max_det of "
            f"{runner.metadata.max_det}, so boxes with lower scores may be missing. Raise --conf, "
            "or export with a larger --max-det.",
            style="yellow",
        )
    if failures:
        say(f"{failures} of the inputs failed.", style="red")
        raise Exit(1)


def _class_names(values: list[str], known: tuple[str, ...]) -> list[str]:
    """Commas separate classes, unless they are part of a class's name."""
    lists = [value for value in values if value not in known]
    return [value for value in values if value in known] + flags.split_commas(lists)


def _print_outcomes(prediction: Prediction, json: bool) -> tuple[int, int]:
    """Return how many inputs failed, and how many lists were cut."""
    failures = truncated = 0
    try:
        with progress() as bar, closing(prediction.outcomes()) as outcomes:
            task = bar.add_task("Detecting")
            for outcome in outcomes:
                bar.update(task, total=prediction.inputs, completed=prediction.done)
                bar.update(task, visible=not prediction.live)
                if isinstance(outcome, Failure):
                    failures += 1
                    say(f"error: {outcome}", style="red")
                    continue
                truncated += outcome.found.truncated
                if json:
                    show_json(outcome.to_dict(), indent=None)
                else:
                    show(_describe(outcome))
            bar.update(task, completed=prediction.inputs)
    except KeyboardInterrupt:
        if not prediction.live:  # for which this is the usual way to end
            raise
    return failures, truncated


def _describe(result: Result) -> str:
    found, heading = result.found, result.source
    if result.frame is not None:
        heading += f", frame {result.frame} at {result.time:.2f} s"
    heading += f": {len(found)} found"
    if found.truncated:
        heading += " (cut at max_det)"
    if result.saved:
        heading += f", saved as {result.saved}"
    if not len(found):
        return heading
    width = max(map(len, [*found.class_name, "class"]))
    lines = [heading, f"  {'class':<{width}}  score     x1     y1     x2     y2"]
    for name, score, box in zip(found.class_name, found.confidence, found.xyxy, strict=True):
        lines.append(f"  {name:<{width}} {score:6.2f}" + "".join(f"{edge:7.0f}" for edge in box))
    return "\n".join(lines)
