"""The GPU's kernel averages areas within one grey level of OpenCV, and passes the parity check."""

import pytest
from PIL import Image

from tests.frames import noise
from tests.runner.test_padding_first import with_keys
from tests.swatches import scene

pytestmark = pytest.mark.slow


def test_the_kernels_rounding_is_not_blamed_on_the_network(
    cli, swatch_onnx, standin, standin_onnxruntime, tmp_path
):
    # Halving only the width puts many averages on a half.
    Image.fromarray(scene(2).repeat(2, 1) ^ noise(64, 32) % 2).save(photo := tmp_path / "a.png")
    model = with_keys(swatch_onnx, tmp_path / "area.onnx", resize="opencv-area")
    cli("verify", model, "--against", model, "--device", "cuda", "--images", photo)
    assert standin.calls.count("resize") > 2  # the two test frames of `load`, and the photo
