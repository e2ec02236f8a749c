"""Timing several models side by side, each in every way that was asked for."""

import itertools
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

import msgspec
from msgspec import Struct

from yolo_deploy.errors import RuntimeFailure, UsageError, counted, option
from yolo_deploy.images.find import Images, listed_images, spread
from yolo_deploy.images.read import ImageLike, size_of
from yolo_deploy.intervals import median_of, ratio_of
from yolo_deploy.measure.footprint import footprint
from yolo_deploy.measure.latency import IMAGES, Case, Conditions, frames_to_time, measure
from yolo_deploy.measure.machine import Machine
from yolo_deploy.measure.models import Model, ModelSource, models_of
from yolo_deploy.measure.profile import Profile, profile
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH, check_count
from yolo_deploy.spec.options import CheckpointOptions, ImageSize, check_keywords, parse_size
from yolo_deploy.spec.spec import Size
from yolo_deploy.timing import OnStep

log = logging.getLogger(__name__)

SECONDS = 5.0
PATIENCE = 6  # by default, the timing may take this many times its least
LARGEST_FRAME = 50_000_000  # pixels


class Measurement(Struct, frozen=True, kw_only=True):
    """One way to run a model, at one batch size and number of callers. Intervals are at 95%."""

    model: str  # the path as it was given
    name: str  # tells the model from the others
    runtime: str
    device: str
    precision: str
    batch: int
    callers: int
    image_size: Size  # of the first frame
    samples: int
    p50_ms: float
    p50_ms_interval: tuple[float, float]
    p90_ms: float | None  # None with fewer than 50 samples
    p99_ms: float | None  # None with fewer than 500
    device_ms: float | None  # on a GPU: its own median time for a call
    host_ms: float | None  # on a GPU, for one caller: the rest of p50
    images_per_second: float
    speedup: float  # over the baseline, at the same batch size and number of callers
    speedup_interval: tuple[float, float] | None  # None for the baseline itself
    load_seconds: float | None  # None for a module, which no fresh process can load
    peak_memory_mb: float | None
    loads_memory_mb: list[float]  # the peak of each fresh process
    file_mb: float | None
    profile: Profile | None  # if one was asked for, in a model's first row
    rounds_ms: list[float]  # the median of each round, which pairs with the other rows' rounds
    rounds_images_per_second: list[float]
    samples_ms: list[float]

    @property
    def title(self) -> str:
        """`model.onnx (openvino cpu fp32)`."""
        return f"{self.name} ({self.runtime} {self.device} {self.precision})"


class Benchmark(Struct, frozen=True, kw_only=True):
    """What `bench` returns."""

    results: list[Measurement]
    timed: str  # the frames that the calls were given, in words
    baseline: str  # the title of the model that the speed-ups count from
    conditions: Conditions
    machine: Machine

    def to_dict(self) -> dict[str, Any]:
        """The figures for JSON, without the time of every single call."""
        figures: dict[str, Any] = msgspec.to_builtins(self) | self.machine.to_dict()
        del figures["machine"]
        for result in figures["results"]:
            del result["samples_ms"]
        return figures


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What to time, and for how long. The fields are `bench`'s arguments."""

    batches: Sequence[int]
    callers: Sequence[int] = (1,)
    photos: Sequence[ImageLike] = ()
    frame_size: Size | None = None
    seconds: float = SECONDS
    max_seconds: float | None = None
    profile: bool = False
    fresh_loads: int = 1  # how often each model is loaded in a new process

    def __post_init__(self) -> None:
        for name, counts in (("batch", self.batches), ("callers", self.callers)):
            for count in counts or [0]:
                check_count(name, count)
        if not 0 <= self.seconds < math.inf or not 0 <= self.limit < math.inf:
            raise UsageError(f"{option('seconds')} and {option('max_seconds')} must be 0 or more")
        if self.frame_size and math.prod(self.frame_size) > LARGEST_FRAME:
            raise UsageError(f"{option('frame_size')} can have {LARGEST_FRAME:,} pixels at most")

    @property
    def limit(self) -> float:
        """The seconds after which the timing stops, however wide its intervals are."""
        return PATIENCE * self.seconds if self.max_seconds is None else self.max_seconds


