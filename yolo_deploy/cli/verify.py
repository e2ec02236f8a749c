"""`yolo-deploy verify`"""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show, show_json
from yolo_deploy.cli.reports import describe_checks
from yolo_deploy.export.options import VerifyOptions
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.options import CheckpointOptions


@flags.takes_checkpoint
@flags.takes_options
def command(
    options: VerifyOptions,
    checkpoint: CheckpointOptions,
    artifact: Annotated[Path, Argument(help="An .onnx or .engine file.")],
    json: flags.Json = False,
) -> None:
    from yolo_deploy.export.check import verify  # here, so that --help does not wait for NumPy

    checked = verify(artifact, options, checkpoint)
    if json:
        show_json((msgspec.to_builtins(checked.parity) or {}) | {"expected": checked.expected})
    else:
        expected = checked.expected or read_metadata(artifact).expected
        show(describe_checks(msgspec.structs.replace(checked, expected=expected)))
