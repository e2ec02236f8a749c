"""The list of commands, and how any of them ends."""

import functools
import importlib
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from yolo_deploy import __version__
from yolo_deploy.cli.repeats import NoRepeats
from yolo_deploy.errors import YoloDeployError, on_command_line
from yolo_deploy.images.urls import scheme_of, without_secrets

COMMANDS = {
    "export": "Write a checked ONNX graph or TensorRT engine.",
    "optimize": "Time checked variants of a model here, and write the fastest.",
    "verify": "Run the parity check on an exported file.",
    "predict": "Detect objects in images, videos, cameras and streams.",
    "bench": "Time models from an array in host memory to Detections.",
    "eval": "Measure mAP on labelled images, and find the best threshold.",
    "train": "Train a YOLOv1 with the paper's loss, or resume a run.",
    "identify": "Find a dialect from your detect function, its detections, or labels.",
    "triton": "Write a Triton model repository with dynamic batching.",
    "inspect": "Show a model's spec, tensors and parity record.",
    "doctor": "Show which runtimes and GPUs work, and what to install.",
}


def main() -> None:
    """The entry point of `yolo-deploy`."""
    # Unwind, so that scratch files are removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    run(sys.argv[1:])


def run(arguments: list[str]) -> None:
    """Always ends in `SystemExit`. An expected failure is a message, not a traceback."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, summary in COMMANDS.items():
        # Only a command that is named is imported, which keeps --help quick.
        module = importlib.import_module(f"yolo_deploy.cli.{name}") if name in arguments else None
        app.command(name, help=summary, cls=NoRepeats)(module.command if module else lambda: None)

    with _messages(arguments) as log:
        try:
            app(arguments, prog_name="yolo-deploy")
        except (YoloDeployError, OSError) as error:
            log.error("%s", error)
            sys.exit(1)
        except MemoryError as error:
            log.error("%s", f"there is not enough memory. {error}".strip())
            sys.exit(1)


@contextmanager
def _messages(arguments: list[str]) -> Iterator[logging.Logger]:
    """Print the package's log and Python's warnings on stderr. A warning is printed once."""
    log = logging.getLogger("yolo_deploy")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_Messages(arguments)], False
    warn_once = functools.cache(log.warning)  # a command may load one model several times
    try:
        with warnings.catch_warnings(), on_command_line():
            warnings.showwarning = lambda message, *_: warn_once("%s", str(message))
            yield log
    finally:
        log.handlers, log.propagate = [], True


def _print_version(asked: bool) -> None:
    if asked:
        print(f"yolo-deploy {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Take a YOLOv1 from PyTorch to ONNX and TensorRT, checked and benchmarked."""


class _Messages(logging.Handler):
    def __init__(self, arguments: list[str]) -> None:
        super().__init__()
        self._urls = [argument for argument in arguments if scheme_of(argument)]

    def emit(self, record: logging.LogRecord) -> None:
        from yolo_deploy.cli.console import say

        message = record.getMessage()
        for url in self._urls:  # one that was given in place of a path is reported as a path
            message = message.replace(str(Path(url)), without_secrets(url))
        if style := {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno):
            message = f"{record.levelname.lower()}: {message}"
        say(message, style)
