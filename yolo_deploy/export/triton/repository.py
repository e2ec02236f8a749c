"""Writing a model into a Triton repository."""

import re
import shutil
import tempfile
from pathlib import Path

from yolo_deploy.errors import InputError
from yolo_deploy.export.triton.config import LABELS, TritonBackend, config_text
from yolo_deploy.files import require_file
from yolo_deploy.spec.artifacts import read_metadata, sidecar
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata

NATIVE: dict[FileKind, TritonBackend] = {FileKind.ONNX: "onnxruntime", FileKind.ENGINE: "tensorrt"}


def write_repository(
    model: Path, repository: Path, backend: TritonBackend | None = None, name: str | None = None
) -> Path:
    """Add `repository/NAME`, whole or not at all, and return it.

    Args:
        model: An `.onnx` or `.engine` file.
        repository: Triton's model repository. It is created if it is missing.
        backend: By default, Triton's own for this kind of file.
        name: By default, the file's.

    Raises:
        InputError: The backend cannot serve the model rightly, or the name is bad or taken.
    """
    if not (native := NATIVE.get(FileKind.of(model))):
        raise InputError("Triton serves an .onnx or .engine file: run `yolo-deploy export` first")
    metadata = read_metadata(model)
    backend = backend or native
    if backend == native:
        _check_native(model, metadata)
    elif backend != "python":
        raise InputError(f"{model} needs the {native} or the python backend, not {backend}")
    name = name or re.sub(r"[^\w.-]+", "_", model.stem, flags=re.ASCII).lstrip(".") or "model"
    if not re.fullmatch(r"[\w-][\w.-]*", name, re.ASCII):
        raise InputError(f"--name may hold letters, digits, '_', '-' and '.', not {name!r}")
    if (folder := repository / name).exists():
        raise InputError(f"{folder} already exists; remove it or choose another --name")

    with InputError.explaining(f"cannot write {folder}", OSError):
        repository.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=repository) as scratch:
            draft = Path(scratch, name)
            _copy_model(model, draft / "1", backend, metadata)
            labels = "".join(f"{label}\n" for label in metadata.spec.names)
            (draft / LABELS).write_text(labels, "utf-8", newline="\n")
            (draft / "config.pbtxt").write_text(config_text(name, backend, metadata), "utf-8")
            draft.rename(folder)
    return folder


def serve_command(repository: Path) -> list[str]:
    """The command that serves a repository to this machine alone. Triton has no login."""
    addresses = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    return ["tritonserver", f"--model-repository={repository}", *addresses]


def _check_native(model: Path, metadata: Metadata) -> None:
    """Refuse what only a Runner, in the Python backend, runs rightly."""
    if metadata.engine and metadata.engine.builder != "tensorrt":
        raise InputError(
            f"Triton's TensorRT backend cannot load {model}, which tensorrt-rtx built. "
            "Rebuild it with --builder tensorrt, or use --backend python."
        )
    if failed := [each for each in metadata.failed_in if each.startswith("onnxruntime")]:
        raise InputError(f"{model} failed its parity check in {failed[0]}. Use --backend python.")
    if metadata.eight_bit_weights:
        raise InputError(
            f"{model} is an INT8 file of format 1, whose sums overflow on many CPUs in Triton's "
            "ONNX Runtime backend and give other boxes. Export it again with --precision int8 "
            "from the checkpoint or the FP32 file, or use --backend python."
        )


def _copy_model(model: Path, version: Path, backend: TritonBackend, metadata: Metadata) -> None:
    version.mkdir(parents=True)
    target = version / ("model.plan" if backend == "tensorrt" else f"model{model.suffix.lower()}")
    shutil.copyfile(model, target)
    if metadata.engine:
        shutil.copyfile(sidecar(model), sidecar(target))
    if (weights := model.with_name(f"{model.name}.data")).exists():
        require_file(weights)
        shutil.copyfile(weights, version / weights.name)
    if backend == "python":
        shutil.copyfile(Path(__file__).with_name("model.py"), version / "model.py")
