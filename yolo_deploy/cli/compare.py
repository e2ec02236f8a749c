"""`yolo-deploy compare`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import say, show_json, show_prose, show_table, steps
from yolo_deploy.comparing import tables
from yolo_deploy.comparing.compare import compare
from yolo_deploy.comparing.gates import MAX_LOSS, MAX_SLOWDOWN, MIN_AGREEMENT
from yolo_deploy.comparing.result import ModelComparison
from yolo_deploy.errors import CheckError, flag_name
from yolo_deploy.measure.bench import SECONDS
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH
from yolo_deploy.spec.options import CheckpointOptions


@flags.takes_checkpoint
def command(
    checkpoint: CheckpointOptions,
    old: Annotated[Path, Argument(metavar="OLD", help="The model in use: any file that loads.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The model that is to replace it.")],
    images: Annotated[Path | None, Option(help="Your photos: a file, a folder or a glob.")] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Labelled images, as in eval. They add the mAP.")
    ] = None,
    split: flags.Split = None,
    conf: Annotated[
        float | None, Option(help="Match the boxes over this. [default: each model's own]")
    ] = None,
    max_slowdown: Annotated[
        float, Option(help="How much longer a call may take: 0.1 is 10%, and inf is any.")
    ] = MAX_SLOWDOWN,
    max_loss: Annotated[float, Option(help="With --data, how far the mAP may fall.")] = MAX_LOSS,
    min_agreement: Annotated[
        float, Option(help="The share of each model's boxes that the other must find.")
    ] = MIN_AGREEMENT,
    report: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write a page (.html) or tables (.md); repeatable."),
    ] = None,
    batch: Annotated[
        int, Option(min=1, help="The batch size for the throughput.")
    ] = DEFAULT_MAX_BATCH,
    frame_size: flags.FrameSize = None,
    seconds: flags.Seconds = SECONDS,
    max_seconds: flags.MaxSeconds = None,
    runtime: flags.Runtime = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Print both models' figures and the verdict. Fails if a gate does."""
    with steps("Comparing") as on_step:
        comparison = compare(
            old,
            new,
            images=images,
            data=data,
            split=split,
            conf=conf,
            max_slowdown=max_slowdown,
            max_loss=max_loss,
            min_agreement=min_agreement,
            report=report or (),
            batch=batch,
            frame_size=frame_size,
            seconds=seconds,
            max_seconds=max_seconds,
            runtime=runtime,
            device=device,
            precision=precision,
            threads=threads,
            on_step=on_step,
            **checkpoint,
        )
    if json:
        show_json(comparison.to_dict())
    else:
        _show(comparison)
    for path in report or ():
        say(f"Wrote {path}")
    if failed := [flag_name(gate.name) for gate in comparison.gates if gate.outcome == "failed"]:
        raise CheckError(f"{new} fails {' and '.join(failed)}")


def _show(comparison: ModelComparison) -> None:
    show_prose(f"Old: {comparison.old.title}\nNew: {comparison.new.title}")
    show_prose(f"Hardware: {comparison.benchmark.machine.hardware}\n{tables.timing(comparison)}\n")
    figures = tables.figures(comparison)
    show_table(figures.headers, figures.rows)
    show_prose(f"\n{tables.boxes(comparison)}")
    if differing := [row[0] for row in tables.photos(comparison).rows]:
        show_prose(f"The photos that differ most are {', '.join(differing)}.")
    for note in comparison.notes:
        show_prose(note)
    show_prose("")
    for gate in comparison.gates:
        show_prose(f"{tables.GATE_NAMES[gate.name]}: {gate.outcome}. {gate.reason}")
    show_prose(f"\n{tables.headline(comparison)}")
