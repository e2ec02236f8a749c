"""Writing ONNX graphs with one call for each node, such as `op.Add(x, 1.0)`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

OPSET = 18
IR_VERSION = 10
FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32

Value = ir.Value
Operand = Value | ArrayLike | None


class GraphBuilder:
    """Collects the nodes of one new graph, which may be new or copied from old graphs.

    A pass walks over an old graph, calls `copy` on each node that stays and writes other nodes in
    place of the rest. The old graph is never changed.
    """

    def __init__(self, scope: str) -> None:
        self.scope = scope  # a new node is named `scope/Operator`
        self._nodes: list[ir.Node] = []
        self._copies: dict[Value, Value] = {}

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        """Any ONNX operator with one output. Inputs that are numbers or arrays become constants."""
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self._single, operator)

    def node(
        self, operator: str, inputs: Iterable[Operand], outputs: int, **attributes: Any
    ) -> list[Value]:
        """Add a node with any number of outputs, and return them."""
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        name = f"{self.scope}/{operator}"
        node = ir.node(operator, values, attributes, num_outputs=outputs, name=name)
        for output in node.outputs:
            output.name = name
        self._nodes.append(node)
        return list(node.outputs)

    def constant(self, values: ArrayLike, name: str | None = None) -> Value:
        """Make an initializer. Python's floats and FP64 arrays become FP32."""
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        tensor = ir.Tensor(array)
        return Value(
            name=name or f"{self.scope}/constant",
            type=ir.TensorType(tensor.dtype),
            shape=tensor.shape,
            const_value=tensor,
        )

    def split(self, value: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        """Cut a tensor into parts of these sizes."""
        if len(sizes) == 1:
            return [value]
        return self.node("Split", [value, list(sizes)], len(sizes), axis=axis)

    def copy_of(self, value: Value) -> Value:
        """The new graph's counterpart of an old graph's value. Weights share their memory."""
        if value not in self._copies:
            self._copies[value] = Value(
                name=value.name, type=value.type, shape=value.shape, const_value=value.const_value
            )
        return self._copies[value]

    def replace(self, old: Value, new: Value) -> None:
        """Let the nodes that are copied from now on read `new` where they read `old`."""
        self._copies[old] = new

    def copy(self, node: ir.Node, inputs: Sequence[Operand] | None = None) -> list[Value]:
        """Add an old graph's node. It reads `inputs`, or else the copies of its own inputs."""
        if inputs is None:
            inputs = [value and self.copy_of(value) for value in node.inputs]
        outputs = self.node(node.op_type, inputs, len(node.outputs), **node.attributes)
        self._nodes[-1].name = node.name
        for old, new in zip(node.outputs, outputs, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            self.replace(old, new)
        return outputs

    def embed(self, graph: ir.Graph, source: Value) -> Value:
        """Add a whole graph, with `source` as its one input, and return its one output."""
        self.replace(graph.inputs[0], source)
        for node in graph:
            self.copy(node)
        return self.copy_of(graph.outputs[0])

    def graph(
        self, inputs: Sequence[Value], outputs: Sequence[Value], opset: int = OPSET
    ) -> ir.Graph:
        """Finish the graph: drop the nodes that lead to no output, and number repeated names.

        The builder cannot be used afterwards.
        """
        graph = ir.Graph(
            inputs, outputs, nodes=self._nodes, opset_imports={"": opset}, name=self.scope
        )
        model = ir.Model(graph, ir_version=IR_VERSION)
        RemoveUnusedNodesPass()(model)
        NameFixPass()(model)

        # A graph stores its initializers by name, so they join it once their names are unique.
        read = [value for node in graph for value in node.inputs if value]
        for value in [*read, *outputs]:
            if value.const_value is not None and not value.producer():
                graph.register_initializer(value)
        return graph

    def graph_like(self, old: ir.Graph) -> ir.Graph:
        """Finish the graph, with the inputs, outputs and opset of the graph it was copied from."""
        inputs = [self.copy_of(value) for value in old.inputs]
        outputs = [self.copy_of(value) for value in old.outputs]
        for theirs, ours in zip(old.outputs, outputs, strict=True):
            ours.name, ours.type, ours.shape = theirs.name, theirs.type, theirs.shape
        return self.graph(inputs, outputs, old.opset_imports[""])

    def _single(self, operator: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.node(operator, inputs, 1, **attributes)[0]


def port(name: str, dtype: str, shape: Sequence[int | str], value: Value | None = None) -> Value:
    """Make a graph input with this name, type and shape, or give them to an output `value`."""
    value = value or Value()
    value.name = name
    value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    value.shape = ir.Shape(shape)
    return value
