"""A failed FP16 or INT8 check names the layers that are to blame, and the worst photos."""

import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import yolo_deploy
from tests.swatches import OPTIONS, Swatches, scene
from yolo_deploy import CheckError
from yolo_deploy.export import to_onnx

pytestmark = pytest.mark.slow


def identity(bias=0.0):
    layer = nn.Conv2d(3, 3, 1)
    nn.init.dirac_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer


@pytest.fixture(scope="module")
def offset(tmp_path_factory):
    """FP16 rounds two large biases differently, so that they no longer cancel."""
    module = Swatches()
    module.middle = nn.Sequential(identity(), identity(200.07), nn.ReLU(), identity(-200.06))
    to_onnx(module, path := tmp_path_factory.mktemp("offset") / "m.onnx", **OPTIONS)
    return path


def test_the_argument_that_fp16_prints_mends_the_export(cli, offset, scenes, tmp_path):
    command = "export", offset, "-o", tmp_path / "m.onnx", "--precision", "fp16", "--images", scenes
    failed = cli(*command, "--json", fails="these add the most error")
    assert failed.status == 1
    assert set(failed.json["keep_fp32"]) == {"middle.1/Conv", "middle.2/Relu", "middle.3/Conv"}
    assert all(name.endswith(".png") and name in failed.err for name in failed.json["worst_images"])
    cli(*command, *shlex.split(failed.err.splitlines()[-1]))


def test_int8_names_the_layers_whose_range_is_too_wide(scenes, tmp_path):
    class Shifted(nn.Module):
        """A number that steps from cell to cell takes all of INT8's range."""

        def __init__(self):
            super().__init__()
            self.layer = identity()
            self.register_buffer("steps", 20 * torch.arange(16.0).reshape(4, 4))

        def forward(self, x):
            return self.layer(x + self.steps) - self.steps

    module = Swatches()
    module.middle = nn.Sequential(identity(), *(Shifted() for _ in range(5)))
    to_onnx(module, source := tmp_path / "source.onnx", **OPTIONS)
    options = {"precision": "int8", "images": scenes, "max_batch": 1}
    with pytest.raises(CheckError, match=r"keep_fp32=\[") as failure:
        to_onnx(source, tmp_path / "m.onnx", **options)
    assert set(failure.value.keep_fp32) == {f"middle.{n}.layer/Conv" for n in range(1, 6)}
    to_onnx(source, tmp_path / "m.onnx", **options, keep_fp32=failure.value.keep_fp32)


def test_verify_names_the_worst_photo_and_blames_no_layer_for_other_weights(
    cli, export_swatches, tmp_path
):
    module = Swatches()
    with torch.no_grad():
        module.middle.weight[2] *= 0.5
    to_onnx(module, other := tmp_path / "other.onnx", **OPTIONS)
    for name, blue in {"a": 60, "b": 250, "c": 120, "d": 0}.items():
        pixels = np.full_like(scene(0), (0, 20, blue))
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")

    half = export_swatches(precision="fp16")
    with pytest.raises(CheckError, match="explains little of this error") as failure:
        yolo_deploy.verify(half, against=other, images=tmp_path / "*.png")
    assert [name[-5] for name in failure.value.worst_images] == ["b", "c", "a"]
    assert not failure.value.keep_fp32


def test_verify_names_layers_too(offset, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(yolo_deploy.spec.tolerances.LIMITS, "fp16", None)
        patch.setattr("yolo_deploy.checks.parity._require_enough", lambda *_: None)
        patch.setattr("yolo_deploy.checks.parity._judge_detections", lambda *_: None)
        to_onnx(offset, half := tmp_path / "m.onnx", precision="fp16")
    with pytest.raises(CheckError) as failure:
        yolo_deploy.verify(half, against=offset)
    assert "middle.1/Conv" in failure.value.keep_fp32
