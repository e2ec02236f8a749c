"""`optimize`: build several recipes, measure them on this machine, and write the fastest.

A candidate is one file, run in one runtime, on one device and in one precision.
"""

import gc
import itertools
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct, structs
from msgspec.structs import astuple

from yolo_deploy.backends import driver, table
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.checks.baseline import digest
from yolo_deploy.datasets import Sample, read_labels, read_training_labels
from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError, option
from yolo_deploy.export.build import WEIGHTS_ONLY, Artifact, Pipeline, Recipe, plan
from yolo_deploy.export.check import Checker, merge
from yolo_deploy.export.images import at_network_size
from yolo_deploy.export.options import BuildOptions, ExportOptions, OptimizeOptions
from yolo_deploy.export.source import open_to_build
from yolo_deploy.files import scratch_folder, staged
from yolo_deploy.graph.detector import detector
from yolo_deploy.images.find import listed_images
from yolo_deploy.images.read import Pixels, size_of
from yolo_deploy.intervals import Interval, ratio_of
from yolo_deploy.measure import latency
from yolo_deploy.measure.accuracy import score
from yolo_deploy.measure.footprint import footprint
from yolo_deploy.measure.machine import cpu_name
from yolo_deploy.passes.int8.quantize import large_layers
from yolo_deploy.passes.onnx_file import save
from yolo_deploy.passes.winograd_tuning import suitable_layers
from yolo_deploy.runner.load import open_model
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.artifacts import write_metadata
from yolo_deploy.spec.kinds import FileKind, Precision
from yolo_deploy.spec.metadata import Metadata, Parity, Tuning
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.tolerances import MISSES
from yolo_deploy.timing import OnStep

if TYPE_CHECKING:
    from torch import nn

log = logging.getLogger(__name__)

BUILDER_LEVELS = (3, 4, 5)  # the default, and those that search harder
FAST_RESIZE = "fast-resize"  # its name among a candidate's passes
MOST_EXACT_FIRST = ("fp32", "fp16", "bf16", "int8")

SECONDS_EACH = 1.0  # of timing, for each candidate
PATIENCE = 4  # while the intervals are wide, the timing goes on for up to this many times as long
SURE = 0.999  # the confidence in a lead. It is high, since many pairs of candidates are compared.

Rounds = Sequence[float]  # a candidate's milliseconds in each round of the timing
Timer = Callable[[Sequence[Runner], Sequence[Pixels], int], Sequence[Rounds]]


class Candidate(Struct, kw_only=True, eq=False):
    """A row of the table. What was not measured is None."""

    runtime: str
    device: str
    precision: str
    passes: tuple[str, ...]
    latency_ms: float | None = None  # the median for a batch, from arrays to `Detections`
    speedup: float | None = None  # over the first candidate, which is what `export` writes
    speedup_interval: tuple[float, float] | None = None  # at 95%
    file_mb: float | None = None
    peak_memory_mb: float | None = None
    agreement: float | None = None  # the lesser share of either side's boxes that match
    map_11point: float | None = None
    dropped: str | None = None  # why it cannot be chosen
    passed_over: str | None = None  # why it was not chosen, although its time is the lowest
    chosen: bool = False

    def __str__(self) -> str:
        return f"{' '.join([self.precision, *self.passes])} in {self.runtime} on {self.device}"


class Optimization(Struct, frozen=True, kw_only=True):
    """What `optimize` returns."""

    metadata: Metadata  # of the file that was written
    candidates: Sequence[Candidate]
    source_map_11point: float | None = None
    map_images: int | None = None
    busy: bool = False  # whether other processes made the times unreliable


