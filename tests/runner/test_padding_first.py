"""A Runner whose dialect pads first finds what a plain Runner finds in the padded image."""

import json

import numpy as np
import onnx
import pytest

import yolo_deploy
from tests.frames import noise
from tests.graphs import edited
from tests.swatches import scene

pytestmark = pytest.mark.slow

PADDING = {"letterbox": True, "pad_first": True, "pad_value": [0, 0, 0]}


def with_keys(path, target, **keys):
    spec = json.loads(onnx.load(path).metadata_props[0].value)["spec"]
    return edited(path, target, spec=spec | {"dialect": spec["dialect"] | keys})


@pytest.mark.parametrize("keys", [{}, {"resize": "pillow-bicubic"}, {"float_resize": True}])
def test_on_the_host_and_in_the_kernel(swatch_onnx, standin, standin_onnxruntime, tmp_path, keys):
    frame = scene(2).repeat(3, 0).repeat(3, 1)[3:-4]
    with yolo_deploy.load(
        with_keys(swatch_onnx, tmp_path / "a.onnx", **keys), device="cpu"
    ) as plain:
        expected = plain.predict(np.pad(frame, [(3, 4), (0, 0), (0, 0)]))
    boxes = (expected.xyxy - [0, 3, 0, 3]).clip(0, frame.shape[1::-1] * 2)
    assert len(boxes)

    padding = with_keys(swatch_onnx, tmp_path / "b.onnx", **keys, **PADDING)
    for device in ("cpu", "cuda"):
        with yolo_deploy.load(padding, device=device) as runner:
            standin.calls.clear()
            found = runner.predict(frame[..., ::-1].copy(), color="bgr")
            assert ("resize" in standin.calls) == (device == "cuda")
        np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-6)
        np.testing.assert_allclose(found.xyxy, boxes, atol=1e-3)


def test_max_pixels_holds_for_the_padded_image(swatch_onnx, tmp_path):
    padding = with_keys(swatch_onnx, tmp_path / "m.onnx", **PADDING)
    with yolo_deploy.load(padding, device="cpu", max_pixels=10_000) as runner:
        runner.predict(noise(100, 2))
        with pytest.raises(yolo_deploy.InputError, match=r"101x2.*101x101.*limit of 10,000"):
            runner.predict(noise(101, 2))
