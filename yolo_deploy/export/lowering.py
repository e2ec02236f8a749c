"""A network at the precision that was asked for. A new precision is a function and a row here."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from yolo_deploy.errors import counted
from yolo_deploy.export.images import at_network_size, divide, or_generated, sampled
from yolo_deploy.export.plan import GraphOptions
from yolo_deploy.images.read import ImageLike
from yolo_deploy.images.textures import extreme_frames
from yolo_deploy.images.views import Pixels
from yolo_deploy.passes.fp16 import to_fp16
from yolo_deploy.passes.int8.attempts import int8_attempts
from yolo_deploy.passes.int8.placement import FOR_CPU, FOR_TENSORRT
from yolo_deploy.passes.layers import layer_name, select
from yolo_deploy.passes.overflow import overflowing, underflowing
from yolo_deploy.passes.weighted import Array
from yolo_deploy.passes.wide_sums import sum_in_fp32
from yolo_deploy.spec import reference
from yolo_deploy.spec.kinds import FileKind, Precision
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.baseline import digest

log = logging.getLogger(__name__)

FP16_QDQ_OPSET = 19  # the first in which Q/DQ takes FP16


class Attempt(NamedTuple):
    """A network to check, with the images to check it on and what the artifact will record."""

    network: ir.Graph
    images: Sequence[ImageLike]
    float_layers: tuple[str, ...] = ()
    calibration: tuple[str, ...] = ()


class Wish(NamedTuple):
    """What a lowering is for."""

    metadata: Metadata
    kind: FileKind
    images: Sequence[ImageLike]  # the user's, if any
    keep: Sequence[str]  # patterns of layers to leave in FP32

    @staticmethod
    def of(
        metadata: Metadata, kind: FileKind, images: Sequence[ImageLike], options: GraphOptions
    ) -> "Wish":
        """With the options' `keep_fp32`, which may be one pattern or several."""
        keep = options.get("keep_fp32") or []
        return Wish(metadata, kind, images, [keep] if isinstance(keep, str) else keep)


def attempts(network: ir.Graph, stored: Precision, wish: Wish) -> Iterator[Attempt]:
    """The network in `wish.metadata.precision`, and then others to try if it fails the check."""
    same = stored == wish.metadata.precision
    lower = _as_it_is if same else LOWERINGS[wish.metadata.precision]
    return (each._replace(network=sum_in_fp32(each.network)) for each in lower(network, wish))


def _as_it_is(network: ir.Graph, wish: Wish) -> Iterator[Attempt]:
    images = or_generated(sampled(wish.images), wish.metadata)
    yield Attempt(network, images, wish.metadata.float_layers)


def _fp16(network: ir.Graph, wish: Wish) -> Iterator[Attempt]:
    images, spec = or_generated(sampled(wish.images), wish.metadata), wish.metadata.spec
    frames = (at_network_size(image, spec) for image in images)
    lowered, in_float = _fp16_where_safe(network, frames, wish)
    yield Attempt(lowered, images, in_float)


def _int8(network: ir.Graph, wish: Wish) -> Iterator[Attempt]:
    spec, for_engine = wish.metadata.spec, wish.kind is FileKind.ENGINE
    keep = {layer_name(node) for node in select(network, wish.keep)}
    frames, unseen = divide(wish.images, spec)
    log.info("Calibrating INT8 on %s", counted(len(frames), "image"))
    inputs = [_network_input(frame, spec) for frame in frames]
    form = FOR_TENSORRT if for_engine else FOR_CPU
    for lowered, in_float in int8_attempts(network, keep, inputs, form):
        if for_engine:  # on a GPU, what stays in float should be FP16
            lowered.opset_imports[""] = FP16_QDQ_OPSET
            lowered, _ = _fp16_where_safe(lowered, iter(frames), wish)
        yield Attempt(lowered, unseen, tuple(in_float), tuple(map(digest, frames)))


def _fp16_where_safe(
    network: ir.Graph, frames: Iterator[Pixels], wish: Wish
) -> tuple[ir.Graph, tuple[str, ...]]:
    spec, keep = wish.metadata.spec, select(network, wish.keep) | underflowing(network)
    measured = itertools.chain(frames, extreme_frames(spec.size))
    keep |= overflowing(network, (_network_input(frame, spec) for frame in measured))
    return to_fp16(network, keep), tuple(layer_name(node) for node in network if node in keep)


def _network_input(frame: Pixels, spec: Spec) -> Array:
    return reference.normalise(frame[None], spec.dialect)


LOWERINGS: dict[Precision, Callable[[ir.Graph, Wish], Iterator[Attempt]]] = {
    "fp16": _fp16,
    "int8": _int8,
}