def tune(
    model: "Path | nn.Module",
    output: Path,
    options: OptimizeOptions,
    checkpoint: CheckpointOptions,
    on_step: OnStep,
    timer: Timer | None,
) -> Optimization:
    """Write the fastest candidate that holds. Raises if the plain export fails its check."""
    kind = FileKind.of(output)
    if kind is FileKind.ENGINE:
        _require_gpu()
    source = open_to_build(model, checkpoint, options)
    shared = {field.name: getattr(options, field.name) for field in fields(BuildOptions)}
    export_options = replace(
        ExportOptions(**shared),
        max_batch=options.max_batch or max(source.metadata.max_batch, options.batch),
        throughput=kind is FileKind.ENGINE and options.batch > 1,
    )
    metadata = plan(source, output, export_options)
    rows = [row for row in table.usable(kind, metadata) if options.device in (None, row.device)]
    if not rows:
        raise RuntimeFailure(
            f"no runtime here runs {kind.value} on {options.device}; see `yolo-deploy doctor`"
        )

    samples = read_labels(Path(options.data), options.split) if options.data else []
    for sample in samples:
        sample.class_ids(metadata.spec.names)  # an unknown class fails before the slow work
    images = listed_images(options.images)
    if options.data and not images:  # training images leave all the others for the mAP
        training = read_training_labels(Path(options.data), samples)
        images = [sample.image for sample in training or samples]

    pipeline = Pipeline(source, kind, metadata, replace(export_options, images=images or None))
    search = Search(options, pipeline.checker, on_step, timer)
    with scratch_folder() as work:
        search.build_all(pipeline, rows, work / output.name)
        if samples:
            search.score_all(pipeline, samples, work / "source.onnx")
        del pipeline  # the timing needs the memory of its networks
        gc.collect()
        search.measure_memory()
        winner = search.find_fastest(latency.frames_to_time(images, metadata))
        on_step("Writing", 1)
        written = _publish(winner, search.artifacts[winner], source.name, output, options)

    return Optimization(
        metadata=written,
        candidates=search.candidates,
        source_map_11point=search.source_map,
        map_images=len(search.samples) or None,
        busy=search.busy,
    )


def _require_gpu() -> None:
    try:
        driver.require_gpu()
    except RuntimeFailure as error:
        raise RuntimeFailure(
            f"optimize times engines, so it needs a GPU: {error}\n"
            "Write an .onnx file for this CPU, or build an engine with `yolo-deploy export`."
        ) from error


def _recipes(
    pipeline: Pipeline, rows: Sequence[table.Row], options: OptimizeOptions
) -> Iterator[tuple[Recipe, Sequence[table.Row]]]:
    """Each recipe to try, with the runtimes to time it in. The first is what `export` writes."""
    on_cpu = [row for row in rows if row.device == "cpu"]
    on_gpu = [row for row in rows if row.device == "cuda"]
    has_images = bool(pipeline.images)  # a lower precision is judged on the user's own images
    if pipeline.trt:
        precisions: list[Precision] = [pipeline.metadata.precision]
        if has_images and pipeline.source_precision == "fp32":
            precisions.append("int8")
        for precision, level in itertools.product(precisions, BUILDER_LEVELS):
            yield Recipe(precision, level=level), on_gpu[:1]
        return

    yield Recipe("fp32"), on_gpu[:1] + on_cpu[:1]  # each device's default runtime
    if on_gpu and has_images:
        yield Recipe("fp16"), on_gpu
    if not on_cpu:
        return
    for_cpu = Recipe("fp32", loop_nms=True, batch=options.batch, threads=options.threads)
    yield for_cpu, on_cpu
    if suitable_layers(pipeline.pooled):
        yield replace(for_cpu, winograd=True), on_cpu
    if has_images and large_layers(pipeline.network, pipeline.keep_fp32):
        winograd = bool(pipeline.tilings)  # which building the recipe above has found out
        yield replace(for_cpu, precision="int8", weights_only=True, winograd=winograd), on_cpu
    if has_images:
        yield replace(for_cpu, precision="int8"), on_cpu


