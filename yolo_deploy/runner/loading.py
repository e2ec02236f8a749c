"""`load`: choosing the runtime, the device and the precision for a model, and opening it."""

import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from yolo_deploy.backends.base import Settings
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath, require_file
from yolo_deploy.images.files import check_max_pixels
from yolo_deploy.runner.choosing import Request, advising, choose
from yolo_deploy.runner.fingerprint import matches
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH, Metadata
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.spec import Size, Spec

if TYPE_CHECKING:
    from yolo_deploy.networks.checkpoint import Checkpoint

DEFAULT_CONCURRENCY = 2


def load(
    path: StrPath,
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
    """Open an `.onnx` file, an `.engine` or a checkpoint, and run it once.

    Left out, `runtime`, `device` and `precision` are those that `yolo-deploy optimize` recorded in
    the file, where this machine has them. Otherwise the model runs at its own precision, and on
    the GPU if there is one and a runtime for it is installed. A runtime in which the file passed
    its parity check comes before any other.

    Args:
        path: The model.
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
    path = Path(path)
    if unknown := set(options) - set(CheckpointOptions.__annotations__):
        raise TypeError(f"load() got unexpected keyword arguments: {', '.join(sorted(unknown))}")
    request = Request(runtime, device, precision, threads, concurrency)
    check_max_pixels(max_pixels)

    if FileKind.of(path) is FileKind.CHECKPOINT:
        request.check_suits(path, FileKind.CHECKPOINT)  # before the slow part
        checkpoint = read_checkpoint(path, options)
        return run_checkpoint(
            checkpoint, device, precision, threads, concurrency, source_size, max_batch, max_pixels
        )

    _refuse_options(path, {"source_size": source_size, "max_batch": max_batch, **options})
    metadata = read_metadata(path)
    runner = run_artifact(
        path, metadata, runtime, device, precision, threads, concurrency, max_pixels
    )
    try:
        _check_if_unverified(runner, path)
    except BaseException:
        runner.close()
        raise
    return runner


def is_reference(path: Path, among: Sequence[Path]) -> bool:
    """Whether this is a checkpoint beside artifacts. If so it stays in plain FP32 PyTorch."""
    kinds = set(map(FileKind.of, among))
    return FileKind.of(path) is FileKind.CHECKPOINT and kinds != {FileKind.CHECKPOINT}


def load_among(
    path: Path,
    among: Sequence[Path],
    options: CheckpointOptions,
    runtime: str | None = None,
    precision: str | None = None,
    **settings: Any,
) -> Runner:
    """`load` one of several models that are compared under one set of arguments."""
    if is_reference(path, among):
        runtime = precision = None
    own = options_for(path, among, options)
    return load(path, runtime=runtime, precision=precision, **settings, **own)


def options_for(path: Path, among: Sequence[Path], options: CheckpointOptions) -> CheckpointOptions:
    """The options describe the checkpoints among some models. With none, they are an error."""
    if FileKind.CHECKPOINT not in map(FileKind.of, among):
        _refuse_options(path, options)
    return options if FileKind.of(path) is FileKind.CHECKPOINT else {}


def verify_advice(artifact: Path, against: str | None = None) -> str:
    """A sentence with the command that runs the parity check on this file, and records it."""
    command = _verify_command(artifact, against)
    if FileKind.of(artifact) is FileKind.ENGINE:
        return f"On the target GPU, run: {command}"
    return f"On the target machine, run: {command} --record"


def _verify_command(artifact: Path, against: str | None = None) -> str:
    source = against or "CHECKPOINT_OR_ONNX"
    return shlex.join(["yolo-deploy", "verify", artifact.name, "--against", source])


def read_checkpoint(
    path: Path, options: CheckpointOptions, default: Spec | None = None
) -> "Checkpoint":
    """Open a checkpoint. PyTorch is imported here, so running an artifact never imports it."""
    require_file(path)
    require("torch")
    from yolo_deploy.networks.checkpoint import open_checkpoint

    return open_checkpoint(path, options, default)


def run_artifact(
    path: Path,
    metadata: Metadata,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    concurrency: int = 1,
    max_pixels: int | None = None,
) -> Runner:
    """`load` for an artifact whose metadata is given, and need not be in the file yet."""
    request = Request(runtime, device, precision, threads, concurrency)
    return _run(path, path, FileKind.of(path), metadata, request, max_pixels)


def run_checkpoint(
    checkpoint: "Checkpoint",
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    concurrency: int = 1,
    source_size: tuple[int, int] | None = None,
    max_batch: int | None = None,
    max_pixels: int | None = None,
) -> Runner:
    """`load` for a checkpoint that is already open."""
    metadata = Metadata(
        spec=checkpoint.spec,
        source_size=Size(*source_size) if source_size else None,
        max_batch=DEFAULT_MAX_BATCH if max_batch is None else max_batch,
    )
    request = Request(None, device, precision, threads, concurrency)
    return _run(
        checkpoint.network, checkpoint.name, FileKind.CHECKPOINT, metadata, request, max_pixels
    )


def _check_if_unverified(runner: Runner, path: Path) -> None:
    """Hold a runtime that the artifact has not passed in to its fingerprint, or else warn."""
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


def _run(
    model: object,
    name: StrPath,
    kind: FileKind,
    metadata: Metadata,
    request: Request,
    max_pixels: int | None,
) -> Runner:
    row, device, precision = choose(name, kind, metadata, request)
    settings = Settings(device, precision, request.threads, request.concurrency)
    with advising(name, row, request):
        return Runner(row.backend()(model, metadata, settings), max_pixels)


def _refuse_options(path: Path, options: Mapping[str, object]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{path} carries its own spec, so it takes no {', '.join(given)}")
