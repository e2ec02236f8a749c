"""The README's own examples."""

import re
import shlex
import shutil

import pytest

import yolo_deploy
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_the_readmes_commands_and_python(cli, standin, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text("utf-8")
    shutil.copy(photos["person"], "photo.jpg")
    shutil.copy(yolo_deploy.BUNDLED, "weights.safetensors")
    commands = re.findall(r"^yolo-deploy (.*)", readme, re.M)
    assert len(commands) >= 4
    for command in commands:
        cli(*shlex.split(command, comments=True))
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], {})
    assert "person" in capsys.readouterr().out
