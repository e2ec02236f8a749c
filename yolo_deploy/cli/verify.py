"""`yolo-deploy verify`"""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from yolo_deploy.cli import export_flags, flags
from yolo_deploy.cli.console import show, show_json
from yolo_deploy.cli.reports import describe_checks
from yolo_deploy.export.verify import verify
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.options import CheckpointOptions


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    artifact: Annotated[Path, Argument(help="An .onnx or .engine file.")],
    against: Annotated[
        Path | None, Option(help="The checkpoint or .onnx file that it came from.")
    ] = None,
    expect: export_flags.Expect = None,
    images: flags.Images = None,
    tolerance: flags.Tolerance = 1.0,
    runtime: Annotated[str | None, Option(help="[default: every one that is installed]")] = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    record: Annotated[
        bool, Option("--record", help="Store the result in the .onnx file, which changes it.")
    ] = False,
    json: flags.Json = False,
) -> None:
    checked = verify(
        artifact,
        against,
        options,
        expect=expect,
        images=images,
        tolerance=tolerance,
        runtime=runtime,
        device=device,
        precision=precision,
        record=record,
    )
    if json:
        show_json((msgspec.to_builtins(checked.parity) or {}) | {"expected": checked.expected})
    else:
        expected = checked.expected or read_metadata(artifact).expected
        show(describe_checks(msgspec.structs.replace(checked, expected=expected)))
