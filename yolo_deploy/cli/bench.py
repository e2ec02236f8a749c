"""`yolo-deploy bench`"""

import itertools
import platform
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy import __version__
from yolo_deploy.cli import flags
from yolo_deploy.cli.console import progress, say, show, show_json, show_table
from yolo_deploy.export import export_file
from yolo_deploy.extras import versions
from yolo_deploy.files import scratch_folder
from yolo_deploy.images.find import find_files
from yolo_deploy.measure import plots
from yolo_deploy.measure.bench import BenchPlan, Measurement, bench
from yolo_deploy.measure.footprint import cpu_name
from yolo_deploy.runner.doctor import gpu_names
from yolo_deploy.spec.options import BUNDLED, CheckpointOptions

Counts = list[str] | None


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    models: Annotated[
        list[Path] | None,
        Argument(metavar="[MODEL]...", help="Artifacts or checkpoints. [default: bundled]"),
    ] = None,
    runtime: Annotated[
        list[str] | None, Option(help="One or more, for the artifacts. [default: each one's own]")
    ] = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    batch: Annotated[Counts, Option(metavar="N,...", help="Batch sizes. [default: 1]")] = None,
    callers: Annotated[
        Counts, Option(metavar="N,...", help="Threads calling at once. [default: 1]")
    ] = None,
    images: flags.Images = None,
    seconds: Annotated[float, Option(min=0, help="Time for at least this long.")] = 5.0,
    threads: flags.Threads = None,
    plot: flags.Plot = None,
    json: flags.Json = False,
) -> None:
    """Time models side by side, and print the results."""
    batches, crowds = flags.parse_counts("--batch", batch), flags.parse_counts("--callers", callers)
    runtimes, files = flags.split_commas(runtime), find_files(images) if images else []
    if plot:
        plots.check_plot(plot)
    with scratch_folder() as folder:
        plan = BenchPlan(
            models=models or _bundled(folder, runtimes),
            options=options,
            runtimes=runtimes,
            device=device,
            precision=precision,
            threads=threads,
            batches=batches,
            callers=crowds,
            files=files,
        )
        with progress() as bar:
            task = bar.add_task("Timing", total=1)
            results = bench(plan, seconds, lambda done: bar.update(task, completed=done))

    cpu, gpus = cpu_name(), gpu_names()
    software = {"yolo-deploy": __version__, "python": platform.python_version()} | versions()
    if json:
        hardware = {"cpu": cpu, "gpus": gpus}
        show_json({"results": results, "hardware": hardware, "versions": software})
    else:
        _show(results)
        show(f"\nHardware: {'; '.join([cpu, *gpus])}")
        show(f"Versions: {', '.join(map(' '.join, software.items()))}")
    if plot:
        _plot(results, plot)


def _bundled(folder: Path, runtimes: list[str]) -> list[Path]:
    say("No model was given, so this times the bundled one.")
    if runtimes == ["torch"]:
        return [BUNDLED]
    graph = folder / f"{BUNDLED.stem}.onnx"
    export_file(BUNDLED, graph)
    return [BUNDLED, graph]


def _label(result: Measurement) -> str:
    return f"{Path(result.model).name}  {result.runtime} {result.device} {result.precision}"


def _number(value: float | None, form: str = "{:.2f}") -> str:
    return "-" if value is None else form.format(value)


def _show(results: list[Measurement]) -> None:
    """Separate tables, so that each fits a terminal: what is run, how fast, and on a GPU where."""
    models, timings, gpu_timings = [], [], []
    groups = itertools.groupby(results, lambda result: (result.model, _label(result)))
    for number, ((_, label), group) in enumerate(groups, 1):
        rows = list(group)
        cost = _number(rows[0].load_seconds), _number(rows[0].peak_memory_mb, "{:.0f}")
        models.append([number, label, rows[0].image_size, *cost])
        for row in rows:
            point = number, row.batch, row.callers
            times = map(_number, (row.p50_ms, row.p90_ms, row.p99_ms))
            speed = f"{row.images_per_second:.1f}", _number(row.speedup, "{:.2f}x")
            stages = "/".join(f"{100 * share:.0f}" for share in row.stage_shares.values())
            timings.append([*point, row.samples, *times, *speed, stages])
            if row.device_ms is not None:
                gpu_timings.append([*point, _number(row.device_ms), _number(row.host_ms)])
    show_table(["#", "model", "image", "load s", "peak MB"], models, text=2)
    show("")
    measured = ["samples", "p50 ms", "p90 ms", "p99 ms", "img/s", "speed-up", "stages"]
    show_table(["#", "batch", "callers", *measured], timings)
    show("\nThe speed-up is over eager PyTorch. Stages are % of a call: prepare/infer/finish.")
    if gpu_timings:
        show("")
        show_table(["#", "batch", "callers", "device ms", "host ms"], gpu_timings)
        show("\nDevice time is the GPU's after the upload. Host time is the rest of p50.")


def _plot(results: list[Measurement], path: Path) -> None:
    labels = [f"{_label(row)}, batch {row.batch}, callers {row.callers}" for row in results]
    panels = {
        "p50 latency, ms": [row.p50_ms for row in results],
        "images a second": [row.images_per_second for row in results],
    }
    plots.plot_bars(labels, panels, path)
