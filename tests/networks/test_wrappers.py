"""A user's `forward` that decodes the grid, or that loses the batch's axis."""

import pytest
import torch
from torch import nn

import yolo_deploy
from tests.helpers import run_checkpoint
from tests.swatches import OPTIONS, Swatches, assert_scene, scene
from yolo_deploy.errors import InputError
from yolo_deploy.networks.checkpoint import from_module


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


def test_a_train_method_that_returns_nothing():
    class Freezes(Swatches):
        def train(self, mode=True):
            super().train(mode)

    assert_any_batch(run_checkpoint(from_module(Freezes(), OPTIONS)))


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
        (decodes, None, r"returns a list.*`output_layer`.*head \[1, 13, 4, 4\]"),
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


@pytest.mark.parametrize("kind", ODD_BATCHES)
def test_each_image_of_a_batch_gets_what_it_gets_alone(kind):
    assert_any_batch(run_checkpoint(from_module(with_forward(ODD_BATCHES[kind]), OPTIONS)))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, net: net.head(x).view(16, 13, 4, 4), r"on one 32x32 .*test_wrappers.py, line"),
        (lambda x, net: net.head(nn.functional.dropout(x)), "each time.*F.dropout"),
    ],
)
def test_a_forward_that_no_wrapper_can_mend_is_explained(forward, message):
    with pytest.raises(InputError, match=message):
        from_module(with_forward(forward), OPTIONS)


ONE_IMAGE = {
    "view": (lambda x, net: net.head(x).view(1, 13, 4, 4), r"batch of two.*line"),
    "squeeze": (lambda x, net: net.head(x).squeeze().permute(1, 2, 0), "not on a batch of two"),
    "first": (lambda x, net: net.head(x)[0], "not on a batch of two"),
    "mixes": (lambda x, net: net.head(x + x - x.mean(0)), "in a batch than alone"),
}


@pytest.mark.parametrize("kind", ONE_IMAGE)
def test_a_forward_for_one_image_runs_and_needs_a_max_batch_of_one(kind, tmp_path):
    forward, reason = ONE_IMAGE[kind]
    assert_any_batch(run_checkpoint(from_module(with_forward(forward), OPTIONS)))
    with pytest.raises(InputError, match=f"{reason}.*`max_batch=1`.*`output_layer`"):
        yolo_deploy.export.to_onnx(with_forward(forward), tmp_path / "m.onnx", **OPTIONS)


def test_a_file_for_one_image_never_takes_more(tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    network, path, half = with_forward(ONE_IMAGE["mixes"][0]), tmp_path / "m.onnx", "half.onnx"
    yolo_deploy.export.to_onnx(network, path, **OPTIONS, max_batch=1)
    cli("export", path, "-o", tmp_path / half, "--precision", "fp16")
    for file in (path, tmp_path / half):
        with yolo_deploy.load(file) as runner:
            assert_any_batch(runner)
            more = "--max-batch", 2, "--precision", runner.precision
        cli("export", file, "-o", tmp_path / "more.onnx", *more, fails="only one image")
        session = onnxruntime.InferenceSession(file)  # Triton needs the batch's axis to be free
        assert {x.shape[0] for x in [*session.get_inputs(), *session.get_outputs()]} == {"N"}


def test_rows_that_are_no_grid_lead_to_the_last_layers():
    network = with_forward(lambda x, net: net.head(x).flatten(2).transpose(1, 2)[..., :6].squeeze())
    with pytest.raises(InputError, match=r"does not fit.*`output_layer`.*, head \[1, 13, 4, 4\]"):
        from_module(network, OPTIONS)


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
