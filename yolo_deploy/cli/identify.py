"""`yolo-deploy identify`"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import progress, say, show, show_json, show_table
from yolo_deploy.datasets import read_labels
from yolo_deploy.errors import InputError
from yolo_deploy.extras import require
from yolo_deploy.files import require_file, require_writable, staged
from yolo_deploy.identification import (
    Identification,
    identify_from_detections,
    identify_from_labels,
)
from yolo_deploy.identification.network import RawNetwork
from yolo_deploy.spec.dialects import to_toml
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.names import read_names
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.verify.comparison import read_expected


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    path: Annotated[Path, Argument(metavar="CHECKPOINT")],
    expect: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="What your own code found in a dozen photos."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Labelled images, as for eval, in its place.")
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
    ] = 200,
    json: flags.Json = False,
) -> None:
    """Search for the dialect, and print or write it. Fails if none fits."""
    if FileKind.of(path) is not FileKind.CHECKPOINT:
        raise InputError(f"identify needs the checkpoint: {path} has its dialect built in")
    if bool(expect) == bool(data):
        raise InputError("give either --expect, with your own code's detections, or --data")
    if output:
        if output.suffix.lower() != ".toml":
            raise InputError(f"a dialect file's name ends in .toml, and {output} does not")
        _refuse_to_replace(output, overwrite)
        require_writable(output)

    if expect:
        expected = read_expected(expect)
        network, names = _open(path, options)
        with _steps() as on_step:
            found = identify_from_detections(network, expected, names, on_step)
    elif data:
        samples = read_labels(data, split)
        network, names = _open(path, options)
        with _steps() as on_step:
            found = identify_from_labels(network, samples, names, max_images, on_step)

    text = None if found.failure else f"# {found.summary}\n{to_toml(found.spec, found.untested)}"
    if output and text:
        _refuse_to_replace(output, overwrite)  # the search takes long enough for a file to appear
        with staged(output) as scratch:
            scratch.write_text(text, encoding="utf-8")
    if json:
        show_json(_as_json(found, text))
    elif data:
        _show_ranking(found)
    if not text:
        raise InputError(f"no dialect fits: {found.failure}.")
    if not json:
        show(text.rstrip())
    _say_what_is_open(found, names, from_labels=bool(data))
    say(
        f"Wrote {output}. Pass it as --dialect."
        if output
        else "Save this as my.toml, for --dialect."
    )


def _refuse_to_replace(output: Path, overwrite: bool) -> None:
    if output.exists() and not overwrite:
        raise InputError(f"{output} already exists. Choose another name, or add --overwrite.")


def _open(path: Path, options: CheckpointOptions) -> tuple[RawNetwork, tuple[str, ...] | None]:
    """The network, and its class names if the user or the checkpoint gives them."""
    require_file(path)
    require("torch")
    from yolo_deploy.networks.checkpoint import open_network

    network, given = open_network(path, options), options.get("names")
    if network.known:
        return network, network.known.names
    return network, None if given is None else read_names(given)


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


def _say_what_is_open(
    found: Identification, names: tuple[str, ...] | None, *, from_labels: bool
) -> None:
    for other in found.indistinguishable:
        say(f"On these images, it cannot be told apart from: {other}")
    if not from_labels:
        if not names:
            say("Detections do not show the class names: check `names`, or give --names.")
        return
    if names and names != found.spec.names:
        say("The classes are in another order than you gave. Use the file without --names.")
    say(
        "Labels do not show how your code scores and suppresses boxes, so those rules are a "
        "guess. `identify --expect` finds them."
    )
