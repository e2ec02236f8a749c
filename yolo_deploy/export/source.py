"""What an export starts from: a detect function, a module, a checkpoint or an ONNX file."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec import structs

from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.expected import check_expected
from yolo_deploy.checks.expected_file import ExpectedFile, read_expected
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.export.identify import conclude, from_detections, guessed_names
from yolo_deploy.export.options import BuildOptions
from yolo_deploy.export.raw import open_bare_onnx, open_raw
from yolo_deploy.extras import require
from yolo_deploy.images.find import Images
from yolo_deploy.images.read import Pixels
from yolo_deploy.runner.load import load, one_image_error, read_checkpoint, refuse_options
from yolo_deploy.spec import reference
from yolo_deploy.spec.artifacts import is_bare, read_metadata
from yolo_deploy.spec.dialects import DialectFile, no_dialect_error
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import DEFAULT_MAX_BATCH, DEFAULT_MAX_DET, Metadata
from yolo_deploy.spec.options import CheckpointOptions, Detect
from yolo_deploy.spec.spec import Size, Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT, NETWORK_PREFIX

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import nn

    from yolo_deploy.export.bare_onnx import BareOnnx
    from yolo_deploy.export.raw import Raw
    from yolo_deploy.networks.checkpoint import Checkpoint
    from yolo_deploy.networks.probe import Network

log = logging.getLogger(__name__)


def open_to_build(
    model: "Path | nn.Module", checkpoint: CheckpointOptions, options: BuildOptions
) -> "Source":
    """Like `open_source`, but with `expect` it identifies a dialect that nothing states."""
    path = model if isinstance(model, Path) else None
    is_artifact = path and FileKind.of(path) is not FileKind.CHECKPOINT and not is_bare(path)
    if is_artifact or options.expect is None or checkpoint.get("dialect") is not None:
        return open_source(model, checkpoint)

    expected = read_expected(options.expect, options.max_det or DEFAULT_MAX_DET)
    network = open_raw(model, checkpoint)
    if network.known and not network.assumed:  # from `train`, or from a Darknet cfg
        return _from_raw(network, path)
    if network.batch_fault and (options.max_batch or _usual_batch(network.batch_fault, path)) > 1:
        raise one_image_error(network.batch_fault)  # before the search, which is slow

    if network.assumed and (source := _if_confirmed(network, path, expected, options)):
        log.info(
            "The weights' keys suggest %s, and the detections confirm it", source.metadata.spec
        )
        for note in guessed_names(network, checkpoint, expected, source.metadata.spec):
            log.warning("%s", note)
        return source
    log.info("Identifying the dialect of %s from %s", network.name, expected.path.name)
    search = from_detections(network, checkpoint, expected)
    identified, spec = conclude(search), search.found.spec
    log.info("Found this dialect:\n%s", identified.toml.rstrip())
    for note in identified.notes:
        log.warning("%s", note)
    known = DialectFile(spec.dialect, spec.names, spec.size, Size(spec.columns, spec.rows))
    return _from_raw(replace(network, known=known, assumed=False), path)


def open_function(
    detect: Detect,
    images: Images | None,
    options: CheckpointOptions,
    output: Path | None = None,
    given: Spec | None = None,
) -> "Source":
    """The network of the user's detect function, with the defaults that give its list.

    A `given` spec is proven in place of the one that is found. If no dialect fits, the closest one
    is written beside `output`.
    """
    for package in ("torch", "onnx_ir", "onnxruntime"):
        require(package)
    from yolo_deploy.export.detect import watch_function

    watched = watch_function(detect, images, options, given=given, beside=output)
    for note in watched.notes:
        log.warning("%s", note)
    if watched.checkpoint.batch_fault and not given:
        log.warning("The largest batch is 1, since %s.", watched.checkpoint.batch_fault)
    checkpoint = watched.checkpoint
    return Source(checkpoint.name, None, watched.metadata(), checkpoint, watched.proof.planted)


def open_source(
    model: "Path | nn.Module", options: CheckpointOptions, default: Spec | None = None
) -> "Source":
    """Open a module, a checkpoint or an `.onnx` file. `default` fills in what options leave out."""
    if not isinstance(model, Path):
        return from_checkpoint(read_checkpoint(model, options))
    if FileKind.of(model) is FileKind.CHECKPOINT:
        return from_checkpoint(read_checkpoint(model, options, default), model)
    if is_bare(model):
        if not default and options.get("dialect") is None:
            raise no_dialect_error(f"{model} was not written by yolo-deploy and has no spec. It")
        return _from_raw(open_bare_onnx(model, options, default), model)
    refuse_options(model, options)
    if FileKind.of(model) is FileKind.ENGINE:
        raise InputError(
            f"{model} is an engine; give the checkpoint or .onnx file that it came from"
        )
    return Source(model.name, model, read_metadata(model), checkpoint=None)


def from_checkpoint(checkpoint: "Checkpoint | BareFile", path: Path | None = None) -> "Source":
    """The source for a checkpoint that is already open, or for a module."""
    max_batch = _usual_batch(checkpoint.batch_fault, path)
    if max_batch == 1:
        log.warning("The largest batch is 1, since %s.", checkpoint.batch_fault)
    metadata = Metadata(spec=checkpoint.spec, max_batch=max_batch)
    return Source(checkpoint.name, path, metadata, checkpoint)


def _from_raw(network: "Raw", path: Path | None) -> "Source":
    """The source for a network whose dialect is known."""
    if path and FileKind.of(path) is FileKind.ONNX:
        bare = BareFile(cast("BareOnnx", network), network.spec(), path.name, network.batch_fault)
        return from_checkpoint(bare, path)
    from yolo_deploy.networks.checkpoint import Checkpoint

    return from_checkpoint(Checkpoint.of(cast("Network", network)), path)


def _if_confirmed(
    network: "Raw", path: Path | None, expected: ExpectedFile, options: BuildOptions
) -> "Source | None":
    """A recognised network with its project's dialect, if that gives the user's detections."""
    from yolo_deploy.networks.checkpoint import with_boxes_and_classes

    with suppress(InputError):
        source = _from_raw(with_boxes_and_classes(cast("Network", network)), path)
        built_in = {
            "fixed_thresholds": options.fixed_thresholds,
            "source_size": options.frame_size(),
        }
        check_expected(source.baseline(), structs.replace(source.metadata, **built_in), expected)
        return source
    return None


def _usual_batch(batch_fault: str | None, path: Path | None) -> int:
    """A traced file has no `forward` that the user could mend, so it sets a batch of 1 itself."""
    is_traced = path and path.suffix.lower() in (".onnx", ".pt2")
    return 1 if batch_fault and is_traced else DEFAULT_MAX_BATCH


@dataclass(frozen=True)
class BareFile:
    """A bare ONNX file with its spec, which stands in for a `Checkpoint`."""

    network: "BareOnnx"
    spec: Spec
    name: str
    batch_fault: str | None

    def network_output(self, pixels: Pixels) -> reference.Floats:
        """The file's own flat output for RGB `[N, H, W, 3]`."""
        return self.network.run(reference.normalise(pixels, self.spec.dialect))


