"""`load`: choosing the runtime, the device and the precision for a model, and opening it."""

import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

from yolo_deploy.backends import driver
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.table import RUNTIMES, TABLE, Row, rows_for, what_each_runs
from yolo_deploy.errors import InputError, RuntimeFailure, UsageError, option
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath, require_file
from yolo_deploy.images.read import check_max_pixels
from yolo_deploy.runner.fingerprint import matches
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.artifacts import bare_file_error, is_bare, read_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH, Metadata
from yolo_deploy.spec.options import (
    CheckpointOptions,
    check_keywords,
    check_types,
    refuse_building_options,
)
from yolo_deploy.spec.spec import Size, Spec

if TYPE_CHECKING:
    from torch import nn

    from yolo_deploy.networks.checkpoint import Checkpoint

log = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 2


def load(
    path: "StrPath | nn.Module",
    *,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    max_pixels: int | None = None,
    source_size: tuple[int, int] | None = None,
    max_batch: int | None = None,
    **options: Unpack[CheckpointOptions],
) -> Runner:
    """Open an `.onnx` file, an `.engine`, a checkpoint or a module, and run it once.

    Left out, `runtime`, `device` and `precision` are those that `yolo-deploy optimize` recorded in
    the file, where this machine has them. Otherwise the model runs at its own precision, and on
    the GPU if there is one and a runtime for it is installed. A runtime in which the file passed
    its parity check comes before any other.

    Args:
        path: The model. A module or a `.pt2` file counts as a checkpoint. A module is copied.
        runtime: One of those that `yolo-deploy doctor` lists.
        device: `cpu`, `cuda` or `cuda:N`.
        precision: `bf16` in OpenVINO, `fp16` for a checkpoint on a GPU, or the model's own.
        threads: For inference and resizing on the CPU. By default, all that the process may use.
        concurrency: How many batches may run at once.
        max_pixels: An image with more pixels than this is refused before it is decoded. Pillow's
            own limit, 179 million unless the application changes it, applies to files as well.
        source_size: For a checkpoint: the (width, height) of frames to resize in the graph.
        max_batch: For a checkpoint: the most images that run as one batch.
        options: For a checkpoint: how to build the network, and what its numbers mean.

    Raises:
        InputError: The file is missing or damaged, or the arguments do not suit it.
        RuntimeFailure: The runtime or the device is missing or fails. A GPU that fails is never
            replaced by the CPU. Also raised if the runtime gives wrong results for this file.
    """
    model = path_or_module(path)
    check_keywords("load", options)
    run_options = RunOptions(
        runtime=runtime,
        device=device,
        precision=precision,
        threads=threads,
        concurrency=concurrency,
    )
    check_max_pixels(max_pixels)
    kind = FileKind.of(model) if isinstance(model, Path) else FileKind.CHECKPOINT
    _check_possible(model if isinstance(model, Path) else "a module", kind, run_options)

    if not isinstance(model, Path) or kind is FileKind.CHECKPOINT:
        checkpoint = read_checkpoint(model, options)
        usual_batch = 1 if checkpoint.batch_fault else DEFAULT_MAX_BATCH
        metadata = Metadata(
            spec=checkpoint.spec,
            source_size=Size(*source_size) if source_size else None,
            max_batch=usual_batch if max_batch is None else max_batch,
        )
        if checkpoint.batch_fault and metadata.max_batch > 1:
            raise one_image_error(checkpoint.batch_fault)
        return open_model(checkpoint, metadata, run_options, max_pixels)

    refuse_options(model, {"source_size": source_size, "max_batch": max_batch, **options})
    runner = open_model(model, read_metadata(model), run_options, max_pixels)
    try:
        _check_if_unverified(runner, model)
    except BaseException:
        runner.close()
        raise
    return runner


