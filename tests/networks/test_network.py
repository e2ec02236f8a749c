"""What a user's `forward` takes and gives: sizes, channels, output layers and batches."""

import numpy as np
import pytest
import torch
from torch import nn

import yolo_deploy
from tests.swatches import CELL, OPTIONS, Swatches, assert_scene, scene
from yolo_deploy.errors import InputError
from yolo_deploy.networks.checkpoint import from_module
from yolo_deploy.runner.loading import run_checkpoint


def with_forward(forward):
    """The swatch network, with `forward(features, network)` after its first layers."""

    class Changed(Swatches):
        def forward(self, images):
            return forward(self.middle(self.body(images)).relu(), self)

    return Changed()


def assert_any_batch(runner):
    for seeds in ([2], [2, 4, 5]):
        for found, seed in zip(runner.predict_batch([scene(n) for n in seeds]), seeds, strict=True):
            assert_scene(found, seed)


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
    with pytest.raises(InputError, match=r"several sizes.*--imgsz"):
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
    with pytest.raises(InputError, match="--imgsz"):
        from_module(Swatches(), OPTIONS | {"imgsz": imgsz})


def test_a_train_method_that_returns_nothing():
    class Freezes(Swatches):
        def train(self, mode=True):
            super().train(mode)

    assert_any_batch(run_checkpoint(from_module(Freezes(), OPTIONS)))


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


def decodes(features, network):
    grid = network.head(features).mul_(2)
    return [{"boxes": cells[cells > 0.5].numpy()} for cells in grid]


class TwoHeads(Swatches):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 10, 1)
        for layer, part in ((self.classes, slice(3)), (self.boxes, slice(3, None))):
            layer.load_state_dict({k: v[part] for k, v in self.head.state_dict().items()})

    def forward(self, images):
        features = self.body(images).squeeze()
        return self.boxes(features).sigmoid_(), self.classes(features)


def test_a_submodules_output_stands_for_forwards():
    checkpoint = from_module(with_forward(decodes), OPTIONS | {"output_layer": "head"})
    assert_any_batch(run_checkpoint(checkpoint))


@pytest.mark.parametrize(
    ("forward", "layer", "message"),
    [
        (decodes, None, r"returns a list.*--output-layer.*head \[1, 13, 4, 4\]"),
        (decodes, "haed", "no submodule 'haed'. It has head"),
        (lambda x, net: x, "head", "never calls head"),
        (lambda x, net: (net.head(x), net.head(x)), "head", "calls head 2 times"),
        (lambda x, net: net.head(x[..., 1:]), "middle,head", "not one grid"),
    ],
)
def test_an_output_layer_in_doubt_is_named(forward, layer, message):
    with pytest.raises(InputError, match=message):
        from_module(with_forward(forward), OPTIONS | {"output_layer": layer})


def test_a_suggested_layer_includes_its_activation():
    network = with_forward(lambda x, net: (net.head(x.mean((2, 3), True).squeeze()), x))
    network.head = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 208), nn.Sigmoid())
    with pytest.raises(InputError, match=r", head \[1, 208\]\.$"):
        from_module(network, OPTIONS)


ODD_BATCHES = {
    "squeeze": lambda x, net: net.head(x).squeeze(),
    "squeeze(0)": lambda x, net: torch.squeeze(net.head(x), dim=0),
    "squeeze, then a batch": lambda x, net: net.head(x).squeeze().permute(0, 2, 3, 1),
    "a row a cell": lambda x, net: net.head(x).permute(0, 2, 3, 1).reshape(-1, 13),
    "squeezes a constant": lambda x, net: net.head(x) * torch.ones(1, 1).squeeze().repeat(4),
}


@pytest.mark.parametrize("oddity", ODD_BATCHES)
def test_each_image_of_a_batch_gets_what_it_gets_alone(oddity):
    assert_any_batch(run_checkpoint(from_module(with_forward(ODD_BATCHES[oddity]), OPTIONS)))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, net: net.head(x).view(16, 13, 4, 4), r"on one 32x32 .*test_network.py, line"),
        (lambda x, net: net.head(nn.functional.dropout(x)), "each time.*F.dropout"),
        (lambda x, net: net.head(x).view(1, 13, 4, 4), r"batch of two.*line.*--output-layer"),
        (lambda x, net: net.head(x).squeeze().permute(1, 2, 0), "not on a batch of two"),
        (lambda x, net: net.head(x)[0], "not on a batch of two"),
        (lambda x, net: net.head(x).softmax(0), "in a batch than alone"),
        (lambda x, net: net.head(x).permute(1, 2, 3, 0), "in a batch than alone"),
    ],
)
def test_an_oddity_that_cannot_be_handled_is_named(forward, message):
    with pytest.raises(InputError, match=message):
        from_module(with_forward(forward), OPTIONS)


@pytest.mark.parametrize(
    ("network", "output_layer", "layer"),
    [
        (TwoHeads(), ["classes", "boxes"], "network/classes/Conv"),
        (with_forward(decodes), "head", "network/head/Conv"),
    ],
    ids=["two heads after a squeeze", "decodes in NumPy"],
)
def test_the_wrappers_survive_export(tmp_path, network, output_layer, layer):
    onnx = pytest.importorskip("onnx")
    yolo_deploy.export.to_onnx(network, tmp_path / "m.onnx", **OPTIONS, output_layer=output_layer)
    assert layer in [node.name for node in onnx.load(tmp_path / "m.onnx").graph.node]
    with yolo_deploy.load(tmp_path / "m.onnx") as runner:
        assert_any_batch(runner)
