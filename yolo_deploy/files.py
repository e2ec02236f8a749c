"""Reading users' text files, and writing files whole or not at all."""

import errno
import itertools
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from yolo_deploy.errors import InputError, RuntimeFailure

StrPath = str | os.PathLike[str]

NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with or without a byte order mark."""
    with (
        InputError.explaining(f"cannot read {path}", OSError),
        InputError.explaining(f"{path} must be saved as UTF-8 text", UnicodeError),
    ):
        return path.read_text(encoding="utf-8-sig")


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the spaces around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def require_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a readable file that is not empty."""
    with InputError.explaining(f"cannot read {path}", OSError), path.open("rb") as file:
        if not file.read(1):
            raise InputError(f"{path} is empty")


def require_writable(path: Path) -> None:
    """Raise `InputError` if `path` cannot be written. Call it before a long job, not after."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    with InputError.explaining(f"cannot write {path}", OSError):
        tempfile.TemporaryFile(dir=folder).close()


class FreshNames:
    """Hands out names in a folder that no file has and no other process is about to write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last_taken: dict[str, int] = {}  # for `photo.jpg`, 3 if `photo-3.jpg` was taken

    @contextmanager
    def claim(self, stem: str, suffix: str) -> Iterator[Path]:
        """Hold the first free name of `photo.jpg`, `photo-2.jpg` and so on while the block runs."""
        with InputError.explaining(f"cannot write to {self.folder}", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            path, marker = self._reserve(stem, suffix)
        try:
            yield path
        finally:
            marker.unlink(missing_ok=True)

    def _reserve(self, stem: str, suffix: str) -> tuple[Path, Path]:
        """Return a free name, and a hidden marker file that only one process can have created."""
        for number in itertools.count(self._last_taken.get(stem + suffix, 0) + 1):
            name = stem + suffix if number == 1 else f"{stem}-{number}{suffix}"
            marker = self.folder / f".{zlib.crc32(os.fsencode(name.casefold())):08x}.claim"
            with suppress(FileExistsError):
                marker.touch(exist_ok=False)
                if not os.path.lexists(self.folder / name):
                    break
                marker.unlink()
            self._last_taken[stem + suffix] = number
        return self.folder / name, marker


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Raises `RuntimeFailure` if a disk fills up meanwhile."""
    try:
        with tempfile.TemporaryDirectory(prefix="yolo-deploy-") as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        # A write to an open file fails without naming that file.
        place = str(error.filename2 or error.filename or tempfile.gettempdir())
        place = place.removeprefix("file:")  # FFmpeg names a file so
        raise RuntimeFailure(
            f"cannot write to {place}: {error.strerror}. "
            "Make room there, or set TMPDIR to another folder for temporary files."
        ) from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a scratch path to write. If the block ends well, it becomes `target`.

    Files written beside the scratch path, such as a sidecar, arrive beside `target`. A file that
    is replaced keeps its mode. After an error or an interrupt the old files are all still there.

    Raises `InputError` if `target` cannot be written, and `RuntimeFailure` if the temporary folder
    is full. Any other exception from the block passes through unchanged.
    """
    require_writable(target)
    with scratch_folder() as scratch:
        yield scratch / target.name
        with InputError.explaining(f"cannot write {target}", OSError):
            _publish(scratch, target)


def _publish(scratch: Path, target: Path) -> None:
    """Move the files of the scratch folder into the folder of `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # A rename is atomic only within one disk, so first bring the files to the target's disk.
    with tempfile.TemporaryDirectory(".partial", ".", target.parent) as nearby:
        files = [Path(shutil.move(file, nearby)) for file in sorted(scratch.iterdir())]
        for file in files:
            _flush_and_copy_rights(file, target)
        if len(files) == 1:
            files[0].replace(target.with_name(files[0].name))
        else:
            _replace_together(files, target)


def _flush_and_copy_rights(file: Path, target: Path) -> None:
    """Flush a new file to disk, and give it the access rights of the one that it replaces."""
    with file.open("rb+") as written:
        os.fsync(written.fileno())
    old = target.with_name(file.name)
    require_writable(old)
    # A first sidecar is as private as the file that it belongs to.
    template = old if old.exists() else target
    with suppress(OSError, AttributeError):  # not every user or system may set a group
        os.chown(file, -1, template.stat().st_gid)
    with suppress(FileNotFoundError, PermissionError):  # nothing is replaced, or FAT has no modes
        shutil.copymode(template, file)


def _replace_together(files: list[Path], target: Path) -> None:
    """Replace `target` and its sidecars, so that a new file is never paired with an old one.

    No system renames two files at once. So the old target leaves first and the new one comes
    last. A process that is killed in between leaves the old files as `NAME.XXXXXXXX.old`.
    """
    files = sorted(files, key=lambda file: file.name == target.name)
    places = [target.with_name(file.name) for file in files]
    ending = f".{secrets.token_hex(4)}.old"
    taken = [place for place in reversed(places) if os.path.lexists(place)]
    set_aside = [(place, place.with_name(place.name + ending)) for place in taken]
    moves = [*set_aside, *zip(files, places, strict=True)]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):  # the last move may not have happened
                destination.replace(source)
        raise
    for _, old in set_aside:
        old.unlink()
