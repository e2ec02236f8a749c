"""An export from start to end: plan, trace, convert, write, check, and only then publish.

`export` builds one `Recipe` in a `Pipeline`. `optimize` builds several in the same `Pipeline`.
"""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from msgspec import structs

from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.tensor_rt import IncompatibleEngineError
from yolo_deploy.checks.baseline import digest
from yolo_deploy.checks.parity import ParityError
from yolo_deploy.errors import InputError, counted, option
from yolo_deploy.export.blame import naming_layers
from yolo_deploy.export.check import Checker, merge
from yolo_deploy.export.decoder import joined, network_and_decoder
from yolo_deploy.export.engine import build_engine, choose_builder, first_gpu
from yolo_deploy.export.images import (
    at_network_size,
    distinct,
    or_generated,
    sampled,
    split_for_int8,
)
from yolo_deploy.export.options import ExportOptions, check_output
from yolo_deploy.export.source import Source
from yolo_deploy.extras import require
from yolo_deploy.files import scratch_folder, staged
from yolo_deploy.graph.detector import detector
from yolo_deploy.graph.limits import check_limits
from yolo_deploy.images.find import listed_images
from yolo_deploy.images.read import ImageLike, Pixels
from yolo_deploy.images.textures import extreme_images
from yolo_deploy.passes.fp16 import overflowing, sum_in_fp32, to_fp16, underflowing
from yolo_deploy.passes.int8.calibrate import FOR_CPU, FOR_TENSORRT
from yolo_deploy.passes.int8.quantize import int8_attempts, large_layers, with_int8_weights
from yolo_deploy.passes.layers import layer_name, select
from yolo_deploy.passes.onnx_file import save
from yolo_deploy.passes.pool_first import pool_first
from yolo_deploy.passes.winograd import Tiling, with_winograd
from yolo_deploy.passes.winograd_tuning import fastest_tilings, suitable_layers
from yolo_deploy.runner.fingerprint import take_fingerprint
from yolo_deploy.runner.load import open_model, verify_advice
from yolo_deploy.spec import reference
from yolo_deploy.spec.artifacts import write_metadata
from yolo_deploy.spec.kinds import FileKind, Precision
from yolo_deploy.spec.metadata import Metadata, Parity

log = logging.getLogger(__name__)

DEFAULT_PRECISION: dict[FileKind, Precision] = {FileKind.ONNX: "fp32", FileKind.ENGINE: "fp16"}
BUILT_IN = ("max_det", "fixed_thresholds", "source_size")  # an exported graph cannot change these
ENGINE_ONLY = ("builder", "throughput", "architecture")
FP16_QDQ_OPSET = 19  # the first in which Q/DQ takes FP16
WINOGRAD, WEIGHTS_ONLY, LOOP_NMS = "winograd", "weights-only", "loop-nms"  # the names of passes


def export(source: Source, output: Path, options: ExportOptions) -> Metadata:
    """Write an `.onnx` file or an `.engine`, as `output` says, and return its metadata."""
    metadata = plan(source, output, options)
    if metadata.precision != source.metadata.precision:
        require("onnxruntime")  # it measures the ranges of the layers
    elif options.keep_fp32:
        raise InputError(f"{option('keep_fp32')} applies when FP32 is lowered to fp16 or int8")

    pipeline = Pipeline(source, FileKind.of(output), metadata, options)
    asked = structs.replace(metadata, float_layers=tuple(pipeline.keep_fp32))
    with staged(output) as scratch, naming_layers(source, output, asked, pipeline.network):
        artifact = pipeline.build(Recipe(metadata.precision), scratch)
        write_metadata(scratch, artifact.metadata)

    if not artifact.metadata.parity:
        against = ["--detect", "FILE.py:NAME", "--images", "PHOTOS"] if options.detect else None
        advice = verify_advice(output, against or ["--against", source.name])
        log.warning("%s is marked unverified. %s", output, advice)
    return artifact.metadata


