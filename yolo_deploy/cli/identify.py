"""`yolo-deploy identify`"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import progress, say, show, show_json, show_table
from yolo_deploy.errors import InputError, UsageError
from yolo_deploy.export.identify import DEFAULT_MAX_IMAGES, Evidence, conclude, search
from yolo_deploy.files import require_writable, staged
from yolo_deploy.identification import Identification
from yolo_deploy.spec.options import CheckpointOptions


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    path: Annotated[
        Path | None,
        Argument(metavar="[CHECKPOINT]", help="A checkpoint, or a bare .onnx or .pt2 file."),
    ] = None,
    detect: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Your detect function, in place of a checkpoint."),
    ] = None,
    images: Annotated[Path | None, Option(help="With --detect, some of your photos.")] = None,
    expect: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="What your own code found in a dozen photos."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Labelled images, as for eval.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE.toml",
            help="Write the dialect file. [default: print it]",
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the output file if it exists.")
    ] = False,
    split: flags.Split = None,
    max_images: Annotated[
        int, Option(min=2, help="With --data, the most that a close call may use.")
    ] = DEFAULT_MAX_IMAGES,
    json: flags.Json = False,
) -> None:
    """Search for the dialect, and print or write it. Fails if none fits."""
    if output:
        if output.suffix.lower() != ".toml":
            raise UsageError(f"a dialect file's name ends in .toml, and {output} does not")
        _refuse_to_replace(output, overwrite)
        require_writable(output)

    with _steps() as on_step:
        evidence = Evidence(detect, images, expect, data, split, max_images)
        outcome = search(path, options, evidence, on_step, output)
    found = outcome.found
    text = None if found.failure else conclude(outcome).toml
    if output and text:
        _refuse_to_replace(output, overwrite)  # the search takes long enough for a file to appear
        with staged(output) as scratch:
            scratch.write_text(text, encoding="utf-8")
    if json:
        show_json(_as_json(found, text))
    elif data:
        _show_ranking(found)
    identified = conclude(outcome)  # which fails, now that the figures are shown
    if not json:
        show(identified.toml.rstrip())
    for note in identified.notes:
        say(note)
    say(
        f"Wrote {output}. Pass it as --dialect."
        if output
        else "Save this as my.toml, for --dialect."
    )


def _refuse_to_replace(output: Path, overwrite: bool) -> None:
    if output.exists() and not overwrite:
        raise InputError(f"{output} already exists. Choose another name, or add --overwrite.")


@contextmanager
def _steps() -> Iterator[Callable[[str], None]]:
    with progress() as bar:
        task = bar.add_task("Identifying", total=None)
        yield lambda step: bar.update(task, description=step)
        bar.update(task, description="Identifying", total=1, completed=1)


def _as_json(found: Identification, text: str | None) -> dict[str, object]:
    return found.figures | {
        "failure": found.failure,
        "indistinguishable": found.indistinguishable,
        "fits": not found.failure,
        "dialect_file": text,
    }


def _show_ranking(found: Identification) -> None:
    rows = [(row["dialect"], f"{row['map_11point']:.4f}") for row in found.figures["ranking"]]
    show_table(["dialect", f"mAP on {found.figures['images']} images"], rows)
