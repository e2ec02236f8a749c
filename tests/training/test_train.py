from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import yolo_deploy
from tests.helpers import write_scenes, write_voc
from yolo_deploy.datasets import read_labels
from yolo_deploy.measure.accuracy import Curve
from yolo_deploy.networks.trained import DIALECT, ModelConfig, read_model_config
from yolo_deploy.spec.spec import Size, Spec
from yolo_deploy.training import run
from yolo_deploy.training.data import Examples
from yolo_deploy.training.finetune import parameter_groups, start_from

pytestmark = pytest.mark.slow

SMALL = "--backbone", "test_resnet", "--no-pretrained", "--imgsz", 64, "--device", "cpu"


@pytest.fixture
def data(tmp_path):
    return write_scenes(tmp_path / "voc", 6)


def test_it_overfits_a_few_images_and_the_checkpoint_needs_no_flags(cli, data, tmp_path):
    path = tmp_path / "m.safetensors"
    flags = "--grid", 4, "--boxes", 3, "--epochs", 70, "--lr", 0.005, "--no-augment"
    flags += "--hold-out", 0
    assert "epoch 70/70  loss" in cli("train", "--data", data, "-o", path, *SMALL, *flags).out
    cli("export", path, "-o", tmp_path / "m.onnx")
    for result in cli("eval", path, tmp_path / "m.onnx", "--data", data, "--json").json["results"]:
        assert result["map_11point"] > 0.9
    assert {file.name for file in tmp_path.iterdir()} == {"voc", "m.safetensors", "m.onnx"}


def pretend_maps(patch, *values):
    """Make the epochs score these mAPs. An exception among them is raised in its turn."""
    remaining = iter(values)

    def accuracy_of(*_):
        if isinstance(value := next(remaining), BaseException):
            raise value
        return SimpleNamespace(map_11point=value, pooled=Curve.of(*[np.zeros(0)] * 3, 1))

    patch.setattr(run, "accuracy_of", accuracy_of)


def test_the_best_epoch_is_kept_through_an_interruption(cli, data, tmp_path, monkeypatch):
    command = "train", "--data", data, *SMALL, "--epochs", 3, "--batch", 2, "-o"
    path = tmp_path / "m.safetensors"
    pretend_maps(monkeypatch, 0.5, KeyboardInterrupt())
    cli(*command, path, fails="the same command resumes")
    first_epoch = load_file(path)["head.0.weight"].clone()
    assert "3 classes" in cli("inspect", path).out

    pretend_maps(monkeypatch, 0.4, 0.3)
    assert "epoch 1, mAP 0.500" in cli(*command, path).out
    assert torch.equal(load_file(path)["head.0.weight"], first_epoch)
    pretend_maps(monkeypatch, 0.5, 0.6, 0.3)
    assert "epoch 2, mAP 0.600" in cli(*command, path, "--overwrite").out
    assert not torch.equal(load_file(path)["head.0.weight"], first_epoch)


def test_stopping_in_the_first_epoch_leaves_weights_and_replaces_none(
    cli, data, tmp_path, monkeypatch
):
    path = tmp_path / "m.safetensors"
    command = "train", "--data", data, *SMALL, "--epochs", 1, "-o", path
    pretend_maps(monkeypatch, KeyboardInterrupt(), 0.5, KeyboardInterrupt())
    cli(*command, fails="has the weights so far")
    assert "3 classes" in cli("inspect", path).out
    cli(*command)
    finished = path.read_bytes()
    cli(*command, "--seed", 1, "--overwrite", fails="wrote nothing")
    assert path.read_bytes() == finished