class Search:
    """The table of candidates, which each step of `tune` fills in further.

    An error drops only its own candidate, unless that is the first: the others are measured
    against the first.
    """

    def __init__(
        self, options: OptimizeOptions, checker: Checker, on_step: OnStep, timer: Timer | None
    ) -> None:
        self.options, self.checker, self.on_step = options, checker, on_step
        self.timer = timer
        self.candidates: list[Candidate] = []
        self.artifacts: dict[Candidate, Artifact] = {}  # of the candidates that can be run
        self.samples: Sequence[Sample] = []  # those that the mAP is measured on
        self.source_map: float | None = None
        self.busy = False

    def build_all(self, pipeline: Pipeline, rows: Sequence[table.Row], path: Path) -> None:
        """Build each recipe in a folder of its own, and add its candidates."""
        for index, (recipe, own_rows) in enumerate(_recipes(pipeline, rows, self.options)):
            name = " ".join([recipe.precision, *recipe.passes])
            self.on_step(f"Checking {name}", min(index, 5) / 10)
            folder = path.with_name(str(index))
            folder.mkdir()
            try:
                with RuntimeFailure.explaining("building it failed", Exception):
                    artifact = pipeline.build(recipe, folder / path.name)
                passed = [row for row in own_rows if row.where in artifact.parities]
                if not passed:
                    raise RuntimeFailure(f"{own_rows[0].where} cannot run the {name} file here")
            except YoloDeployError as error:
                if index == 0:
                    raise
                self._add_dropped(recipe, own_rows[0], recipe.precision, error)
                shutil.rmtree(folder)
            else:
                for row in passed:
                    self._add(recipe, artifact, artifact.parities[row.where])
                    if pipeline.images:
                        self._add_other_precisions(recipe, artifact, row)
            gc.collect()  # a graph's nodes refer to each other, so nothing else frees its weights

    def _add_other_precisions(self, recipe: Recipe, artifact: Artifact, row: table.Row) -> None:
        """A runtime may run the same file in a lower precision, as OpenVINO does in BF16."""
        unchecked = structs.replace(artifact.metadata, parity=None)
        for precision in row.precisions(recipe.precision)[1:]:
            way = RunOptions(runtime=row.runtime, device=row.device, precision=precision)
            try:
                with (
                    RuntimeFailure.explaining("checking it failed", Exception),
                    open_model(artifact.path, unchecked, way) as runner,
                ):
                    parity = self.checker.in_runner(runner, artifact.path, artifact.images)
            except YoloDeployError as error:
                self._add_dropped(recipe, row, precision, error)
            else:
                self._add(recipe, artifact, parity)

    def _add(self, recipe: Recipe, artifact: Artifact, parity: Parity) -> None:
        candidate = Candidate(
            runtime=parity.runtime,
            device=parity.device,
            precision=parity.precision,
            passes=recipe.passes,
            file_mb=sum(file.stat().st_size for file in artifact.path.parent.iterdir()) / 1e6,
            agreement=parity.agreement,
        )
        self.candidates.append(candidate)
        self.artifacts[candidate] = _led_by(parity, artifact)

    def _add_dropped(
        self, recipe: Recipe, row: table.Row, precision: str, error: YoloDeployError
    ) -> None:
        candidate = Candidate(
            runtime=row.runtime, device=row.device, precision=precision, passes=recipe.passes
        )
        candidate.dropped = _first_line(error)
        self.candidates.append(candidate)

    def score_all(self, pipeline: Pipeline, samples: Sequence[Sample], path: Path) -> None:
        """Measure the mAP of the source, which is saved at `path`, and of every candidate."""
        metadata = structs.replace(pipeline.metadata, precision=pipeline.source_precision)
        seen = {key for each in self.artifacts.values() for key in each.metadata.calibration}
        self.samples = [
            sample
            for sample in samples
            if not seen or digest(at_network_size(sample.image, metadata.spec)) not in seen
        ]
        if not self.samples:
            raise InputError(
                f"every labelled image calibrated INT8; give {option('images')} that are not in "
                f"{option('data')}"
            )
        save(detector(pipeline.network, metadata), path)
        with open_model(path, metadata, RunOptions()) as runner:
            self.source_map = score(runner, self.samples).map_11point
        for index, candidate in enumerate(list(self.artifacts)):
            self.on_step("Measuring mAP", 0.55 + 0.2 * index / len(self.candidates))
            with self._dropping_on_error(candidate):
                self._score(candidate, self.source_map)

    def _score(self, candidate: Candidate, source_map: float) -> None:
        with self._loader(candidate)() as runner:
            candidate.map_11point = score(runner, self.samples).map_11point
        loss, max_loss = source_map - candidate.map_11point, self.options.max_loss
        if loss > max_loss + 1e-9:
            candidate.dropped = f"it loses {loss:.4f} mAP, more than {option('max_loss', max_loss)}"

    def measure_memory(self) -> None:
        """Load each candidate in a fresh process."""
        for index, candidate in enumerate(list(self.artifacts)):
            self.on_step("Measuring memory", 0.75 + 0.1 * index / len(self.candidates))
            with self._dropping_on_error(candidate):
                used = footprint(self._loader(candidate), self.options.batch)
                candidate.peak_memory_mb = used.peak_memory_mb

    def find_fastest(self, images: Sequence[Pixels]) -> Candidate:
        """Time the candidates on these images, and return the one to write."""
        times, bias = self._time(
            list(self.artifacts), images, lambda done: self.on_step("Timing", 0.85 + 0.1 * done)
        )
        for candidate, rounds in times.items():
            candidate.latency_ms = median(rounds)
            _set_speedup(candidate, ratio_of(times[self.candidates[0]], rounds, bias))
        self.candidates[0].speedup_interval = None
        winner = choose(times, bias)

        # The resize does not depend on the network, so it is tried only on the winner.
        metadata = self.artifacts[winner].metadata
        resizes = any(size_of(image) != metadata.input_size for image in images)
        could_help = resizes and winner.device == "cpu" and metadata.has_fast_resize
        if could_help and self.options.fast_resize is None and not metadata.fast_resize:
            self.on_step("Trying the fast resize", 0.95)
            winner = self._try_fast_resize(winner, images)

        winner.chosen = True
        return winner

    def _try_fast_resize(self, exact: Candidate, images: Sequence[Pixels]) -> Candidate:
        """Add the same file with the fast resize, and return the better of the two candidates."""
        fast = structs.replace(exact, passes=(*exact.passes, FAST_RESIZE))
        fast.latency_ms = fast.speedup = fast.speedup_interval = None
        fast.agreement = fast.map_11point = None
        artifact = self.artifacts[exact]
        artifact = replace(artifact, metadata=structs.replace(artifact.metadata, fast_resize=True))
        self.candidates.append(fast)
        self.artifacts[fast] = artifact

        with self._dropping_on_error(fast):
            with self._loader(fast)() as runner:
                parity = self.checker.in_runner(runner, artifact.path, artifact.images)
            self.artifacts[fast] = _led_by(parity, artifact)
            fast.agreement, least = parity.agreement, 1 - MISSES
            if fast.agreement is not None and fast.agreement < least:
                fast.dropped = f"fewer than {least:.0%} of the boxes agree with the exact resize's"
            elif self.source_map is not None:
                self._score(fast, self.source_map)

            times, bias = self._time([exact, fast], images, lambda done: None)
            # The machine's speed may have changed since the first timing, so only use the ratio.
            gain = ratio_of(times[exact], times[fast], bias)
            fast.latency_ms = _latency(exact) / gain.value
            before = Interval(exact.speedup or 1, *exact.speedup_interval or (1, 1))
            _set_speedup(fast, Interval(*np.multiply(astuple(before), astuple(gain)).tolist()))
            return choose(times, bias)
        return exact  # an error has dropped `fast`

    def _time(
        self,
        candidates: Sequence[Candidate],
        images: Sequence[Pixels],
        on_round: Callable[[float], None],
    ) -> tuple[dict[Candidate, Rounds], float]:
        """Time the candidates in turns, as `bench` does, or else with the user's timer.

        Returns each candidate's rounds, and the bias that a ratio of two of them may have.
        """
        with ExitStack() as stack:
            runners = [stack.enter_context(self._loader(each)()) for each in candidates]
            if self.timer:
                measured = self.timer(runners, images, self.options.batch)
                return dict(zip(candidates, measured, strict=True)), latency.QUIET_BIAS
            cases = [latency.Case(runner, images, self.options.batch) for runner in runners]
            seconds = SECONDS_EACH * len(cases)
            conditions = latency.measure(cases, seconds, PATIENCE * seconds, on_round)
        if conditions.warning and not self.busy:
            log.warning("%s", conditions.warning)
        self.busy |= conditions.busy
        measured = [[1000 * seconds for seconds in case.rounds] for case in cases]
        return dict(zip(candidates, measured, strict=True)), conditions.bias

    def _loader(self, candidate: Candidate) -> Callable[[], Runner]:
        """A function that loads the candidate. It can be pickled for a fresh process."""
        artifact = self.artifacts[candidate]
        way = RunOptions(
            runtime=candidate.runtime,
            device=candidate.device,
            precision=candidate.precision,
            threads=self.options.threads,
        )
        return partial(open_model, artifact.path, artifact.metadata, way)

    @contextmanager
    def _dropping_on_error(self, candidate: Candidate) -> Iterator[None]:
        try:
            with RuntimeFailure.explaining("measuring it failed", Exception):
                yield
        except YoloDeployError as error:
            if candidate is self.candidates[0]:
                raise
            candidate.dropped = _first_line(error)
            del self.artifacts[candidate]


