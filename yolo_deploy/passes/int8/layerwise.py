"""Running a network one layer at a time on all of a set of images."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from yolo_deploy.graph.builder import Builder, Value, port
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.passes.weighted import Array, Weighted

Tensors = list[NDArray[Any]]  # one for each image, which runs as a batch of 1


class Stepper:
    """Holds the tensors that layers still to come will read."""

    def __init__(self, network: ir.Graph, inputs: Sequence[Array]) -> None:
        self.tensors: dict[Value, Tensors] = {network.inputs[0]: list(inputs)}
        self._images = len(inputs)
        self._reads_left = Counter(value for node in network for value in node.inputs)

    def run(self, node: ir.Node) -> None:
        """Compute a layer's outputs."""
        op = Builder("step")
        computed = [value for value in dict.fromkeys(node.inputs) if value in self.tensors]
        ports = [op.twin(value) for value in computed if value]
        results = op.copy(node)
        session = session_of(op.graph(ports, results))
        feeds = {op.twin(value).name: self.tensors[value] for value in computed if value}
        runs = [
            session.run(None, {name: each[image] for name, each in feeds.items()})
            for image in range(self._images)
        ]
        self.finish(node, [list(tensors) for tensors in zip(*runs, strict=True)])

    def finish(self, node: ir.Node, outputs: Sequence[Tensors]) -> None:
        """Take a layer's outputs, and drop the inputs that it was the last to read."""
        self.tensors.update(zip(node.outputs, outputs, strict=True))
        self._reads_left.subtract(node.inputs)
        for value in filter(None, node.inputs):
            if not self._reads_left[value]:
                self.tensors.pop(value, None)


def run_weighted(layer: Weighted, inputs: Tensors) -> Tensors:
    """A layer's output in each image, with the weights that `layer` holds."""
    op, source = Builder("step"), port("source", "float32", inputs[0].shape)
    result = layer.write(op, source, layer.weights, layer.bias)
    session = session_of(op.graph([source], [result]))
    return [session.run(None, {"source": tensor})[0] for tensor in inputs]
