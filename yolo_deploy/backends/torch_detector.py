"""The whole detector as one PyTorch module: uint8 pixels in, final detections out.

Preprocessing, decode and NMS are written only once, as the ONNX graphs of `yolo_deploy.graph`.
An `Interpreter` runs those graphs in PyTorch, before and after the user's network.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from yolo_deploy.graph.detector import back, front
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Size


class Detector(nn.Module):
    """A network between the same stages that an exported graph has.

    `decoder` is a decode function that was taken off the network, to stay in FP32.
    """

    def __init__(
        self,
        network: nn.Module,
        metadata: Metadata,
        dtype: torch.dtype = torch.float32,
        decoder: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.front = Interpreter(front(metadata))
        self.network = Flat(network, dtype)
        self.decoder = decoder
        self.back = Interpreter(back(metadata))
        self.eval()

    def forward(self, images: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
        """uint8 `[N, H, W, 3]` and `[N, 2]` thresholds to the graph's five outputs."""
        output = self.network(*self.front(images))
        if self.decoder:
            output = self.decoder(output).flatten(1)
        return *self.back(output, thresholds), output


class Flat(nn.Module):
    """Runs a network at its own precision, between FP32 tensors, and flattens its output."""

    def __init__(self, module: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype
        self.memory_format = torch.contiguous_format

    def forward(self, planes: Tensor) -> Tensor:
        """FP32 `[N, C, H, W]` to FP32 `[N, width]`."""
        planes = planes.to(self.dtype).contiguous(memory_format=self.memory_format)
        output: Tensor = self.module(planes)
        return output.flatten(1).float()


def try_channels_last(network: Flat, size: Size, device: torch.device, channels: int = 3) -> None:
    """Switch to the faster channels-last layout, unless the network calls `view` on activations."""
    probe = torch.zeros(2, channels, size.height, size.width, device=device)
    try:
        _set_memory_format(network, torch.channels_last)
        network(probe)
    except RuntimeError:
        _set_memory_format(network, torch.contiguous_format)


def _set_memory_format(network: Flat, memory_format: torch.memory_format) -> None:
    network.memory_format = memory_format
    network.to(memory_format=memory_format)


class Interpreter(nn.Module):
    """An ONNX graph as a module. The graph may use only `OPERATORS`, so it can have no `Loop`."""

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
        """Return the graph's outputs. Extra inputs, such as unused thresholds, are ignored."""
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
        count = 1 if node.op_type in STATIC_ARGUMENTS else len(node.inputs)
        self.name, self.operator, self.outputs = node.name or "", node.op_type, list(node.outputs)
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


def _gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    picked = data.index_select(axis, indices.flatten())
    return picked.reshape(*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])


def _pad(data: Tensor, pads: list[int], value: float) -> Tensor:
    last_axis_first = reversed(list(zip(pads, pads[data.ndim :], strict=False)))
    return nn.functional.pad(data, [pad for pair in last_axis_first for pad in pair], value=value)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda data, axes, keepdims=1: reduce(data, *axes, keepdim=bool(keepdims))


DTYPES = {ir.DataType.FLOAT: torch.float32, ir.DataType.INT32: torch.int32}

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
STATIC_ARGUMENTS = {
    "Clip", "Expand", "Pad", "ReduceMax", "ReduceMin", "ReduceSum", "Reshape", "Slice", "Split",
    "Squeeze", "TopK", "Unsqueeze",
}  # fmt: skip
