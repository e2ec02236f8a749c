import numpy as np
import pytest

from tests.graphs import output_of
from yolo_deploy import InputError
from yolo_deploy.graph.builder import FLOAT, GraphBuilder, port
from yolo_deploy.passes.onnx_file import read_part, save


@pytest.fixture
def path(tmp_path):
    op, images = GraphBuilder("stage"), port("images", "float32", [1])
    first = port("network_input", "float32", [1], op.Add(images, 1.0))
    second = port("network_output", "float32", [1], op.Mul(first, 3.0))
    save(op.graph([images], [port("boxes", "float32", [1], op.Neg(second))]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_part_has_only_the_nodes_between_its_ends(path):
    part = read_part(path, ["network_input"], ["network_output"])
    assert [node.name for node in part] == ["stage/Mul"]
    assert part[0].outputs[0].dtype == FLOAT  # the passes rely on the types
    assert output_of(part, np.float32([2])) == 6


def test_a_missing_tensor_is_named(path):
    with pytest.raises(InputError, match=r"cannot load .*m\.onnx.*resized"):
        read_part(path, ["images"], ["resized"])
