import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from yolo_deploy import InputError, RuntimeFailure
from yolo_deploy.files import FreshNames, staged

# Publishes an engine and its sidecar, and sends itself a signal just after its nth rename.
PUBLISHER = """
import os, signal, sys
from pathlib import Path
from yolo_deploy.files import staged

target, number, renames = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
replace = os.replace
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored

def replace_and_signal(*paths):
    global renames
    replace(*paths)
    renames -= 1
    if renames == 0:
        os.kill(os.getpid(), number)

os.replace = replace_and_signal
with staged(target) as scratch:
    scratch.write_text("new")
    scratch.with_name("m.engine.json").write_text("new")
"""
OLD = {"m.engine": "old", "m.engine.json": "old"}
NEW = {"m.engine": "new", "m.engine.json": "new"}


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}


def publish_pair(folder):
    with staged(folder / "m.engine") as scratch:
        for name, text in NEW.items():
            scratch.with_name(name).write_text(text)


def publish_until(folder, number, renames):
    arguments = [folder / "m.engine", str(number), str(renames)]
    environment = os.environ | {"TMPDIR": str(folder.parent)}
    command = [sys.executable, "-c", PUBLISHER, *arguments]
    return subprocess.run(command, env=environment, capture_output=True).returncode


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "out").mkdir()
    for name, text in OLD.items():
        (folder / name).write_text(text)
    return folder


def test_both_files_are_replaced_and_nothing_else_is_left(folder):
    publish_pair(folder)
    assert contents(folder) == NEW
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("renames", [1, 2, 3, 4])
def test_ctrl_c_while_publishing_leaves_the_old_files(folder, renames):
    assert publish_until(folder, signal.SIGINT, renames) == -signal.SIGINT
    assert contents(folder) == OLD
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("renames", [1, 2, 3, 4])
def test_a_kill_while_publishing_mixes_no_pair_and_loses_no_old_file(folder, renames):
    assert publish_until(folder, signal.SIGKILL, renames) == -signal.SIGKILL
    left = contents(folder)
    assert "m.engine" not in left or left["m.engine"] == left["m.engine.json"]
    assert list(left.values()).count("old") == 2


@pytest.mark.parametrize("failing", [1, 2, 3, 4])
def test_a_rename_that_fails_leaves_the_old_files(folder, monkeypatch, failing):
    replace, calls = Path.replace, []

    def fail_once(source, destination):
        calls.append(source)
        if len(calls) == failing:
            raise OSError(errno.EIO, "the disk failed")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises(InputError, match=r"cannot write .*m\.engine: the disk failed"):
        publish_pair(folder)
    assert contents(folder) == OLD


def test_a_file_that_the_block_misses_is_not_blamed_on_the_target(folder):
    with pytest.raises(FileNotFoundError, match=r"missing\.txt"), staged(folder / "m.engine"):
        (folder / "missing.txt").read_text()
    assert contents(folder) == OLD


@pytest.mark.parametrize("named", [None, "/scratch/part.onnx"])
def test_a_full_temporary_folder_is_named(folder, named):
    with pytest.raises(RuntimeFailure, match="TMPDIR") as raised, staged(folder / "m.engine"):
        raise OSError(errno.ENOSPC, "No space left on device", named)
    assert f"to {named or tempfile.gettempdir()}: No space left" in str(raised.value)
    assert contents(folder) == OLD


def test_a_folder_in_the_sidecars_place_stops_the_write(folder):
    (folder / "m.engine.json").unlink()
    (folder / "m.engine.json").mkdir()
    with pytest.raises(InputError, match="it is a folder"):
        publish_pair(folder)
    assert contents(folder) == {"m.engine": "old"}


@pytest.mark.parametrize("mode", [0o400, 0o640, 0o755])
def test_a_replaced_file_keeps_its_mode_and_lends_it_to_a_first_sidecar(folder, mode):
    (folder / "m.engine.json").unlink()
    (folder / "m.engine").chmod(mode)
    publish_pair(folder)
    assert [stat.S_IMODE((folder / name).stat().st_mode) for name in NEW] == [mode, mode]


def test_two_writers_never_get_one_name(tmp_path):
    (tmp_path / "a.jpg").write_text("mine")
    with (
        FreshNames(tmp_path).claim("a", ".jpg") as first,
        FreshNames(tmp_path).claim("a", ".jpg") as second,
    ):
        assert (first.name, second.name) == ("a-2.jpg", "a-3.jpg")
    assert contents(tmp_path) == {"a.jpg": "mine"}
