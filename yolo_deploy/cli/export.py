"""`yolo-deploy export`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import say, show_json, show_prose
from yolo_deploy.cli.findings import describe_findings
from yolo_deploy.cli.reports import describe_checks, describe_float_layers, describe_next
from yolo_deploy.export import export_file
from yolo_deploy.export.options import ExportOptions
from yolo_deploy.spec.options import BUNDLED, CheckpointOptions


@flags.takes_checkpoint
@flags.takes_options
def command(
    options: ExportOptions,
    checkpoint: CheckpointOptions,
    source: Annotated[
        Path | None,
        Argument(help="A checkpoint, or an .onnx or .pt2 file. [default: the bundled model]"),
    ] = None,
    output: flags.Output = None,
    json: flags.Json = False,
) -> None:
    if source is None and options.detect is None:
        say("No checkpoint was given, so this exports the bundled model (PASCAL VOC, 20 classes).")
        source, output = BUNDLED, output or Path(BUNDLED.with_suffix(".onnx").name)
    output = flags.required_output(output)
    metadata = export_file(source, output, options, checkpoint)

    if metadata.float_layers:
        say(f"Left in float: {describe_float_layers(metadata)}")
    if json:
        show_json(metadata)
        return
    if options.detect:
        show_prose(describe_findings(metadata))
    show_prose(f"Wrote {output} ({metadata.precision}, {output.stat().st_size / 1e6:.1f} MB).")
    show_prose(describe_checks(metadata, expected_now=bool(options.detect or options.expect)))
    show_prose(describe_next(output, metadata))
