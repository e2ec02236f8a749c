"""Choosing the Winograd tiling of each convolution by timing it on the machine at hand."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import GraphBuilder, port
from yolo_deploy.passes.layers import WeightedLayer, first_input
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.passes.winograd import (
    POINTS,
    PixelTable,
    Tiling,
    convolve,
    map_shape,
    plain_convolution,
)
from yolo_deploy.timing import interleave

LEAST_CHANNELS = 16
LARGEST_TILES = (7, 4, 2)  # one for each attempt; they amplify rounding errors 47, 5 and 2 times
TILES_TIMED = 2  # how many of the most promising tile sizes are timed for each layer
WEIGHT_COST = 8  # reading a weight from memory takes about as long as this many products with it
ROUNDS = 15
# A tiling must take less than this share of the plain convolution's time, since converting to
# tables and back takes time too.
MARGIN = 0.9

Shape = tuple[int, int, int]  # channels, height and width
Timings = dict[Tiling, float]  # each tiling's time, as a share of the plain convolution's


def suitable_layers(network: ir.Graph) -> list[WeightedLayer]:
    """The convolutions that Winograd's algorithm could speed up."""
    layers = filter(None, (plain_convolution(node, 3) for node in network))
    return [layer for layer in layers if min(layer.weights.shape[:2]) >= LEAST_CHANNELS]


def fastest_tilings(
    layers: Sequence[WeightedLayer], batch: int, threads: int | None
) -> Iterator[dict[ir.Node, Tiling]]:
    """Yield the fastest tiling of each layer that it makes faster in ONNX Runtime.

    Each further choice is limited to smaller tiles, which have smaller rounding errors. It is timed
    only when it is asked for, as when the choice before it has failed the parity check.
    """
    largest_used = math.inf
    for largest in LARGEST_TILES:
        if largest_used <= largest:
            continue
        chosen = _choose_tilings(layers, largest, batch, threads)
        if not chosen:
            return
        yield chosen
        largest_used = max(tiling.tile for tiling in chosen.values())


def _choose_tilings(
    layers: Sequence[WeightedLayer], largest: int, batch: int, threads: int | None
) -> dict[ir.Node, Tiling]:
    timed: dict[tuple[Shape, int], Timings] = {}  # layers of the same shape are timed only once
    chosen = {}
    for layer in layers:
        shape = map_shape(first_input(layer.node))
        assert shape
        if (key := (shape, len(layer.weights))) not in timed:
            tiles = _promising_tiles(*shape[1:], batch, largest)
            timed[key] = _time_layer(layer, shape, tiles, batch, threads)
        shares = timed[key]
        fastest = min(shares, key=shares.__getitem__)
        if shares[fastest] < MARGIN:
            chosen[layer.node] = fastest
    return chosen


def _promising_tiles(height: int, width: int, batch: int, largest: int) -> list[int]:
    """The tile sizes that cost the least on this map, in products and in weights to read."""

    def cost(tile: int) -> int:
        count = batch * math.ceil(height / tile) * math.ceil(width / tile)
        return (tile + 2) ** 2 * (count + WEIGHT_COST)

    return sorted((tile for tile in POINTS if tile <= largest), key=cost)[:TILES_TIMED]


def _time_layer(
    layer: WeightedLayer, shape: Shape, tiles: list[int], batch: int, threads: int | None
) -> Timings:
    tilings = [Tiling(tile, separate) for tile in tiles for separate in (False, True)]
    calls = [_layer_call(layer, shape, tiling, batch, threads) for tiling in [None, *tilings]]
    # With one call a turn, the other calls push its weights out of the cache, as a network does.
    seconds = interleave(calls, ROUNDS)
    # Other load makes some turns slow, and a call that the shuffle runs twice in a row is fast.
    # The lower quartile ignores both.
    plain, *others = np.quantile(seconds, 0.25, axis=1)
    return {tiling: other / plain for tiling, other in zip(tilings, others, strict=True)}


def _layer_call(
    layer: WeightedLayer, shape: Shape, tiling: Tiling | None, batch: int, threads: int | None
) -> Callable[[], object]:
    """A call that runs the layer alone, with this tiling or, for None, as a plain convolution."""
    op = GraphBuilder("layer")
    channels, height, width = shape
    input_shape = (height * width, batch, channels) if tiling else (batch, *shape)
    source = port("source", "float32", input_shape)
    if tiling:
        result = convolve(op, PixelTable.in_raster_order(source, *shape), layer, tiling).value
    else:
        result = layer.write(op, source, layer.weights, layer.bias)
    session = session_of(op.graph([source], [result]), threads)
    feed = {"source": np.random.default_rng(0).random(input_shape, np.float32)}
    return functools.partial(session.run, None, feed)
