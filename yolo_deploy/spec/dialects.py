"""Reading a dialect by its name, from a TOML file or a dict, and writing a spec as such a file."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from yolo_deploy.errors import InputError, YoloDeployError, option
from yolo_deploy.files import read_text
from yolo_deploy.spec.names import DEEPEST, TOO_DEEP, Names, parse_within_limits, read_names
from yolo_deploy.spec.options import CheckpointOptions, DialectSource, as_builtin, given_size
from yolo_deploy.spec.spec import DECODING_KEYS, VOC_NAMES, Dialect, Size, Spec, check_names

BUILT_IN: dict[str, dict[str, Any]] = tomllib.loads(
    read_text(Path(__file__).with_name("dialects.toml"))
)

UPGRADE = "If a newer release wrote this file, upgrade yolo-deploy."
SIZES = ("imgsz", "grid")
BY_CHANNEL = ("mean", "std", "pad_value")
# A key such as a.b.c nests too, and tomllib's time and memory grow with the square of its length.
DEEP_KEY = re.compile(rf"^[^#=,.\n]+(\.[^#=,.\n]+){{{DEEPEST}}}", re.MULTILINE)


class DialectFile(NamedTuple):
    """A dialect, with what its file or its built-in entry also says about the network."""

    dialect: Dialect
    names: tuple[str, ...] | None = None
    imgsz: Size | None = None
    grid: Size | None = None  # columns and rows, which the network's output must then fit
    states_boxes: bool = False  # whether `boxes` was written, as against left at its default

    def class_names(self, given: Names | None) -> tuple[str, ...] | None:
        """The given names, or else the file's. "voc" means VOC's classes in the file's order."""
        if given is None:
            return self.names
        if isinstance(given, str) and given == "voc":
            return self.names if set(self.names or ()) == set(VOC_NAMES) else VOC_NAMES
        return read_names(given)


KEY_TYPES = get_type_hints(Dialect) | get_type_hints(DialectFile)
del KEY_TYPES["dialect"], KEY_TYPES["states_boxes"]


def given_dialect(options: CheckpointOptions, spec: Spec | None) -> DialectFile | None:
    """The dialect that the options name, with whatever it leaves out taken from `spec`."""
    given = None if (dialect := options.get("dialect")) is None else read_dialect(dialect)
    if not spec:
        return given
    given = given or DialectFile(spec.dialect)
    same_size = (given_size(options) or given.imgsz or spec.size) == spec.size
    return given._replace(
        names=given.names or spec.names,
        imgsz=given.imgsz or spec.size,
        grid=given.grid or (Size(spec.columns, spec.rows) if same_size else None),
    )


def no_dialect_error(source: str) -> InputError:
    """The error for a network that comes with no dialect."""
    return InputError(
        f"{source} needs {option('dialect')}, since weights do not say how to read their output. "
        "If you do not know it, `yolo-deploy identify` finds it, and so does an export with "
        f"{option('expect')}."
    )


def size_of_file(
    path: Path,
    width: int | None,
    height: int | None,
    options: CheckpointOptions,
    known: DialectFile | None,
) -> Size | None:
    """The input size of a file that may fix its sides. Raises `InputError` if another is stated."""
    stated = given_size(options) or (known.imgsz if known else None)
    if stated and (width or stated.width, height or stated.height) != stated:
        raise InputError(f"{path} takes images of {width or 'W'}x{height or 'H'}, not of {stated}")
    return Size(width, height) if width and height else stated


def read_dialect(source: DialectSource) -> DialectFile:
    """Look up a built-in dialect, or read a file or a dict, whose keys override any `base`."""
    if isinstance(source, Mapping):
        keys = as_builtin(source)
        for key in SIZES:
            if isinstance(keys.get(key), list):  # (width, height), as the option `imgsz` takes it
                keys[key] = "x".join(map(str, keys[key]))
        return _from_keys(keys, "custom", option("dialect"))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"{option('dialect')} takes a built-in dialect's name, the path of a .toml file or a "
            f"dict with the keys of such a file, not {type(source).__name__}"
        )
    if isinstance(source, str) and source in BUILT_IN:
        return _parse({"name": source} | BUILT_IN[source])
    path = Path(source)
    if not path.suffix and not path.exists():
        raise InputError(
            f"unknown dialect {str(source)!r}: give a .toml file or one of {', '.join(BUILT_IN)}"
        )
    text = read_text(path)
    if DEEP_KEY.search(text):
        raise InputError(f"{path}: {TOO_DEEP}")
    with InputError.explaining(str(path), ValueError):
        fields = parse_within_limits(tomllib.loads, text, path)
    return _from_keys(fields, path.stem, str(path))


