"""After a failed FP16 or INT8 check, finding the layers that add the most error."""

import glob
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from yolo_deploy.checks.parity import PrecisionError
from yolo_deploy.errors import YoloDeployError, counted, option
from yolo_deploy.export.source import Source
from yolo_deploy.extras import require
from yolo_deploy.images.read import Pixels
from yolo_deploy.spec import reference
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)

MOST_LAYERS, LEAST_SHARE = 12, 0.005
UNEXPLAINED = 100  # a squared error this many times that of all the layers has another cause


@contextmanager
def naming_layers(
    source: Source, path: Path, metadata: Metadata, network: "ir.Graph | None" = None
) -> Iterator[None]:
    """Add the layers to leave in FP32 to a `PrecisionError` from the block.

    Args:
        source: What the file is compared with.
        path: The file.
        metadata: Of the file. Its `float_layers` are not measured.
        network: The source's network, if the file is being made from it.
    """
    try:
        yield
    except PrecisionError as error:
        if source.metadata.precision != "fp32" or error.precision != metadata.precision:
            raise  # no layer of BF16 can stay in FP32, and a lowered source cannot be measured
        log.info("Measuring the error that each layer adds in %s", metadata.precision.upper())
        try:
            errors = _errors(error.worst_pixels, source, FileKind.of(path), metadata, network)
        except YoloDeployError as reason:
            raise error.adding(f"The layers' errors were not measured: {reason}") from None
        if network is None and UNEXPLAINED * sum(errors.values()) < error.squared_error:
            raise error.adding(
                f"Rounding to {metadata.precision.upper()} explains little of this error. Check "
                f"that the file was made from {source.name}, with the same weights."
            ) from None
        shares = _largest_shares(errors)
        error.keep_fp32 = [glob.escape(name) for name in shares]
        raise error.adding(_advice(shares, error.keep_fp32, len(errors))) from None


def _errors(
    images: Sequence[Pixels],
    source: Source,
    kind: FileKind,
    metadata: Metadata,
    network: "ir.Graph | None",
) -> dict[str, float]:
    """For each layer, the squared error on these images when only that layer is lowered."""
    for package in ("onnx_ir", "onnxruntime"):
        require(package)
    from yolo_deploy.export.decoder import network_and_decoder
    from yolo_deploy.passes import fp16
    from yolo_deploy.passes.int8 import quantize
    from yolo_deploy.passes.int8.calibrate import FOR_CPU, FOR_TENSORRT

    if network is None:
        network, _ = network_and_decoder(source)
    inputs = [reference.normalise(each[None], metadata.spec.dialect) for each in images]
    if metadata.precision == "fp16":
        return fp16.layer_errors(network, metadata.float_layers, inputs)
    target = FOR_TENSORRT if kind is FileKind.ENGINE else FOR_CPU
    return quantize.layer_errors(network, metadata.float_layers, inputs, target)


def _largest_shares(errors: Mapping[str, float]) -> dict[str, float]:
    """The worst layers, each with its share of all the error. Layers that overflow share it all."""
    values = np.array(list(errors.values()))
    if not np.isfinite(values).all():
        values = 1.0 * ~np.isfinite(values)
    shares = dict(zip(errors, (values / (values.sum() or 1)).tolist(), strict=True))
    worst = sorted(shares, key=lambda name: -shares[name])[:MOST_LAYERS]
    return {name: shares[name] for name in worst if shares[name] >= LEAST_SHARE}


def _advice(shares: Mapping[str, float], patterns: Sequence[str], layers: int) -> str:
    if not shares:
        return "No single layer adds any error on this CPU."
    flags = " ".join(option("keep_fp32", shlex.quote(each)) for each in patterns)
    argument = flags if flags.startswith("--") else f"keep_fp32={list(patterns)}"
    return "\n".join(
        [
            f"Of {counted(layers, 'layer')}, these add the most error:",
            *(f"  {share:4.0%}  {name}" for name, share in shares.items()),
            "To leave them in FP32, export again from the FP32 source, and add:",
            f"  {argument}",
        ]
    )