def plan(source: Source, output: Path, options: ExportOptions) -> Metadata:
    """The metadata of the file to write, before any slow work.

    Raises `InputError` for options that contradict each other, the source or the output.
    """
    check_output(output)
    kind, start = FileKind.of(output), source.metadata
    if source.path and output.exists() and output.samefile(source.path):
        raise InputError(f"the output would overwrite {source.path}; choose another name")
    for name in ENGINE_ONLY:
        if getattr(options, name) and kind is not FileKind.ENGINE:
            raise InputError(f"{option(name)} goes with an .engine output")

    fixed: Any = options.fixed_thresholds and tuple(map(float, options.fixed_thresholds))
    metadata = Metadata(
        spec=start.spec,
        precision=options.precision or DEFAULT_PRECISION[kind],
        max_batch=options.max_batch or start.max_batch,
        max_det=options.max_det or start.max_det,
        conf=start.conf if options.conf is None else options.conf,
        fixed_thresholds=fixed or start.fixed_thresholds,
        source_size=options.frame_size() or start.source_size,
        float_layers=start.float_layers,
        expected=start.expected,
    )
    check_limits(metadata, kind)
    if options.conf is not None and metadata.fixed_thresholds:
        raise InputError(
            f"{option('conf')} is a default that calls can change, and the thresholds are fixed"
        )
    if not source.checkpoint:
        _check_reuse(source, metadata, kind)

    fast_resize = options.fast_resize
    if fast_resize is None:  # a lower precision adds as much noise as the fast resize does
        lowered = metadata.precision != start.precision
        fast_resize = start.fast_resize or (lowered and metadata.has_fast_resize)
    return structs.replace(metadata, fast_resize=bool(fast_resize))


def _check_reuse(source: Source, metadata: Metadata, kind: FileKind) -> None:
    """Raise `InputError` unless the planned file can be made from this exported one."""
    start = source.metadata
    if start.tuning:
        raise InputError(
            f"{source.path} was tuned for one machine. Start from {start.tuning.source}, "
            "which it was made from."
        )
    for name in BUILT_IN:
        if getattr(metadata, name) != getattr(start, name):
            raise InputError(
                f"{option(name)} is built into {source.path}; export from the checkpoint"
            )
    # The INT8 of an .onnx file is in a form that TensorRT refuses.
    if start.precision == "int8" or start.precision not in ("fp32", metadata.precision):
        raise InputError(
            f"{source.path} is already {start.precision}. For {kind.value} in "
            f"{metadata.precision}, start from the checkpoint or from an FP32 .onnx file."
        )


@dataclass(frozen=True)
class Recipe:
    """How to make one file from the source's network."""

    precision: Precision
    winograd: bool = False
    weights_only: bool = False  # INT8 for the weights of large linear layers, and nothing else
    loop_nms: bool = False  # NMS as a `Loop` that stops early, which is faster on a CPU
    level: int | None = None  # the optimisation level of an engine's builder
    batch: int = 1  # Winograd's tile sizes are timed with this batch size and these threads
    threads: int | None = None

    @property
    def passes(self) -> tuple[str, ...]:
        """The names that tables and a tuned file's metadata show."""
        used = {
            WINOGRAD: self.winograd,
            WEIGHTS_ONLY: self.weights_only,
            LOOP_NMS: self.loop_nms,
            f"level-{self.level}": self.level is not None,
        }
        return tuple(name for name in used if used[name])


@dataclass(frozen=True)
class Artifact:
    """A file that passed its check. Its metadata has not been written into it yet."""

    path: Path
    metadata: Metadata
    images: Sequence[ImageLike]  # those that it was checked on
    # Each runtime's own record, as in {"openvino on cpu": ...}. `metadata.parity` merges them.
    parities: dict[str, Parity] = field(default_factory=dict)


