"""Opening a network whose dialect need not be known: a checkpoint, a module or a bare file."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from yolo_deploy.errors import InputError, option
from yolo_deploy.extras import require
from yolo_deploy.runner.load import require_checkpoint
from yolo_deploy.spec.artifacts import is_bare, read_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.options import CheckpointOptions, check_types
from yolo_deploy.spec.spec import Spec

if TYPE_CHECKING:
    from torch import nn

    from yolo_deploy.export.bare_onnx import BareOnnx
    from yolo_deploy.networks.probe import Network

Raw: TypeAlias = "Network | BareOnnx"


def open_raw(model: "Path | nn.Module", options: CheckpointOptions) -> Raw:
    """The network, probed. Raises `InputError` for an artifact, which has its dialect already."""
    if isinstance(model, Path) and FileKind.of(model) is not FileKind.CHECKPOINT:
        if is_bare(model):
            return open_bare_onnx(model, options)
        read_metadata(model)  # which says so if the file is missing or damaged
        raise InputError(f"identify needs the checkpoint: {model} has its dialect built in")
    require_checkpoint(model, options)
    from yolo_deploy.networks.checkpoint import module_network, open_network

    if isinstance(model, Path):
        return open_network(model, options)
    return module_network(model, options)


def open_bare_onnx(
    path: Path, options: CheckpointOptions, default: Spec | None = None
) -> "BareOnnx":
    """Open a bare ONNX file. The packages for that are imported here."""
    check_types(options)
    if options.get("decode") is not None:
        raise InputError(
            f"{option('decode')} needs a PyTorch network. In place of {path}, give the checkpoint "
            "or a .pt2 file."
        )
    require("onnx")
    require("onnx_ir")
    from yolo_deploy.export.bare_onnx import open_bare

    return open_bare(path, options, default)