@dataclass(frozen=True)
class Source:
    """A model to export, or to check an artifact against."""

    name: str
    path: Path | None  # None for a module
    metadata: Metadata  # an exported file's own, or the defaults around a checkpoint's spec
    checkpoint: "Checkpoint | BareFile | None"  # None for an exported file
    # Outputs that a detect function was given in place of its network's, and read as the spec does
    planted: Sequence[reference.Floats] = ()

    def network(self) -> "ir.Graph":
        """Trace or read the bare network, without preprocessing, decode and NMS. This is slow."""
        if isinstance(self.checkpoint, BareFile):
            return self.checkpoint.network.graph(self.metadata.spec)
        if self.checkpoint:
            require("onnxscript")
            from yolo_deploy.export.trace import trace

            log.info("Tracing %s: %s", self.name, self.metadata.spec)
            one_image = bool(self.checkpoint.batch_fault)
            return trace(self.checkpoint.network, self.metadata.spec, one_image=one_image)
        require("onnx_ir")
        from yolo_deploy.passes.onnx_file import read_part

        assert self.path
        return read_part(self.path, [NETWORK_INPUT], [NETWORK_OUTPUT])

    def layer_names(self) -> list[str]:
        """The network's layers in running order, as `keep_fp32` takes them."""
        return [(node.name or "").removeprefix(NETWORK_PREFIX) for node in self.network()]

    def baseline(self) -> Baseline:
        """What the parity check compares with: the user's module, or the file, on the CPU."""
        metadata = self.metadata
        if self.checkpoint:
            run = self.checkpoint.network_output
            return Baseline(
                self.name,
                "fp32",
                metadata.spec.size,
                run,
                self.batch_fault,
                takes_floats=True,
                planted=self.planted,
            )
        assert self.path
        runner = load(self.path, device="cpu", precision=metadata.precision, concurrency=1)
        passed = metadata.parity.passed_in if metadata.parity else ()
        if passed and not metadata.fingerprint and not any(runner.runtime in x for x in passed):
            runner.close()
            raise RuntimeFailure(
                f"{self.path} was never checked in {runner.runtime}, so what it gives there cannot "
                f"be the reference. Install a runtime that it passed in ({', '.join(passed)}), or "
                "start from the checkpoint."
            )
        return replace(Baseline.of(self.name, runner), batch_fault=self.batch_fault)

    def batch_fault(self) -> str | None:
        """Why the network can be exported only with a `max_batch` of 1, if that is so."""
        if self.checkpoint:
            return self.checkpoint.batch_fault
        if self.metadata.max_batch > 1:
            return None
        network = self.network()
        from yolo_deploy.export.network_graph import takes_one_image

        fault = f"the network in {self.name} works for only one image at a time"
        return fault if takes_one_image(network) else None
