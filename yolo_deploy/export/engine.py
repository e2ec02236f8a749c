"""Compiling an ONNX graph to a plan, with `tensorrt` or `tensorrt-rtx`."""

import logging
import os
import re
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo_deploy.backends import driver
from yolo_deploy.backends.table import BUILDERS
from yolo_deploy.backends.tensor_rt import Library, defer_signals, library
from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.files import staged
from yolo_deploy.spec.artifacts import sha256
from yolo_deploy.spec.metadata import Builder, Engine, Metadata
from yolo_deploy.spec.tensors import input_types

if TYPE_CHECKING:
    from yolo_deploy.backends.cuda_api import Cuda

log = logging.getLogger(__name__)


def choose_builder(asked: Builder | None, architecture: str | None = None) -> Library:
    """`tensorrt` where it can build, which takes a GPU, and else `tensorrt-rtx`.

    Only `tensorrt-rtx` builds for an `architecture`, such as "7.5", in place of the GPU at hand.

    Raises:
        InputError: The builder cannot build for that architecture.
        RuntimeFailure: None is installed and can build here.
    """
    if architecture:
        trt = library(asked or "tensorrt-rtx")
        if architecture not in (known := architectures(trt)):
            targets = ", ".join(known) or "the GPU at hand only"
            raise InputError(f"{trt.name} builds for {targets}, not for {architecture!r}")
        return trt
    failures = []
    for name in [asked] if asked else BUILDERS:
        if name == "tensorrt" and not asked and not driver.gpu_present():
            failures.append(f"  {name}: it needs a GPU, and none was found")
            continue
        try:
            trt = library(name)
            if not trt.rtx:
                driver.open_gpu(0)
        except RuntimeFailure as error:
            failures.append(f"  {name}: {error}")
        else:
            return trt
    raise RuntimeFailure("\n".join(["cannot build an engine here:", *failures]))


def architectures(trt: Library) -> dict[str, Any]:
    """The GPU architectures that a builder can target, such as "7.5", with its enum for each."""
    members = trt.api.ComputeCapability.__members__ if trt.rtx else {}
    matches = (re.fullmatch(r"SM(\d+)(\d)", name) for name in members)
    return {f"{match[1]}.{match[2]}": members[match[0]] for match in matches if match}


def first_gpu() -> "Cuda | None":
    """The GPU that engines are built and checked on, if there is one that works."""
    with suppress(RuntimeFailure):
        return driver.open_gpu(0)
    return None


def build_engine(
    trt: Library,
    graph: Path,
    plan: Path,
    metadata: Metadata,
    level: int | None = None,
    *,
    throughput: bool = False,
    architecture: str | None = None,
) -> Engine:
    """Compile a graph in its own precision, write the plan, and return its record.

    Args:
        trt: From `choose_builder`.
        graph: The ONNX file.
        plan: The file to write.
        metadata: Of the graph.
        level: How hard the builder searches, from 0 to 5. Its default is 3.
        throughput: Tune kernels for `max_batch` images as well as for one.
        architecture: As given to `choose_builder`. The default is that of the GPU at hand.

    Raises:
        RuntimeFailure: The builder failed. The message has its reason.
    """
    cuda = first_gpu()
    gpu = next(iter(driver.gpus()), None)  # even a driver that is too old for CUDA knows the card
    if not architecture and gpu and gpu.architecture in architectures(trt):
        architecture = gpu.architecture
    named = f"SM {architecture}" if architecture else None
    target = named if trt.rtx else str(gpu)
    kind = f"{metadata.precision.upper()} engine for {target or 'SM 8.0 and later'}"
    log.info("Building an %s with %s %s", kind, trt.name, trt.version)
    with defer_signals(), cuda.current() if cuda else nullcontext():
        builder = trt.api.Builder(trt.logger)
        strongly_typed = 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(strongly_typed)
        parser = trt.api.OnnxParser(network, trt.logger)
        trt.check(parser.parse_from_file(str(graph)), "parse the graph")
        config = _configure(trt, builder, level, architecture)
        _add_profiles(trt, builder, config, metadata, throughput)

        # With a timing cache, tensorrt-rtx would need a GPU; it times no kernels anyway.
        cache_file = None if trt.rtx else _cache_file(f"timing {trt.version} {gpu}")
        cache = _attach_cache(config, cache_file) if cache_file else None
        plan.write_bytes(trt.check(builder.build_serialized_network(network, config), "build"))
        if cache_file and cache:
            # The cache only saves time, so it is no error if it cannot be written.
            with suppress(YoloDeployError, OSError), staged(cache_file) as scratch:
                scratch.write_bytes(cache.serialize())
    return Engine(sha256=sha256(plan), builder=trt.name, builder_version=trt.version, gpu=target)


def _configure(trt: Library, builder: Any, level: int | None, architecture: str | None) -> Any:
    config = builder.create_builder_config()
    config.clear_flag(trt.api.BuilderFlag.TF32)  # FP32 must mean FP32
    if trt.rtx:
        config.set_flag(trt.api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # lets us capture a graph
    if level is not None:
        config.builder_optimization_level = level
    if architecture:  # the default leaves Turing out
        config.num_compute_capabilities = 1
        chosen = config.set_compute_capability(architectures(trt)[architecture], 0)
        trt.check(chosen, f"build for SM {architecture}")
    return config


def _add_profiles(
    trt: Library, builder: Any, config: Any, metadata: Metadata, throughput: bool
) -> None:
    """Let every profile take every batch size, since Triton may use only one of the profiles."""
    most = metadata.max_batch
    for tuned in sorted({1, most}) if throughput else [1]:
        profile = builder.create_optimization_profile()
        for name, (_, shape) in input_types(metadata).items():
            profile.set_shape(name, (1, *shape), (tuned, *shape), (most, *shape))
        trt.check(config.add_optimization_profile(profile) >= 0, "take the range of batch sizes")


def _cache_file(description: str) -> Path:
    name = re.sub(r"\W+", "-", description).strip("-")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yolo-deploy", name)


def _attach_cache(config: Any, file: Path) -> Any:
    """Attach the stored timing cache, or an empty cache if TensorRT refuses the stored one."""
    for stored in (file.read_bytes() if file.exists() else b"", b""):
        cache = config.create_timing_cache(stored)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None
