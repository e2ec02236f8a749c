"""From a module to ONNX, and from ONNX to a tuned file or a TensorRT engine, always checked.

The work is done in `build` and `tuning`. They need optional packages, so each function here
imports them only when it is called.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from yolo_deploy.errors import InputError, option
from yolo_deploy.export.options import ExportOptions, OptimizeOptions, check_output
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.names import Names
from yolo_deploy.spec.options import CheckpointOptions, Detect, DialectSource, ImageSize

if TYPE_CHECKING:
    from torch import nn

    from yolo_deploy.export.tuning import Optimization, Timer
    from yolo_deploy.images.find import Images

__all__ = ["from_detect", "optimize", "to_engine", "to_onnx"]


def from_detect(detect: Detect, images: "Images", path: StrPath, **options: Any) -> Metadata:
    """Export the network that your function runs, so that `predict` gives the function's list.

    The function is called some 70 times, mostly on generated images and with planted outputs in
    place of its network's. The network is left as it was. Nothing is written unless the checks
    pass.

    Args:
        detect: Takes an image's path as a string. Returns boxes (x1, y1, x2, y2 in the photo's
            pixels), scores and class ids, as arrays, tensors or lists.
        images: Some of your photos: a file, a folder, a glob or a list of paths.
        path: The `.onnx` or `.engine` file to write.
        options: `names`, `decode`, `dialect`, `output_layer` and the fields of `ExportOptions`.

    Returns:
        The metadata that the file carries, with the record of its checks.

    Raises:
        InputError: An argument is wrong, the function fails, or no dialect fits. The closest
            dialect is then written to a new file beside `path`.
        RuntimeFailure: A package is missing, or a runtime fails.
    """
    checkpoint = _take_checkpoint_options(options)
    listed = images if isinstance(images, str | os.PathLike) else list(images)  # it is read twice
    settings = ExportOptions(detect=detect, images=listed, **options)
    return export_file(None, _output(path), settings, checkpoint)


def to_onnx(
    module: "nn.Module | StrPath",
    path: StrPath,
    *,
    dialect: DialectSource | None = None,
    names: Names | None = None,
    imgsz: ImageSize | None = None,
    output_layer: str | Sequence[str] | None = None,
    **options: Any,
) -> Metadata:
    """Export a module, which is left as it was. Nothing is written unless the checks pass.

    Args:
        module: Takes float `[N, 3, H, W]`, and returns the grid of each image. It may also be
            the path of any source that `yolo-deploy export` takes.
        path: The `.onnx` file to write.
        dialect: The name of a built-in dialect, a `.toml` file, or a dict with the keys of such a
            file. Without it, the dialect is identified from the option `expect`.
        names: The class names: a list, a file or `"voc"`.
        imgsz: The size that the module was trained at: a side, or (width, height).
        output_layer: The submodules whose outputs to take in place of what `forward` returns.
        options: `decode`, and the fields of `ExportOptions`, which are the flags of
            `yolo-deploy export`.

    Returns:
        The metadata that the file carries, with the record of its checks.

    Raises:
        InputError: An argument is wrong, the module cannot be traced, or a check fails.
        RuntimeFailure: A package is missing, or a runtime fails.
    """
    if FileKind.of(_output(path)) is not FileKind.ONNX:
        raise InputError(f"to_onnx writes an .onnx file, not {path}")
    checkpoint = _take_checkpoint_options(options)
    checkpoint.update(
        {"dialect": dialect, "names": names, "imgsz": imgsz, "output_layer": output_layer}
    )
    return export_file(module, Path(path), ExportOptions(**options), checkpoint)


def to_engine(onnx_path: StrPath, path: StrPath, **options: Any) -> Metadata:
    """Build an engine, FP16 by default, and its sidecar. It needs no PyTorch.

    Args:
        onnx_path: A file that `export` or `to_onnx` wrote, or a bare one with `dialect` or
            `expect`. A checkpoint or a `.pt2` file will do too, with PyTorch.
        path: The `.engine` file to write.
        options: The fields of `ExportOptions`, which are the flags of `yolo-deploy export`,
            and of `CheckpointOptions`.

    Returns:
        The sidecar's metadata. Its `parity` is None if there was no GPU to run the engine on.

    Raises:
        InputError: An argument is wrong, or a check fails.
        RuntimeFailure: A package is missing, or the builder fails.
    """
    if FileKind.of(_output(path)) is not FileKind.ENGINE:
        raise InputError(f"to_engine writes an .engine file, not {path}")
    checkpoint = _take_checkpoint_options(options)
    return export_file(onnx_path, Path(path), ExportOptions(**options), checkpoint)


def export_file(
    source: "StrPath | nn.Module | None",
    output: Path,
    options: ExportOptions | None = None,
    checkpoint: CheckpointOptions | None = None,
) -> Metadata:
    """Export a module, a file or the function in `options`, as `yolo-deploy export` does."""
    check_output(output)  # before the slow import of PyTorch
    from yolo_deploy.export.source import open_function, open_to_build
    from yolo_deploy.runner.load import path_or_module

    options = options or ExportOptions()
    if options.detect is None:
        opened = open_to_build(path_or_module(source), checkpoint or {}, options)
    elif source is None and options.expect is None:
        opened = open_function(options.detect, options.images, checkpoint or {}, output)
    else:
        raise InputError(
            f"{option('detect')} takes the place of a checkpoint and of {option('expect')}, so "
            "give it without them"
        )
    require("onnx_ir")
    from yolo_deploy.export.build import export

    return export(opened, output, options)


def optimize(
    source: "StrPath | nn.Module",
    path: StrPath,
    /,
    *,
    on_step: Callable[[str, float], None] = lambda step, done: None,
    timer: "Timer | None" = None,
    **options: Any,
) -> "Optimization":
    """Build, check and time variants of a model here, and write the fastest that holds.

    A lead within the timing noise does not count, so a tie goes to the more exact variant.

    Args:
        source: A module, a checkpoint, or an FP32 `.onnx` file, which needs no PyTorch.
        path: The `.onnx` or `.engine` file to write.
        on_step: Called with what is being done, and the share of the run that is over.
        timer: Replaces the built-in timing. `timer(runners, images, batch)` returns a list for
            each Runner, with its milliseconds in each round.
        options: The flags of `yolo-deploy optimize`, such as `batch`, `threads`, `device`,
            `images`, `data`, `split` and `max_loss`. They are the fields of `OptimizeOptions`
            and of `CheckpointOptions`.

    Returns:
        The written file's `metadata`, and the `candidates` with what was measured of each.

    Raises:
        InputError: An argument is wrong, or no candidate holds. Nothing is written.
        RuntimeFailure: A package is missing, or an engine is asked for and there is no GPU.
    """
    checkpoint = _take_checkpoint_options(options)
    settings = OptimizeOptions(**options)
    check_output(_output(path))
    require("onnx_ir")
    require("onnxruntime")  # it measures layers, whichever runtime wins
    from yolo_deploy.export.tuning import tune
    from yolo_deploy.runner.load import path_or_module

    return tune(path_or_module(source), Path(path), settings, checkpoint, on_step, timer)


def _take_checkpoint_options(options: dict[str, Any]) -> CheckpointOptions:
    """Remove the keywords that describe the source from `options`, and return them."""
    taken = {name: options.pop(name, None) for name in CheckpointOptions.__annotations__}
    return cast(CheckpointOptions, taken)


def _output(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the output must be a path, not {type(path).__name__}")
    return Path(path)
