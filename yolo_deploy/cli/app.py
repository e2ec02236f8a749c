"""The list of commands, and how any of them ends."""

import functools
import importlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from yolo_deploy import __version__
from yolo_deploy.cli.command import Command
from yolo_deploy.errors import CheckError, UsageError, YoloDeployError, on_command_line
from yolo_deploy.images.urls import scheme_of, without_secrets

COMMANDS = {
    "export": "Write a checked ONNX graph or TensorRT engine.",
    "optimize": "Time checked variants of a model here, and write the fastest.",
    "verify": "Run the parity check on an exported file.",
    "predict": "Detect objects in images, videos, cameras and streams.",
    "serve": "Serve a model over HTTP, with a page, metrics and reloads.",
    "bench": "Time models from an array in host memory to Detections.",
    "eval": "Measure mAP on labelled images, and find the best threshold.",
    "compare": "Judge whether a new model is safe to ship in place of the old.",
    "train": "Train a YOLOv1 with the paper's loss, or resume a run.",
    "identify": "Find a dialect from a detect function, detections or labels.",
    "triton": "Write a Triton model repository with dynamic batching.",
    "inspect": "Show a model's spec, tensors and parity record.",
    "doctor": "Show which runtimes and GPUs work, and what to install.",
}
ERROR, WRONG_USAGE, FAILED_CHECK = 1, 2, 3  # exit statuses
CHECKING = ("verify", "eval", "compare")  # elsewhere a failed check is an error like any other
TYPED_SO_FAR = ("COMP_WORDS", "_TYPER_COMPLETE_ARGS")  # where a shell that completes puts the words


def main() -> None:
    """The entry point of `yolo-deploy`."""
    # Unwind, so that scratch files are removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    run(sys.argv[1:])


def application(imported: Collection[str | None]) -> typer.Typer:
    """Every command, but with flags only for those in `imported`, which keeps --help quick."""
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"yolo_deploy.cli.{name}") if name in imported else None
        app.command(name, help=summary, cls=Command)(module.command if module else lambda: None)
    return app


def run(arguments: list[str]) -> None:
    """Always ends in `SystemExit`. An expected failure is a message, not a traceback."""
    words = [*arguments, *" ".join(os.environ.get(each, "") for each in TYPED_SO_FAR).split()]
    named = next((word for word in words if word in COMMANDS), None)
    app = application([named])

    with _messages(arguments) as log, _json_for_failures("--json" in arguments) as failure:
        try:
            app(arguments, prog_name="yolo-deploy")
        except (YoloDeployError, OSError, MemoryError) as error:
            reason = (
                f"there is not enough memory. {error}" if isinstance(error, MemoryError) else error
            )
            log.error("%s", message := _without_secrets(str(reason).strip(), arguments))
            failure["error"] = message
            if isinstance(error, CheckError):
                failure |= {"worst_images": error.worst_images, "keep_fp32": error.keep_fp32}
                sys.exit(FAILED_CHECK if named in CHECKING else ERROR)
            sys.exit(WRONG_USAGE if isinstance(error, UsageError) else ERROR)
        except SystemExit as ending:
            if ending.code == WRONG_USAGE:  # which Typer has explained
                failure["error"] = "the command's arguments are wrong; stderr says how"
            raise


@contextmanager
def _json_for_failures(wanted: bool) -> Iterator[dict[str, object]]:
    """Yield a dict. If the block fills it and has printed no JSON, it is printed as the result."""
    failure: dict[str, object] = {}
    if not wanted:
        yield failure
        return
    from yolo_deploy.cli import console

    console.printed_json = False
    try:
        yield failure
    finally:
        if failure and not console.printed_json:
            console.show_json({"passed": False} | failure, indent=None)


def _without_secrets(message: str, arguments: list[str]) -> str:
    """A URL that was given in place of a path is reported as a path, with any password in it."""
    for url in filter(scheme_of, arguments):
        message = message.replace(str(Path(url)), without_secrets(url))
    return message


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
        self._arguments = arguments

    def emit(self, record: logging.LogRecord) -> None:
        from yolo_deploy.cli.console import say

        message = _without_secrets(record.getMessage(), self._arguments)
        if style := {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno):
            message = f"{record.levelname.lower()}: {message}"
        say(message, style)
