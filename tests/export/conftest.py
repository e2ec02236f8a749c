import pytest
import torch
from torch import nn

import yolo_deploy
from tests.swatches import OPTIONS, Swatches
from yolo_deploy.measure.footprint import Footprint


@pytest.fixture(scope="session")
def convolutional(tmp_path_factory):
    """The swatch network with five layers, one of which is wide enough for Winograd."""
    module = Swatches()
    module.middle = nn.Sequential(
        nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 3, 1)
    )
    with torch.no_grad():
        for layer in module.middle:
            nn.init.dirac_(layer.weight)
            layer.bias.zero_()
    path = tmp_path_factory.mktemp("source") / "source.onnx"
    yolo_deploy.export.to_onnx(module, path, **OPTIONS)
    return path


@pytest.fixture
def no_fresh_processes(monkeypatch):
    """Measuring memory takes a process for each candidate, which the stand-in cannot follow."""
    monkeypatch.setattr("yolo_deploy.export.tuning.footprint", lambda *_: Footprint(1, 100))
