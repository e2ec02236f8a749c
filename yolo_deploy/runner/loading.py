"""Loading several models that are compared under one set of arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo_deploy.backends.base import RunOptions
from yolo_deploy.runner.load import load as load  # SHIM
from yolo_deploy.runner.load import open_model, refuse_options
from yolo_deploy.runner.load import read_checkpoint as read_checkpoint  # SHIM
from yolo_deploy.runner.load import verify_advice as verify_advice  # SHIM
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH, Metadata
from yolo_deploy.spec.options import CheckpointOptions

if TYPE_CHECKING:
    from yolo_deploy.networks.checkpoint import Checkpoint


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
    """The checkpoint options for one of several models: all for a checkpoint, and else none.

    Raises `InputError` if options are given and none of the models is a checkpoint.
    """
    if FileKind.CHECKPOINT not in map(FileKind.of, among):
        refuse_options(path, options)
    return options if FileKind.of(path) is FileKind.CHECKPOINT else {}


def run_artifact(  # SHIM-BY-HAND
    path: Path,
    metadata: Metadata,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
) -> Runner:
    options = RunOptions(runtime=runtime, device=device, precision=precision, threads=threads)
    return open_model(path, metadata, options)


def run_checkpoint(  # SHIM-BY-HAND
    checkpoint: "Checkpoint",
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    concurrency: int = 1,
    max_batch: int = DEFAULT_MAX_BATCH,
) -> Runner:
    options = RunOptions(device, precision, threads, concurrency)
    return open_model(checkpoint, Metadata(spec=checkpoint.spec, max_batch=max_batch), options)
