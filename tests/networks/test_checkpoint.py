import shutil

import pytest
import torch
from torch import nn

import yolo_deploy
from tests import swatches
from tests.helpers import run_checkpoint
from tests.swatches import Swatches, assert_scene, scene
from yolo_deploy import YoloDeployError
from yolo_deploy.backends.folding import fold_batch_norms
from yolo_deploy.backends.torch_detector import Flat, try_channels_last
from yolo_deploy.networks.checkpoint import from_module, open_checkpoint
from yolo_deploy.spec.spec import Size

OPTIONS = swatches.OPTIONS | {"model": f"{swatches.__file__}:Swatches"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "no known architecture"),
        ({"dialect": None}, "needs `dialect`"),
        ({"model": "net.py"}, "FILE.py:NAME"),
        ({"model": f"{swatches.__file__}:Missing"}, "no class or function named Missing"),
        ({"model_args": {"colour": 1}}, "colour"),
        ({"names": "voc"}, "`names`"),
        ({"imgsz": 4}, "`imgsz`"),
    ],
)
def test_wrong_options_say_what_to_change(swatch_checkpoint, options, message):
    with pytest.raises(YoloDeployError, match=message):
        yolo_deploy.load(swatch_checkpoint[0], **OPTIONS | options)


def test_a_command_names_the_flag_of_model_args(cli, swatch_checkpoint):
    cli("inspect", *swatch_checkpoint, "--model-arg", "colour=1", fails="(--model-arg sets its")


def test_a_suffix_may_be_in_capitals(tmp_path):
    pytest.importorskip("timm")
    capitals = shutil.copyfile(yolo_deploy.BUNDLED, tmp_path / "M.SAFETENSORS")
    assert open_checkpoint(capitals, {}).spec == open_checkpoint(yolo_deploy.BUNDLED, {}).spec
    with pytest.raises(YoloDeployError, match="need `cfg"):
        open_checkpoint(capitals.rename(tmp_path / "M.WEIGHTS"), {})


def test_a_channels_first_output_is_understood():
    class ChannelsFirst(Swatches):
        def forward(self, images):
            return super().forward(images).permute(0, 3, 1, 2)

    runner = run_checkpoint(from_module(ChannelsFirst(), OPTIONS))
    assert_scene(runner.predict(scene(2)), 2)


@pytest.mark.parametrize("views", [False, True])
def test_tuning_leaves_the_answer_alone(views):
    class Network(nn.Sequential):
        def forward(self, images):
            features = super().forward(images)
            return features.view(len(images), -1) if views else features

    torch.manual_seed(0)
    network = Network(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)))
    network(images := torch.randn(2, 3, 8, 8) + 3)
    expected = network.eval()(images).flatten(1)
    tuned = Flat(fold_batch_norms(network, images.shape))
    try_channels_last(tuned, Size(8, 8), torch.device("cpu"))
    assert (tuned.memory_format == torch.channels_last) != views
    torch.testing.assert_close(tuned(images), expected)
