import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import yolo_deploy
from yolo_deploy.backends.folding import fold_batch_norms
from yolo_deploy.networks import trained

pytestmark = pytest.mark.slow

SHAPE = (3, 4, 8, 8)


def norms_run(network, images):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(images)
    return sum(event.name == "aten::batch_norm" for event in profile.events())


def test_every_norm_of_the_bundled_model_is_folded():
    network = trained.read_model_config(yolo_deploy.BUNDLED).build().eval()
    network.load_state_dict(load_file(yolo_deploy.BUNDLED))
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    folded = fold_batch_norms(network, images.shape)
    torch.testing.assert_close(folded(images), network(images), rtol=0, atol=1e-4)
    assert (norms_run(network, images), norms_run(folded, images)) == (47, 0)
    assert norms_run(folded.double(), images.double()) == 0  # which replaces every buffer


class Wired(nn.Module):
    """Two convolutions and two norms, which `wiring` connects."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring = wiring
        self.conv, self.other_conv = nn.Conv2d(4, 4, 1, bias=False), nn.Conv2d(4, 4, 1)
        self.norm, self.other_norm = nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False)
        for tensor in self.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)

    def forward(self, images):
        return self.wiring(self, images)


def by_batch_statistics(m, x):
    m.norm.train()
    m.norm.momentum = 0
    return m.norm(m.conv(x))


def weights_made_on_the_way(m, x):
    return m.norm(functional.conv2d(x, m.conv.weight.abs(), m.conv.bias))


# Each with the number of norms that still run.
WIRINGS = {
    "in a row": (lambda m, x: m.other_norm(m.other_conv(m.norm(m.conv(x)).relu_())), 0),
    "crossed": (lambda m, x: m.norm(m.other_conv(x)) + m.other_norm(m.conv(x)), 0),
    "shape read": (lambda m, x: m.norm(y := m.conv(x)).view(y.size(0), y.shape[1], -1), 0),
    "two norms": (lambda m, x: m.other_norm(m.norm(m.conv(x))), 1),
    "norm first": (lambda m, x: m.conv(m.norm(x)), 1),
    "changed in place": (lambda m, x: m.norm(m.conv(x).sigmoid_()), 1),
    "shortcut": (lambda m, x: torch.cat([m.norm(y := m.conv(x)), y]), 1),
    "returned": (lambda m, x: (m.norm(y := m.conv(x)), y)[1], 1),
    "shared convolution": (lambda m, x: m.norm(m.conv(x)) + m.conv(x), 1),
    "shared norm": (lambda m, x: m.norm(m.conv(x)) + m.norm(m.other_conv(x)), 2),
    "weights read": (lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum(), 1),
    "weights made": (weights_made_on_the_way, 1),
    "bias left out": (lambda m, x: m.norm(functional.conv2d(x, m.conv.weight)), 1),
    "batch statistics": (by_batch_statistics, 1),
    "by value": (lambda m, x: m.norm(m.conv(x)) if x.sum() > 0 else m.conv(x), 1),
    "by batch size": (lambda m, x: m.norm(m.conv(x)) if len(x) > 1 else m.conv(x), 1),
}


@pytest.mark.parametrize(("wiring", "left"), WIRINGS.values(), ids=WIRINGS)
def test_folding_changes_no_answer_and_not_the_original(wiring, left):
    torch.manual_seed(0)
    network, images = Wired(wiring).eval(), torch.rand(SHAPE)
    before = copy.deepcopy(network.state_dict())
    folded = fold_batch_norms(network, SHAPE)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    for batch in (images, -images, images[:1]):
        torch.testing.assert_close(folded(batch), network(batch))
    assert norms_run(folded, images) == left
