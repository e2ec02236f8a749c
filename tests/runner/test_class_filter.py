"""`classes=`"""

import asyncio

import numpy as np
import pytest
from msgspec.structs import replace

import yolo_deploy
from tests import swatches
from tests.runner.blocking_backend import MODEL
from tests.swatches import CELL, GRID
from yolo_deploy import InputError
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.pytorch import TorchBackend
from yolo_deploy.runner.class_filter import class_ids

# Five cells, each dimmer than the last: red, red, red, green, blue.
COLOURS = [0, 0, 0, 1, 2]
CELLS = np.zeros((GRID * GRID, 3), np.uint8)
CELLS[range(0, 15, 3), COLOURS] = [250, 220, 190, 160, 130]
IMAGE = CELLS.reshape(GRID, GRID, 3).repeat(CELL, 0).repeat(CELL, 1)


@pytest.fixture(scope="module")
def runner():
    with yolo_deploy.load(MODEL) as runner:
        yield runner


@pytest.mark.parametrize(
    ("classes", "kept"),
    [
        (None, COLOURS),
        ("green", [1]),
        (0, [0, 0, 0]),
        (["blue", 1, "1"], [1, 2]),
        (np.array([2]), [2]),
        ({"blue"}, [2]),
        ([], []),
    ],
)
def test_every_call_takes_names_or_ids(runner, classes, kept):
    for found in (
        runner.predict(IMAGE, classes=classes),
        runner.predict_batch([IMAGE], classes=classes)[0],
        next(runner.stream([IMAGE], classes=classes)),
        runner.submit(IMAGE, classes=classes).result(),
        asyncio.run(runner.predict_async(IMAGE, classes=classes)),
    ):
        assert found.class_id.tolist() == kept
        assert found.xyxy.shape == (len(kept), 4)


@pytest.mark.parametrize("classes", ["Green", "red,green", 3, -1, 1.0, True, b"\x01", [[0]], ""])
def test_an_unknown_class_is_an_error_that_lists_the_names(runner, classes):
    with pytest.raises(InputError, match=r"no class .* 0 to 2, or a name: red, green, blue"):
        runner.stream([], classes=classes)


def test_more_digits_than_python_converts_are_an_unknown_class():
    with pytest.raises(InputError, match="no class"):
        class_ids("9" * 5000, ["red"])


def test_digits_are_a_name_before_they_are_an_id():
    assert class_ids(["1", 1, "0"], ["1", "2"]) == (0, 1, 0)


@pytest.mark.parametrize(
    ("keys", "source_size"),
    [
        ("", None),
        ('nms_scope = "all"\noverlap = "smaller"', None),
        ('candidates = "every-class"\nscore = "conf*class"', None),
        ("one_per_cell = true", None),
        ("letterbox = true", (32, 48)),
    ],
)
def test_other_classes_take_none_of_max_det(swatch_checkpoint, tmp_path, keys, source_size):
    (dialect := tmp_path / "mine.toml").write_text(f'base = "aladdinpersson"\n{keys}')
    options = swatches.OPTIONS | {"model": f"{swatches.__file__}:Swatches", "dialect": dialect}
    roomy = yolo_deploy.load(swatch_checkpoint[0], device="cpu", source_size=source_size, **options)
    metadata = replace(roomy.metadata, max_det=2)
    tight = yolo_deploy.Runner(
        TorchBackend(swatches.Swatches().eval(), metadata, RunOptions("cpu", "fp32"))
    )
    image = np.pad(IMAGE, [(8, 8), (0, 0), (0, 0)]) if source_size else IMAGE

    everything = roomy.predict(image, conf=0.05)
    assert tight.predict(image, conf=0.05).truncated
    for class_id in range(3):
        wanted = everything[everything.class_id == class_id]
        found = tight.predict(image, conf=0.05, classes=class_id)
        assert len(found) == min(2, len(wanted)) > 0
        assert found.truncated == (len(wanted) >= 2)
        assert (found.xyxy.dtype, found.class_id.dtype) == (np.float32, np.int32)
        np.testing.assert_allclose(found.xyxy, wanted.xyxy[:2], atol=1e-3)
        np.testing.assert_allclose(found.confidence, wanted.confidence[:2], atol=1e-6)