def _from_keys(fields: dict[str, Any], name: str, where: str) -> DialectFile:
    try:
        fields.pop("usual_grid", None)  # in files of format 2, it helped to guess the input size
        base = fields.pop("base", None)
        if base not in (None, *BUILT_IN):
            raise InputError(f"`base` must be one of {', '.join(BUILT_IN)}, not {base!r}")
        if not isinstance(fields.get("layout", ""), str) and "box_order" in fields:
            raise InputError("`box_order` cannot go with a `layout` that lists the fields")
        if fields.get("min_box_conf") is False:  # TOML has no null to switch it off with
            fields["min_box_conf"] = None
        return _parse({"name": name} | BUILT_IN.get(base, {}) | fields)
    except YoloDeployError as error:
        raise InputError(f"{where}: {error}") from error


def _parse(written: dict[str, Any]) -> DialectFile:
    fields = {key: _convert(key, value) for key, value in written.items()}
    beside = {key: fields.pop(key) for key in DialectFile._fields if key in fields}
    if "names" in beside:
        check_names(beside["names"])
    return DialectFile(Dialect(**fields), **beside, states_boxes="boxes" in fields)


def _convert(key: str, value: object) -> Any:
    """Convert a value from a file to its key's type. Raises `InputError` that names the key."""
    if key not in KEY_TYPES:
        guess = difflib.get_close_matches(key, KEY_TYPES, n=1)
        hint = f"did you mean `{guess[0]}`?" if guess else f"the keys are {', '.join(KEY_TYPES)}."
        raise InputError(f"unknown key `{key}`; {hint} {UPGRADE}")
    if key in SIZES:
        try:
            return Size.parse(value)
        except InputError as error:
            raise InputError(f"`{key}`: {error}") from error
    if (allowed := choices(key)) and isinstance(value, str) and value not in allowed:
        other = " or a list of fields" if key == "layout" else ""
        raise InputError(f"`{key}` must be one of {allowed}{other}, not {value!r}. {UPGRADE}")
    if key in BY_CHANNEL:
        values = value if isinstance(value, list) else [value]
        value = values * 3 if len(values) == 1 else values
    with InputError.explaining(f"`{key}`", msgspec.ValidationError):
        return msgspec.convert(value, KEY_TYPES[key])


def choices(key: str) -> tuple[str, ...]:
    """The words that a key of a dialect may be set to."""
    kinds = (KEY_TYPES[key], *get_args(KEY_TYPES[key]))
    return tuple(word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind))


def to_toml(spec: Spec, untested: Collection[str] = ()) -> str:
    """The text of a dialect file for this spec, written as changes to the nearest built-in.

    The keys in `untested` are always written, with a comment that says so.
    """
    own = msgspec.to_builtins(spec.dialect)
    del own["name"]

    def changes(base: str) -> dict[str, Any]:
        theirs = msgspec.to_builtins(read_dialect(base).dialect)
        return {key: value for key, value in own.items() if value != theirs[key]}

    base = min(BUILT_IN, key=lambda name: len(changes(name)))
    fields = {"base": base} | changes(base) | {key: own[key] for key in untested}
    sides = (spec.columns, spec.rows, spec.cells)
    if not fields.get("channels_first") and spec.cell_width not in sides:
        fields.pop("channels_first", None)
    if not isinstance(spec.dialect.layout, str):
        fields.pop("box_order", None)
    square = spec.size.width == spec.size.height
    fields["imgsz"] = spec.size.width if square else str(spec.size)
    if not square or spec.columns != spec.rows:
        fields["grid"] = str(Size(spec.columns, spec.rows))
    if spec.dialect.decoded:
        kept = {key: fields[key] for key in fields if key not in (*DECODING_KEYS, "grid")}
        fields = kept | {"layout": "decoded"}
    fields["names"] = spec.names
    # JSON spells these strings, numbers and lists as TOML does.
    return "".join(
        f"{key} = {json.dumps(False if value is None else value, ensure_ascii=False)}"
        + ("  # untested: compare it with your code\n" if key in untested else "\n")
        for key, value in fields.items()
    )