def bench(
    models: "ModelSource | list[ModelSource] | tuple[ModelSource, ...]",
    *,
    batch: int | Sequence[int] = 1,
    callers: int | Sequence[int] = 1,
    images: Images | None = None,
    frame_size: ImageSize | None = None,
    seconds: float = SECONDS,
    max_seconds: float | None = None,
    profile: bool = False,
    runtime: str | Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    on_step: OnStep = lambda step, done: None,
    **checkpoint: Unpack[CheckpointOptions],
) -> Benchmark:
    """Time models in turns, from arrays in host memory to `Detections`.

    If other processes load the CPU meanwhile, a warning is logged and `conditions.busy` is true.

    Args:
        models: One or a list of what `load` takes. The speed-up counts from the first checkpoint,
            in eager FP32 PyTorch, or else from the first model.
        batch, callers: The batch sizes, and the numbers of threads that call at once.
        images: Your photos: a file, a folder, a glob or a list. Up to 8 are timed.
        frame_size: In place of `images`, generate frames of this (width, height). By default they
            have the model's input size.
        seconds: The least time to measure for.
        max_seconds: Stop then, even if an interval is still wide. The default is 6 times `seconds`.
        profile: Also find the time of each stage, and the ten slowest layers.
        runtime: One or several. Each is used for the models that it runs.
        device, precision, threads: As in `load`.
        on_step: Called with what is being done, and the share of that step which is over.
        checkpoint: As in `load`, for the checkpoints among the models.

    Raises:
        InputError: An argument is wrong, or a model or an image cannot be read.
        RuntimeFailure: A runtime is missing or fails.
    """
    check_keywords("bench", checkpoint)
    if images is not None and frame_size is not None:
        raise UsageError(f"give {option('images')} or {option('frame_size')}, and not both")
    workload = Workload(
        batches=_each_once(batch),
        callers=_each_once(callers),
        photos=listed_images(images),
        frame_size=parse_size("frame_size", frame_size),
        seconds=seconds,
        max_seconds=max_seconds,
        profile=profile,
    )
    sources = models if isinstance(models, list | tuple) else [models]
    settings = {"device": device, "threads": threads, "concurrency": max(workload.callers)}
    with ExitStack() as stack:
        opened = [
            (way, stack.enter_context(runner))
            for model in models_of(sources, checkpoint, runtime, precision, **settings)
            for way, runner in _ways_to_run(for_batches(model, workload))
        ]
        baseline = next((runner for way, runner in opened if way.is_checkpoint), opened[0][1])
        return time_models(opened, baseline, workload, on_step)


def for_batches(model: Model, workload: Workload) -> Model:
    """The model, with room for the largest batch if it is a checkpoint."""
    largest = max(workload.batches)
    needs_room = model.is_checkpoint and largest > DEFAULT_MAX_BATCH
    return model.given(max_batch=largest) if needs_room else model


def _each_once(counts: int | Sequence[int]) -> list[int]:
    return list(dict.fromkeys(counts)) if isinstance(counts, Sequence) else [counts]


def _ways_to_run(model: Model) -> Iterator[tuple[Model, Runner]]:
    """A checkpoint runs in eager FP32, and then in the precision asked for or, on a GPU, FP16."""
    if not model.is_checkpoint:
        yield model, model.open()
        return
    eager, asked = model.given(precision=None), model.arguments.get("precision")
    yield eager, (runner := eager.open())
    precision = asked or (runner.precision if runner.device == "cpu" else "fp16")
    if precision != runner.precision:
        try:
            yield (lowered := model.given(precision=precision)), lowered.open()
        except RuntimeFailure as error:
            if asked:
                raise
            log.warning("The tuned FP16 path is left out: %s", error)


