"""The model that an export starts from: a checkpoint, a module or an exported file."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.runner.load import load, read_checkpoint, refuse_options
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT, NETWORK_PREFIX
from yolo_deploy.verify.baseline import Baseline

if TYPE_CHECKING:
    import onnx_ir as ir

    from yolo_deploy.networks.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def open_source(path: Path, options: CheckpointOptions, default: Spec | None = None) -> "Source":
    """Open a checkpoint or an `.onnx` file. `default` fills in what the options leave out."""
    if FileKind.of(path) is not FileKind.CHECKPOINT:
        refuse_options(path, options)
    match FileKind.of(path):
        case FileKind.CHECKPOINT:
            return from_checkpoint(read_checkpoint(path, options, default), path)
        case FileKind.ONNX:
            return Source(path.name, path, read_metadata(path), checkpoint=None)
    raise InputError(f"{path} is an engine; give the checkpoint or .onnx file that it came from")


def from_checkpoint(checkpoint: "Checkpoint", path: Path | None = None) -> "Source":
    """The source for a checkpoint that is already open, or for a module."""
    return Source(checkpoint.name, path, Metadata(spec=checkpoint.spec), checkpoint)


@dataclass(frozen=True)
class Source:
    """A model to export, or to check an artifact against."""

    name: str
    path: Path | None  # None for a module
    metadata: Metadata  # an exported file's own, or the defaults around a checkpoint's spec
    checkpoint: "Checkpoint | None"  # None for an exported file

    def network(self) -> "ir.Graph":
        """Trace or read the bare network, without preprocessing, decode and NMS. This is slow."""
        if self.checkpoint:
            require("onnxscript")
            from yolo_deploy.export.trace import trace

            log.info("Tracing %s: %s", self.name, self.metadata.spec)
            one_image = bool(self.checkpoint.batch_fault)
            return trace(self.checkpoint.network, self.metadata.spec, one_image=one_image)
        require("onnx_ir")
        from yolo_deploy.passes.onnx_file import read_part

        assert self.path
        return read_part(self.path, NETWORK_INPUT, NETWORK_OUTPUT)

    def layer_names(self) -> list[str]:
        """The network's layers in running order, as `keep_fp32` takes them."""
        return [(node.name or "").removeprefix(NETWORK_PREFIX) for node in self.network()]

    def baseline(self) -> Baseline:
        """What the parity check compares with: the user's module, or the file, on the CPU."""
        metadata = self.metadata
        if self.checkpoint:
            run = self.checkpoint.network_output
            return Baseline(self.name, "fp32", metadata.spec.size, run, self.batch_fault)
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
