"""`yolo-deploy verify`"""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show_json, show_prose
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
    from yolo_deploy.export.verify import verify  # here, so that --help does not wait for NumPy

    checked = verify(artifact, **vars(options), **checkpoint)
    if json:
        parity = msgspec.to_builtins(checked.parity) or {}
        show_json({"passed": True, **parity, "expected": checked.expected})
    else:
        expected = checked.expected or read_metadata(artifact).expected
        checked = msgspec.structs.replace(checked, expected=expected, engine=None)  # it has run
        show_prose(f"{artifact} has passed.")
        show_prose(describe_checks(checked, expected_now=bool(options.detect or options.expect)))
