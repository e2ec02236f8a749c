"""Reading and writing graphs as ONNX files, and opening a graph in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from yolo_deploy import __version__
from yolo_deploy.backends.onnx_runtime import open_session
from yolo_deploy.errors import InputError
from yolo_deploy.files import scratch_folder
from yolo_deploy.graph.builder import IR_VERSION

ONE_FILE_BYTES = 2_000_000_000  # protobuf cannot hold more than 2 GiB


def read_part(path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Graph:
    """The part of an exported graph that leads from some named tensors to others."""
    with InputError.explaining(f"cannot load {path}", Exception):
        model = ir.load(path, format="protobuf")
        ir.external_data.load_to_model(model)
        return ir.convenience.extract(model.graph, inputs, outputs)


def save(graph: ir.Graph, path: Path) -> None:
    """Write a graph with no metadata. Past 2 GB the weights go to `NAME.data`."""
    model = ir.Model(
        graph, ir_version=IR_VERSION, producer_name="yolo-deploy", producer_version=__version__
    )
    size = sum(x.const_value.nbytes for x in graph.initializers.values() if x.const_value)
    weights = path.with_name(f"{path.name}.data")
    weights.unlink(missing_ok=True)  # an earlier attempt may have left one
    ir.save(model, path, "protobuf", weights.name if size >= ONE_FILE_BYTES else None)


def session_of(graph: ir.Graph, threads: int | None = None) -> Any:
    """Open a graph in an ONNX Runtime session on the CPU."""
    with scratch_folder() as folder:
        save(graph, path := folder / "part.onnx")
        return open_session(path, threads=threads)
