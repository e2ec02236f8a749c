"""`yolo-deploy serve`"""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import say
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.service.options import ServeOptions
from yolo_deploy.spec.options import BUNDLED, CheckpointOptions

PACKAGES = ("fastapi", "uvicorn", "httptools", "prometheus_client", "python_multipart")


@flags.takes_checkpoint
@flags.takes_options
def command(
    options: ServeOptions,
    checkpoint: CheckpointOptions,
    path: Annotated[
        Path | None,
        Argument(metavar="[MODEL]", help="An artifact or a checkpoint. [default: bundled]"),
    ] = None,
    runtime: flags.Runtime = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    threads: flags.Threads = None,
    concurrency: Annotated[int, Option(min=1, help="How many batches may run at once.")] = 2,
) -> None:
    """Serve a model over HTTP until SIGTERM or Ctrl-C. SIGHUP loads its file again."""
    for package in PACKAGES:
        require(package, "serve")
    from yolo_deploy.service.model import load_to_serve
    from yolo_deploy.service.server import serve

    if path is None:
        try:
            require("timm")
        except RuntimeFailure as error:
            raise RuntimeFailure(
                f"give a MODEL, as the bundled one needs PyTorch: {error}"
            ) from None
        say("No model was given, so this serves the bundled one (PASCAL VOC, 20 classes).")
    opener = functools.partial(
        load_to_serve,
        runtime=runtime,
        device=device,
        precision=precision,
        threads=threads,
        concurrency=concurrency,
        max_pixels=options.max_pixels,
        **checkpoint,
    )
    serve(path or BUNDLED, opener, options)
