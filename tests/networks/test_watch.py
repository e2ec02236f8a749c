"""Finding the network inside a detect function, and planting outputs in its place."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.plain_detect import CLASSES, GRID, SIDE, Network, decode, plain_function
from tests.random_dialects import write_photos
from yolo_deploy import InputError
from yolo_deploy.networks.watch import WatchedFunction

NETWORK = Network()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), np.random.default_rng(0), 3)


def watch(images, run, **changes):
    return WatchedFunction(plain_function(run, **changes), "detect", images)


class Decoding(Network):
    def forward(self, images):
        return decode(super().forward(images))


class WithFlag(Network):
    def forward(self, images, raw=False):
        return super().forward(images) if raw else None


def channels_last(grid):
    return decode(grid.permute(0, 2, 3, 1))


WAYS = {
    "called": {"run": NETWORK},
    "forward by name": {"run": lambda images: NETWORK.forward(images)},
    "built in each call": {"run": lambda images: Network()(images)},
    "data parallel": {"run": nn.DataParallel(NETWORK)},
    "compiled": {"run": torch.compile(Network())},
    "with an argument": {"run": lambda images, module=WithFlag(): module(images, raw=True)},  # noqa: B008
    "two modules": {"run": lambda x: NETWORK.head(NETWORK.body(x)), "decode": channels_last},
    "decoding in forward": {"run": Decoding(), "decode": lambda found: found},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_planted_output_takes_the_place_of_the_networks(way, images):
    watched = watch(images, **WAYS[way])
    layers = watched.grid_layers()[0]
    assert watched.size == (SIDE, SIDE)

    planes, output, result = watched.call(layers, images[0])
    *_, planted_result = watched.call(layers, images[0], watched.call(layers, images[1])[1])

    expected = NETWORK(torch.tensor(planes)[None]).detach()
    assert output.size == GRID * GRID * (10 + CLASSES)
    np.testing.assert_allclose(np.sort(output), expected.flatten().sort().values, atol=1e-6)
    plain = plain_function(NETWORK)
    torch.testing.assert_close(result[1:], plain(images[0])[1:])
    torch.testing.assert_close(planted_result[1:], plain(images[1])[1:])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 8, 8, 8)
        self.boxes, self.classes = nn.Conv2d(8, 10, 1), nn.Conv2d(8, CLASSES, 1)

    def forward(self, images):
        features = self.body(images)
        return channels_last(torch.cat([self.boxes(features), self.classes(features)], 1).sigmoid())


def test_each_head_of_a_network_that_decodes_is_found(images):
    assert watch(images, TwoHeads(), decode=lambda x: x).grid_layers()[0] == ("boxes", "classes")


def state_of(module):
    hooks = [(dict(x._forward_hooks), dict(x._forward_pre_hooks)) for x in module.modules()]
    modes = [each.training for each in module.modules()]
    tensors = copy.deepcopy(module.state_dict()) | {"random": torch.get_rng_state()}
    calls = nn.Module.__call__, type(module).forward
    return hooks, modes, calls, torch.is_grad_enabled(), {k: v.tolist() for k, v in tensors.items()}


def test_the_module_and_pytorch_are_left_as_they_were(images):
    module = Network()
    module.head.register_forward_hook(lambda *_: None)

    def run(planes):
        torch.rand(1)
        return module.forward(planes)

    before = state_of(module)
    watched = watch(images, run)
    watched.call((), images[0], watched.call((), images[0])[1])
    assert state_of(module) == before


def test_a_module_in_training_mode_is_refused_and_learns_nothing(images):
    module = Network().train()
    before = state_of(module)
    with pytest.raises(InputError, match=r"training mode.*BatchNorm2d.*`\.eval\(\)`"):
        watch(images, module)
    assert state_of(module) == before


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda x: NETWORK(x) / 2 + NETWORK(x.flip(3)) / 2, "several times for one photo"),
        (lambda x: NETWORK(torch.cat([x, x.flip(3)])), "2 images for one photo"),
        (lambda x: NETWORK.head(NETWORK.body(x) * 2).permute(0, 2, 3, 1), "code of its own"),
        (lambda x: torch.zeros(1, GRID, GRID, 10 + CLASSES), "does not give the image"),
        (lambda x: NETWORK(x[0, 5]), "detect failed on 0.png: IndexError"),
    ],
)
def test_a_function_that_no_export_could_match(run, message, images):
    with pytest.raises(InputError, match=message):
        watch(images, run)
