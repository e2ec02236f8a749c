"""What every command does alike: exit statuses, JSON, help, completion and a terminal."""

import os
import re
import shutil
import struct
import subprocess
import sys
from contextlib import suppress

import pytest

from yolo_deploy.cli.app import COMMANDS
from yolo_deploy.cli.console import wrapped

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("status", "line"),
    [
        (1, "bench missing.onnx"),
        (1, "eval m.onnx --data missing"),
        (1, "compare m.onnx missing.onnx --images voc"),
        (1, "verify missing.onnx --against m.onnx"),
        (1, "export damaged.onnx -o out.onnx"),
        (1, "inspect damaged.onnx"),
        (2, "bench m.onnx --bogus"),
        (2, "bench m.onnx --batch 0"),
        (2, "bench m.onnx --frame-size wide"),
        (2, "bench m.onnx --plot a.txt"),
        (2, "predict m.onnx voc --conf 7"),
        (2, "predict m.onnx voc --runtime nope"),
        (2, "predict m.onnx voc --device tpu"),
        (2, "eval m.onnx --data voc --min-map 50"),
        (2, "compare m.onnx m.onnx"),
        (2, "verify m.onnx"),
        (2, "export m.onnx"),
        (2, "optimize m.onnx -o out.txt"),
        (3, "verify m.onnx --against other.onnx"),
        (3, "eval other.onnx --data voc --min-map 0.9"),
        (3, "compare m.onnx other.onnx --images voc"),
    ],
)
def test_a_failure_has_its_status_and_one_json_result(
    cli, machine, swatch_onnx, other_onnx, scenes, tmp_path, monkeypatch, status, line
):
    monkeypatch.chdir(tmp_path)
    for name, target in {"m.onnx": swatch_onnx, "other.onnx": other_onnx, "voc": scenes}.items():
        (tmp_path / name).symlink_to(target)
    stored = swatch_onnx.read_bytes()
    (tmp_path / "damaged.onnx").write_bytes(stored.replace(b'"conf": 0.25', b'"conf": 7.25'))
    result = cli(*line.split(), "--json", fails="rror")
    assert (result.status, result.json["passed"]) == (status, False)
    assert cli(*line.split(), fails="rror").status == status


@pytest.fixture(scope="module")
def other_onnx(tmp_path_factory):
    """The swatch network with red and blue mixed up."""
    from tests.swatches import OPTIONS, Swatches
    from yolo_deploy.export import to_onnx

    module = Swatches()
    module.middle.weight.data = module.middle.weight.data.flip(0)
    to_onnx(module, path := tmp_path_factory.mktemp("other") / "other.onnx", **OPTIONS)
    return path


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_panels_that_fit_and_lose_no_words(cli, command):
    printed = cli(command, "--help").out
    assert "╭─ Output ─" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert "…" not in printed
    assert ("[default:" in printed) is (command not in ("doctor", "inspect"))


def test_a_shell_completes_commands_and_flags(tmp_path):
    def completions(words):
        asked = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        environment = os.environ | asked | {"_YOLO_DEPLOY_COMPLETE": "complete_bash"}
        command = [sys.executable, "-m", "yolo_deploy"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    assert completions("yolo-deploy com").split() == ["compare"]
    assert completions("yolo-deploy compare --min").split() == ["--min-agreement"]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one two-three four", ["one", "two-three", "four"]),
        ("  an indented line", ["  an", "  indented", "  line"]),
        ("a /very/long/path/name b", ["a", "/very/long/path/name", "b"]),
        ("Now, run: yolo-deploy verify m.onnx", ["Now, run:", "  yolo-deploy verify m.onnx"]),
        ("a\n\n  --keep-fp32 a --keep-fp32 b", ["a", "", "  --keep-fp32 a --keep-fp32 b"]),
    ],
)
def test_prose_breaks_between_words_and_a_command_stays_whole(text, lines):
    assert wrapped(text, 10).split("\n") == lines


def on_a_terminal(*arguments, columns):
    """The pieces of output between the terminal's line breaks and carriage returns."""
    pty, termios, fcntl = map(pytest.importorskip, ("pty", "termios", "fcntl"))
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, columns, 0, 0))
    command = [sys.executable, "-m", "yolo_deploy", *map(str, arguments)]
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "LANG": "C.UTF-8"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        written = b""
        with suppress(OSError):  # the terminal closes with the process
            while data := os.read(ours, 65536):
                written += data
    os.close(ours)
    return re.split(r"[\r\n]", re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", written.decode()))


def test_on_a_terminal_messages_keep_clear_of_the_bar_and_the_edge(
    export_swatches, scenes, tmp_path
):
    fixed = shutil.copy(export_swatches(fixed_thresholds=(0.9, 0.5)), tmp_path)
    lines = on_a_terminal("eval", fixed, "--data", scenes, columns=50)
    (message,) = (line for line in lines if "has conf fixed" in line)
    assert any("━" in line for line in lines)
    assert message.startswith("swatches.onnx has conf fixed at 0.9")
    assert max(len(line) for line in lines if "/" not in line) <= 50
