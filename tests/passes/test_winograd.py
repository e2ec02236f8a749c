import numpy as np
import pytest
import torch
from torch import nn

from tests.graphs import output_of
from yolo_deploy.export.trace import trace
from yolo_deploy.graph.builder import GraphBuilder, port
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.passes.pool_first import pool_first
from yolo_deploy.passes.winograd import POINTS, Tiling, plain_convolution, with_winograd
from yolo_deploy.spec.spec import Dialect, Size, Spec

SIZE = Size(27, 38)


class Mixed(nn.Module):
    """Layers that can work on tables, among others that cannot, on odd maps."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.1), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.ReLU6()
        )
        self.attention = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.side = nn.Conv2d(8, 8, 3, padding=2, dilation=2)
        self.rest = nn.Sequential(
            nn.Conv2d(16, 8, 3, padding=(0, 1)),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Conv2d(8, 8, 3, padding=1, groups=2),
            nn.Conv2d(8, 8, 3, 2, 1),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.Flatten(),
            nn.LazyLinear(40),
            nn.Linear(40, 11),
        )

    def forward(self, images):
        features = self.stem(images)
        features = features + self.block(features)
        features = self.side(features) + features
        return self.rest(torch.cat([features * self.attention(features), features], 1))


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    module, planes = Mixed().eval(), torch.randn(3, 3, SIZE.height, SIZE.width)
    expected = module(planes).detach().numpy()
    spec = Spec(dialect=Dialect(name="any"), names=("a",), grid=1, size=SIZE)
    return trace(module, spec), planes.numpy(), expected


def operators(network):
    return [node.op_type for node in network]


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("tile", [*POINTS, "mixed"])
def test_any_tiling_computes_what_pytorch_does(mixed, tile, separate):
    network, planes, expected = mixed
    network = pool_first(network)
    layers = [node for node in network if plain_convolution(node, 3)]
    assert len(layers) == 5
    tiles = [7, 5, 3, 6, 2] if tile == "mixed" else [tile] * 5
    rewritten = with_winograd(
        network, {x: Tiling(m, separate) for x, m in zip(layers, tiles, strict=True)}
    )
    assert operators(rewritten).count("Conv") == 4  # attention, dilated, grouped and strided
    for batch in (np.s_[:1], np.s_[:]):
        np.testing.assert_allclose(output_of(rewritten, planes[batch]), expected[batch], atol=2e-6)


@pytest.mark.parametrize("tile", POINTS)
def test_a_wide_layer_rounds_little_at_any_tile(tile):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((16, 256, 3, 3), np.float32)
    planes = rng.standard_normal((1, 256, 30, 30), np.float32)
    op, source = GraphBuilder("network"), port("planes", "float32", planes.shape)
    result = port("result", "float32", (1, 16, 28, 28), op.Conv(source, weights))
    network = op.graph([source], [result])
    session = session_of(with_winograd(network, {network[0]: Tiling(tile, True)}))
    exact = torch.conv2d(torch.tensor(planes).double(), torch.tensor(weights).double()).numpy()
    assert np.std(session.run(None, {"planes": planes})[0] - exact) < 2e-5 * exact.std()


def test_without_tilings_the_layers_stay_as_they_are(mixed):
    network, *_ = mixed
    assert operators(with_winograd(network, {})) == operators(network)