def time_models(
    opened: Sequence[tuple[Model, Runner]], baseline: Runner, workload: Workload, on_step: OnStep
) -> Benchmark:
    """Measure models that are loaded already. The speed-ups count from `baseline`."""
    photos, rows = spread(workload.photos, IMAGES), []
    for index, (model, runner) in enumerate(opened):
        on_step(f"Loading {model.name} in a fresh process", index / len(opened))
        frames = frames_to_time(photos, runner.metadata, workload.frame_size)
        runner.prepare(frames[0])  # a frame of a size that the model refuses fails here
        loads = range(workload.fresh_loads if model.is_stored else 0)
        costs = [footprint(model.open, max(workload.batches)) for _ in loads]
        for batch, callers in itertools.product(workload.batches, workload.callers):
            rows.append((model, costs, Case(runner, frames, batch, callers)))

    cases = [case for _, _, case in rows]
    conditions = measure(cases, workload.seconds, workload.limit, lambda x: on_step("Timing", x))
    if conditions.warning:
        log.warning("%s", conditions.warning)

    results: list[Measurement] = []
    baselines = {(x.batch, x.callers): x for x in cases if x.runner is baseline}
    for model, costs, case in rows:
        runner, other = case.runner, baselines[case.batch, case.callers]
        median = median_of(case.rounds)
        speedup = ratio_of(other.rounds, case.rounds, conditions.bias)
        peaks = [cost.peak_memory_mb for cost in costs if cost.peak_memory_mb]
        parts = None
        if workload.profile and other is next(iter(baselines.values())):
            on_step(f"Profiling {model.name}", len(results) / len(rows))
            parts = profile(runner, case.images, photos, case.batch)
        result = Measurement(
            model=str(model.path or model.name),
            name=model.name,
            runtime=runner.runtime,
            device=runner.device,
            precision=runner.precision,
            batch=case.batch,
            callers=case.callers,
            image_size=size_of(case.images[0]),
            samples=len(case.latencies),
            p50_ms=case.median_ms,
            p50_ms_interval=(1000 * median.low, 1000 * median.high),
            p90_ms=case.percentile_ms(90),
            p99_ms=case.percentile_ms(99),
            device_ms=case.device_ms,
            host_ms=case.host_ms,
            images_per_second=case.images_per_second,
            speedup=speedup.value,
            speedup_interval=None if case is other else (speedup.low, speedup.high),
            load_seconds=statistics.median(x.load_seconds for x in costs) if costs else None,
            peak_memory_mb=statistics.median(peaks) if peaks else None,
            loads_memory_mb=peaks,
            file_mb=model.file_mb,
            profile=parts,
            rounds_ms=[1000 * each for each in case.rounds],
            rounds_images_per_second=case.rates,
            samples_ms=[1000 * each for each in case.latencies],
        )
        results.append(result)
    return Benchmark(
        results=results,
        timed=_describe_frames(cases, len(photos), workload),
        baseline=next(result.title for result in results if not result.speedup_interval),
        conditions=conditions,
        machine=Machine.here(),
    )


def _describe_frames(cases: Sequence[Case], photos: int, workload: Workload) -> str:
    sizes = sorted({size_of(frame) for case in cases for frame in case.images}, key=math.prod)
    span = f"{sizes[0]} to {sizes[-1]}" if sizes[1:] else str(sizes[0])
    if photos and any(case.runner.metadata.source_size for case in cases):
        return f"{counted(photos, 'photo')}, already decoded, and resized to any source size"
    if photos:
        return f"{counted(photos, 'photo')} of {span}, already decoded"
    if workload.frame_size:
        return f"generated frames of {span}"
    return f"generated frames of each model's input size, {span}, which need no resize"
