import numpy as np
import onnx
import onnx_ir as ir

from tests.graphs import output_of
from yolo_deploy.graph.builder import IR_VERSION, GraphBuilder, port


def two_sums():
    op, source = GraphBuilder("stage"), port("network_input", "float32", [1])
    first = op.Add(source, 1.0)
    op.Add(first, 100.0)  # leads to no output
    return op.graph([source], [port("result", "float32", [1], op.Add(first, 2.0))])


def test_dead_nodes_are_dropped_and_repeated_names_numbered():
    graph = two_sums()
    onnx.checker.check_model(ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)), full_check=True)
    assert [node.name for node in graph] == ["stage/Add", "stage/Add_1"]
    assert len(graph.initializers) == 2
    assert graph[0].outputs[0].consumers() == (graph[1],)
    assert output_of(graph, np.float32([4])) == 7


def test_a_pass_leaves_the_old_graph_unchanged():
    old, op = two_sums(), GraphBuilder("stage")
    op.copy(old[0], [op.copy_of(old.inputs[0]), 10.0])
    op.copy(old[1])
    assert output_of(op.graph_like(old), np.float32([4])) == 16
    assert output_of(old, np.float32([4])) == 7
