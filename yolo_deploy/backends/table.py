"""Every runtime on every device. A new runtime is a file with a `Backend`, and a row here.

Nothing heavy is imported until a row is asked for its backend, so the help can read the table.
"""

import importlib
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from yolo_deploy.backends import driver
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import EXTRA_OF, is_broken, require
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Builder, Metadata

if TYPE_CHECKING:
    from yolo_deploy.backends.base import Backend


class Row(NamedTuple):
    """One runtime on one kind of device."""

    runtime: str
    kind: FileKind
    device: Literal["cpu", "cuda"]
    package: str  # what must be installed
    extra: str  # the extra that installs it
    backend_name: str  # `module.Class`, in this package

    @property
    def where(self) -> str:
        """Its name in an artifact's records."""
        return f"{self.runtime} on {self.device}"

    def backend(self) -> type["Backend"]:
        """The class that runs it. Raises `RuntimeFailure` unless it is installed."""
        require(self.package, self.extra)
        module, name = self.backend_name.split(".")
        backend: type[Backend] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        backend.check_installed()
        return backend

    def precisions(self, stored: str) -> tuple[str, ...]:
        """What it can run a model of this stored precision in, on this machine. `stored` leads."""
        return self.backend().precisions(stored)

    def missing(self) -> str | None:
        """The package or the GPU that it lacks here, in words, or None if it has both.

        A package that is there but fails to import is not missing: using it is an error.
        """
        try:
            if not is_broken(self.package):
                self.backend()
            if self.device == "cuda":
                driver.require_gpu()
        except RuntimeFailure as error:
            return str(error)
        return None

    def probe(self) -> str:
        """Try it, and return its version. Raises `RuntimeFailure` with the reason if it fails."""
        return self.backend().probe(self.package)


def _engine_row(builder: Builder) -> Row:
    extra = EXTRA_OF[builder]
    return Row("tensorrt", FileKind.ENGINE, "cuda", builder, extra, "tensor_rt.TensorRTBackend")


BUILDERS: tuple[Builder, ...] = get_args(Builder)  # each runs only the engines that it built
ONNX, CHECKPOINT = FileKind.ONNX, FileKind.CHECKPOINT

# For each kind of file, the default comes first.
TABLE = (
    *map(_engine_row, BUILDERS),
    Row("onnxruntime", ONNX, "cuda", "onnxruntime", "gpu", "onnx_cuda.OnnxRuntimeCudaBackend"),
    Row("onnxruntime", ONNX, "cpu", "onnxruntime", "cpu", "onnx_runtime.OnnxRuntimeBackend"),
    Row("openvino", ONNX, "cpu", "openvino", "openvino", "open_vino.OpenVinoBackend"),
    Row("torch", CHECKPOINT, "cuda", "torch", "export", "torch_cuda.TorchCudaBackend"),
    Row("torch", CHECKPOINT, "cpu", "torch", "export", "pytorch.TorchBackend"),
)
RUNTIMES = tuple(sorted({row.runtime for row in TABLE}))


def rows_for(kind: FileKind, metadata: Metadata) -> list[Row]:
    """The rows that take this model, whether installed or not, the most preferred first."""
    rows = [row for row in TABLE if row.kind is kind]
    if kind is FileKind.ENGINE and metadata.engine:
        return [row for row in rows if row.package == metadata.engine.builder]
    if metadata.precision == "int8":  # a GPU would run an INT8 .onnx file in float
        rows.sort(key=lambda row: row.device != "cpu")
    if tuning := metadata.tuning:
        device = tuning.device.partition(":")[0]
        rows.sort(key=lambda row: (row.device != device, row.runtime != tuning.runtime))
    if parity := metadata.parity:
        passed = {row.runtime for row in rows if row.where in parity.passed_in}
        rows.sort(key=lambda row: row.runtime not in passed)
    return rows


def usable(kind: FileKind, metadata: Metadata) -> list[Row]:
    """The rows that `load` may use for this model on this machine, the default first."""
    rows = rows_for(kind, metadata)
    return [row for row in rows if row.where not in metadata.failed_in and not row.missing()]


def what_each_runs() -> str:
    """For messages: `openvino runs an .onnx file on cpu; ...`."""
    sentences = []
    for runtime in RUNTIMES:
        rows = [row for row in TABLE if row.runtime == runtime]
        devices = " or ".join(sorted({row.device for row in rows}))
        sentences.append(f"{runtime} runs {rows[0].kind.value} on {devices}")
    return "; ".join(sentences)
