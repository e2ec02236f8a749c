"""Turning a network into a checked artifact: an ONNX file, or an engine built from one."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec import structs

from yolo_deploy.backends.tensor_rt import ForeignEngineError
from yolo_deploy.backends.trt_library import Library
from yolo_deploy.export.check import Checker, combined
from yolo_deploy.export.engine import build_engine, first_gpu
from yolo_deploy.export.lowering import Attempt
from yolo_deploy.files import scratch_folder
from yolo_deploy.graph.detector import detector
from yolo_deploy.passes.onnx_file import save
from yolo_deploy.runner.loading import run_artifact
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.verify.parity import ParityError

log = logging.getLogger(__name__)


Result = TypeVar("Result")


class EngineSettings(NamedTuple):
    """The arguments of `build_engine` that a user can choose."""

    trt: Library
    level: int | None = None
    throughput: bool = False
    architecture: str | None = None


def first_that_passes(
    attempts: Iterable[Attempt],
    write: Callable[[Attempt], Result],
    everywhere: Callable[[Result], bool],
) -> Result:
    """Write each attempt over the last, until one passes in every runtime.

    If none does, the first that passes in the default runtime stays written. If there is none of
    those either, this raises the last `ParityError`.
    """
    partly: tuple[Attempt, Result] | None = None
    for attempt in attempts:
        try:
            result = write(attempt)
        except ParityError as error:
            failure = error.with_traceback(None)  # which would keep the network in memory
            continue
        if everywhere(result):
            return result
        partly = partly or (attempt, result)
    if not partly:
        raise failure
    return partly[1] if partly[0] is attempt else write(partly[0])


def write_graph(
    attempt: Attempt, path: Path, metadata: Metadata, *, for_cpu: bool = False
) -> Metadata:
    """Save the whole detector, unchecked, and return the metadata that describes it."""
    save(detector(attempt.network, metadata, for_cpu=for_cpu), path)
    return structs.replace(
        metadata, float_layers=attempt.float_layers, calibration=attempt.calibration
    )


def write_onnx(attempt: Attempt, path: Path, metadata: Metadata, checker: Checker) -> Metadata:
    """Save the detector, and check it in every runtime."""
    return combined(checker.by_runtime(path, write_graph(attempt, path, metadata), attempt.images))


def write_engine(
    attempt: Attempt,
    path: Path,
    metadata: Metadata,
    checker: Checker,
    settings: EngineSettings,
) -> Metadata:
    """Check the graph on the CPU, build it, and check the engine if there is a GPU."""
    with scratch_folder() as work:
        metadata = write_graph(attempt, graph := work / "model.onnx", metadata)
        with run_artifact(graph, metadata, device="cpu") as runner:
            on_cpu = checker.in_runner(runner, graph, attempt.images, [min(2, metadata.max_batch)])
        engine = build_engine(graph=graph, plan=path, metadata=metadata, **settings._asdict())
    metadata = structs.replace(on_cpu, engine=engine, parity=None)
    reason = "there is no usable GPU here"
    try:
        if first_gpu():
            return combined(checker.by_runtime(path, metadata, attempt.images))
    except ForeignEngineError as error:
        if not settings.trt.rtx:  # only tensorrt-rtx builds for GPUs other than this one
            raise
        reason = str(error).partition("\n")[0]
    log.warning("The engine was compiled but not run: %s.", reason)
    return metadata
