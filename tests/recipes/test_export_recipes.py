"""The programs in export/ that users copy."""

import runpy

import pytest
import torch

import yolo_deploy
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_custom_module(cli, tmp_path):
    recipe = runpy.run_path(ROOT / "export" / "custom_module.py")
    torch.save(recipe["Pets"]().state_dict(), weights := tmp_path / "w.pt")
    recipe["main"](tmp_path / "m.onnx", weights)
    spec = yolo_deploy.load(tmp_path / "m.onnx").spec
    assert (spec.names, spec.grid, spec.dialect.boxes) == (("cat", "dog"), 5, 3)
    flags = "--model", ROOT / "export/custom_module.py:Pets", "--dialect", ROOT / "export/pets.toml"
    cli("verify", tmp_path / "m.onnx", "--against", weights, *flags)
