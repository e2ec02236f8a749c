"""`yolo_deploy.export.optimize`"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

from yolo_deploy.backends import driver
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.export.plan import GraphOptions, check_output
from yolo_deploy.export.source import open_source
from yolo_deploy.export.tuning.candidates import Optimization
from yolo_deploy.export.tuning.goal import DEFAULT_MAX_LOSS, Goal
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.options import CheckpointOptions


class OptimizeOptions(GraphOptions, CheckpointOptions, total=False):
    """The flags that describe the graph and, if it comes from one, the checkpoint."""


def optimize(
    source: StrPath,
    path: StrPath,
    /,
    *,
    batch: int = 1,
    threads: int | None = None,
    device: str | None = None,
    data: StrPath | None = None,
    split: str | None = None,
    max_loss: float = DEFAULT_MAX_LOSS,
    on_step: Callable[[str, float], None] = lambda step, done: None,
    **options: Unpack[OptimizeOptions],
) -> Optimization:
    """Build, check and time variants of a model here, and write the fastest that holds.

    A lead within the timing noise does not count, so a tie goes to the more exact variant.

    Args:
        source: A checkpoint, or an FP32 `.onnx` file, which needs no PyTorch.
        path: The `.onnx` or `.engine` file to write.
        batch: The batch size to time.
        threads: The CPU threads to time with.
        device: `cpu` or `cuda`, to try only that.
        data: Labelled images, as `eval` takes them. They add the lower precisions and an mAP.
        split: The part of `data` to score.
        max_loss: The most 11-point mAP that a candidate may lose.
        on_step: Called with what is being done, and the share of the run that is over.
        options: The other flags of `yolo-deploy optimize`. `images` adds the lower precisions.

    Returns:
        The written file's `metadata`, and the `candidates` with what was measured of each.

    Raises:
        InputError: An argument is wrong, or no candidate holds. Nothing is written.
        RuntimeFailure: A package is missing, or an engine is asked for and there is no GPU.
    """
    goal, output = Goal(batch, threads, device, data, split, max_loss), check_output(Path(path))
    if unknown := set(options) - set(OptimizeOptions.__annotations__):
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown))}")
    if FileKind.of(output) is FileKind.ENGINE:
        try:
            driver.require_gpu()
        except RuntimeFailure as error:
            raise RuntimeFailure(
                f"optimize times engines, so it needs a GPU: {error}\n"
                "Choose -o OUT.onnx for this CPU, or build an engine with `yolo-deploy export`."
            ) from error
    require("onnx_ir")
    require("onnxruntime")  # it measures layers, whichever runtime wins
    from yolo_deploy.export.tuning.search import search

    rest: Any = dict(options)
    described: Any = {name: rest.pop(name, None) for name in CheckpointOptions.__annotations__}
    return search(open_source(Path(source), described), output, rest, goal, on_step)
