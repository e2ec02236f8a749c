"""`yolo-deploy optimize`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import export_flags, flags
from yolo_deploy.cli.console import progress, show, show_json, show_table
from yolo_deploy.cli.reports import describe_checks
from yolo_deploy.export import optimize
from yolo_deploy.export.plan import check_output
from yolo_deploy.export.tuning.candidates import Candidate, Optimization
from yolo_deploy.export.tuning.goal import DEFAULT_MAX_LOSS
from yolo_deploy.spec.options import CheckpointOptions


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    source: Annotated[Path, Argument(metavar="MODEL", help="A checkpoint or an FP32 .onnx file.")],
    output: export_flags.Output = None,
    images: Annotated[
        Path | None,
        Option(help="Your photos, to time on. They add the lower precisions and the fast resize."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Labelled images, as in eval. They add the mAP.")
    ] = None,
    split: flags.Split = None,
    max_loss: Annotated[float, Option(help="The most mAP to give up.")] = DEFAULT_MAX_LOSS,
    batch: Annotated[int, Option(min=1, help="The batch size to time.")] = 1,
    threads: flags.Threads = None,
    device: Annotated[str | None, Option(help="cpu or cuda. [default: both]")] = None,
    expect: export_flags.Expect = None,
    conf: export_flags.Conf = None,
    max_batch: export_flags.MaxBatch = None,
    max_det: export_flags.MaxDet = None,
    builder: export_flags.Builder = None,
    fixed_thresholds: export_flags.FixedThresholds = None,
    source_size: export_flags.SourceSize = None,
    fast_resize: export_flags.FastResize = None,
    keep_fp32: export_flags.KeepFp32 = None,
    tolerance: flags.Tolerance = 1.0,
    json: flags.Json = False,
) -> None:
    with progress() as bar:
        task = bar.add_task("Optimizing", total=1)
        result = optimize(
            source,
            check_output(output),
            batch=batch,
            threads=threads,
            device=device,
            data=data,
            split=split,
            max_loss=max_loss,
            on_step=lambda step, done: bar.update(task, description=step, completed=done),
            images=images,
            expect=expect,
            conf=conf,
            max_batch=max_batch,
            max_det=max_det,
            builder=builder,
            fixed_thresholds=fixed_thresholds,
            source_size=flags.parse_size(source_size) if source_size else None,
            fast_resize=fast_resize,
            keep_fp32=keep_fp32,
            tolerance=tolerance,
            **options,
        )
    if json:
        show_json(result)
        return
    _show_table(result, batch)
    (best,) = (candidate for candidate in result.candidates if candidate.chosen)
    show(f"\n{describe_checks(result.metadata)}")
    show(
        f"Wrote {output}, which `load` runs in {best.runtime} on {best.device} in {best.precision}"
    )


def _show_table(result: Optimization, batch: int) -> None:
    headers = [
        "",
        "runtime",
        "precision",
        "passes",
        "ms",
        "speed-up",
        "file MB",
        "peak MB",
        "agree",
    ]
    if result.map_images:
        headers.append("mAP")
    reasons = list(dict.fromkeys(each.dropped for each in result.candidates if each.dropped))
    show_table(headers, [_row(each, reasons)[: len(headers)] for each in result.candidates], text=4)
    for number, reason in enumerate(reasons, 1):
        show(f"{number}: dropped: {reason}")
    show(f"*: chosen. Times are for a batch of {batch}, and the speed-up is over a plain export.")
    for each in result.candidates:
        if each.passed_over:
            show(f"Although {each} has a lower time, it was not chosen: {each.passed_over}.")
    if result.map_images:
        show(
            f"The source has an mAP of {result.source_map_11point:.4f}. All are scored on "
            f"{result.map_images} images that calibration did not see."
        )


def _row(candidate: Candidate, reasons: list[str]) -> list[str]:
    mark = "*" if candidate.chosen else ""
    figures = [
        (candidate.latency_ms, "{:.2f}"),
        (candidate.speedup, "{:.2f}x"),
        (candidate.file_mb, "{:.1f}"),
        (candidate.peak_memory_mb, "{:.0f}"),
        (candidate.agreement, "{:.0%}"),
        (candidate.map_11point, "{:.4f}"),
    ]
    return [
        str(reasons.index(candidate.dropped) + 1) if candidate.dropped else mark,
        f"{candidate.runtime} {candidate.device}",
        candidate.precision,
        " ".join(candidate.passes) or "-",
        *("-" if value is None else form.format(value) for value, form in figures),
    ]