class Converted(NamedTuple):
    """The network after a recipe's passes, and the images that may judge it."""

    graph: ir.Graph
    images: Sequence[ImageLike]
    float_layers: tuple[str, ...] = ()
    calibration: tuple[str, ...] = ()  # a digest of each image that calibrated INT8


class Pipeline:
    """Builds and checks recipes for one source, which is traced once for all of them."""

    def __init__(
        self, source: Source, kind: FileKind, metadata: Metadata, options: ExportOptions
    ) -> None:
        self.metadata, self.options = metadata, options
        self.source_precision = source.metadata.precision
        for_engine = kind is FileKind.ENGINE
        self.trt = choose_builder(options.builder, options.architecture) if for_engine else None
        self.images = listed_images(options.images)
        self.checker = Checker(source.baseline(), metadata, options)
        self.network, self.decoder = network_and_decoder(source)
        self.keep_fp32 = set(map(layer_name, select(self.network, options.keep_patterns())))
        self.tilings: dict[ir.Node, Tiling] = {}  # those that Winograd tried last
        self._last_compiled: dict[Precision, Converted] = {}

    def build(self, recipe: Recipe, path: Path) -> Artifact:
        """Write a recipe's file to `path`, and check it in every runtime that may run it.

        INT8 and Winograd have fallbacks, each slower and more exact than the last. The first that
        passes in every runtime is kept, or else the first that passes in the default runtime.
        If there is neither, this raises the last `ParityError`.
        """
        second_best: tuple[Converted, Artifact] | None = None
        for network in self._convert(recipe):
            try:
                artifact = self._write_and_check(network, recipe, path)
            except ParityError as error:
                failure = error.with_traceback(None)  # which would keep the network in memory
                continue
            if not artifact.metadata.failed_in:
                return artifact
            second_best = second_best or (network, artifact)
        if not second_best:
            raise failure
        kept, artifact = second_best
        if kept is not network:  # a later fallback has overwritten its file
            artifact = self._write_and_check(kept, recipe, path)
        return artifact

    def _convert(self, recipe: Recipe) -> Iterable[Converted]:
        """The network as the recipe asks, and then its fallbacks, each made only when needed."""
        if compiled := self._last_compiled.get(recipe.precision):
            return [compiled]  # the builder's levels share one calibration
        self._last_compiled.clear()  # the next conversion needs its memory
        if recipe.weights_only:
            return [self._with_int8_weights(recipe)]
        if recipe.winograd:
            return self._with_winograd(recipe)
        if recipe.precision == self.source_precision:
            return [Converted(self.network, self._check_images, self.metadata.float_layers)]
        if recipe.precision == "int8":
            return self._in_int8()
        resized = (at_network_size(image, self.metadata.spec) for image in self._check_images)
        graph, float_layers = self._in_fp16(self.network, resized)
        return [Converted(graph, self._check_images, float_layers)]

    def _in_fp16(
        self, network: ir.Graph, resized: Iterable[Pixels]
    ) -> tuple[ir.Graph, tuple[str, ...]]:
        """The network in FP16, and the layers left in FP32: the user's, and those out of range."""
        spec = self.metadata.spec
        measured = itertools.chain(resized, extreme_images(spec.size))
        inputs = (reference.normalise(pixels[None], spec.dialect) for pixels in measured)
        keep = select(network, self.options.keep_patterns()) | underflowing(network)
        keep |= overflowing(network, inputs)
        return to_fp16(network, keep), tuple(layer_name(node) for node in network if node in keep)

    def _in_int8(self) -> Iterator[Converted]:
        """The network in INT8. Each fallback leaves more of its layers in float."""
        spec = self.metadata.spec
        calibration, unseen = split_for_int8(self.images, spec)
        log.info("Calibrating INT8 on %s", counted(len(calibration), "image"))
        inputs = [reference.normalise(pixels[None], spec.dialect) for pixels in calibration]
        target = FOR_TENSORRT if self.trt else FOR_CPU
        for graph, float_layers in int8_attempts(self.network, self.keep_fp32, inputs, target):
            if self.trt:  # on a GPU, what stays in float should be FP16
                graph.opset_imports[""] = FP16_QDQ_OPSET
                graph, _ = self._in_fp16(graph, calibration)
            yield Converted(graph, unseen, tuple(float_layers), tuple(map(digest, calibration)))

    def _with_winograd(self, recipe: Recipe) -> Iterator[Converted]:
        """The network with Winograd convolutions. Each fallback has smaller tiles."""
        for tilings in fastest_tilings(suitable_layers(self.pooled), recipe.batch, recipe.threads):
            self.tilings = tilings
            yield Converted(with_winograd(self.pooled, tilings), self._check_images)
        if not self.tilings:
            raise InputError("it speeds up no convolution here")

    def _with_int8_weights(self, recipe: Recipe) -> Converted:
        images = list(distinct(sampled(self.images), self.metadata.spec).values())
        graph = with_winograd(self.pooled, self.tilings) if recipe.winograd else self.network
        return Converted(with_int8_weights(graph, large_layers(graph, self.keep_fp32)), images)

    def _write_and_check(self, network: Converted, recipe: Recipe, path: Path) -> Artifact:
        metadata = structs.replace(
            self.metadata,
            precision=recipe.precision,
            float_layers=network.float_layers,
            calibration=network.calibration,
            expected=self.checker.expected,
        )
        if self.trt:
            return self._compile_and_check(network, recipe, metadata, path)
        save(detector(self._finished(network), metadata, for_cpu=recipe.loop_nms), path)
        return self._check(path, metadata, network.images)

    def _compile_and_check(
        self, network: Converted, recipe: Recipe, metadata: Metadata, path: Path
    ) -> Artifact:
        """Check the graph on the CPU, build its engine, and check that if there is a GPU."""
        assert self.trt
        self._last_compiled[recipe.precision] = network
        with scratch_folder() as work:
            graph = work / "model.onnx"
            save(detector(self._finished(network), metadata), graph)
            with open_model(graph, metadata, RunOptions(device="cpu")) as runner:
                self.checker.in_runner(runner, graph, network.images, [min(2, metadata.max_batch)])
                fingerprint = take_fingerprint(runner)
            engine = build_engine(
                trt=self.trt,
                graph=graph,
                plan=path,
                metadata=metadata,
                level=recipe.level,
                throughput=self.options.throughput,
                architecture=self.options.architecture,
            )
        metadata = structs.replace(metadata, engine=engine, fingerprint=fingerprint)

        reason = "there is no usable GPU here"
        try:
            if first_gpu():
                return self._check(path, metadata, network.images)
        except IncompatibleEngineError as error:
            if not self.trt.rtx:  # only tensorrt-rtx builds for GPUs other than this one
                raise
            reason = str(error).partition("\n")[0]
        log.warning("The engine was compiled but not run: %s.", reason)
        return Artifact(path, metadata, network.images)

    def _finished(self, network: Converted) -> ir.Graph:
        """The network as it is stored, followed by any decode function, which no pass has seen."""
        return joined(sum_in_fp32(network.graph), self.decoder)

    def _check(self, path: Path, metadata: Metadata, images: Sequence[ImageLike]) -> Artifact:
        parities, fingerprint = self.checker.in_every_runtime(path, metadata, images)
        parity = merge(*parities.values())
        checked = structs.replace(metadata, parity=parity, fingerprint=fingerprint)
        return Artifact(path, checked, images, parities)

    @functools.cached_property
    def pooled(self) -> ir.Graph:
        """The network with each max pool before its activation. Winograd starts from it."""
        return pool_first(self.network)

    @functools.cached_property
    def _check_images(self) -> Sequence[ImageLike]:
        return or_generated(sampled(self.images), self.metadata)
