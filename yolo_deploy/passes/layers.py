"""Finding one's way in a network's graph. Each pass returns a new graph and changes no old one."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.errors import InputError, listed
from yolo_deploy.spec.tensors import NETWORK_PREFIX

WEIGHTED = {"Conv", "Gemm", "MatMul"}


def layer_name(node: ir.Node) -> str:
    """As users know it: `features.0/Conv`."""
    return (node.name or "").removeprefix(NETWORK_PREFIX)


def select(network: ir.Graph, patterns: Sequence[str]) -> set[ir.Node]:
    """The layers that these globs name, or that lie in a module that they name."""
    chosen = set()
    for pattern in patterns:
        forms = (pattern, f"{pattern}.*", f"{pattern}/*")
        found = {x for x in network if any(fnmatchcase(layer_name(x), form) for form in forms)}
        if not found:
            names = listed([layer_name(node) for node in network])
            raise InputError(f"--keep-fp32 {pattern!r} matches none of {names}")
        chosen |= found
    return chosen


def constant_input(node: ir.Node, index: int) -> NDArray[Any] | None:
    """The array behind a node's input, or None if it is absent or computed."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    """An attribute's value, with a tuple for a list."""
    value = node.attributes[name].value if name in node.attributes else default
    return tuple(value) if isinstance(value, list) else value


def source_of(node: ir.Node) -> ir.Value:
    """A node's first input."""
    assert node.inputs[0]
    return node.inputs[0]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads a value, if nothing else does."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None
