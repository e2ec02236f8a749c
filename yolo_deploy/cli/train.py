"""`yolo-deploy train`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import progress, say, show, show_prose
from yolo_deploy.errors import counted
from yolo_deploy.extras import require
from yolo_deploy.training.options import TrainOptions


@flags.takes_options
def command(
    options: TrainOptions,
    data: flags.Data,
    output: Annotated[Path, Option("--output", "-o", help="OUT.safetensors.")],
) -> None:
    """Train, and print each epoch's loss and mAP."""
    from yolo_deploy.training.holdout import split_data  # here, so that --help needs no NumPy

    labelled = split_data(data, options.split, options.val_split, options.hold_out)
    require("torch")
    require("torchvision")
    from yolo_deploy.training.run import Run

    run = Run(labelled, output, options)
    images = counted(len(labelled.training), "image")
    say(f"Training {run.blueprint.backbone} on {images} on {run.device}: {run.blueprint.spec}")
    kind = labelled.validation_name if labelled.validation else "training"
    scored_on = counted(len(run.watched), f"{kind} image")
    try:
        with progress() as bar:
            task = bar.add_task("Training")
            for epoch in run.epochs(lambda done, of: bar.update(task, completed=done, total=of)):
                figures = f"loss {epoch.loss:.3f}  mAP {epoch.map_11point:.3f} on {scored_on}"
                show(f"epoch {epoch.number}/{options.epochs}  {figures}")
    except (KeyboardInterrupt, SystemExit):
        if run.best:
            say(f"Stopped. {output} has the best weights so far, and the same command resumes.")
        elif run.stored:
            say(f"Stopped in the first epoch. {output} has the weights so far.")
        else:
            say("Stopped in the first epoch, and wrote nothing.")
        raise

    assert run.best
    size = f"{output.stat().st_size / 1e6:.1f} MB"
    show_prose(f"Wrote {output} ({size}): epoch {run.best.number}, mAP {run.best.map_11point:.3f}")
    if labelled.validation and run.best.map_11point:
        export = ["yolo-deploy", "export", str(output), "-o", str(output.with_suffix(".onnx"))]
        show_prose(f"Export it with the threshold that did best on the {scored_on}:")
        show(f"  {shlex.join(export)} --conf {run.best.conf:g}")
