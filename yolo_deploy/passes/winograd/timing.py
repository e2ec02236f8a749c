"""Choosing each convolution's tiling by timing it on this machine."""

import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import Builder, port
from yolo_deploy.passes.layers import source_of
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.passes.weighted import Weighted
from yolo_deploy.passes.winograd.convolution import (
    POINTS,
    Tiling,
    convolve,
    map_shape,
    plain_convolution,
)
from yolo_deploy.passes.winograd.tables import in_order

LARGEST_TILES = (7, 4, 2)  # of each attempt; they amplify rounding errors 47, 5 and 2 times
TILES_TIMED = 2  # for each layer: those that `likely_tiles` expects to be the fastest
WEIGHT_COST = 8  # reading a weight from memory takes about as long as multiplying it so many times
LEAST_CHANNELS = 16
MARGIN = 0.9  # of the convolution's time, since moving to tables and back costs some too
ROUNDS = 15

Timings = dict[Tiling, float]  # seconds, as a share of the plain convolution's


def suitable_layers(network: ir.Graph) -> list[Weighted]:
    """The convolutions that Winograd's algorithm could speed up."""
    layers = (plain_convolution(node, 3) for node in network)
    return [x for x in layers if x and min(x.weights.shape[:2]) >= LEAST_CHANNELS]


def fastest_tilings(
    layers: Sequence[Weighted], batch: int, threads: int | None
) -> Iterator[dict[ir.Node, Tiling]]:
    """Each layer's fastest tiling, if it beats the plain layer in ONNX Runtime.

    Further choices have ever smaller tiles, which round less. They are timed only when asked for.
    """
    largest_used = math.inf
    for largest in LARGEST_TILES:
        if largest_used <= largest:
            continue
        by_shape: dict[object, Timings] = {}
        chosen = {}
        for layer in layers:
            shape = map_shape(source_of(layer.node))
            assert shape
            if (key := (shape, len(layer.weights))) not in by_shape:
                tiles = likely_tiles(*shape[1:], batch, largest)
                by_shape[key] = _time_layer(layer, shape, tiles, batch, threads)
            shares = by_shape[key]
            if min(shares.values()) < MARGIN:
                chosen[layer.node] = min(shares, key=shares.__getitem__)
        if not chosen:
            return
        yield chosen
        largest_used = max(way.tile for way in chosen.values())


def likely_tiles(height: int, width: int, batch: int, largest: int) -> list[int]:
    """The tiles that cost the least on this map, in products and in weights to read."""

    def cost(tile: int) -> int:
        count = batch * math.ceil(height / tile) * math.ceil(width / tile)
        return (tile + 2) ** 2 * (count + WEIGHT_COST)

    return sorted((tile for tile in POINTS if tile <= largest), key=cost)[:TILES_TIMED]


def _time_layer(
    layer: Weighted, shape: tuple[int, int, int], tiles: list[int], batch: int, threads: int | None
) -> Timings:
    channels, height, width = shape
    ways = [Tiling(tile, separate) for tile in tiles for separate in (False, True)]
    rng, runs = np.random.default_rng(0), []
    for way in [None, *ways]:
        op = Builder("layer")
        sides = (height * width, batch, channels) if way else (batch, *shape)
        source = port("source", "float32", sides)
        if way:
            result = convolve(op, in_order(source, *shape), layer, way).value
        else:
            result = layer.write(op, source, layer.weights, layer.bias)
        session = session_of(op.graph([source], [result]), threads)
        runs.append((session, {"source": rng.random(sides, np.float32)}))

    # In turns, which also keeps each one's weights out of the cache, as in a network.
    seconds = np.empty((ROUNDS, len(runs)))
    for turn, index in np.ndindex(seconds.shape):
        session, feed = runs[index]
        start = time.perf_counter()
        session.run(None, feed)
        seconds[turn, index] = time.perf_counter() - start
    plain, *others = seconds.min(axis=0)  # which other load disturbs the least
    return {way: other / plain for way, other in zip(ways, others, strict=True)}