def test_a_gpu_that_pytorch_cannot_use_is_named(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr(run.driver, "gpu_present", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    flags = "--data", data, "-o", tmp_path / "m.safetensors", "--epochs", 1
    assert "cannot use this machine's GPU" in cli("train", *flags, *SMALL[:-2]).err


def test_a_resumed_run_equals_an_unbroken_one(cli, data, tmp_path, monkeypatch):
    command = "train", "--data", data, *SMALL, "--epochs", 3, "--batch", 3, "--hold-out", 0, "-o"
    cli(*command, tmp_path / "unbroken.safetensors")
    path, save = tmp_path / "broken.safetensors", torch.save

    def fill_the_disk(state, file):
        save(state, file)
        if state["epoch"] == 2:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_the_disk)
        cli(*command, path, fails="No space left")
    cli(*command, path, "--seed", 1, fails="other data or settings")
    assert "Resuming after epoch 1" in cli(*command, path).err
    assert path.read_bytes() == (tmp_path / "unbroken.safetensors").read_bytes()


def test_a_finished_model_is_replaced_only_with_overwrite(cli, data, tmp_path):
    path = tmp_path / "m.safetensors"
    command = "train", "--data", data, *SMALL, "--epochs", 1, "-o", path
    cli(*command)
    finished = path.read_bytes()
    cli(*command, fails="already exists")
    (tmp_path / "m.safetensors.resume").write_bytes(b"left from another run")
    cli(*command, "--seed", 1, fails="already exists")
    assert path.read_bytes() == finished
    cli(*command, "--seed", 1, "--overwrite")
    assert path.read_bytes() != finished


def test_a_resume_file_of_the_first_release_is_explained(cli, data, tmp_path):
    state = {"network": {}, "optimizer": {}, "scaler": {}, "run": "0" * 64, "epoch": 1}
    torch.save(state, tmp_path / "m.safetensors.resume")
    cli("train", "--data", data, *SMALL, "-o", tmp_path / "m.safetensors", fails="earlier release")


def test_it_starts_from_a_checkpoint_with_other_classes(cli, data, tmp_path):
    path = tmp_path / "m.safetensors"
    flags = "--data", data, "--imgsz", 64, "--grid", 2, "--epochs", 1, "--lr", 1e-9, "-o", path
    cli("train", "--weights", "bundled", *flags)
    assert read_model_config(path).spec.names == ("blue", "green", "red")
    before, after = load_file(yolo_deploy.BUNDLED), load_file(path)
    for key in ("body.conv_stem.weight", "head.0.weight"):
        torch.testing.assert_close(after[key], before[key].float())
    cli("train", "--weights", path, *flags, "--overwrite", fails="write to another file")


@pytest.mark.parametrize("cells", [1, 4])
def test_a_known_class_keeps_its_weights_by_name(cells):
    old = Spec(dialect=DIALECT, names=("a", "b", "c"), grid=2, size=Size(64, 64))
    new = Spec(dialect=DIALECT, names=("c", "new"), grid=2, size=Size(64, 64))
    source, network = (torch.nn.Sequential(torch.nn.Linear(3, cells * n)) for n in (13, 12))
    fresh = network[0](torch.ones(3)).view(cells, 12)
    start_from(network, new, source.state_dict(), old)
    theirs, ours = (each(torch.ones(3)).view(cells, -1) for each in (source, network))
    torch.testing.assert_close(ours[:, :11], theirs[:, [*range(10), 12]])
    torch.testing.assert_close(ours[:, 11], fresh[:, 11])


def test_the_24_layer_network_trains(cli, data, tmp_path):
    path = tmp_path / "m.safetensors"
    cli("train", "--data", data, "-o", path, "--backbone", "yolov1", "--imgsz", 64, "--epochs", 1)
    assert "S=7, B=2, 3 classes" in cli("inspect", path).out
    path.unlink()


def test_a_backbone_is_only_a_registered_name(cli, data, tmp_path):
    flags = "--data", data, "-o", tmp_path / "m.safetensors", "--backbone", f"local-dir:{tmp_path}"
    cli("train", *flags, fails="no backbone named")


def test_a_pretrained_backbone_learns_slowly_and_not_in_its_early_layers():
    spec = Spec(dialect=DIALECT, names=("a",), grid=2, size=Size(64, 64))
    network = ModelConfig(backbone="test_resnet", spec=spec).build()
    body, head = parameter_groups(network, spec, pretrained=True)
    first, *_, last = network.body.parameters()
    assert (first.requires_grad, last.requires_grad) == (False, True)
    assert body["share"] < head["share"] == 1


def test_augmentation_moves_the_box_with_its_pixels(tmp_path):
    pixels = np.zeros((90, 120, 3), np.uint8)
    pixels[30:70, 20:60, 0] = 255
    samples = read_labels(write_voc(tmp_path, {"a.png": (pixels, [("a", 21, 31, 60, 70)])}))
    examples = Examples(
        samples, Spec(dialect=DIALECT, names=("a",), grid=1, size=Size(64, 64)), augment=True
    )
    torch.manual_seed(0)
    seen = set()
    for _ in range(20):
        image, target = examples[0]
        rows, columns = np.nonzero((image[..., 0].int() - image[..., 1]).numpy() > 45)
        centre, size = target[0, 0, :2].numpy() * 64, target[0, 0, 2:4].numpy() ** 2 * 64
        edges = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose([*(centre - size / 2), *(centre + size / 2)], edges, atol=1.5)
        seen.add(tuple(edges))
    assert len(seen) > 5


def test_the_bundled_model_is_small():
    assert yolo_deploy.BUNDLED.stat().st_size <= 8_000_000
