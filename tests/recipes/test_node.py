"""The JavaScript recipe gets the Runner's boxes. `make test-node` installs it and runs this."""

import json
import subprocess

import numpy as np
import onnx
import PIL
import pytest
from PIL import Image

import yolo_deploy
from tests.frames import LIBRARIES
from tests.helpers import DATA, ROOT
from tests.swatches import scene
from yolo_deploy.images.preprocess import resize_as_on_gpu, to_network_input
from yolo_deploy.spec.spec import Dialect, Size

RECIPE = ROOT / "runtimes" / "node"
RESIZE_EACH = """
import { readFileSync } from "node:fs";
import { resize } from "./resize.mjs";
for (const call of JSON.parse(readFileSync(0))) console.log(JSON.stringify([...resize(...call)]));
"""

pytestmark = pytest.mark.skipif(
    not (RECIPE / "node_modules").exists(), reason="`make test-node` installs its packages"
)


def node(*arguments, given=None):
    command = ["node", "--liftoff-only", *arguments]  # compiles the WebAssembly far sooner
    done = subprocess.run(
        command, input=given, cwd=RECIPE, stdout=subprocess.PIPE, text=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_the_runners_boxes(model, files):
    with yolo_deploy.load(model) as runner:
        for line, file in zip(node("detect.mjs", model, *files), files, strict=True):
            expected = runner.predict(file)
            assert line["class_name"] == expected.class_name.tolist() != []
            np.testing.assert_allclose(line["confidence"], expected.confidence, atol=1e-4)
            np.testing.assert_allclose(line["xyxy"], expected.xyxy, atol=0.02)


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("method", LIBRARIES)
def test_the_documented_resizes_give_the_runners_pixels(method, floats):
    dialect = Dialect(name="plain", resize=method, float_resize=floats)
    rng = np.random.default_rng(0)
    sizes = [
        *rng.integers(1, 70, (60, 4)).tolist(),
        [64, 32, 32, 16],
        [9, 7, 9, 7],
        [500, 9, 224, 9],
    ]
    calls, expected = [], []
    for width, height, *target in sizes:
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        image = {"data": pixels.ravel().tolist(), "width": width, "height": height}
        calls.append([image, *target, method, floats])
        expected.append(to_network_input(pixels, Size(*target), dialect, resize_as_on_gpu).ravel())
    actual = node("--input-type=module", "--eval", RESIZE_EACH, given=json.dumps(calls))
    errors = np.abs(np.hstack(actual) - np.hstack(expected))
    if floats or "pillow" not in method or int(PIL.__version__.split(".")[0]) >= 13:
        assert not errors.any()
    elif method == "pillow":  # an older Pillow takes its two passes in another order
        assert errors.max() <= 1


def test_the_bundled_model_on_photos(bundled_onnx, photos, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(photos["cat"]) as cat:
        cat.rotate(90, expand=True).save(lying := tmp_path / "lying.jpg", exif=exif)
    assert_the_runners_boxes(bundled_onnx, [*photos.values(), lying])


@pytest.mark.parametrize(
    "framing",
    [
        {"resize": "opencv"},
        {"resize": "darknet", "letterbox_align": "top-left", "letterbox_rounding": "down"},
        {"resize": "opencv", "pad_first": True, "letterbox_rounding": "down"},
        {"resize": "pillow-bicubic", "pad_first": True, "float_resize": True},
        {"pad_first": True, "letterbox_align": "top-left"},
    ],
)
def test_a_letterbox(tmp_path, framing):
    model = onnx.load(DATA / "format-1" / "swatches.onnx")
    metadata = json.loads(model.metadata_props[0].value)
    metadata["spec"]["dialect"] |= {"letterbox": True, "pad_value": [9, 0, 30], **framing}
    model.metadata_props[0].value = json.dumps(metadata)
    onnx.save(model, tmp_path / "m.onnx")
    files = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, size in enumerate([(64, 57), (83, 101), (64, 59)]):
        Image.fromarray(scene(seed)).resize(size).save(files[seed])
    assert_the_runners_boxes(tmp_path / "m.onnx", files)
