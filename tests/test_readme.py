"""The README's own examples."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.plain_detect import detect

pytestmark = pytest.mark.slow


def test_the_readmes_commands_and_python(cli, standin, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text("utf-8")
    shutil.copy(photos["person"], "photo.jpg")
    shutil.copytree(".", "photos")
    Path("classes.txt").write_text("0\n1\n2\n3")
    Path("detect.py").write_text("from tests.plain_detect import detect")
    shell = "".join(re.findall(r"```sh\n(.*?)```", readme, re.S))
    commands = re.findall(r"^yolo-deploy (.*)", shell, re.M)
    assert len(commands) >= 3
    for command in commands:
        cli(*shlex.split(command, comments=True))
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], {})
    printed = re.findall(r"'(\d)'", capsys.readouterr().out)
    classes = [str(each) for each in detect("photo.jpg")[2].tolist()]
    assert printed == classes != []
