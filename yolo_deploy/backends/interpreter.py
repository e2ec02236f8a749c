"""Running the graph's stages in PyTorch, so that decode and NMS are written only once."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

DTYPES = {ir.DataType.FLOAT: torch.float32, ir.DataType.INT32: torch.int32}


def _gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    picked = data.index_select(axis, indices.flatten())
    return picked.reshape(*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])


def _pad(data: Tensor, pads: list[int], value: float) -> Tensor:
    last_axis_first = reversed(list(zip(pads, pads[data.ndim :], strict=False)))
    return nn.functional.pad(data, [pad for pair in last_axis_first for pad in pair], value=value)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda data, axes, keepdims=1: reduce(data, *axes, keepdim=bool(keepdims))


# Each operator in the forms that yolo_deploy.graph writes it, with ONNX's arguments.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Cast": lambda data, to: data.to(DTYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Div": torch.div,
    "Equal": torch.eq,
    "Exp": torch.exp,
    "Expand": lambda data, shape: data.expand(torch.broadcast_shapes(data.shape, shape)),
    "Floor": torch.floor,
    "Gather": _gather,
    "GatherElements": lambda data, indices, axis: data.gather(axis, indices),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Pad": _pad,
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": torch.reshape,
    "ScatterElements": lambda data, indices, updates, axis: data.scatter(axis, indices, updates),
    "Sigmoid": torch.sigmoid,
    "Slice": lambda data, start, end, axis: data.narrow(axis[0], start[0], end[0] - start[0]),
    "Softmax": lambda data, axis: data.softmax(axis),
    "Split": lambda data, sizes, axis: data.split(sizes, axis),
    "Squeeze": torch.squeeze,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "TopK": lambda data, k, largest=1: data.topk(*k, largest=bool(largest)),
    "Transpose": lambda data, perm: data.permute(perm),
    "Unsqueeze": lambda data, axes: data.unsqueeze(*axes),
    "Where": torch.where,
}
# These take shapes, axes and sizes after their first input. As tensors on a GPU, such numbers
# would have to be read back, which a CUDA graph cannot do.
TAKE_NUMBERS = {
    "Clip", "Expand", "Pad", "ReduceMax", "ReduceMin", "ReduceSum", "Reshape", "Slice", "Split",
    "Squeeze", "TopK", "Unsqueeze",
}  # fmt: skip


class Interpreter(nn.Module):
    """A graph with no `Loop` as a module, which takes its inputs and returns a list of outputs."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__()
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)
        self.steps: list[_Step] = []
        fixed = {value: torch.tensor(_array(value)) for value in graph.initializers.values()}
        for step in map(_Step, graph):
            if all(value in fixed for value in step.tensors):
                step.run(fixed)  # its result is the same in every call
            else:
                self.steps.append(step)

        read = dict.fromkeys(x for step in self.steps for x in step.tensors if x and x in fixed)
        self.constants = {value: f"constant_{index}" for index, value in enumerate(read)}
        for value, name in self.constants.items():
            self.register_buffer(name, fixed[value])
        self.last_reader = {value: step for step in self.steps for value in step.tensors}

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """Inputs past those that the graph has are ignored."""
        known = dict(zip(self.inputs, inputs, strict=False))
        known |= {value: getattr(self, name) for value, name in self.constants.items()}
        for step in self.steps:
            step.run(known)
            for value in step.tensors:  # free each tensor once nothing else will read it
                if self.last_reader[value] is step and value not in self.outputs:
                    known.pop(value, None)
        return [known[value] for value in self.outputs]


class _Step:
    """One node, with its arguments in the form that its function in `OPERATORS` takes."""

    def __init__(self, node: ir.Node) -> None:
        count = 1 if node.op_type in TAKE_NUMBERS else len(node.inputs)
        self.operator, self.outputs = node.op_type, list(node.outputs)
        self.tensors: list[Any] = list(node.inputs[:count])
        self.numbers = [_array(value).tolist() for value in node.inputs[count:]]
        self.attributes = {name: attribute.value for name, attribute in node.attributes.items()}

    def run(self, known: dict[ir.Value, Tensor]) -> None:
        """Read the node's inputs from `known`, and add its outputs."""
        tensors = map(known.get, self.tensors)
        result = OPERATORS[self.operator](*tensors, *self.numbers, **self.attributes)
        results = result if len(self.outputs) > 1 else [result]
        known.update(zip(self.outputs, results, strict=True))


def _array(constant: ir.Value | None) -> Any:
    assert constant
    assert constant.const_value is not None
    return constant.const_value.numpy()
