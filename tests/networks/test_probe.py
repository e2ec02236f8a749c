"""Which input size and how many channels a user's network takes."""

import numpy as np
import pytest
from torch import nn

import yolo_deploy
from tests.helpers import run_checkpoint
from tests.swatches import CELL, OPTIONS, Swatches
from yolo_deploy.errors import InputError
from yolo_deploy.networks.checkpoint import from_module


def strided(stride, *rest, channels=3):
    return nn.Sequential(nn.Conv2d(channels, 30, 1, stride), *rest)


def linear(side):
    return nn.Flatten(), nn.Linear(30 * side**2, 1), nn.Linear(1, 1470)


class Takes(nn.Identity):
    def __init__(self, *sides):
        super().__init__()
        self.sides = sides

    def forward(self, images):
        assert images.shape[-1] in self.sides
        return images


@pytest.mark.parametrize(
    ("network", "side"),
    [(nn.Sequential(Takes(224), strided(32)), 224), (strided(1, *linear(32)), 32)],
)
def test_the_only_size_that_a_network_runs_at_is_taken(network, side):
    assert from_module(network, {"dialect": "aladdinpersson"}).spec.size == (side, side)


OPEN_SIZES = {
    "adaptive pool": strided(8, nn.AdaptiveAvgPool2d(7)),
    "global pool": strided(8, nn.AdaptiveMaxPool2d(1), *linear(1)),
    "interpolates first": nn.Sequential(nn.Upsample(448), strided(64)),
    "interpolates last": strided(8, nn.Upsample(7)),
    "7x7 at 448": strided(64),
    "14x14 at 448": strided(32),
    "193 to 224": strided(32, *linear(7)),
    "200, 208, 216 or 224": nn.Sequential(Takes(200, 208, 216, 224), strided(32)),
    "224 or 640": nn.Sequential(Takes(224, 640), strided(32)),
}


@pytest.mark.parametrize("dialect", ["aladdinpersson", "abeardear"])
@pytest.mark.parametrize("kind", OPEN_SIZES)
def test_a_size_that_the_network_leaves_open_is_asked_for(kind, dialect, tmp_path):
    with pytest.raises(InputError, match=r"several sizes.*`imgsz`"):
        yolo_deploy.export.to_onnx(OPEN_SIZES[kind], tmp_path / "m.onnx", dialect=dialect)
    (file := tmp_path / "my.toml").write_text(f'base = "{dialect}"\nimgsz = 224')
    for options in ({"dialect": dialect, "imgsz": 224}, {"dialect": file}):
        assert from_module(OPEN_SIZES[kind], options).spec.size == (224, 224)


@pytest.mark.parametrize("command", ["export", "predict", "eval", "bench", "inspect", "identify"])
def test_every_command_asks_for_the_size(cli, swatch_checkpoint, scenes, tmp_path, command):
    more = {
        "export": ["-o", tmp_path / "m.onnx"],
        "predict": [scenes],
        "eval": ["--data", scenes],
        "identify": ["--data", scenes],
    }
    cli(command, *swatch_checkpoint[:-2], *more.get(command, []), fails="that size with --imgsz")


@pytest.mark.parametrize("imgsz", ["32x16", " 32 X 16", (32, 16)])
def test_an_input_that_is_not_square(imgsz):
    runner = run_checkpoint(from_module(Swatches(), OPTIONS | {"imgsz": imgsz}))
    image = np.zeros((16, 32, 3), np.uint8)
    image[8:, 24:, 1] = 250
    found = runner.predict(image)
    assert found.class_name.tolist() == ["green"]
    np.testing.assert_allclose(found.xyxy, [[24, 8, 32, 16]], atol=0.01)


@pytest.mark.parametrize("imgsz", [0, -32, 32.5, True, "32x", (32, 0), (1, 2, 3)])
def test_a_malformed_size(imgsz):
    with pytest.raises(InputError, match="`imgsz`"):
        from_module(Swatches(), OPTIONS | {"imgsz": imgsz})


def test_one_input_channel_means_grey():
    network = Swatches()
    network.body[0] = nn.Conv2d(1, 3, CELL, CELL, bias=False)
    nn.init.zeros_(network.body[0].weight).data[0] = 1 / CELL**2
    image = np.zeros((32, 32, 3), np.uint8)
    image[:8, :8, 1] = 255
    found = run_checkpoint(from_module(network, OPTIONS)).predict(image)
    np.testing.assert_allclose(found.confidence, [0.587], atol=0.005)  # the luma of green
    with pytest.raises(InputError, match='channels = "grey"'):
        from_module(network, OPTIONS | {"dialect": "holocron"})


def test_a_network_that_makes_its_own_grey_gets_colour():
    class Averages(nn.Sequential):
        def forward(self, images):
            return super().forward(images.mean(1, keepdim=True))

    network = Averages(strided(64, channels=1))
    checkpoint = from_module(network, {"dialect": "aladdinpersson", "imgsz": 448})
    assert checkpoint.spec.dialect.channels == "rgb"
