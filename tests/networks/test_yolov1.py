"""Each project's module is rebuilt here, with its own keys, from the paper's table of layers."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils import prune

import yolo_deploy
from tests.helpers import write_scenes
from tests.random_dialects import write_photos
from yolo_deploy import YoloDeployError
from yolo_deploy.export.options import ExportOptions
from yolo_deploy.export.source import open_to_build
from yolo_deploy.identification.network import shapes
from yolo_deploy.networks.checkpoint import open_checkpoint, open_network
from yolo_deploy.spec.spec import VOC_NAMES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("always:assumed from the keys")]

BACKBONE = (
    "7x64/2 pool 3x192 pool 1x128 3x256 1x256 3x512 pool "
    + "1x256 3x512 " * 4
    + "1x512 3x1024 pool "
    + "1x512 3x1024 " * 2
)
EXTRA = "3x1024 3x1024/2 3x1024 3x1024"
IMGSZ = 128  # a 2x2 feature map, which shows the order of flattening


def blocks(text, channels, *, bias, norm):
    for word in text.split():
        if word == "pool":
            yield {"pool": nn.MaxPool2d(2)}
            continue
        kernel, filters, stride = map(int, f"{word}/1".replace("x", "/").split("/")[:3])
        conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=bias)
        conv.weight.data *= 2.4  # keeps the signal alive through 24 layers
        batchnorm = nn.BatchNorm2d(channels := filters)
        nn.init.uniform_(batchnorm.running_var, 0.8, 1.2)
        yield (
            {"conv": conv} | ({"batchnorm": batchnorm} if norm else {}) | {"act": nn.LeakyReLU(0.1)}
        )


def named(**parts):
    return nn.Sequential(OrderedDict(parts))


def head(outputs):
    return [nn.Linear(4096, 12), nn.Dropout(), nn.LeakyReLU(0.1), nn.Linear(12, outputs)]


def aladdinpersson(short):
    darknet = nn.Sequential(
        *(named(**b) for b in blocks(BACKBONE + EXTRA, 3, bias=False, norm=True))
    )
    first, dropout, *rest = head(49 * 13 if short else 1470)
    if short:
        return named(darknet=darknet, flat=nn.Flatten(), fcs=nn.Sequential(first, *rest))
    return named(darknet=darknet, fcs=nn.Sequential(nn.Flatten(), first, dropout, *rest))


def motokimura(norm):
    def flat(*arguments, norm):
        layers = (layer for b in blocks(*arguments, bias=True, norm=norm) for layer in b.values())
        return named(module=nn.Sequential(*layers))

    return named(
        features=flat(BACKBONE, 3, norm=norm),
        conv_layers=flat(EXTRA, 1024, norm=not norm),
        fc_layers=nn.Sequential(nn.Flatten(), *head(1470), nn.Sigmoid()),
    )


@pytest.mark.parametrize("variant", [False, True])
@pytest.mark.parametrize("project", [aladdinpersson, motokimura])
def test_a_known_architecture_is_recognised_and_computes_the_same(tmp_path, project, variant):
    torch.manual_seed(0)
    theirs, path = project(variant).eval(), tmp_path / "weights.pth"
    torch.save(theirs.state_dict(), path)
    ours = open_checkpoint(path, {"imgsz": IMGSZ})
    images = torch.rand(2, 3, IMGSZ, IMGSZ)
    with torch.no_grad():
        expected = theirs(images)
        np.testing.assert_allclose(ours.network(images), expected, atol=1e-6)
    assert (expected[0] - expected[1]).abs().max() > 1e-4
    assert (ours.spec.dialect.name, ours.assumed, ours.spec.grid) == (project.__name__, True, 7)
    assert ours.spec.names == (VOC_NAMES if expected.shape[1] == 1470 else ("0", "1", "2"))
    with pytest.raises(YoloDeployError, match="`imgsz`"):
        open_checkpoint(path, {})
    path.unlink()


def test_detections_confirm_the_dialect_of_a_pruned_known_architecture(tmp_path, caplog):
    torch.manual_seed(0)
    theirs, path = aladdinpersson(short=True).eval(), tmp_path / "weights.pth"
    prune.random_unstructured(theirs.darknet[0].conv, "weight", 0.5)
    nn.init.uniform_(theirs.fcs[-1].bias, 0.2, 0.9)
    torch.save(theirs.state_dict(), path)
    names, expect = ["a", "b", "c"], []
    with yolo_deploy.load(theirs, dialect="aladdinpersson", imgsz=IMGSZ, names=names) as runner:
        for photo in write_photos(tmp_path, np.random.default_rng(0), 4):
            Image.open(photo).resize((300, 200)).save(photo)
            found = runner.predict(photo, conf=0.6)
            fields = {key: getattr(found, key) for key in ("xyxy", "confidence", "class_id")}
            expect.append({"source": photo} | fields)
    source = open_to_build(path, {"imgsz": IMGSZ}, ExportOptions(expect=expect))
    assert source.metadata.spec.dialect.name == "aladdinpersson"
    assert "these are a guess: 0, 1, 2" in caplog.text
    path.unlink()


def test_a_known_architecture_in_a_wrapper_with_one_channel_and_an_oblong_input(tmp_path):
    darknet = (named(**b) for b in blocks(BACKBONE + EXTRA, 1, bias=False, norm=True))
    theirs = named(darknet=nn.Sequential(*darknet), fcs=nn.Sequential(nn.Flatten(), *head(1470)))
    state = {f"model.{key}": value for key, value in theirs.eval().state_dict().items()}
    other = state | {"model.fcs.4.weight": torch.ones(49, 12), "model.fcs.9.bias": torch.ones(1)}
    torch.save({"student": other, "teacher": state}, path := tmp_path / "last.ckpt")
    with pytest.raises(YoloDeployError, match=r"student\.model, teacher\.model\. Choose"):
        open_checkpoint(path, {"imgsz": "256x64"})
    with pytest.raises(YoloDeployError, match=r"fcs\.9\.bias.*`model`"):
        open_checkpoint(path, {"imgsz": "256x64", "weights_key": "student"})
    ours = open_checkpoint(path, {"imgsz": "256x64", "weights_key": "teacher"})
    image = torch.rand(1, 1, 64, 256)
    with torch.no_grad():
        np.testing.assert_allclose(ours.network(image), theirs(image), atol=1e-6)
    assert (ours.spec.dialect.channels, ours.spec.grid) == ("grey", 7)
    path.unlink()


def test_export_says_what_it_assumed(cli, tmp_path):
    torch.manual_seed(0)
    torch.save({"state_dict": aladdinpersson(short=False).state_dict()}, tmp_path / "w.pth.tar")
    result = cli("export", tmp_path / "w.pth.tar", "--imgsz", IMGSZ, "-o", tmp_path / "m.onnx")
    assert "dialect aladdinpersson" in result.err
    assert "yolo-deploy identify" in result.err
    cli("export", tmp_path / "m.onnx", "-o", tmp_path / "m.engine", "--builder", "tensorrt-rtx")
    ratio = (tmp_path / "m.engine").stat().st_size / (tmp_path / "m.onnx").stat().st_size
    assert 0.45 < ratio < 0.6
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """Saves the aladdinpersson network for 448 px with another S, B and class count."""
    state = aladdinpersson(short=False).state_dict() | {"fcs.1.weight": torch.zeros(12, 1024 * 49)}
    # Their values play no part, and as views of one number they make a small file.
    state = {key: value.new_zeros(()).expand(value.shape) for key, value in state.items()}

    def save(side, boxes, classes):
        last = nn.Linear(12, side**2 * (5 * boxes + classes)).state_dict(prefix="fcs.4.")
        torch.save(state | last, path := tmp_path_factory.mktemp("fork") / "w.pth")
        return path

    return save


def test_the_stock_network_loads_with_no_options_and_a_warning(fork):
    with pytest.warns(UserWarning, match="448x448 px, S=7, B=2, 20 classes") as caught:
        yolo_deploy.load(fork(7, 2, 20), device="cpu", concurrency=1).close()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_dialect_that_is_given_is_not_warned_of(fork):
    assert open_checkpoint(fork(7, 2, 20), {"dialect": "aladdinpersson"}).spec.names == VOC_NAMES


def test_a_command_that_loads_a_fork_twice_warns_once(cli, fork, tmp_path):
    (names := tmp_path / "names.txt").write_text("red\ngreen\nblue")
    path, data = fork(7, 2, 3), write_scenes(tmp_path / "voc", 1)
    result = cli("eval", path, path, "--data", data, "--names", names)
    assert result.err.count("warning: assumed") == 1


def test_a_fork_with_three_boxes_is_asked_about(fork, tmp_path):
    path = fork(7, 3, 20)
    (silent := tmp_path / "silent.toml").write_text('base = "aladdinpersson"')
    for options in ({}, {"dialect": "aladdinpersson"}, {"dialect": silent}):
        with pytest.raises(YoloDeployError, match=r"S=7, B=3, C=20.*S=7, B=2, C=25.*`names="):
            open_checkpoint(path, options)
    spec = open_checkpoint(path, {"names": "voc"}).spec
    assert (spec.dialect.boxes, spec.names) == (3, VOC_NAMES)
    assert open_checkpoint(path, {}, default=spec).spec == spec
    for boxes, classes in ((3, 20), (2, 25)):
        (stated := tmp_path / "stated.toml").write_text(f"boxes = {boxes}")
        spec = open_checkpoint(path, {"dialect": stated}).spec
        assert (spec.dialect.boxes, len(spec.names)) == (boxes, classes)


def test_identify_gets_every_reading_of_a_fork(fork):
    network = open_network(fork(7, 3, 20), {})
    found = {(spec.dialect.boxes, len(spec.names)) for spec in shapes(network, network.known.names)}
    assert found >= {(3, 20), (2, 25)}
