import numpy as np
import pytest

from yolo_deploy.graph.builder import GraphBuilder, port
from yolo_deploy.passes import winograd_tuning
from yolo_deploy.passes.winograd import Tiling
from yolo_deploy.passes.winograd_tuning import fastest_tilings, suitable_layers


@pytest.fixture
def layers():
    """The suitable two of three convolutions. The last one has too few filters."""
    op, source = GraphBuilder("network"), port("planes", "float32", ["N", 16, 38, 27])
    value = source
    for channels, filters in [(16, 24), (24, 16), (16, 8)]:
        value = op.Conv(value, np.ones((filters, channels, 3, 3)), pads=[1, 1, 1, 1])
        port(f"map{filters}", "float32", ["N", filters, 38, 27], value)
    return suitable_layers(op.graph([source], [value]))


@pytest.mark.parametrize(
    ("fastest", "attempts"), [(max, [7, 4, 2]), (min, [6, 3, 2]), (lambda _: 2, [2])]
)
def test_only_faster_layers_are_rewritten_with_ever_smaller_tiles(
    layers, monkeypatch, fastest, attempts
):
    first, second = layers

    def time_layer(layer, shape, tiles, *_):
        best = 0.5 if layer is first else 0.95
        return {Tiling(tiles[0], False): 1.2, Tiling(fastest(tiles), True): best}

    monkeypatch.setattr(winograd_tuning, "_time_layer", time_layer)
    assert list(fastest_tilings([first, second], 8, None)) == [
        {first.node: Tiling(tile, True)} for tile in attempts
    ]
    assert not list(fastest_tilings([second], 8, None))


@pytest.mark.parametrize(
    ("rounds", "chosen"),
    [([0.5] * 6 + [9] * 9, True), ([0.5] + [1] * 14, False)],
    ids=["slowed by other load", "fast only once"],
)
def test_odd_rounds_do_not_decide_a_tiling(layers, monkeypatch, rounds, chosen):
    def interleave(calls, _):
        for call in calls:
            call()
        return [[1] * len(rounds)] + [rounds] * (len(calls) - 1)

    monkeypatch.setattr(winograd_tuning, "interleave", interleave)
    assert bool(next(fastest_tilings(layers, 2, 1), None)) == chosen
