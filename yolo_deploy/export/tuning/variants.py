"""The files that `optimize` tries. The first of each list is what `export` writes."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir
from msgspec import structs

from yolo_deploy.errors import InputError
from yolo_deploy.export import lowering
from yolo_deploy.export.images import distinct, sampled
from yolo_deploy.export.lowering import Attempt, Wish
from yolo_deploy.passes.int8.weights_only import large_layers, with_int8_weights
from yolo_deploy.passes.layers import layer_name, select
from yolo_deploy.passes.pool_first import pool_first
from yolo_deploy.passes.winograd.convolution import Tiling
from yolo_deploy.passes.winograd.rewrite import with_winograd
from yolo_deploy.passes.winograd.timing import fastest_tilings, suitable_layers
from yolo_deploy.spec.kinds import Precision

BUILDER_LEVELS = (3, 4, 5)  # the default, and those that search harder
LOOP, WEIGHTS_ONLY, FAST_RESIZE = "loop-nms", "weights-only", "fast-resize"  # names of passes


class Variant(NamedTuple):
    """One file to write. Its attempts are made only when they are asked for."""

    precision: Precision
    passes: tuple[str, ...]
    attempts: Callable[[], Iterator[Attempt]]
    device: str | None = None  # the kind that it is meant for, if not any
    level: int | None = None  # of an engine's builder


def onnx_variants(
    network: ir.Graph, wish: Wish, devices: set[str], batch: int, threads: int | None
) -> Iterator[Variant]:
    """For these kinds of device. Lower precisions need the user's images to be judged on."""
    (plain,) = _lowered(network, "fp32", wish, "fp32")

    def as_it_is() -> Iterator[Attempt]:
        yield plain

    yield Variant("fp32", (), as_it_is)
    if "cuda" in devices and len(wish.images):
        yield Variant(
            "fp16", (), functools.partial(_lowered, network, "fp32", wish, "fp16"), "cuda"
        )
    if "cpu" not in devices:
        return
    yield Variant("fp32", (LOOP,), as_it_is, "cpu")

    pooled, keep = pool_first(network), {layer_name(x) for x in select(network, wish.keep)}
    suitable = suitable_layers(pooled)
    tried: list[dict[ir.Node, Tiling]] = []  # filled while the Winograd variant is built

    def winograd() -> Iterator[Attempt]:
        for tilings in fastest_tilings(suitable, batch, threads):
            tried.append(tilings)
            yield plain._replace(network=with_winograd(pooled, tilings))
        if not tried:
            raise InputError("it speeds up no convolution here")

    def int8_weights() -> Iterator[Attempt]:
        images = list(distinct(sampled(wish.images), wish.metadata.spec).values())
        graph = with_winograd(pooled, tried[-1]) if tried else plain.network
        yield Attempt(with_int8_weights(graph, large_layers(graph, keep)), images)

    if suitable:
        yield Variant("fp32", ("winograd", LOOP), winograd, "cpu")
    if len(wish.images):
        if large_layers(network, keep):
            convolutions = ("winograd",) if tried else ()
            yield Variant("int8", (*convolutions, WEIGHTS_ONLY, LOOP), int8_weights, "cpu")
        yield Variant(
            "int8", (LOOP,), functools.partial(_lowered, network, "fp32", wish, "int8"), "cpu"
        )


def engine_variants(network: ir.Graph, stored: Precision, wish: Wish) -> Iterator[Variant]:
    """Each precision at each of the builder's levels, which share one calibration."""
    lower: list[Precision] = ["int8"] if len(wish.images) and stored == "fp32" else []
    for precision in (wish.metadata.precision, *lower):
        attempts = _Shared(_lowered(network, stored, wish, precision))
        for level in BUILDER_LEVELS:
            yield Variant(precision, (f"level-{level}",), attempts.replay, level=level)


class _Shared:
    """Attempts that several variants go through. Each is made once, and so is an error."""

    def __init__(self, attempts: Iterator[Attempt]) -> None:
        self.rest = attempts
        self.made: list[Attempt] = []
        self.error: Exception | None = None

    def replay(self) -> Iterator[Attempt]:
        yield from self.made
        if self.error:  # a generator that has raised would only look empty
            raise self.error
        try:
            for attempt in self.rest:
                self.made.append(attempt)
                yield attempt
        except Exception as error:
            self.error = error
            raise


def _lowered(
    network: ir.Graph, stored: Precision, wish: Wish, precision: Precision
) -> Iterator[Attempt]:
    metadata = structs.replace(wish.metadata, precision=precision)
    return lowering.attempts(network, stored, wish._replace(metadata=metadata))