def _led_by(parity: Parity, artifact: Artifact) -> Artifact:
    """The artifact with `parity` merged into its record, which then names that runtime first."""
    assert artifact.metadata.parity
    merged = merge(parity, artifact.metadata.parity)
    return replace(artifact, metadata=structs.replace(artifact.metadata, parity=merged))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _set_speedup(candidate: Candidate, speedup: Interval) -> None:
    candidate.speedup, candidate.speedup_interval = speedup.value, (speedup.low, speedup.high)


def choose(times: Mapping[Candidate, Rounds], bias: float = latency.QUIET_BIAS) -> Candidate:
    """The candidate to write. If another has a lower time, its `passed_over` is set to say why.

    The first candidate that is not dropped is the one to beat. Any other must clearly beat it, and
    also every candidate that is more exact than itself. Among those that do, a tie with the fastest
    goes to the more exact candidate, then to the first's runtime, and then to the earlier one.
    """
    holding = [each for each in times if not each.dropped]
    if not holding:
        raise InputError(f"no candidate holds; as for the first, {next(iter(times)).dropped}")
    first = holding[0]

    def clearly_beats(one: Candidate, other: Candidate) -> bool:
        return ratio_of(times[other], times[one], bias, SURE).low > 1

    def unbeaten_by(each: Candidate) -> list[Candidate]:
        more_exact = [other for other in holding if _loss(other) < _loss(each)]
        return [other for other in [first, *more_exact] if not clearly_beats(each, other)]

    contenders = [each for each in holding if each is first or not unbeaten_by(each)]
    leader = min(contenders, key=_latency)
    tied = [each for each in contenders if not clearly_beats(leader, each)]
    winner = min(tied, key=lambda each: (_loss(each), each.runtime != first.runtime))

    fastest = min(holding, key=_latency)
    if _latency(fastest) < _latency(winner):
        rival = winner if fastest is leader else unbeaten_by(fastest)[0]
        lead = ratio_of(times[rival], times[fastest], bias, SURE)
        fastest.passed_over = (
            f"its lead over {rival} may be only timing noise, which was up to "
            f"{lead.value / lead.low - 1:.0%}"
        )
    return winner


def _loss(candidate: Candidate) -> tuple[int, bool, bool]:
    """A key that sorts the most exact candidate first."""
    precision, passes = candidate.precision, candidate.passes
    return MOST_EXACT_FIRST.index(precision), WEIGHTS_ONLY not in passes, FAST_RESIZE in passes


def _latency(candidate: Candidate) -> float:
    return candidate.latency_ms or 0


def _publish(
    winner: Candidate, artifact: Artifact, source: str, output: Path, options: OptimizeOptions
) -> Metadata:
    """Move the winner's files to `output`, with a record of how `load` should run them."""
    tuning = Tuning(
        source=source,
        runtime=winner.runtime,
        device=winner.device,
        precision=winner.precision,
        machine=cpu_name() if winner.device == "cpu" else str(driver.gpus()[0]),
        batch=options.batch,
        threads=options.threads,
        passes=winner.passes,
    )
    metadata = structs.replace(artifact.metadata, tuning=tuning)
    with staged(output) as scratch:
        for file in artifact.path.parent.iterdir():
            shutil.move(file, scratch.parent)
        write_metadata(scratch, metadata)
    return metadata
