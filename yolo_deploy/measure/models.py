"""Loading several models that are compared under one set of arguments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo_deploy.runner.load import load, refuse_options
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.options import CheckpointOptions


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
