"""Every runtime on every device.

A new runtime is a file with a `Backend`, a row in `TABLE` and a case in `_import_backend`.
Nothing heavy is imported until a row is asked for its backend, so the help can read the table.
"""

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

    @property
    def where(self) -> str:
        """The row's name in an artifact's records, such as `openvino on cpu`."""
        return f"{self.runtime} on {self.device}"

    def backend(self) -> type["Backend"]:
        """The row's `Backend` class. Raises `RuntimeFailure` unless its package is installed."""
        require(self.package, self.extra)
        backend = _import_backend(self)
        backend.check_installed()
        return backend

    def precisions(self, stored: str) -> tuple[str, ...]:
        """The precisions that a model can run in on this machine. The stored one comes first."""
        return self.backend().precisions(stored)

    def missing(self) -> str | None:
        """A message that names the missing package or GPU, or None if this machine has both.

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
        """Start the runtime and return its version, or raise `RuntimeFailure` with the reason."""
        return self.backend().probe(self.package)


BUILDERS: tuple[Builder, ...] = get_args(Builder)  # each runs only the engines that it built
ONNX, CHECKPOINT = FileKind.ONNX, FileKind.CHECKPOINT

# For each kind of file, the default comes first.
TABLE = (
    *(Row("tensorrt", FileKind.ENGINE, "cuda", name, EXTRA_OF[name]) for name in BUILDERS),
    Row("onnxruntime", ONNX, "cuda", "onnxruntime", "gpu"),
    Row("onnxruntime", ONNX, "cpu", "onnxruntime", "cpu"),
    Row("openvino", ONNX, "cpu", "openvino", "openvino"),
    Row("torch", CHECKPOINT, "cuda", "torch", "export"),
    Row("torch", CHECKPOINT, "cpu", "torch", "export"),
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


def runs(runtime: str, kind: FileKind) -> bool:
    """Whether a runtime takes this kind of file."""
    return any(row.runtime == runtime and row.kind is kind for row in TABLE)


def what_each_runs() -> str:
    """For messages: `openvino runs an .onnx file on cpu; ...`."""
    sentences = []
    for runtime in RUNTIMES:
        rows = [row for row in TABLE if row.runtime == runtime]
        devices = " or ".join(sorted({row.device for row in rows}))
        sentences.append(f"{runtime} runs {rows[0].kind.value} on {devices}")
    return "; ".join(sentences)


def _import_backend(row: Row) -> type["Backend"]:
    """Each import is spelt out, so that mypy checks it and PyInstaller finds it."""
    match row.runtime, row.device:
        case "tensorrt", "cuda":
            from yolo_deploy.backends.tensor_rt import TensorRTBackend

            return TensorRTBackend
        case "onnxruntime", "cuda":
            from yolo_deploy.backends.onnx_cuda import OnnxRuntimeCudaBackend

            return OnnxRuntimeCudaBackend
        case "onnxruntime", "cpu":
            from yolo_deploy.backends.onnx_runtime import OnnxRuntimeBackend

            return OnnxRuntimeBackend
        case "openvino", "cpu":
            from yolo_deploy.backends.open_vino import OpenVinoBackend

            return OpenVinoBackend
        case "torch", "cuda":
            from yolo_deploy.backends.torch_cuda import TorchCudaBackend

            return TorchCudaBackend
        case "torch", "cpu":
            from yolo_deploy.backends.pytorch import TorchBackend

            return TorchBackend
    raise AssertionError(f"no backend for {row.where}")