def open_model(
    model: "Path | Checkpoint",
    metadata: Metadata,
    options: RunOptions,
    max_pixels: int | None = None,
) -> Runner:
    """Open an artifact or a checkpoint in a Runner, without checking its fingerprint.

    An artifact's `metadata` need not be in its file yet, so an export can check what it has built.
    """
    name: StrPath
    if isinstance(model, Path):
        name, kind = model, FileKind.of(model)
    else:
        name, kind = model.name, FileKind.CHECKPOINT
    row, resolved = resolve(name, kind, metadata, options)
    log.debug(
        "Opening %s in %s on %s in %s, with %s threads and %d slots%s",
        *(name, resolved.runtime, resolved.device, resolved.precision),
        *(resolved.threads or "its default", resolved.concurrency),
        f"; it was tuned for {metadata.tuning.runtime}" if metadata.tuning else "",
    )
    with _advising_on_gpu_failure(name, row, options):
        path_or_network = model if isinstance(model, Path) else model.network
        return Runner(row.backend()(path_or_network, metadata, resolved), max_pixels)


def resolve(
    name: StrPath, kind: FileKind, metadata: Metadata, options: RunOptions
) -> tuple[Row, RunOptions]:
    """Choose the most preferred row of the backend table that suits the options and works here.

    Returns:
        The row, and the options with their runtime, device and precision filled in.

    Raises:
        InputError: No runtime offers what the options ask for.
        RuntimeFailure: Every runtime that would suit is missing, or failed its parity check.
    """
    _check_possible(name, kind, options)
    reasons, installed = [], False
    for row in rows_for(kind, metadata):
        if not _suits(row, options):
            continue
        reason = row.missing()
        if row.where in metadata.failed_in:
            reason = "its parity check failed there, so the boxes would be wrong"
        if not reason:
            installed = True
            with _advising_on_gpu_failure(name, row, options):
                offered = row.precisions(metadata.precision)
            if options.precision in (None, *offered):
                return row, _filled_in(options, row, metadata)
            reason = f"here it runs this model in {' or '.join(offered)}, not {options.precision}"
        log.debug("Not running %s in %s: %s", name, row.where, reason)
        reasons.append(f"  {row.where}: {reason}")
    message = "\n".join([f"no runtime here can run {name}:", *reasons])
    if installed:
        raise InputError(
            f"{message}\nOther precisions come from `yolo-deploy export --precision`. "
            "bf16 needs a CPU with AVX-512 BF16 or AMX, and openvino."
        )
    raise RuntimeFailure(message)


