"""`yolo-deploy bench`"""

import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import say, show, show_json, show_prose, show_table, steps
from yolo_deploy.export import export_file
from yolo_deploy.files import scratch_folder
from yolo_deploy.measure import plots
from yolo_deploy.measure.bench import SECONDS, Benchmark, Measurement, bench
from yolo_deploy.measure.profile import Profile
from yolo_deploy.spec.options import BUNDLED, CheckpointOptions

Counts = list[str] | None

HEADERS = ("batch", "callers", "p50 ms", "95%", "p90", "p99", "img/s", "speed-up", "95%")


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    models: Annotated[
        list[Path] | None,
        Argument(metavar="[MODEL]...", help="Artifacts or checkpoints. [default: bundled]"),
    ] = None,
    images: flags.Images = None,
    frame_size: flags.FrameSize = None,
    batch: Annotated[Counts, Option(metavar="N,...", help="Batch sizes. [default: 1]")] = None,
    callers: Annotated[
        Counts, Option(metavar="N,...", help="Threads calling at once. [default: 1]")
    ] = None,
    seconds: flags.Seconds = SECONDS,
    max_seconds: flags.MaxSeconds = None,
    profile: Annotated[
        bool, Option("--profile", help="Show each stage's time, and the ten slowest layers.")
    ] = False,
    runtime: Annotated[
        list[str] | None, Option(help="One or more, for the artifacts. [default: each one's own]")
    ] = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    threads: flags.Threads = None,
    plot: flags.Plot = None,
    json: flags.Json = False,
) -> None:
    """Time models side by side, and print the results."""
    batches, crowds = flags.parse_counts("--batch", batch), flags.parse_counts("--callers", callers)
    runtimes = flags.split_commas(runtime)
    if plot:
        plots.check_plot(plot)
    with scratch_folder() as folder, steps("Timing") as on_step:
        benchmark = bench(
            tuple(models or _bundled(folder, runtimes)),
            batch=batches,
            callers=crowds,
            images=images,
            frame_size=frame_size,
            seconds=seconds,
            max_seconds=max_seconds,
            profile=profile,
            runtime=runtimes,
            device=device,
            precision=precision,
            threads=threads,
            on_step=on_step,
            **options,
        )
    if json:
        show_json(benchmark.to_dict())
    else:
        _show(benchmark)
    if plot:
        plots.plot_benchmark(benchmark, plot)


def _bundled(folder: Path, runtimes: list[str]) -> list[Path]:
    say("No model was given, so this times the bundled one.")
    if runtimes == ["torch"]:
        return [BUNDLED]
    graph = folder / f"{BUNDLED.stem}.onnx"
    export_file(BUNDLED, graph)
    return [BUNDLED, graph]


def _show(benchmark: Benchmark) -> None:
    results, conditions = benchmark.results, benchmark.conditions
    show_prose(
        f"Timed from an array in host memory to Detections, on {benchmark.timed}: "
        f"{conditions.rounds} rounds in {conditions.seconds:.0f} s.\n"
        f"Hardware: {benchmark.machine.hardware}\nVersions: {benchmark.machine.software}\n"
    )
    _show_results(results)
    notes = ['A column "95%" is the confidence interval of the figure before it.']
    if any(result.speedup_interval for result in results):
        notes.append(f"The speed-up is over {benchmark.baseline}.")
    if any(result.p99_ms is None for result in results):
        notes.append(
            "A p90 needs 50 calls and a p99 500, so raise --seconds for one that is missing."
        )
    if not conditions.tight:
        notes.append("The time ran out before every interval was tight; see --max-seconds.")
    show_prose("\n" + " ".join(notes))
    if conditions.warning and not sys.stdout.isatty():  # a terminal shows it on stderr
        show_prose(conditions.warning)
    for result in results:
        if result.profile:
            _show_profile(result.title, result.profile)


def _show_results(results: Sequence[Measurement]) -> None:
    """One table. A model's name has a line of its own, so that no length of name widens it."""
    rows = [_cells(result) for result in results]
    widths = [max(map(len, column)) for column in zip(HEADERS, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "  ".join(map(str.rjust, cells, widths)).rstrip()

    show(line(HEADERS))
    show("─" * len(line(HEADERS)))
    for title, group in itertools.groupby(results, lambda result: result.title):
        first, *_ = own = list(group)
        cost = f"loads in {first.load_seconds:.1f} s"
        peak = f", peaks at {first.peak_memory_mb:.0f} MB" if first.peak_memory_mb else ""
        size = f", on {first.image_size}" if len({x.image_size for x in results}) > 1 else ""
        show_prose(f"{title}{size}: {cost}{peak}")
        for result in own:
            show(line(_cells(result)))
            if result.device_ms is not None:
                host = "" if result.host_ms is None else f", host {_digits(result.host_ms)} ms"
                show(f"{'':16}device {_digits(result.device_ms)} ms{host}")


def _cells(result: Measurement) -> list[str]:
    speedup = result.speedup_interval
    return [
        str(result.batch),
        str(result.callers),
        _digits(result.p50_ms),
        "-".join(map(_digits, result.p50_ms_interval)),
        *map(_digits, (result.p90_ms, result.p99_ms, result.images_per_second)),
        f"{_digits(result.speedup)}x",
        "-".join(map(_digits, speedup)) if speedup else "",
    ]


def _digits(value: float | None) -> str:
    """Three significant digits, but no more than two decimals."""
    if value is None:
        return "-"
    return f"{value:.{min(max(2 - math.floor(math.log10(value or 1)), 0), 2)}f}"


def _show_profile(title: str, profile: Profile) -> None:
    total = sum(profile.stages_ms.values())
    show_prose(f"\nWhere a call goes in {title}, at batch {profile.batch}:")
    for header, parts in (("stage", profile.stages_ms), ("slowest layers", profile.layers_ms)):
        if rows := [[name, f"{ms:.2f}", f"{ms / total:.1%}"] for name, ms in parts.items()]:
            show("")
            show_table([header, "ms", "share"], rows)
