"""The programs in export/ that users copy."""

import runpy

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

import yolo_deploy
from tests.anchors import rows_by_loops
from tests.helpers import ROOT
from yolo_deploy.images.textures import textured
from yolo_deploy.spec.spec import Size

pytestmark = pytest.mark.slow


def test_custom_module(cli, tmp_path):
    recipe = runpy.run_path(ROOT / "export" / "custom_module.py")
    torch.save(recipe["Pets"]().state_dict(), weights := tmp_path / "w.pt")
    recipe["main"](tmp_path / "m.onnx", weights)
    spec = yolo_deploy.load(tmp_path / "m.onnx").spec
    assert (spec.names, spec.grid, spec.dialect.boxes) == (("cat", "dog"), 5, 3)
    flags = "--model", ROOT / "export/custom_module.py:Pets", "--dialect", ROOT / "export/pets.toml"
    cli("verify", tmp_path / "m.onnx", "--against", weights, *flags)


def test_tiny_yolov2(cli, tmp_path):
    recipe = runpy.run_path(path := ROOT / "export" / "tiny_yolov2.py")
    torch.manual_seed(0)
    module, pixels = recipe["TinyYoloV2"](), textured(Size(96, 96), 1)[0]
    planes = torch.tensor(pixels / 255).float().permute(2, 0, 1)[None]
    with torch.no_grad():
        # The batch norms learn to let the image through.
        module.apply(lambda layer: setattr(layer, "momentum", 1.0))(planes)
        rows = torch.tensor(
            rows_by_loops(module.eval()(planes)[0].numpy(), recipe["ANCHORS"].tolist())
        )
    torch.save(module.state_dict(), weights := tmp_path / "w.pt")
    recipe["main"](tmp_path / "m.onnx", weights, "96")

    best = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.4)[:10]].numpy()
    found = yolo_deploy.load(tmp_path / "m.onnx").predict(pixels, conf=0.01)
    np.testing.assert_allclose(found.xyxy[:10] / 96, best[:, :4].clip(0, 1), atol=1e-4)
    np.testing.assert_allclose(found.confidence[:10], best[:, 4], atol=1e-4)
    np.testing.assert_array_equal(found.class_id[:10], best[:, 5])
    flags = "--model", f"{path}:TinyYoloV2", "--decode", f"{path}:decode", "--dialect", "darknet"
    assert "845 boxes" in cli("inspect", weights, *flags, "--imgsz", 416).out
