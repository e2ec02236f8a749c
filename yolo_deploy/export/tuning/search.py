"""A run of `optimize` from start to end: build, check, measure, and publish the fastest."""

import gc
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from msgspec import structs

from yolo_deploy.backends import driver, table
from yolo_deploy.datasets import Sample, read_labels, read_training_labels
from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.export import lowering, writer
from yolo_deploy.export.check import Checker
from yolo_deploy.export.engine import choose_builder
from yolo_deploy.export.images import listed_images
from yolo_deploy.export.plan import ExportOptions, plan
from yolo_deploy.export.source import Source
from yolo_deploy.export.tuning import fast_resize, measuring
from yolo_deploy.export.tuning.building import CandidateBuilder
from yolo_deploy.export.tuning.candidates import Candidate, Optimization, Passed
from yolo_deploy.export.tuning.goal import Goal
from yolo_deploy.export.tuning.variants import Variant, engine_variants, onnx_variants
from yolo_deploy.export.tuning.winner import Timed, choose
from yolo_deploy.files import scratch_folder, staged
from yolo_deploy.images.read import ImageLike
from yolo_deploy.measure.footprint import cpu_name, footprint
from yolo_deploy.measure.latency import frames_to_time
from yolo_deploy.passes.layers import select
from yolo_deploy.runner.loading import run_artifact
from yolo_deploy.spec.artifacts import write_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata, Tuning

OnStep = Callable[[str, float], None]  # what is being done, and the share of the run that is over


def search(
    source: Source, output: Path, options: ExportOptions, goal: Goal, on_step: OnStep
) -> Optimization:
    """Write the fastest candidate that holds. Raises if what `export` writes does not hold."""
    if not options.get("max_batch"):
        options = options | {"max_batch": max(source.metadata.max_batch, goal.batch)}
    metadata, kind = plan(source, output, options), FileKind.of(output)
    if goal.batch > metadata.max_batch:
        raise InputError(f"--batch {goal.batch} is more than --max-batch {metadata.max_batch}")
    samples = read_labels(Path(goal.data), goal.split) if goal.data else []
    for sample in samples:
        sample.class_ids(metadata.spec.names)  # an unknown class fails before the slow work
    images = listed_images(options.get("images")) or _images_of(samples, goal)
    builder = _candidate_builder(
        source, metadata, kind, options, goal, lower_precisions=bool(images)
    )

    network, wish = source.network(), lowering.Wish.of(metadata, kind, images, options)
    select(network, wish.keep)  # a mistyped pattern is an error, not a dropped candidate
    if builder.trt:
        variants = engine_variants(network, source.metadata.precision, wish)
    else:
        devices = {str(row.device) for row in builder.rows}
        variants = onnx_variants(network, wish, devices, goal.batch, goal.threads)

    with scratch_folder() as work:
        results = _build_all(builder, variants, work / output.name, on_step)
        passed = [result for result in results if isinstance(result, Passed)]
        source_map, checker = None, builder.checker
        if samples:
            samples = measuring.unseen_samples(samples, passed)
            plain = work / "source.onnx"
            as_given = structs.replace(metadata, precision=source.metadata.precision)
            writer.write_graph(lowering.Attempt(network, []), plain, as_given)
            source_map = measuring.map_of(partial(run_artifact, plain, as_given), samples)
            for index, each in enumerate(list(passed)):
                on_step("Measuring mAP", 0.55 + 0.2 * index / len(results))
                with _dropped_if_it_fails(each, passed):
                    _judge_accuracy(each, samples, source_map, goal.max_loss)
        del network, variants, builder  # the timing needs the memory
        gc.collect()

        for index, each in enumerate(list(passed)):
            on_step("Measuring memory", 0.75 + 0.1 * index / len(results))
            with _dropped_if_it_fails(each, passed):
                each.candidate.peak_memory_mb = footprint(each, goal.batch).peak_memory_mb
        frames = frames_to_time(images, metadata)
        times = measuring.time_rounds(
            passed, frames, goal.batch, lambda done: on_step("Timing", 0.85 + 0.1 * done)
        )
        timed = [Timed(each.candidate, ms) for each, ms in zip(passed, times, strict=True)]
        for candidate, ms in timed:
            candidate.latency_ms = median(ms)

        best = _winner(passed, timed)
        if options.get("fast_resize") is None and fast_resize.could_help(best, frames):
            on_step("Trying the fast resize", 0.95)
            pair = [best, fast := fast_resize.twin_of(best)]
            results.append(fast)
            with _dropped_if_it_fails(fast, pair):
                pair[1] = fast_resize.checked(fast, best, checker)
                if source_map is not None and not fast.candidate.dropped:
                    _judge_accuracy(fast, samples, source_map, goal.max_loss)
                best = _winner(pair, fast_resize.timed(best, fast, frames, goal.batch))
        on_step("Writing", 1)
        written = _publish(best, source, output, goal)

    candidates = [x.candidate if isinstance(x, Passed) else x for x in results]
    for candidate in candidates:
        candidate.speedup = candidate.latency_ms and median(times[0]) / candidate.latency_ms
    return Optimization(
        metadata=written,
        candidates=candidates,
        source_map_11point=source_map,
        map_images=len(samples) or None,
    )


