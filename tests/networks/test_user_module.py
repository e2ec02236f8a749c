"""Projects in the layouts that people use. Each one's network shows which `WIDTH` it imported."""

import builtins
import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from tests import swatches
from tests.helpers import ROOT
from yolo_deploy.errors import InputError
from yolo_deploy.networks.checkpoint import open_checkpoint
from yolo_deploy.networks.user_module import build_user_module

pytestmark = pytest.mark.slow

NET = "\nfrom torch import nn\ndef Net(): return nn.Linear(1, WIDTH)\n"
RIGHT, WRONG = "WIDTH = 5", "WIDTH = 9"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write a project's files, and go to its root."""

    def write(files, folder="project"):
        for name, text in files.items():
            (file := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        monkeypatch.chdir(tmp_path / folder)
        return tmp_path / folder

    return write


def width(reference, **arguments):
    with build_user_module(reference, arguments) as module:
        return module.out_features


def import_state():
    return list(sys.path), list(sys.meta_path), dict(vars(builtins))


LAYOUTS = {
    "neighbour": ("from parts import WIDTH", {"models/parts.py": RIGHT, "parts.py": WRONG}),
    "relative": ("from .parts import WIDTH", {"models/parts.py": RIGHT}),
    "rooted": ("import models.parts\nWIDTH = models.parts.WIDTH", {"models/parts.py": RIGHT}),
    "in the root": ("from config import WIDTH", {"config.py": RIGHT}),
    "two utils": ("from utils.sizes import *", {"utils/sizes.py": RIGHT, "models/utils.py": WRONG}),
    "by name": (
        "import importlib\nWIDTH = importlib.import_module('models.parts').WIDTH",
        {"models/parts.py": RIGHT},
    ),
    "own path": (
        "import sys\nsys.path.insert(0, 'lib')\nfrom parts import WIDTH\nsys.path.remove('lib')",
        {"lib/parts.py": RIGHT},
    ),
    "one registry": (
        "from .registry import found\nimport models.blocks\nWIDTH = found[0]",
        {
            "models/registry.py": "found = []",
            "models/blocks.py": "from models.registry import *\nfound += [5]",
        },
    ),
}


@pytest.mark.parametrize("init", [{}, {"models/__init__.py": ""}], ids=["folder", "package"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_is_imported_from_the_projects_root(project, layout, init):
    imports, files = LAYOUTS[layout]
    if init and layout == "neighbour":
        files = {"models/parts.py": RIGHT}  # in a package, the root's would be the right one
    project(files | init | {"models/net.py": imports + NET})
    before, modules = import_state(), set(sys.modules)
    assert width("models/net.py:Net") == 5
    assert import_state() == before
    assert not {"models", "utils", "config", "parts", "net"} & (set(sys.modules) - modules)


def test_a_package_by_its_dotted_name_or_from_elsewhere(project, monkeypatch, tmp_path):
    root = project(
        {
            "src/yolo/__init__.py": RIGHT,
            "src/yolo/nets/__init__.py": "from .v1 import Net",
            "src/yolo/nets/v1.py": "from .. import WIDTH\nimport yolo.nets" + NET,
        }
    )
    assert width("yolo.nets.v1:Net") == width("yolo.nets:Net") == 5
    monkeypatch.chdir(tmp_path.parent)
    assert width(f"{root}/src/yolo/nets/v1.py:Net") == 5
    assert width(f"{root}/src/yolo/nets/__init__.py:Net") == 5


def test_an_installed_module_takes_arguments():
    assert width("torch.nn:Linear", in_features=2, out_features=3) == 3


@pytest.mark.parametrize("name", ["yolo-v1.py", "yolo.v1.py", "code/model.py", "v1.0/net.py"])
def test_names_that_an_import_statement_cannot_spell(project, name):
    project({name: "from .parts import WIDTH" + NET, Path(name).with_name("parts.py"): RIGHT})
    assert width(f"{name}:Net") == 5


@pytest.mark.parametrize("init", [{}, {"models/__init__.py": ""}], ids=["folder", "package"])
@pytest.mark.parametrize("reference", ["model.py:Net", "model:Net", "models/net.py:Net"])
def test_two_projects_with_the_same_names_each_give_their_own(project, reference, init):
    code = "import sys\nsys.path.insert(0, 'lib')\nfrom extra import MORE\n"
    code += "from models.parts import WIDTH\nWIDTH += MORE" + NET
    for n in (3, 4):
        numbers = {"models/parts.py": f"WIDTH = {n}", "lib/extra.py": f"MORE = {n}0"}
        project(init | numbers | {"model.py": code, "models/net.py": code}, f"p{n}")
        assert width(reference) == 11 * n


@pytest.mark.parametrize("imported", [True, False])
@pytest.mark.parametrize("init", [{}, {"models/__init__.py": ""}], ids=["folder", "package"])
def test_the_callers_modules_are_neither_used_nor_replaced(project, monkeypatch, init, imported):
    files = {"models/__init__.py": "", "models/parts.py": WRONG}
    monkeypatch.syspath_prepend(project(files, "caller"))
    theirs = importlib.import_module("models.parts") if imported else None
    project(init | {"models/parts.py": RIGHT, "net.py": "from models.parts import WIDTH" + NET})
    assert width("net.py:Net") == 5
    assert sys.modules.get("models.parts") is theirs
    assert importlib.import_module("models.parts").WIDTH == 9
    del sys.modules["models"], sys.modules["models.parts"]


def test_a_constructor_may_import(project):
    late = "def Net():\n    from parts import WIDTH\n    return nn.Linear(1, WIDTH)"
    project({"net.py": "from torch import nn\n" + late, "parts.py": RIGHT})
    assert width("net.py:Net") == 5


def open_with_forward(project, line, files):
    """Open a project's network whose `forward` starts with this line."""
    code = (
        "from tests.swatches import Swatches\nclass Net(Swatches):\n"
        f"    def forward(self, images):\n        {line}\n        return super().forward(images)"
    )
    project(files | {"net.py": code})
    torch.save(swatches.Swatches().state_dict(), "w.pt")
    return open_checkpoint(Path("w.pt"), swatches.OPTIONS | {"model": "net.py:Net"})


@pytest.mark.parametrize("caller_has_one", [True, False])
def test_forward_never_imports_anothers_module(project, monkeypatch, caller_has_one):
    if caller_has_one:
        monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    callers = sys.modules.get("settings")
    with pytest.raises(InputError, match=r"module settings.*top of the file"):
        open_with_forward(project, "import settings", {"settings.py": ""})
    assert sys.modules.get("settings") is callers


def test_an_import_in_forward_never_takes_its_fallback(project):
    guarded = "exec('try: import settings\\nexcept ImportError: pass')"
    with pytest.raises(InputError, match="module settings"):
        open_with_forward(project, guarded, {"settings.py": ""})


def test_a_neighbour_in_a_package_is_at_hand_and_hides_no_library(project):
    guarded = f"import timm\ntry: from parts import WIDTH\nexcept ImportError: {WRONG}"
    files = {"__init__.py": "", "parts.py": RIGHT, "timm.py": "1 / 0", "net.py": guarded + NET}
    project({f"models/{name}": text for name, text in files.items()})
    assert width("models/net.py:Net") == 5


def test_the_current_folder_comes_before_those_between(project):
    net = "from parts import WIDTH" + NET
    project({"parts.py": RIGHT, "a/parts.py": WRONG, "a/b/net.py": net})
    assert width("a/b/net.py:Net") == 5


def test_forward_may_import_a_library_and_prints_to_stderr(project, capsys):
    checkpoint = open_with_forward(project, "import math; print(math.inf)", {})
    capsys.readouterr()
    checkpoint.network(torch.zeros(1, 3, swatches.IMGSZ, swatches.IMGSZ))
    assert capsys.readouterr() == ("", "inf\n")


def test_a_module_that_the_caller_configured_is_the_one_used(project, monkeypatch):
    root = project({"net.py": "from tuned import WIDTH" + NET, "tuned.py": WRONG})
    monkeypatch.syspath_prepend(root)
    importlib.import_module("tuned").WIDTH = 5
    assert width("net.py:Net") == 5
    del sys.modules["tuned"]


def test_the_projects_names_hide_no_library(project, monkeypatch):
    """`sched` comes with Python. It imports `heapq`, and nobody has imported either yet."""
    for name in ("sched", "heapq"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    imports = "import sched, numpy, json\nassert numpy.ndarray and json.dumps\n"
    files = {"heapq/__init__.py": "", "numpy.py": "", "json/a.txt": "", "sched/a.txt": ""}
    project(files | {"net.py": imports + RIGHT + NET})
    assert width("net.py:Net") == 5
    assert sys.modules["sched"].heapq.heappush is sys.modules["heapq"].heappush


def test_a_module_with_a_librarys_name_is_to_be_renamed(project):
    project({"net.py": "from numpy import WIDTH" + NET, "numpy.py": RIGHT})
    with pytest.raises(InputError, match=r"numpy belongs to a library.*rename"):
        width("net.py:Net")


def test_a_project_with_folders_named_like_our_dependencies_exports(project):
    for module in ("onnxruntime", "onnxscript", "torchvision"):
        pytest.importorskip(module)
    files = {f"{name}/__init__.py": "raise SystemExit(3)" for name in ("onnx", "sympy", "yaml")}
    code = "import onnx, torchvision\nfrom tests.swatches import Swatches\nclass Net(Swatches): ..."
    names = "\n".join(swatches.NAMES)
    root = project(files | {"triton/config.pbtxt": "", "net.py": code, "names.txt": names})
    torch.save(swatches.Swatches().state_dict(), "w.pt")
    command = [sys.executable, "-m", "yolo_deploy", "export", "w.pt", "-o", "m.onnx"]
    command += ["--model", "net.py:Net", "--dialect", "aladdinpersson", "--names", "names.txt"]
    command += ["--imgsz", str(swatches.IMGSZ)]
    ran = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    assert (root / "m.onnx").exists()


def test_python_m_does_not_import_from_the_projects_root(project):
    project({f"{name}/__init__.py": "raise SystemExit(3)" for name in ("typer", "numpy", "yaml")})
    command = [sys.executable, "-m", "yolo_deploy", "inspect", "--help"]
    ran = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert ran.returncode == 0, ran.stderr


def test_the_code_sees_no_command_line_and_changes_nothing_of_ours(project, monkeypatch, capsys):
    script = (
        "import argparse, os, torch\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--model', default=5)\nWIDTH = parser.parse_args().model\n"
        "print('hello')\nos.chdir('..')\ntorch.set_default_dtype(torch.float64)\n"
        "torch.set_grad_enabled(False)"
    )
    root = project({"net.py": script + NET})
    monkeypatch.setattr(sys, "argv", argv := ["yolo-deploy", "export", "--model", "net.py:Net"])
    assert width("net.py:Net") == 5
    assert (sys.argv, Path.cwd(), capsys.readouterr().out) == (argv, root, "")
    assert (torch.get_default_dtype(), torch.is_grad_enabled()) == (torch.float32, True)


@pytest.mark.parametrize(
    ("reference", "code", "message"),
    [
        ("models/net.py", "", "FILE.py:NAME or package.module:NAME"),
        ("models/nets.py:Net", "", "cannot read"),
        ("models.nets:Net", "", "No module named 'models.nets'"),
        ("models/net.py:Net", "\n", "no class or function named Net"),
        ("models/net.py:Net", "def Net(): return 1, 2", "returned tuple"),
        ("models/net.py:Net", "def Net(S): pass", "`model_args`.*'S'"),
        ("models/net.py:Net", "\nraise SystemExit(2)", r"SystemExit: 2 \(net.py, line 2"),
        ("models/net.py:Net", "from . import net\nimport cv3", "failed: Mod.*'cv3'.*line 2"),
    ],
)
def test_a_failure_names_the_users_line(project, reference, code, message):
    project({"models/net.py": code})
    before = import_state()
    with pytest.raises(InputError, match=message):
        width(reference)
    assert import_state() == before
