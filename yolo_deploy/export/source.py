"""What an export starts from: a checkpoint, a module or an exported file, opened once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.runner.loading import load, options_for, read_checkpoint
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


@dataclass(frozen=True)
class Source:
    """A model to export. Its two functions are slow, so they are called only when needed."""

    name: str
    path: Path | None  # None for a module
    metadata: Metadata  # an exported file's own, or the defaults around a checkpoint's spec
    exported: bool  # so its graph's shape is settled
    network: Callable[[], "ir.Graph"]
    baseline: Callable[[], Baseline]

    def layer_names(self) -> list[str]:
        """The network's layers in running order, as `--keep-fp32` takes them."""
        return [(node.name or "").removeprefix(NETWORK_PREFIX) for node in self.network()]


def open_source(path: Path, options: CheckpointOptions, default: Spec | None = None) -> Source:
    """`default` fills in what the options leave out, as when checking an artifact."""
    options = options_for(path, [path], options)
    match FileKind.of(path):
        case FileKind.CHECKPOINT:
            return from_checkpoint(read_checkpoint(path, options, default), path)
        case FileKind.ONNX:
            return _from_onnx(path)
    raise InputError(f"{path} is an engine; give the checkpoint or .onnx file that it came from")


def from_checkpoint(checkpoint: "Checkpoint", path: Path | None = None) -> Source:
    """A source whose baseline is the user's own module, in FP32 on the CPU."""
    name, spec = checkpoint.name, checkpoint.spec

    def network() -> "ir.Graph":
        require("onnxscript")
        from yolo_deploy.export.trace import trace

        log.info("Tracing %s: %s", name, spec)
        return trace(checkpoint.network, spec)

    baseline = Baseline(name, "fp32", spec.size, checkpoint.network_output)
    return Source(name, path, Metadata(spec=spec), False, network, lambda: baseline)


def _from_onnx(path: Path) -> Source:
    metadata = read_metadata(path)

    def network() -> "ir.Graph":
        require("onnx_ir")
        from yolo_deploy.passes.onnx_file import read_part

        return read_part(path, NETWORK_INPUT, NETWORK_OUTPUT)

    def baseline() -> Baseline:
        runner = load(path, device="cpu", precision=metadata.precision, concurrency=1)
        passed = metadata.parity.passed_in if metadata.parity else ()
        if passed and not metadata.fingerprint and not any(runner.runtime in x for x in passed):
            runner.close()
            raise RuntimeFailure(
                f"{path} was never checked in {runner.runtime}, so what it gives there cannot be "
                f"the reference. Install a runtime that it passed in ({', '.join(passed)}), or "
                "start from the checkpoint."
            )
        return Baseline.of(path.name, runner)

    return Source(path.name, path, metadata, True, network, baseline)