def _images_of(samples: Sequence[Sample], goal: Goal) -> list[ImageLike]:
    """Training images where the data has some, which leaves all the others for the mAP."""
    training = read_training_labels(Path(goal.data), samples) if goal.data else []
    return [sample.image for sample in training or samples]


def _candidate_builder(
    source: Source,
    metadata: Metadata,
    kind: FileKind,
    options: ExportOptions,
    goal: Goal,
    *,
    lower_precisions: bool,
) -> CandidateBuilder:
    trt = choose_builder(options.get("builder")) if kind is FileKind.ENGINE else None
    rows = [row for row in table.usable(kind, metadata) if goal.device in (None, row.device)]
    if not rows:
        raise RuntimeFailure(
            f"no runtime here runs {kind.value} on {goal.device}; see `yolo-deploy doctor`"
        )
    expect, tolerance = options.get("expect"), options.get("tolerance", 1.0)
    checker = Checker.of(source.baseline(), metadata, expect, tolerance)
    return CandidateBuilder(
        metadata, checker, trt, rows, goal.batch, goal.threads, lower_precisions
    )


def _build_all(
    builder: CandidateBuilder, variants: Iterable[Variant], path: Path, on_step: OnStep
) -> list[Passed | Candidate]:
    results: list[Passed | Candidate] = []
    for index, variant in enumerate(variants):
        on_step(f"Checking {' '.join([variant.precision, *variant.passes])}", min(index, 5) / 10)
        (folder := path.with_name(str(index))).mkdir()
        try:
            with RuntimeFailure.explaining("building it failed", Exception):
                results += builder.build(variant, folder / path.name)
        except YoloDeployError as error:
            if not index:
                raise
            results.append(builder.dropped(variant, error))
            shutil.rmtree(folder)
        gc.collect()  # a graph's nodes refer to each other, so nothing else frees its weights
    return results


@contextmanager
def _dropped_if_it_fails(each: Passed, passed: list[Passed]) -> Iterator[None]:
    """Take a candidate that cannot be measured out of `passed`, unless it is the first."""
    try:
        with RuntimeFailure.explaining("measuring it failed", Exception):
            yield
    except YoloDeployError as error:
        if each is passed[0]:
            raise
        each.candidate.dropped = str(error).partition("\n")[0]
        passed[:] = [other for other in passed if other.candidate is not each.candidate]


def _judge_accuracy(
    passed: Passed, samples: Sequence[Sample], source_map: float, max_loss: float
) -> None:
    passed.candidate.map_11point = measuring.map_of(passed, samples)
    loss = source_map - passed.candidate.map_11point
    if loss > max_loss + 1e-9:
        passed.candidate.dropped = f"it loses {loss:.4f} mAP, more than --max-loss {max_loss:g}"


def _winner(passed: Sequence[Passed], timed: Sequence[Timed]) -> Passed:
    holding = [each for each in timed if not each.candidate.dropped]
    if not holding:
        raise InputError(f"no candidate holds; as for the first, {passed[0].candidate.dropped}")
    winner = choose(holding)
    return next(each for each in passed if each.candidate is winner)


def _publish(best: Passed, source: Source, output: Path, goal: Goal) -> Metadata:
    chosen = best.candidate
    chosen.chosen = True
    tuning = Tuning(
        source=source.name,
        runtime=chosen.runtime,
        device=chosen.device,
        precision=chosen.precision,
        machine=cpu_name() if chosen.device == "cpu" else str(driver.gpus()[0]),
        batch=goal.batch,
        threads=goal.threads,
        passes=chosen.passes,
    )
    metadata = structs.replace(best.metadata, tuning=tuning)
    with staged(output) as scratch:
        for file in best.path.parent.iterdir():
            shutil.move(file, scratch.parent)
        write_metadata(scratch, metadata)
    return metadata
