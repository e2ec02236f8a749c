"""`yolo-deploy optimize`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show_json, show_prose, show_table, steps
from yolo_deploy.cli.reports import describe_checks, describe_next
from yolo_deploy.export import optimize
from yolo_deploy.export.options import OptimizeOptions
from yolo_deploy.spec.options import CheckpointOptions

if TYPE_CHECKING:
    from yolo_deploy.export.tuning import Candidate, Optimization


@flags.takes_checkpoint
@flags.takes_options
def command(
    options: OptimizeOptions,
    checkpoint: CheckpointOptions,
    source: Annotated[Path, Argument(metavar="MODEL", help="A checkpoint or an FP32 .onnx file.")],
    output: flags.Output = None,
    json: flags.Json = False,
) -> None:
    with steps("Optimizing") as on_step:
        result = optimize(
            source,
            flags.required_output(output),
            on_step=on_step,
            **vars(options),
            **checkpoint,
        )
    if json:
        show_json(result)
        return
    _show_table(result, options.batch)
    (best,) = (candidate for candidate in result.candidates if candidate.chosen)
    where = f"{best.runtime} on {best.device} in {best.precision}"
    show_prose(f"\nWrote {output}, which `load` runs in {where}.")
    if best is result.candidates[0]:
        show_prose("No variant was clearly faster, so this is the same model as a plain export.")
    show_prose(describe_checks(result.metadata, expected_now=bool(options.expect)))
    show_prose(describe_next(flags.required_output(output), result.metadata))


def _show_table(result: "Optimization", batch: int) -> None:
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
        show_prose(f"{number}: dropped: {reason}")
    show_prose(
        f"*: chosen. Times are for a batch of {batch}, and the speed-up is over a plain export."
    )
    for each in result.candidates:
        if each.passed_over:
            show_prose(f"Although {each} has a lower time, it was not chosen: {each.passed_over}.")
    if result.map_images:
        show_prose(
            f"The source has an mAP of {result.source_map_11point:.4f}. All are scored on "
            f"{result.map_images} images that calibration did not see."
        )


def _row(candidate: "Candidate", reasons: list[str]) -> list[str]:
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
