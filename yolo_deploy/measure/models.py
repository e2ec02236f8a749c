"""Several models that are measured under one set of arguments, each with a name of its own."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from yolo_deploy.backends.table import runs
from yolo_deploy.errors import UsageError, told_apart
from yolo_deploy.runner.load import load, path_or_module, refuse_options
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.options import CheckpointOptions

if TYPE_CHECKING:
    from torch import nn

ModelSource: TypeAlias = "str | os.PathLike[str] | nn.Module"  # what `load` takes


@dataclass(frozen=True)
class Model:
    """A model, and the arguments that `load` gets for it."""

    source: "Path | nn.Module"
    name: str
    arguments: Mapping[str, Any]

    def open(self) -> Runner:
        """Load the model."""
        return load(self.source, **self.arguments)

    def given(self, **arguments: object) -> "Model":
        """The same model with more arguments for `load`."""
        return replace(self, arguments={**self.arguments, **arguments})

    @property
    def path(self) -> Path | None:
        """The model's file. A module has none."""
        return self.source if isinstance(self.source, Path) else None

    @property
    def is_checkpoint(self) -> bool:
        """Whether the model runs in PyTorch. A module does too."""
        return _kind(self.source) is FileKind.CHECKPOINT

    @property
    def is_stored(self) -> bool:
        """Whether files alone describe the model, so that another process can load it."""
        return bool(self.path) and not any(map(callable, self.arguments.values()))

    @property
    def file_mb(self) -> float | None:
        """The size of the model's file, with that of any weights that lie beside an ONNX file."""
        if not self.path:
            return None
        files = [self.path, self.path.with_name(f"{self.path.name}.data")]
        return sum(file.stat().st_size for file in files if file.is_file()) / 1e6


def models_of(
    given: Sequence[ModelSource],
    checkpoint: CheckpointOptions,
    runtime: str | Sequence[str] | None = None,
    precision: str | None = None,
    **settings: object,
) -> list[Model]:
    """Each model in each of the runtimes that run it, or else in its default runtime.

    The checkpoint options go to the checkpoints. Beside artifacts, a checkpoint is the reference,
    and stays in plain FP32 PyTorch.
    """
    if not (sources := [path_or_module(each) for each in given]):
        raise UsageError("give at least one model")
    kinds = [_kind(source) for source in sources]
    if FileKind.CHECKPOINT not in kinds and isinstance(sources[0], Path):
        refuse_options(sources[0], checkpoint)
    runtimes = [runtime] if isinstance(runtime, str) else list(runtime or [])
    # A runtime that runs none of the models is tried too, for the sake of its error.
    unused = [name for name in runtimes if not any(runs(name, kind) for kind in kinds)]

    models = []
    for source, kind, name in zip(sources, kinds, distinct_names(sources), strict=True):
        model = Model(source, name, settings | (checkpoint if kind is FileKind.CHECKPOINT else {}))
        if kind is FileKind.CHECKPOINT and len(set(kinds)) > 1:
            models.append(model)
            continue
        own: Sequence[str | None] = [x for x in runtimes if runs(x, kind) or x in unused]
        models += [model.given(runtime=each, precision=precision) for each in own or [None]]
    return models


def distinct_names(sources: Sequence["Path | nn.Module"]) -> list[str]:
    """Each file's name, behind as many of its folders as tell it from the other files.

    A module has the name of its class. A name that would come twice gets a number.
    """
    paths = [
        Path(os.path.abspath(each)).parts if isinstance(each, Path) else (type(each).__name__,)
        for each in sources
    ]
    ends = Counter(path[start:] for path in set(paths) for start in range(len(path)))
    names = []
    for path in paths:
        shortest_first = (path[start:] for start in reversed(range(len(path))))
        names.append(Path(*next((x for x in shortest_first if ends[x] == 1), path)).as_posix())
    return told_apart(names)


def _kind(source: "Path | nn.Module") -> FileKind:
    return FileKind.of(source) if isinstance(source, Path) else FileKind.CHECKPOINT
