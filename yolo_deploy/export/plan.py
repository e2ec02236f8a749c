"""From an export's options to the metadata of what it will write, before any slow work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from msgspec import structs

from yolo_deploy.errors import InputError
from yolo_deploy.export.images import Images
from yolo_deploy.export.source import Source
from yolo_deploy.files import StrPath, require_writable
from yolo_deploy.graph.limits import check_limits
from yolo_deploy.spec.kinds import FileKind, Precision
from yolo_deploy.spec.metadata import Builder, Metadata
from yolo_deploy.spec.spec import Size

DEFAULT_PRECISION: dict[FileKind, Precision] = {FileKind.ONNX: "fp32", FileKind.ENGINE: "fp16"}
BUILT_IN = ("max_det", "fixed_thresholds", "source_size")  # which an exported graph has settled
LARGEST_BATCH = 1024  # the check runs a batch of that size, which must fit in memory
FOR_ENGINES = ("builder", "throughput", "architecture")


class GraphOptions(TypedDict, total=False):
    """The flags that `export` and `optimize` share, under the same names."""

    max_batch: int | None
    max_det: int | None
    conf: float | None
    fixed_thresholds: tuple[float, float] | None
    source_size: tuple[int, int] | None
    fast_resize: bool | None
    images: Images | None
    expect: StrPath | None
    keep_fp32: Sequence[str] | None
    tolerance: float
    builder: Builder | None


class ExportOptions(GraphOptions, total=False):
    """The flags of `yolo-deploy export`."""

    precision: Precision | None
    throughput: bool
    architecture: str | None


def check_output(output: Path | None) -> Path:
    """The path, if it names an artifact that can be written."""
    if output is None or FileKind.of(output) not in DEFAULT_PRECISION:
        raise InputError("say what to write with -o OUT.onnx or -o OUT.engine")
    require_writable(output)
    return output


def plan(source: Source, output: Path, options: ExportOptions) -> Metadata:
    """Raises `InputError` for options that contradict each other or the source."""
    if unknown := set(options) - set(ExportOptions.__annotations__):
        raise TypeError(f"unexpected keyword arguments: {', '.join(sorted(unknown))}")
    kind, start = FileKind.of(check_output(output)), source.metadata
    if source.path and output.exists() and output.samefile(source.path):
        raise InputError(f"the output would overwrite {source.path}; choose another name")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name in FOR_ENGINES:
        if given.get(name) and kind is not FileKind.ENGINE:
            raise InputError(f"--{name} goes with an .engine output")
    if thresholds := given.get("fixed_thresholds"):
        given["fixed_thresholds"] = tuple(map(float, thresholds))
    if size := given.get("source_size"):
        given["source_size"] = Size(*size)

    inherited = ("max_batch", "conf", "float_layers", "expected", *BUILT_IN)
    settings = {name: given.get(name, getattr(start, name)) for name in inherited}
    precision = given.get("precision", DEFAULT_PRECISION[kind])
    metadata = Metadata(spec=start.spec, precision=precision, **settings)
    check_limits(metadata, kind)
    if "max_batch" in given and metadata.max_batch > LARGEST_BATCH:
        raise InputError(
            f"--max-batch can be at most {LARGEST_BATCH}. A Runner splits longer lists by itself."
        )
    if "conf" in given and metadata.fixed_thresholds:
        raise InputError("--conf is a default that calls can change, and the thresholds are fixed")
    if source.exported:
        _check_reuse(source, metadata, kind)
    # A lower precision adds as much noise as the fast resize does.
    by_default = start.fast_resize or (precision != start.precision and metadata.has_fast_resize)
    return structs.replace(metadata, fast_resize=bool(given.get("fast_resize", by_default)))


def _check_reuse(source: Source, metadata: Metadata, kind: FileKind) -> None:
    start = source.metadata
    if start.tuning:
        raise InputError(
            f"{source.path} was tuned for one machine. Start from {start.tuning.source}, "
            "which it was made from."
        )
    for name in BUILT_IN:
        if getattr(metadata, name) != getattr(start, name):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is built into {source.path}; export from the checkpoint")
    # The INT8 of an .onnx file is in a form that TensorRT refuses.
    if start.precision == "int8" or start.precision not in ("fp32", metadata.precision):
        raise InputError(
            f"{source.path} is already {start.precision}. For {kind.value} in "
            f"{metadata.precision}, start from the checkpoint or from an FP32 .onnx file."
        )
