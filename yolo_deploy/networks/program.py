"""A `.pt2` file from `torch.export.save` as a module, without running any code that it names.

`torch.export.load` unpickles parts of such a file, evaluates text in it as Python and loads any
compiled library in it. So this reads only the graph's JSON and the raw weights, and runs the graph
with nothing but PyTorch's built-in tensor operators and Python's arithmetic.
"""

import json
import operator
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError

Json = dict[str, Any]

# The numbers that the format gives to types and memory formats.
DTYPES = {
    1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64,
    6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16,
}  # fmt: skip
MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}

ARITHMETIC = re.compile(
    r"_operator\.(add|sub|mul|floordiv|truediv|mod|neg|eq|ne|[lg][te]|and_|or_)"
)
ATEN = re.compile(r"torch\.ops\.aten\.(\w+)\.(\w+)")
NOT_TENSOR_WORK = {"from_file", "save", "_print", "warn"}
ASSERTION = re.compile(r"torch\.ops\.aten\.(_assert|sym_constrain_range)")  # of sizes and devices
RESHAPE = re.compile(r"torch\.ops\.aten\.(view|reshape|_unsafe_view)\.default")
NO_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"


def is_program(path: Path) -> bool:
    """Whether `torch.export.save` wrote this file, whatever its suffix."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False
    return not names.isdisjoint({"archive_format", "serialized_exported_program.json"})


def read_program(path: Path) -> "Program":
    """Raises `InputError` unless the file holds a network from one image tensor to one tensor."""
    with (
        InputError.explaining(f"{path} is damaged, or in a format that is not known", Exception),
        zipfile.ZipFile(path) as archive,
    ):
        files = {name.partition("/")[2]: name for name in archive.namelist()}
        if not {"models/model.json", "data/weights/model_weights_config.json"} <= files.keys():
            raise InputError(
                f"{path} was compiled by AOTInductor, or saved by a PyTorch before 2.9. Write it "
                "with `torch.export.save` in a newer one, or give the checkpoint."
            )

        def read(name: str) -> bytes:
            return archive.read(files[name])

        try:
            weights = _read_tensors(read, "weights") | _read_tensors(read, "constants")
            return Program(json.loads(read("models/model.json"))["graph_module"], weights)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def _read_tensors(read: Callable[[str], bytes], kind: str) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise InputError(
                f"{name} is pickled, and reading it could run code. Export a module that holds "
                "only plain tensors."
            )
        meta, content = entry["tensor_meta"], bytearray(read(f"data/{kind}/{entry['path_name']}"))
        dtype = DTYPES[meta["dtype"]]
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
        tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return tensors


class Program(nn.Module):
    """Runs an exported graph. A batch size that was fixed in a `view` follows the input."""

    def __init__(self, saved: Json, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.graph, self.module = saved["graph"], nn.Module()
        self.weights: dict[str, str] = {}  # the name in `module` of each input that is a weight
        inputs = []
        for spec in saved["signature"]["input_specs"]:
            ((kind, fields),) = spec.items()
            if kind in ("parameter", "buffer", "tensor_constant"):
                name = self.weights[fields["arg"]["name"]] = fields[f"{kind}_name"]
                self._add_weight(name, tensors[name])
            elif "as_tensor" in fields.get("arg", {}):  # any other input is built into the graph
                inputs.append(fields["arg"]["as_tensor"]["name"])
        outputs = [each.get("user_output") for each in saved["signature"]["output_specs"]]
        outputs = [each["arg"] for each in outputs if each]
        if len(inputs) != 1 or len(outputs) != 1 or len(_sizes(self.graph, inputs[0])) != 4:
            raise InputError(
                f"the network has {len(inputs)} inputs and {len(outputs)} outputs. Export a module "
                "that takes one tensor, [N, C, H, W], and returns only the raw grid."
            )
        self.input, self.output = inputs[0], outputs[0]
        self.input_shape = _sizes(self.graph, self.input)
        _check_nodes(self.graph)

    def forward(self, planes: Tensor) -> Any:
        """`[N, C, H, W]` to what the exported `forward` returned."""
        values = {key: self.module.get_buffer(name) for key, name in self.weights.items()}
        values[self.input] = planes
        self._run(self.graph, values, planes.device)
        return _argument(self.output, values, planes.device)

    def _add_weight(self, name: str, tensor: Tensor) -> None:
        """Keep the weight under its dotted name, from which its layer gets a name."""
        *parents, field = name.split(".")
        layer = self.module
        for parent in parents:
            if not hasattr(layer, parent):
                layer.add_module(parent, nn.Module())
            layer = layer.get_submodule(parent)
        layer.register_buffer(field, tensor)

    def _run(self, graph: Json, values: Json, device: torch.device) -> None:
        """Add the result of each node to `values`."""
        for node in graph["nodes"]:
            if ASSERTION.match(node["target"]):
                continue
            given = [(each, _argument(each["arg"], values, device)) for each in node["inputs"]]
            arguments = [value for each, value in given if each["kind"] == 1]
            keywords = {each["name"]: value for each, value in given if each["kind"] != 1}
            if RESHAPE.fullmatch(node["target"]):
                first = _sizes(graph, node["inputs"][0]["arg"]["as_tensor"]["name"])[:1]
                if first == self.input_shape[:1] == node["inputs"][1]["arg"].get("as_ints", [])[:1]:
                    arguments[1] = [arguments[0].shape[0], *arguments[1][1:]]
            if node["target"] == NO_GRAD:
                result = self._run_block(arguments[1], arguments[2:], device)
            else:
                result = _operator(node["target"])(*arguments, **keywords)
            names = [name for output in node["outputs"] for name in _names(output)]
            results = result if isinstance(result, list | tuple) else [result]
            values.update(zip(names, results, strict=False))

    def _run_block(self, graph: Json, inputs: Sequence[Any], device: torch.device) -> list[Any]:
        """The outputs of a `with torch.no_grad()` block, which is a graph of its own."""
        values = {_names(each)[0]: x for each, x in zip(graph["inputs"], inputs, strict=True)}
        self._run(graph, values, device)
        return [_argument(each, values, device) for each in graph["outputs"]]


def _check_nodes(graph: Json) -> None:
    """Raise `InputError` for an operator that is not run, or a layer in training mode."""
    for node in graph["nodes"]:
        given = {each["name"]: each["arg"] for each in node["inputs"]}
        if node["target"] == NO_GRAD:
            _check_nodes(node["inputs"][1]["arg"]["as_graph"]["graph"])
        else:
            _operator(node["target"])
        is_batch_norm = "as_tensor" in given.get("running_mean", {})
        if given.get("training" if is_batch_norm else "train", {}).get("as_bool"):
            raise InputError(
                "it was exported in training mode. Call `eval()`, and export it again."
            )


def _operator(target: str) -> Any:
    if match := ARITHMETIC.fullmatch(target):
        return getattr(operator, match[1])
    if (match := ATEN.fullmatch(target)) and match[1] not in NOT_TENSOR_WORK:
        if match[1] == "squeeze":  # in the form that `KeepBatchAxis` knows
            return torch.squeeze
        found = getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
        if isinstance(found, torch._ops.OpOverload):
            return found
    raise InputError(
        f"the network calls {target}, which is not one of PyTorch's built-in tensor operators, so "
        "it is not run. Export a module that returns the raw grid, or give the checkpoint."
    )


def _argument(argument: Json, values: Json, device: torch.device) -> Any:
    """The value of an argument, which the format writes as `{kind: content}`."""
    ((kind, content),) = argument.items()
    match kind:
        case "as_tensor":
            return values[content["name"]]
        case "as_tensors":
            return [values[each["name"]] for each in content]
        case "as_name":
            return values[content]
        case "as_sym_int" | "as_sym_float" | "as_sym_bool":
            return _argument(content, values, device)
        case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
            return [_argument(each, values, device) for each in content]
        case "as_float":
            return float(content)  # infinity is written as text
        case "as_none":
            return None
        case "as_scalar_type":
            return DTYPES[content]
        case "as_memory_format":
            return MEMORY_FORMATS[content]
        case "as_layout":
            return torch.strided
        case "as_device":  # so that a file from a GPU runs anywhere
            return device
        case "as_graph":
            return content["graph"]
        case "as_int" | "as_ints" | "as_floats" | "as_bool" | "as_bools" | "as_string":
            return content
    raise InputError(f"the exported network has an argument of a kind that is not known: {kind}")


def _names(output: Json) -> list[str]:
    """The names that a node's output gives to one result, or to a list of them."""
    (content,) = output.values()
    items = content if isinstance(content, list) else [content]
    return [x.get("name") or x.get("as_name", "") if isinstance(x, dict) else "" for x in items]


def _sizes(graph: Json, tensor: str) -> list[int | None]:
    """A tensor's shape when it was exported, with None for a side that may vary."""
    return [each.get("as_int") for each in graph["tensor_values"][tensor]["sizes"]]
