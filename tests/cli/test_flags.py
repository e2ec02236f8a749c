import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

from tests.swatches import NAMES, Swatches, scene
from yolo_deploy.cli import flags
from yolo_deploy.cli.app import COMMANDS
from yolo_deploy.errors import InputError
from yolo_deploy.spec.flags import Flag, Options
from yolo_deploy.spec.options import CheckpointOptions

ONE_VALUE = {"train": "--epochs", "triton": "--output", "doctor": None}


@pytest.mark.parametrize("command", [name for name in COMMANDS if ONE_VALUE.get(name, True)])
def test_a_second_value_never_silently_wins(cli, command):
    flag = ONE_VALUE.get(command, "--imgsz")
    cli(command, "file", flag, "1", f"{flag}=2", fails=f"{flag} takes one value")


def test_help_imports_neither_numpy_nor_pytorch():
    program = """if True:
        import contextlib, sys
        sys.modules["numpy"] = sys.modules["torch"] = None
        from yolo_deploy.cli.app import run
        for command in ("export", "optimize", "verify", "train"):
            with contextlib.suppress(SystemExit):
                run([command, "--help"])
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert all(flag in printed for flag in ("--throughput", "--max-loss", "--record", "--epochs"))


@dataclass(frozen=True, kw_only=True)
class PaintOptions(Options):
    coat_count: Annotated[int, Flag("How many coats.", least=1)] = 2
    colour: Annotated[Literal["red", "blue"] | None, Flag("The colour.")] = None
    rooms: Annotated[str | list[str] | None, Flag("Where.", "ROOM", parsed_as=list[str])] = None
    gloss: Annotated[bool, Flag("Off by default.")] = False
    primer: Annotated[bool | None, Flag("On, off or left open.")] = None


def invoke(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_fields_of_a_struct_become_flags():
    given = []

    @flags.takes_options
    def paint(options: PaintOptions):
        given.append(options)

    invoke(paint)
    invoke(paint, "--coat-count", "3", "--colour", "red", "--gloss", "--no-primer")
    invoke(paint, "--rooms", "hall", "--rooms", "attic")
    assert given == [
        PaintOptions(),
        PaintOptions(coat_count=3, colour="red", gloss=True, primer=False),
        PaintOptions(rooms=["hall", "attic"]),
    ]
    for refused in ("--coat-count=0", "--colour=green", "--no-gloss"):
        assert invoke(paint, refused).exit_code == 2
    assert "How many coats." in invoke(paint, "--help").output


def model_arguments(*pairs):
    given = {}

    @flags.takes_checkpoint
    def command(options: CheckpointOptions):
        given.update(options)

    invoke(command, *(f"--model-arg={pair}" for pair in pairs))
    return given["model_args"]


def test_model_arguments_are_python_or_json_or_text():
    found = model_arguments("S = 7", "a=false", "b=None", "c={'k': 1e-3}", "d=vgg16", "e=x=y")
    assert found == {"S": 7, "a": False, "b": None, "c": {"k": 0.001}, "d": "vgg16", "e": "x=y"}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [(["S"], "KEY=VALUE"), (["S=7", "S=14"], "S twice"), (["c={k: 1}"], "quotes")],
)
def test_model_arguments_in_doubt(pairs, message):
    with pytest.raises(InputError, match=message):
        model_arguments(*pairs)


def test_the_checkpoint_flags_work_together(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "from tests.swatches import Swatches\nclass Net(Swatches):\n"
        "    def forward(self, images):\n        print('called')\n"
        "        return super().forward(images), None"
    )
    (tmp_path / "classes.json").write_text(json.dumps({name: NAMES.index(name) for name in NAMES}))
    blind = Swatches().state_dict() | {"middle.weight": torch.zeros(3, 3, 1, 1)}
    torch.save({"model": blind, "ema": Swatches().state_dict()}, "last.pt")
    Image.fromarray(scene(0)).save("scene.png")
    result = cli(
        *("predict", "last.pt", "scene.png", "--json", "--model", "net:Net", "--imgsz", "64x32"),
        *("--dialect", "aladdinpersson", "--names", "classes.json", "--weights-key", "ema"),
        *("--output-layer", "head"),
    )
    assert len(json.loads(result.out)["xyxy"]) == 2  # the lit cell is stretched over two
