"""Timing several models side by side, each in every way that was asked for."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from yolo_deploy.backends.table import runs
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.images.read import size_of
from yolo_deploy.measure.footprint import Footprint, footprint
from yolo_deploy.measure.latency import Case, frames_to_time, measure
from yolo_deploy.measure.models import is_reference, options_for
from yolo_deploy.runner.load import load
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

EAGER = ("torch", "fp32")  # what the speed-up is counted from

Loader = Callable[[], Runner]


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    """What to time. `device`, `precision` and `threads` are as in `load`."""

    models: Sequence[Path]
    options: CheckpointOptions  # for the checkpoints among the models
    runtimes: Sequence[str] = ()  # each is used for the models that it runs
    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    batches: Sequence[int] = (1,)
    callers: Sequence[int] = (1,)
    files: Sequence[Path] = ()  # photos, in place of generated images


class Measurement(Struct, frozen=True, kw_only=True):
    """One way to run a model, at one batch size and number of callers."""

    model: str
    runtime: str
    device: str
    precision: str
    batch: int
    callers: int
    image_size: Size
    samples: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    device_ms: float | None  # on a GPU: its own median time for a call
    host_ms: float | None  # on a GPU, for one caller: the rest of p50
    images_per_second: float
    speedup: float | None  # over eager PyTorch, if that was timed
    stage_shares: dict[str, float]
    load_seconds: float
    peak_memory_mb: float | None


def bench(plan: BenchPlan, seconds: float, on_round: Callable[[float], None]) -> list[Measurement]:
    """Time every combination for at least `seconds` in all. `on_round` gets the share done."""
    entries = []
    with ExitStack() as runners:
        for path in plan.models:
            for loader, runner in _ways_to_run(path, plan):
                runners.enter_context(runner)
                way = f"{runner.runtime} {runner.device} {runner.precision}"
                log.info("Loaded %s: %s", path.name, way)
                cost = footprint(loader, max(plan.batches))
                images = frames_to_time(plan.files, runner.metadata)
                for batch, callers in itertools.product(plan.batches, plan.callers):
                    entries.append((path, cost, Case(runner, images, batch, callers)))
        cases = [case for _, _, case in entries]
        measure(cases, seconds, on_round)
    return [_measurement(path, cost, case, cases) for path, cost, case in entries]


def _ways_to_run(path: Path, plan: BenchPlan) -> Iterator[tuple[Loader, Runner]]:
    # A runtime that runs none of the models is tried too, for the sake of its error.
    unused = [name for name in plan.runtimes if not any(runs(name, each) for each in plan.models)]
    runtimes = [name for name in plan.runtimes if runs(name, path) or name in unused]
    for runtime in runtimes or (None,):
        if FileKind.of(path) is FileKind.CHECKPOINT:
            yield from _ways_to_run_checkpoint(path, plan, runtime)
        else:
            yield _open(path, plan, runtime=runtime, precision=plan.precision)


def _ways_to_run_checkpoint(
    path: Path, plan: BenchPlan, runtime: str | None
) -> Iterator[tuple[Loader, Runner]]:
    """Eager FP32, and then the precision that was asked for or, on a GPU, the tuned FP16 path."""
    runtime, asked = (None, None) if is_reference(path, plan.models) else (runtime, plan.precision)
    loader, eager = _open(path, plan, runtime=runtime, max_batch=max(plan.batches))
    yield loader, eager
    precision = asked or (eager.precision if eager.device == "cpu" else "fp16")
    if precision != eager.precision:
        try:
            yield _open(path, plan, precision=precision, max_batch=max(plan.batches))
        except RuntimeFailure as error:
            if asked:
                raise
            log.warning("The tuned FP16 path is left out: %s", error)


def _open(path: Path, plan: BenchPlan, **arguments: Any) -> tuple[Loader, Runner]:
    """A Runner, and a function with which another process can open its like."""
    arguments |= {"device": plan.device, "threads": plan.threads, "concurrency": max(plan.callers)}
    arguments |= options_for(path, plan.models, plan.options)
    loader = functools.partial(load, path, **arguments)
    return loader, loader()


def _measurement(path: Path, cost: Footprint, case: Case, cases: Sequence[Case]) -> Measurement:
    runner, median = case.runner, case.percentile_ms(50)
    eager = [
        other.percentile_ms(50)
        for other in cases
        if (other.runner.runtime, other.runner.precision) == EAGER
        and (other.batch, other.callers) == (case.batch, case.callers)
    ]
    return Measurement(
        model=str(path),
        runtime=runner.runtime,
        device=runner.device,
        precision=runner.precision,
        batch=case.batch,
        callers=case.callers,
        image_size=size_of(case.images[0]),
        samples=len(case.latencies),
        p50_ms=median,
        p90_ms=case.percentile_ms(90),
        p99_ms=case.percentile_ms(99),
        device_ms=case.device_ms,
        host_ms=case.host_ms,
        images_per_second=case.images_per_second,
        speedup=eager[0] / median if eager else None,
        stage_shares=case.stage_shares,
        **cost._asdict(),
    )
