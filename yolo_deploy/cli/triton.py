"""`yolo-deploy triton`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli.console import say, show
from yolo_deploy.export.triton import TritonBackend, serve_command, write_repository
from yolo_deploy.runner.load import verify_advice
from yolo_deploy.spec.artifacts import read_metadata


def command(
    model: Annotated[Path, Argument(help="An .onnx or .engine file.")],
    repository: Annotated[Path, Option("--output", "-o", help="The model repository.")],
    backend: Annotated[
        TritonBackend | None,
        Option(help="python takes encoded images and returns pixels. [default: the file's own]"),
    ] = None,
    name: Annotated[str | None, Option(help="The model's name. [default: the file's]")] = None,
) -> None:
    show(f"Wrote {write_repository(model, repository, backend, name)}")
    if not read_metadata(model).parity:
        say(f"{model} is unverified: it has passed no parity check.", "yellow")
        say(verify_advice(model), "yellow")
    say(f"Serve it to this machine: {shlex.join(serve_command(repository))}")
    say(
        "Triton has no login. To serve other machines, put a proxy with one in front, or change "
        "127.0.0.1 to an address on a network that you trust."
    )
