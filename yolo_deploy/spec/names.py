"""Class names, from a list or from a text, JSON or YAML file."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import yaml

from yolo_deploy.errors import InputError, listed
from yolo_deploy.files import StrPath, read_lines, read_text
from yolo_deploy.spec.spec import VOC_NAMES, check_names

Names = StrPath | Sequence[str]

# Where a file that holds more than the names keeps them.
NAME_KEYS = ("names", "classes", "class_names", "labels", "id2label")
WHOLE_NUMBER = re.compile(r"\s*\d{1,9}(\.0*)?\s*")
# Limits on a JSON, YAML or TOML file of names or settings.
DEEPEST = 32
LONGEST = 5_000_000  # characters and items
TOO_DEEP = f"it nests lists or maps more than {DEEPEST} deep. Write it with fewer levels."


def read_names(source: Names) -> tuple[str, ...]:
    """Class names in the order of their ids.

    `source` is a list, "voc", a file with one name a line, or a JSON or YAML file in a form that
    `names_by_id` takes. Raises `InputError` if the names or their order are in doubt.
    """
    if isinstance(source, str) and source == "voc":
        return VOC_NAMES
    if not isinstance(source, str | os.PathLike):
        return _in_order(names_by_id(source))
    path = Path(source)
    structured = path.suffix.lower() in (".json", ".yaml", ".yml")
    content = read_document(path) if structured else read_lines(path)
    try:
        if not structured and read_text(path).lstrip().startswith(("{", "['", '["', "[\n")):
            raise InputError("a list or a map must be in a file whose name ends in .json or .yaml")
        return _in_order(names_by_id(content))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def default_names(count: int, preferred: Sequence[str] | None = None) -> tuple[str, ...]:
    """Names for `count` classes: `preferred` or VOC's if there are that many, or else numbers."""
    for names in (preferred, VOC_NAMES):
        if names and len(names) == count:
            return tuple(names)
    return tuple(map(str, range(count)))


def names_by_id(content: object) -> dict[int, str]:
    """Read a list of names, `{id: name}` or `{name: id}`, bare or under one of `NAME_KEYS`."""
    if isinstance(content, Mapping):
        inner = [content[key] for key in NAME_KEYS if isinstance(content.get(key), list | dict)]
        if len(inner) > 1:
            raise InputError(f"more than one of {', '.join(NAME_KEYS)} could hold the class names")
        content = inner[0] if inner else content
    if isinstance(content, Mapping):
        pairs = _id_name_pairs(content)
    elif isinstance(content, Iterable) and not isinstance(content, str | set | frozenset):
        pairs = list(enumerate(content))
    else:
        raise InputError("class names must be a list, or a map between ids and names")
    by_id = {number: _name_text(name) for number, name in pairs}
    if len(by_id) < len(pairs):
        raise InputError("two class names have the same id")
    check_names(list(by_id.values()))
    return dict(sorted(by_id.items()))


def _id_name_pairs(content: Mapping[object, object]) -> list[tuple[int, object]]:
    """A map's `(id, name)` pairs, whichever side holds the ids."""
    forward = list(content.items())
    backward = [(value, key) for key, value in forward]
    readings = [
        [(int(float(str(number))), name) for number, name in pairs]
        for pairs in (forward, backward)
        if all(WHOLE_NUMBER.fullmatch(str(number)) for number, _ in pairs)
    ]
    if not readings:
        raise InputError(
            "expected a list of class names or a map between names and whole-number ids, bare or "
            f"under one of {', '.join(NAME_KEYS)}"
        )
    # The names may be numbers too. Then the ids are the side that counts up from the start.
    counting = [pairs for pairs in readings if _counts_up([number for number, _ in pairs])]
    orders = {tuple(str(name) for _, name in sorted(pairs)) for pairs in counting}
    if len(orders) > 1:
        raise InputError("either side of the map could be the ids, so write the names as a list")
    return (counting or readings)[0]


def _name_text(name: object) -> str:
    if not isinstance(name, str | Integral) or isinstance(name, bool):
        raise InputError(f"a class name must be text, not {name!r:.60}")
    return str(name).strip().replace("\N{NO-BREAK SPACE}", " ")


def _in_order(by_id: dict[int, str]) -> tuple[str, ...]:
    if not _counts_up(list(by_id)):
        ids = listed([str(number) for number in by_id], 12)
        raise InputError(f"the class ids must count up from 0 or 1 with no gap, not {ids}")
    return tuple(by_id.values())


def _counts_up(ids: Sequence[int]) -> bool:
    """Whether the ids run without a gap from 0, or from 1 where 0 is the background."""
    return sorted(ids) in (list(range(len(ids))), list(range(1, len(ids) + 1)))


# JSON, YAML and TOML of a bounded size


def read_document(path: Path) -> object:
    """Parse JSON or YAML. Every YAML scalar stays text, so that `no` and `010` can be names."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        with InputError.explaining(f"{path} is not valid JSON", ValueError):
            return parse_within_limits(json.loads, text, path)
    with InputError.explaining(
        f"{path} is not valid YAML", yaml.YAMLError, ValueError, OverflowError
    ):
        return parse_within_limits(lambda text: yaml.load(text, yaml.BaseLoader), text, path)


def parse_within_limits(parse: Callable[[str], Any], text: str, path: Path) -> Any:
    """Parse the text of `path`. Raises `InputError` if it is past `DEEPEST` or `LONGEST`."""
    try:
        document = parse(text)
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    # Measure each level before listing the next: a few YAML aliases can stand for billions.
    level, length = [document], 0
    for _ in range(DEEPEST + 1):
        length += sum(len(each) for each in level if isinstance(each, str | list | dict))
        if length > LONGEST:
            raise InputError(
                f"{path}: it holds more than {LONGEST:,} characters and items, counting a YAML "
                "alias as all that it stands for. Leave out what is not needed."
            )
        groups = [each for each in level if isinstance(each, list | dict)]
        if not groups:
            return document
        level = [x for each in groups for x in (each.values() if isinstance(each, dict) else each)]
    raise InputError(f"{path}: {TOO_DEEP}")
