"""Writing a model and its config.pbtxt into a Triton repository."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Literal

from yolo_deploy.errors import InputError, option
from yolo_deploy.files import require_file
from yolo_deploy.spec.artifacts import read_metadata, sidecar
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.tensors import (
    IMAGES,
    NETWORK_OUTPUT,
    THRESHOLDS,
    TensorType,
    input_types,
    output_types,
)

TritonBackend = Literal["tensorrt", "onnxruntime", "python"]

TYPES = {
    "uint8": "TYPE_UINT8",
    "int32": "TYPE_INT32",
    "float32": "TYPE_FP32",
    "bytes": "TYPE_STRING",
}
LABELS = "labels.txt"
QUEUE_DELAY_MICROSECONDS = 500
NO_TF32 = """optimization { execution_accelerators { gpu_execution_accelerator {
  name: "cuda"
  parameters { key: "use_tf32", value: "0" }
} } }"""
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
        InputError: The backend cannot serve the model correctly, or the name is bad or taken.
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
        allowed = "letters, digits, '_', '-' and '.'"
        raise InputError(f"{option('name')} may hold {allowed}, not {name!r}")
    if (folder := repository / name).exists():
        raise InputError(f"{folder} already exists; remove it or choose another {option('name')}")

    with InputError.explaining(f"cannot write {folder}", OSError):
        repository.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=repository) as scratch:
            draft = Path(scratch, name)
            _copy_model(model, draft / "1", backend, metadata)
            labels = "".join(f"{label}\n" for label in metadata.spec.names)
            (draft / LABELS).write_text(labels, "utf-8", newline="\n")
            (draft / "config.pbtxt").write_text(_config_text(name, backend, metadata), "utf-8")
            draft.rename(folder)
    return folder


def serve_command(repository: Path) -> list[str]:
    """The command that serves a repository to this machine alone. Triton has no login."""
    addresses = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    return ["tritonserver", f"--model-repository={repository}", *addresses]


def _check_native(model: Path, metadata: Metadata) -> None:
    """Refuse a file that gives correct results only in a Runner, and so in the Python backend."""
    python = option("backend", "python")
    if metadata.engine and metadata.engine.builder != "tensorrt":
        raise InputError(
            f"Triton's TensorRT backend cannot load {model}, which tensorrt-rtx built. "
            f"Export it again with {option('builder', 'tensorrt')}, or use {python}."
        )
    if failed := [each for each in metadata.failed_in if each.startswith("onnxruntime")]:
        raise InputError(f"{model} failed its parity check in {failed[0]}. Use {python}.")
    if metadata.eight_bit_weights:
        raise InputError(
            f"{model} is an INT8 file of format 1, whose sums overflow on many CPUs in Triton's "
            "ONNX Runtime backend and give other boxes. Export it again with "
            f"{option('precision', 'int8')} from the checkpoint or the FP32 file, or use {python}."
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
        shutil.copyfile(Path(__file__).with_name("triton_model.py"), version / "model.py")


def _config_text(name: str, backend: TritonBackend, metadata: Metadata) -> str:
    """A config with dynamic batching, for a model of this name in this backend."""
    lines = [
        f'name: "{name}"',
        f'backend: "{backend}"',
        f"max_batch_size: {metadata.max_batch}",
        f"dynamic_batching {{ max_queue_delay_microseconds: {QUEUE_DELAY_MICROSECONDS} }}",
        *_tensors(backend, metadata),
    ]
    tuned_for_cpu = metadata.tuning and metadata.tuning.device == "cpu"
    if metadata.engine:
        # No CUDA graphs: with them, Triton 2.62 is reported to return earlier requests' results.
        lines.append("instance_group { kind: KIND_GPU }")
    elif backend == "python" or metadata.precision == "int8" or tuned_for_cpu:
        # In the Python backend, `load` chooses the device. On a GPU, INT8 would run in float.
        lines.append("instance_group { kind: KIND_CPU }")
    elif metadata.precision == "fp32":
        # Triton takes a GPU if it has one, and ignores this setting on a CPU.
        lines.append(NO_TF32)
    return "\n".join(lines) + "\n"


def _tensors(backend: TritonBackend, metadata: Metadata) -> list[str]:
    inputs, outputs = input_types(metadata), output_types(metadata)
    notes = {"detection_classes": f', label_filename: "{LABELS}"'}
    if backend == "python":
        del inputs[IMAGES], outputs[NETWORK_OUTPUT]
        inputs = {"image": TensorType("bytes", (1,))} | inputs
        outputs["detection_names"] = TensorType("bytes", (metadata.rows,))
        notes[THRESHOLDS] = ", optional: true"
    return [
        f'{kind} {{ name: "{name}", data_type: {TYPES[dtype]}, dims: {list(shape)}'
        f"{notes.get(name, '')} }}"
        for kind, tensors in (("input", inputs), ("output", outputs))
        for name, (dtype, shape) in tensors.items()
    ]
