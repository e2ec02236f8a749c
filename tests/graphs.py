"""Planting faults in exported files, and running a network's graph on its own."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from yolo_deploy.passes.onnx_file import session_of


def tamper(model, tensor, operator, constant, **attributes):
    """Pass a tensor through one more operator."""
    graph = model.graph
    (index,) = (index for index, node in enumerate(graph.node) if tensor in node.output)
    graph.node[index].output[0] = "sound"
    graph.initializer.append(numpy_helper.from_array(constant, "fault"))
    graph.node.insert(
        index + 1, helper.make_node(operator, ["sound", "fault"], [tensor], **attributes)
    )


def spoil_one_batch_size(model, size):
    """Halve the network's output, only in a batch of this size."""
    graph = model.graph
    tamper(model, "network_output", "Mul", np.float32([1]))
    (product,) = (node for node in graph.node if "fault" in node.input)
    product.input[1] = "factor"
    factors = np.where(np.arange(99) == size, 0.5, 1).astype(np.float32)
    graph.initializer.append(numpy_helper.from_array(factors, "factors"))
    graph.node.insert(0, helper.make_node("Gather", ["factors", "batch"], ["factor"]))
    graph.node.insert(0, helper.make_node("Shape", ["images"], ["batch"], end=1))


def edited(path, target, edit=lambda model: None, **record):
    """Save a copy of an exported file, with its graph edited or other values in its metadata."""
    edit(model := onnx.load(path))
    (entry,) = model.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | record)
    onnx.save(model, target)
    return target


def output_of(network, planes):
    return session_of(network).run(None, {"network_input": np.asarray(planes)})[0]
