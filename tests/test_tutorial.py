"""The tutorial's commands run in a shell, and print what the page shows."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
# What these print depends on the clock, so only their first line is compared.
TIMED = ("yolo-deploy optimize", "yolo-deploy compare", "yolo-deploy bench")
NEXT = "--- next step ---"


def steps():
    """Each command, with the lines that the page shows under it."""
    blocks = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.S))
    for step in re.split(r"^\$ ", blocks, flags=re.M)[1:]:
        command, *shown = step.splitlines()
        yield command, shown[:1] if command.startswith(TIMED) else shown


def without_figures(line):
    """Of all numbers, only small counts are the same on every machine."""
    figure = r"\b[0-9a-f]{64}\b|\d+\.\d+(e[-+]\d+)?|\d{2,}|\d(?= s\b)"
    return re.sub(figure, "0", " ".join(line.split()))


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    (tmp_path / "export").symlink_to(ROOT / "export")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script = "set -e; trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"
    for command, _ in steps():
        patient = command.replace("curl ", "curl --retry 60 --retry-delay 1 --retry-connrefused ")
        script += f"{patient.replace('8000', port)}\necho; echo {NEXT}\n"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "no_proxy": "*"}

    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    for (command, shown), printed in zip(steps(), done.stdout.split(NEXT)[:-1], strict=True):
        lines = [without_figures(line) for line in printed.splitlines()]
        for line in shown:
            assert line == "..." or without_figures(line) in lines, f"{command}\n{printed}"
    monkeypatch.chdir(tmp_path / "build/tutorial")
    exec(re.search(r"```python\n(import yolo_deploy.*?)```", PAGE, re.S)[1], {})
    assert capsys.readouterr().out.startswith("['cat']")
