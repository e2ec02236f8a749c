"""Reading and writing the metadata of an ONNX file or an engine, with no runtime installed."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from yolo_deploy.errors import InputError
from yolo_deploy.files import read_text, require_file, staged
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import KEY, Metadata, from_json, to_json

METADATA_PROPS = 14  # the field's number in ONNX's ModelProto


def sidecar(engine: Path) -> Path:
    """The JSON file that goes with an engine."""
    return engine.with_name(engine.name + ".json")


def sha256(path: Path) -> str:
    """A file's digest, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_metadata(path: Path) -> Metadata:
    """What an artifact records. Raises `InputError` if it is missing, damaged or too new."""
    if FileKind.of(path) is FileKind.ENGINE:
        return _engine_metadata(path)
    if (text := _stored_text(path)) is None:
        raise bare_file_error(path)
    return from_json(text, Metadata, path)


def is_bare(path: Path) -> bool:
    """Whether this is an ONNX file with no spec. Raises `InputError` if it is damaged."""
    return FileKind.of(path) is FileKind.ONNX and path.is_file() and _stored_text(path) is None


def bare_file_error(path: Path) -> InputError:
    """The error for running an ONNX file that has no spec."""
    command = shlex.join(["yolo-deploy", "export", str(path), "-o", "detector.onnx"])
    return InputError(
        f"{path} was not written by yolo-deploy: it has no spec in its metadata, so nothing says "
        "how to feed it and read its output. If it is a bare network, as from `torch.onnx.export`, "
        f"make a detector of it: {command} --dialect NAME. If you do not know the dialect, give "
        "--expect FILE.jsonl in its place."
    )


def write_metadata(path: Path, metadata: Metadata) -> None:
    """Give a new artifact, which has none yet, its metadata."""
    if FileKind.of(path) is FileKind.ENGINE:
        sidecar(path).write_text(to_json(metadata), "utf-8")
    else:
        _append_entry(path, to_json(metadata))


def update_metadata(path: Path, records: Mapping[str, object]) -> None:
    """Set some keys of an artifact's metadata, whole or not at all.

    The other keys stay as they were written, so the release that wrote the file still reads it.
    """

    def updated(text: str | bytes) -> str:
        return to_json(msgspec.json.decode(text) | records)

    if FileKind.of(path) is FileKind.ENGINE:
        with staged(sidecar(path).resolve()) as scratch:
            scratch.write_text(updated(read_text(sidecar(path))), "utf-8")
        return
    with staged(path.resolve()) as scratch:  # through a link, to the file that it names
        with shutil.copyfile(path, scratch).open("rb+") as file:
            text, old_entry = _find_entry(file)
            file.seek(old_entry.stop)
            rest = file.read()
            file.seek(old_entry.start)
            file.write(rest)
            file.truncate()
        _append_entry(scratch, updated(text or "{}"))


def rebuild_advice(path: Path, metadata: Metadata) -> str:
    """What an engine was built for, and the command that builds it here."""
    assert metadata.engine
    engine = metadata.engine
    return (
        f"It was built by {engine.builder} {engine.builder_version} for "
        f"{engine.gpu or 'SM 8.0 and later'}. Rebuild it on this machine: "
        f"yolo-deploy export MODEL.onnx -o {path.name}"
    )


def _stored_text(path: Path) -> bytes | None:
    require_file(path)
    with (
        path.open("rb") as file,
        InputError.explaining(f"{path} is truncated or not ONNX", ValueError),
    ):
        return _find_entry(file)[0]


def _engine_metadata(path: Path) -> Metadata:
    if not path.is_file():
        require_file(path)
    if not sidecar(path).exists():
        raise InputError(
            f"{path} has no sidecar. Copy {sidecar(path).name} along with the engine, "
            "or rebuild it with `yolo-deploy export`."
        )
    metadata = from_json(read_text(sidecar(path)), Metadata, sidecar(path))
    if not metadata.engine:
        raise InputError(f"{sidecar(path)} describes no engine")
    with InputError.explaining(f"cannot read {path}", OSError):
        if sha256(path) != metadata.engine.sha256:
            raise InputError(
                f"{path} does not match its sidecar's SHA-256: it is empty, truncated or from "
                f"another build. {rebuild_advice(path, metadata)}"
            )
    return metadata


def _append_entry(path: Path, text: str) -> None:
    entry = _field(1, KEY.encode()) + _field(2, text.encode())
    with path.open("ab") as file:  # protobuf merges what is appended
        file.write(_field(METADATA_PROPS, entry))


def _find_entry(file: BinaryIO) -> tuple[bytes | None, range]:
    """Our JSON and its entry's place. It skips the weights, which a parser would load whole."""
    for number, start, length in _fields(file, os.fstat(file.fileno()).st_size):
        if number == METADATA_PROPS:
            stop = file.tell() + length
            entry = {part: file.read(size) for part, _, size in _fields(file, stop)}
            if entry.get(1) == KEY.encode():
                return entry.get(2, b""), range(start, stop)
    return None, range(0)


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each length-delimited field's number, place and length, with `file` at its content."""
    while (start := file.tell()) < end:
        number, wire_type = divmod(_varint(file), 8)
        if not number or wire_type not in (0, 2):
            raise ValueError("its bytes are not those of a model")
        value = _varint(file)
        if wire_type == 2:
            if (stop := file.tell() + value) > end:
                raise ValueError(f"it ends {stop - end:,} bytes early")
            yield number, start, value
            file.seek(stop)


def _field(number: int, content: bytes) -> bytes:
    head, length = bytearray([number * 8 + 2]), len(content)
    while length >= 0x80:
        length, low = divmod(length, 0x80)
        head.append(low | 0x80)
    return bytes([*head, length]) + content


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it ends in the middle of a number")
