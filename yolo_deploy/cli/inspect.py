"""`yolo-deploy inspect`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show, show_json, show_prose
from yolo_deploy.cli.reports import describe_checks, describe_float_layers
from yolo_deploy.export.source import Source, open_source
from yolo_deploy.extras import require
from yolo_deploy.runner.load import refuse_options, verify_advice
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.dialects import to_toml
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.tensors import input_types, output_types


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    path: Annotated[Path, Argument(metavar="MODEL", help="An artifact or a checkpoint.")],
    toml: Annotated[bool, Option("--toml", help="Print the spec as a dialect file.")] = False,
    layers: Annotated[bool, Option("--layers", help="List the names for --keep-fp32.")] = False,
    json: flags.Json = False,
) -> None:
    if FileKind.of(path) is FileKind.ENGINE and not layers:
        refuse_options(path, options)
        metadata = read_metadata(path)
    else:
        metadata = (source := open_source(path, options)).metadata
    if layers:
        show("\n".join(_layer_names(source)))
    elif toml:
        show(to_toml(metadata.spec).rstrip())
    elif json:
        show_json(metadata)
    else:
        for label, value in _facts(path, metadata).items():
            show_prose(value, f"{label:<11}")
        if FileKind.of(path) is not FileKind.CHECKPOINT and (checks := describe_checks(metadata)):
            show_prose(f"\n{checks}")


def _layer_names(source: Source) -> list[str]:
    """A decode function always stays in FP32, so its nodes are not listed."""
    if not source.metadata.spec.dialect.decoded:
        return source.layer_names()
    require("onnx_ir")
    from yolo_deploy.export.decoder import network_and_decoder
    from yolo_deploy.passes.layers import layer_name

    network, _ = network_and_decoder(source)
    return [layer_name(node) for node in network]


def _facts(path: Path, metadata: Metadata) -> dict[str, str]:
    facts = {"spec": str(metadata.spec), "classes": ", ".join(metadata.spec.names)}
    if FileKind.of(path) is FileKind.CHECKPOINT:
        return facts
    facts["precision"] = metadata.precision
    if metadata.spec.dialect.decoded and metadata.precision != "fp32":
        facts["precision"] += ", with the decode function in fp32"
    if metadata.float_layers:
        facts["in float"] = describe_float_layers(metadata)
    if metadata.uses_fast_resize:
        facts["resize"] = "fast on a CPU, within one grey level of the exact resize"
    facts["batch"] = f"1 to {metadata.max_batch}"
    for label, types in (("inputs", input_types(metadata)), ("outputs", output_types(metadata))):
        facts[label] = "\n".join(
            f"{name}: {dtype} [N, {', '.join(map(str, shape))}]"
            for name, (dtype, shape) in types.items()
        )
    if metadata.fixed_thresholds:
        facts["fixed"] = "conf {}, iou {}".format(*metadata.fixed_thresholds)
    else:
        facts["conf"] = f"{metadata.conf:g}, unless a call gives another"
    if tuning := metadata.tuning:
        facts["tuned"] = (
            f"{tuning.runtime} on {tuning.device} in {tuning.precision}, for batch {tuning.batch} "
            f"on {tuning.machine}\n"
            f"from {tuning.source}, with {', '.join(tuning.passes) or 'no passes'}"
        )
    if engine := metadata.engine:
        facts["builder"] = (
            f"{engine.builder} {engine.builder_version}, {engine.gpu or 'SM 8.0 and later'}"
        )
    if not metadata.parity:
        facts["parity"] = f"unverified. {verify_advice(path)}"
    facts["producer"] = f"{metadata.producer}, format {metadata.format_version}"
    return facts