def path_or_module(model: object) -> "Path | nn.Module":
    """A caller's model. Raises `InputError` if it is neither."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if not (torch and isinstance(model, torch.nn.Module)):
        raise InputError(
            f"the model must be a path or a torch.nn.Module, not {type(model).__name__}"
        )
    return cast("nn.Module", model)


def read_checkpoint(
    model: "Path | nn.Module", options: CheckpointOptions, default: Spec | None = None
) -> "Checkpoint":
    """Open a checkpoint or a module. PyTorch is imported here, so an artifact never imports it."""
    require_checkpoint(model, options)
    from yolo_deploy.networks.checkpoint import from_module, open_checkpoint

    if isinstance(model, Path):
        return open_checkpoint(model, options, default)
    return from_module(model, options)


def require_checkpoint(model: "Path | nn.Module", options: CheckpointOptions) -> None:
    """Make the quick checks of a checkpoint or a module and its options, and import PyTorch."""
    check_types(options)
    if isinstance(model, Path):
        require_file(model)
    else:
        refuse_building_options("a module", options, allowed="output_layer")
    require("torch")


def refuse_options(path: Path, options: Mapping[str, object]) -> None:
    """Raise `InputError` if an artifact is given any option that describes a checkpoint."""
    if given := [option(name) for name, value in options.items() if value is not None]:
        if is_bare(path):
            raise bare_file_error(path)
        raise InputError(f"{path} carries its own spec, so it takes no {', '.join(given)}")


def one_image_error(batch_fault: str) -> InputError:
    """The error for a larger `max_batch` than 1, with a network that has this fault."""
    return InputError(
        f"{batch_fault}. Give {option('max_batch', 1)}, or make `forward` keep the images of a "
        "batch apart, on its first axis. If the cause lies after a module's last layer, "
        f"{option('output_layer')} leaves it out."
    )


def verify_advice(artifact: Path, against: Sequence[str] = ()) -> str:
    """A sentence with the command that runs the parity check on this file, and records it."""
    command = _verify_command(artifact, against)
    if FileKind.of(artifact) is FileKind.ENGINE:
        return f"On the target GPU, run: {command}"
    return f"On the target machine, run: {command} --record"


def _verify_command(artifact: Path, against: Sequence[str] = ()) -> str:
    source = against or ["--against", "CHECKPOINT_OR_ONNX"]
    return shlex.join(["yolo-deploy", "verify", artifact.name, *source])


def _check_possible(name: StrPath, kind: FileKind, options: RunOptions) -> None:
    """Raise `InputError` if no machine could run this kind of file with these options."""
    if options.runtime not in (None, *RUNTIMES):
        raise UsageError(f"runtime must be one of {', '.join(RUNTIMES)}, not {options.runtime!r}")
    if not any(row.kind is kind and _suits(row, options) for row in TABLE):
        runtime = f" in {options.runtime}" if options.runtime else ""
        device = f" on {options.device}" if options.device else ""
        raise InputError(
            f"cannot run {name}{runtime}{device}: {what_each_runs()}. "
            "`yolo-deploy export` makes these files."
        )


def _suits(row: Row, options: RunOptions) -> bool:
    """Whether the row has the runtime and the device that the options ask for."""
    device = options.device or row.device
    return options.runtime in (None, row.runtime) and device.startswith(row.device)


def _filled_in(options: RunOptions, row: Row, metadata: Metadata) -> RunOptions:
    """What the options leave open follows the file's tuning, where this machine allows that."""
    device: str = row.device
    precision: str = metadata.precision
    tuning = metadata.tuning
    if tuning and tuning.runtime == row.runtime and tuning.device.startswith(row.device):
        index = RunOptions(device=tuning.device).gpu
        if not index or index < len(driver.gpus()):
            device = tuning.device
        if tuning.precision in row.precisions(metadata.precision):
            precision = tuning.precision
    return replace(
        options,
        runtime=row.runtime,
        device=options.device or device,
        precision=options.precision or precision,
    )


@contextmanager
def _advising_on_gpu_failure(name: StrPath, row: Row, options: RunOptions) -> Iterator[None]:
    """Add advice to the message of a GPU's failure. Only the caller may move to the CPU."""
    try:
        yield
    except RuntimeFailure as error:
        if row.device == "cpu":
            raise
        advice = "See `yolo-deploy doctor`"
        if not options.device and row.kind is not FileKind.ENGINE:
            advice += f", or choose the CPU with {option('device', 'cpu')}"
        message = f"{row.runtime} cannot run {name} on the GPU: {error}\n{advice}."
        raise type(error)(message) from error


def _check_if_unverified(runner: Runner, path: Path) -> None:
    """Check the fingerprint, if the artifact has not passed its parity check in this runtime.

    An artifact that has no fingerprint, or has passed nowhere, gets a warning.
    """
    parity, fingerprint = runner.metadata.parity, runner.metadata.fingerprint
    where = f"{runner.runtime} on {runner.device.partition(':')[0]}"
    if parity and where in parity.passed_in:
        return
    if fingerprint and not matches(runner, fingerprint):
        way_out = f"It passed in {' and '.join(parity.passed_in)}: use that. " if parity else ""
        raise RuntimeFailure(
            f"{where} gives wrong results for {path}: on a test image, its network differs from "
            f"the exported one. {way_out}To see by how much: {_verify_command(path)}"
        )
    if not (parity and fingerprint):
        message = f"{path} has never been verified in {where}. {verify_advice(path)}"
        warnings.warn(message, stacklevel=3)
