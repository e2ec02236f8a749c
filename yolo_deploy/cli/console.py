"""Results go to stdout, and all else to stderr. Users' text is never read as markup."""

import functools
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from yolo_deploy.errors import printable
from yolo_deploy.timing import OnStep

NARROW = 80  # columns
# A command to paste, from its start to the end of the line. A line break would cut it in two.
COMMAND = re.compile(r"(?:^ +|(?<=: ))(?:yolo-deploy [a-z]|tritonserver |--keep-fp32 ).*")

printed_json = False  # whether the command has printed a result as JSON


def console_for(file: TextIO) -> Console:
    """The one console of a stream, which knows to print above a progress bar."""
    return _console(getattr(file, "rich_proxied_file", file))  # a bar puts a proxy in its place


@functools.lru_cache(maxsize=2)
def _console(file: TextIO) -> Console:
    width = None if file.isatty() else 240  # a file or a pipe has no edge to wrap at
    return Console(
        file=file, markup=False, emoji=False, highlight=False, width=width, soft_wrap=True
    )


def wrapped(text: str, width: int) -> str:
    """The text in lines of this width, broken between words and never inside a command."""
    lines = []
    for line in text.split("\n"):
        command = COMMAND.search(line) if len(line) > width else None
        prose = line[: command.start()] if command else line
        indent = " " * (len(prose) - len(prose.lstrip().removeprefix("- ")))
        lines += textwrap.wrap(
            prose, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        if command or not prose.strip():
            lines.append(f"  {command[0].strip()}" if command else "")
    return "\n".join(lines)


def _fitted(text: str, console: Console, margin: int = 0) -> str:
    """A file or a pipe has no edge to wrap at, and whole sentences are easier to search."""
    text = printable(text)
    return wrapped(text, max(console.width - margin, 20)) if console.file.isatty() else text


def say(message: str, style: str | None = None) -> None:
    """A message, on stderr."""
    console = console_for(sys.stderr)
    console.print(_fitted(message, console), style=style)


def show(text: object) -> None:
    """A result, on stdout, in the lines that it has."""
    print(printable(text), flush=True)


def show_prose(text: str, label: str = "") -> None:
    """A result in sentences, on stdout. A `label` stands in a margin to its left."""
    lines = _fitted(text, console_for(sys.stdout), len(label))
    show(label + lines.replace("\n", "\n" + " " * len(label)))


def show_json(value: object, *, indent: int | None = 2) -> None:
    """A result as JSON, on stdout."""
    global printed_json
    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)
    printed_json = True


def show_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, text: int = 1, narrow: bool = False
) -> None:
    """The first `text` columns are set to the left and the rest, being numbers, to the right.

    A `narrow` table fits 80 columns even in a file or a pipe.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(
            printable(header), justify="left" if index < text else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console = console_for(sys.stdout)
    width = NARROW if narrow and not console.file.isatty() else None
    console.print(table, soft_wrap=False, width=width)


def progress() -> Progress:
    """A bar on a terminal; in a log, one line when it is done."""
    return Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console_for(sys.stderr),
        transient=sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty() and sys.stderr.isatty(),
    )


@contextmanager
def steps(title: str) -> Iterator[OnStep]:
    """Yield the function that shows a long job's steps in a progress bar, on a terminal."""
    if not sys.stderr.isatty():
        yield lambda step, done: None
        return
    with progress() as bar:
        task = bar.add_task(title, total=1)
        yield lambda step, done: bar.update(task, description=printable(step), completed=done)
