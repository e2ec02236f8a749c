"""The list of commands, and how any of them ends."""

import logging
import signal
import sys
import warnings
from typing import Annotated

import typer

from yolo_deploy.cli.bench import bench
from yolo_deploy.cli.console import Messages, say
from yolo_deploy.cli.doctor import doctor
from yolo_deploy.cli.evaluate import evaluate
from yolo_deploy.cli.export import export
from yolo_deploy.cli.identify import identify
from yolo_deploy.cli.inspect import inspect
from yolo_deploy.cli.predict import predict
from yolo_deploy.cli.train import train
from yolo_deploy.cli.triton import triton
from yolo_deploy.cli.verify import verify
from yolo_deploy.errors import YoloDeployError
from yolo_deploy.metadata import VERSION

app = typer.Typer(
    name="yolo-deploy",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 100},
)
for command in (export, verify, predict, bench, evaluate, train, identify, triton, inspect, doctor):
    app.command("eval" if command is evaluate else None)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"yolo-deploy {VERSION}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Take a YOLOv1 from PyTorch to ONNX and TensorRT, checked and benchmarked."""


def run(arguments: list[str]) -> None:
    """Always ends in `SystemExit`. An expected failure is a message, not a traceback."""
    log = logging.getLogger("yolo_deploy")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [Messages()], False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log.warning("%s", message)
            app(arguments, prog_name="yolo-deploy")
    except (YoloDeployError, OSError) as error:
        say(f"error: {error}", style="red")
        sys.exit(1)


def main() -> None:
    # Unwind, so that scratch files are removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    run(sys.argv[1:])
