"""Write the two pages of the manual that come from the code: the commands and the Python API.

python -m manual.reference            writes them
python -m manual.reference --check    fails if either is out of date
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
import typer

import yolo_deploy
from yolo_deploy.cli.app import COMMANDS, application
from yolo_deploy.spec.options import CheckpointOptions

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- `make reference` writes this page from the code. Do not edit it. -->"
PLUMBING = {"explaining", "of", "send", "throw"}  # public in name only
PLAIN_TYPES = {"int": "N", "float": "X", "path": "PATH", "str": "TEXT", "list": "TEXT"}


def commands() -> Iterator[str]:
    yield "# Commands"
    yield NOTICE
    yield (
        "`yolo-deploy COMMAND --help` prints the same text. Results go to stdout, and all messages "
        "go to stderr. [Exit statuses and JSON](exit-statuses.md) says how a command ends."
    )
    yield (
        "`yolo-deploy --install-completion` sets up the completion of commands and flags for bash, "
        "zsh, fish or PowerShell. `--show-completion` prints that script instead."
    )
    group = typer.main.get_command(application(COMMANDS))
    for name, command in group.commands.items():
        own = [each for each in command.params if not describes_checkpoint(command, each)]
        arguments = [argument_name(each) for each in own if each.param_type_name == "argument"]
        yield f"## {name}"
        yield command.help
        yield f"```sh\n{' '.join(['yolo-deploy', name, *arguments, '[FLAGS]'])}\n```"
        yield table(command, own)
        if len(own) < len(command.params):
            yield "It also takes [the flags for a checkpoint](#flags-for-a-checkpoint)."
    export = group.commands["export"]
    yield "## Flags for a checkpoint"
    yield "These say which network a checkpoint belongs to. See [Checkpoints](checkpoints.md)."
    yield table(export, [each for each in export.params if describes_checkpoint(export, each)])


def describes_checkpoint(command, parameter) -> bool:
    keys = CheckpointOptions.__annotations__.keys()
    return parameter.name in keys and keys <= {each.name for each in command.params}


def argument_name(parameter) -> str:
    name = (parameter.metavar or parameter.name).upper().strip("[].")
    name += "..." if parameter.nargs == -1 else ""
    return name if parameter.required else f"[{name}]"


def table(command, parameters) -> str:
    rows = ["| Argument or flag | Meaning | Default |", "| --- | --- | --- |"]
    for each in parameters:
        usage, text = each.get_help_record(typer.Context(command))
        usage = re.sub(r"<(\w+)[^>]*>", lambda x: PLAIN_TYPES.get(x[1], x[0][1:-1]), usage)
        usage = argument_name(each) if each.param_type_name == "argument" else usage
        default = re.search(r"\[default: ([^];]*)|\[(required)", text)
        meaning = re.sub(r"\\?\[(default|required|x>=).*", "", text)
        # HTML, since a bar inside backticks is escaped differently by each kind of Markdown.
        code = f"<code>{html.escape(usage).replace('|', '&#124;')}</code>"
        shown = default[default.lastindex] if default else ""
        rows.append(f"| {code} | {with_flags(meaning)} | {with_flags(shown)} |")
    return "\n".join(rows)


def with_flags(text: str) -> str:
    return re.sub(r"--[a-z][a-z0-9-]+", r"`\g<0>`", text.strip())


def python() -> Iterator[str]:
    yield "# The Python API"
    yield NOTICE
    yield (
        "Everything here is reached from `import yolo_deploy`. A keyword has the name of the "
        "[command's flag](commands.md), with `_` in place of `-`, except that `--model-arg` is "
        "`model_args`. So the flags' page describes the `**options`. An unknown keyword is a "
        "`TypeError`, and a bad value is an `InputError`. `yolo_deploy.BUNDLED` is the path of "
        "[the bundled model](bundled-model.md)."
    )
    package = griffe.load("yolo_deploy", search_paths=[ROOT])
    first = ["load", "Runner", "Detections", *(f"export.{x}" for x in yolo_deploy.export.__all__)]
    rest = sorted(yolo_deploy.__all__, key=lambda name: (name[0].isupper(), name))
    for name in dict.fromkeys([*first, *rest]):
        member = package[name]
        if member.is_function or member.is_class:
            yield f"## {name}"
            yield from function(member) if member.is_function else class_(name, member)


def class_(name: str, member) -> Iterator[str]:
    yield from docstring(member)
    public = [x for x in member.members.values() if x.name[0] != "_" and x.name not in PLUMBING]
    fields = [x for x in public if x.is_attribute and x.annotation and not x.docstring]
    if fields:
        yield "```python\n" + "\n".join(each.source.strip() for each in fields) + "\n```"
    for each in public:
        if each.docstring:
            yield f"### {name}.{each.name}"
            yield from function(each) if each.is_function else docstring(each)


def function(member) -> Iterator[str]:
    parameters = []
    for each in member.parameters:
        kind = each.kind.name
        if kind == "keyword_only" and "*" not in parameters:
            parameters.append("*")
        if each.name not in ("self", "cls"):
            name = {"var_positional": "*", "var_keyword": "**"}.get(kind, "") + each.name
            name += f": {each.annotation}" if each.annotation else ""
            has_default = each.default is not None and not kind.startswith("var")
            parameters.append(f"{name} = {each.default}" if has_default else name)
    start = f"{'async ' if 'async' in member.labels else ''}def {member.name}("
    inside = ", ".join(parameters)
    if len(start + inside) > 60:
        inside = "".join(f"\n    {each}," for each in parameters) + "\n"
    yield f"```python\n{start}{inside}) -> {member.returns}\n```"
    yield from docstring(member)


def docstring(member) -> Iterator[str]:
    """A docstring's sections as Markdown. An entry such as `a, b: text` becomes a list's item."""
    for part in re.split(r"\n\n(?=\S)", member.docstring.value):
        title, _, body = part.partition(":\n")
        if title not in ("Args", "Attributes", "Returns", "Raises"):
            yield part
        elif title == "Returns":
            yield f"**Returns:** {' '.join(body.split())}"
        else:
            yield f"**{'Arguments' if title == 'Args' else title}**"
            entries = (" ".join(x.split()).split(": ", 1) for x in re.split(r"\n    (?=\S)", body))
            yield "\n".join(f"- `{'`, `'.join(x.split(', '))}`: {text}" for x, text in entries)


def main(check: bool) -> None:
    for write in (commands, python):
        path = ROOT / "docs" / "reference" / f"{write.__name__}.md"
        text = "\n\n".join(write()) + "\n"
        if not check:
            path.write_text(text, "utf-8")
        elif path.read_text("utf-8") != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date. Run `make reference`.")


if __name__ == "__main__":
    main(check="--check" in sys.argv)
