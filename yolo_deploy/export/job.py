"""An export from start to end: trace, lower, write, check, and only then publish."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from yolo_deploy.errors import InputError
from yolo_deploy.export.check import Checker
from yolo_deploy.export.engine import choose_builder
from yolo_deploy.export.images import listed_images
from yolo_deploy.export.plan import ExportOptions, plan
from yolo_deploy.export.source import Source, from_checkpoint, open_source
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath, staged
from yolo_deploy.runner.loading import verify_advice
from yolo_deploy.spec.artifacts import write_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.names import Names
from yolo_deploy.spec.options import ImageSize

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)


def to_onnx(
    module: "nn.Module",
    path: StrPath,
    *,
    dialect: StrPath,
    names: Names | None = None,
    imgsz: ImageSize | None = None,
    output_layer: str | Sequence[str] | None = None,
    **options: Unpack[ExportOptions],
) -> Metadata:
    """Export a module, which is left as it was. Nothing is written unless the checks pass.

    Args:
        module: Takes float `[N, 3, H, W]`, and returns the grid of each image.
        path: The `.onnx` file to write.
        dialect: The name of a built-in dialect, or a `.toml` file.
        names: The class names: a list, a file or `"voc"`.
        imgsz: The size that the module was trained at: a side, or (width, height).
        output_layer: The submodules whose outputs to take in place of what `forward` returns.
        options: The flags of `yolo-deploy export`, under the same names.

    Returns:
        The metadata that the file carries, with the record of its checks.

    Raises:
        InputError: An argument is wrong, the module cannot be traced, or a check fails.
        RuntimeFailure: A package is missing, or a runtime fails.
    """
    if FileKind.of(Path(path)) is not FileKind.ONNX:
        raise InputError(f"to_onnx writes an .onnx file, not {path}")
    require("torch")
    from yolo_deploy.networks.checkpoint import from_module

    checkpoint = from_module(
        module, {"dialect": dialect, "names": names, "imgsz": imgsz, "output_layer": output_layer}
    )
    return export(from_checkpoint(checkpoint), Path(path), options)


def to_engine(onnx_path: StrPath, path: StrPath, **options: Unpack[ExportOptions]) -> Metadata:
    """Build an engine, FP16 by default, and its sidecar. It needs no PyTorch.

    Args:
        onnx_path: A file that `export` or `to_onnx` wrote.
        path: The `.engine` file to write.
        options: The flags of `yolo-deploy export`, under the same names.

    Returns:
        The sidecar's metadata. Its `parity` is None if there was no GPU to run the engine on.

    Raises:
        InputError: An argument is wrong, or a check fails.
        RuntimeFailure: A package is missing, or the builder fails.
    """
    if FileKind.of(Path(path)) is not FileKind.ENGINE:
        raise InputError(f"to_engine writes an .engine file, not {path}")
    return export(open_source(Path(onnx_path), {}), Path(path), options)


def export(source: Source, output: Path, options: ExportOptions) -> Metadata:
    """Write an `.onnx` file or an `.engine`, as `output` says, and return its metadata."""
    metadata, kind = plan(source, output, options), FileKind.of(output)
    if options.get("keep_fp32") and metadata.precision == source.metadata.precision:
        raise InputError("--keep-fp32 applies when FP32 is lowered to fp16 or int8")
    trt = (
        choose_builder(options.get("builder"), options.get("architecture"))
        if kind is FileKind.ENGINE
        else None
    )
    require("onnx_ir")
    if metadata.precision != source.metadata.precision:
        require("onnxruntime")  # it measures the ranges of the layers
    from yolo_deploy.export import lowering, writer

    expect, tolerance = options.get("expect"), options.get("tolerance", 1.0)
    checker = Checker.of(source.baseline(), metadata, expect, tolerance)
    wish = lowering.Wish.of(metadata, kind, listed_images(options.get("images")), options)
    attempts = lowering.attempts(source.network(), source.metadata.precision, wish)

    with staged(output) as scratch:

        def write(attempt: lowering.Attempt) -> Metadata:
            if not trt:
                return writer.write_onnx(attempt, scratch, metadata, checker)
            throughput = options.get("throughput", False)
            settings = writer.EngineSettings(trt, None, throughput, options.get("architecture"))
            return writer.write_engine(attempt, scratch, metadata, checker, settings)

        written = writer.first_that_passes(attempts, write, lambda each: not each.failed_in)
        write_metadata(scratch, written)
    if not written.parity:
        log.warning("%s is marked unverified. %s", output, verify_advice(output, source.name))
    return written
