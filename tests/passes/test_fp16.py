import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from PIL import Image
from torch import nn

import yolo_deploy
from tests.graphs import edited
from tests.swatches import OPTIONS, Swatches, assert_scene, scene

pytestmark = pytest.mark.slow


def types_by_stage(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    stages = {}
    for node in graph.node:
        stages.setdefault(node.name.partition("/")[0], set()).update(map(types.get, node.output))
    return stages


def test_only_the_network_becomes_fp16(cli, bundled_onnx, tmp_path):
    cli("export", bundled_onnx, "-o", half := tmp_path / "half.onnx", "--precision", "fp16")
    stages = types_by_stage(half)
    assert TensorProto.FLOAT16 in stages["network"]
    weights = onnx.load(half).graph.initializer
    assert TensorProto.FLOAT not in {w.data_type for w in weights if w.name.startswith("network")}
    assert set(stages) == {"normalise", "network", "postprocess"}
    assert TensorProto.FLOAT16 not in stages["normalise"] | stages["postprocess"]
    assert half.stat().st_size < 0.55 * bundled_onnx.stat().st_size
    cli("verify", half, "--against", yolo_deploy.BUNDLED, "--runtime", "openvino")
    cli("export", half, "-o", tmp_path / "m.engine", "--precision", "fp32", fails="already fp16")


def fp16_layers(path):
    weights = onnx.load(path).graph.initializer
    return {w.name.split(".")[1] for w in weights if w.data_type == TensorProto.FLOAT16}


@pytest.mark.parametrize("gain", [1e6, 8e4, 3e4], ids=["on any frame", "on white", "nearly"])
def test_layers_that_could_overflow_stay_in_fp32(cli, swatch_onnx, tmp_path, gain):
    def amplify(model):
        for weight in model.graph.initializer:
            factor = {"body": gain, "middle": 1 / gain}.get(
                weight.name.partition(".")[2].split(".")[0]
            )
            if factor:
                values = numpy_helper.to_array(weight) * np.float32(factor)
                weight.CopyFrom(numpy_helper.from_array(values, weight.name))

    Image.fromarray(scene(0) // 8).save(dim := tmp_path / "dim.png")
    source, path = edited(swatch_onnx, tmp_path / "loud.onnx", amplify), tmp_path / "m.onnx"
    said = cli("export", source, "-o", path, "--precision", "fp16", "--images", dim).err
    assert "Left in float: body.0/Conv, middle/Conv\n" in said
    assert fp16_layers(path) == {"head"}
    assert_scene(yolo_deploy.load(path).predict(scene(2)), 2)


def test_keep_fp32_spares_a_module(cli, swatch_onnx, tmp_path):
    path = tmp_path / "m.onnx"
    cli("export", swatch_onnx, "-o", path, "--precision", "fp16", "--keep-fp32", "head")
    assert fp16_layers(path) == {"body", "middle"}
    cli("export", path, "-o", again := tmp_path / "again.onnx", "--precision", "fp16")
    assert "head/Conv" in cli("inspect", again).out


class Guarded(Swatches):
    """It divides by lengths that are zero in every black cell."""

    def forward(self, images):
        cells = self.body(images)
        length = cells.square().sum(1, keepdim=True).sqrt()
        cells = nn.functional.normalize(cells / (length + 1e-8)) * length
        return self.head(cells).permute(0, 2, 3, 1)


def test_an_epsilon_survives_the_trace_and_fp16(cli, tmp_path):
    full, half = tmp_path / "full.onnx", tmp_path / "half.onnx"
    yolo_deploy.export.to_onnx(Guarded(), full, images=map(scene, range(2)), **OPTIONS)
    cli("export", full, "-o", half, "--precision", "fp16")
    runner = yolo_deploy.load(half)
    assert runner.metadata.float_layers == ("Add", "Div", "Clip", "Expand", "Div_1")
    assert_scene(runner.predict(scene(2)), 2)


def test_ranges_are_never_left_unmeasured(cli, swatch_onnx, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    cli("export", swatch_onnx, "-o", tmp_path / "m.engine", fails='pip install ".[cpu]"')
    assert not list(tmp_path.iterdir())


def test_a_wide_layer_keeps_fp16_weights_and_sums_in_fp32(cli, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 256), nn.ReLU(), nn.Linear(256, 13))
    path = tmp_path / "m.onnx"
    yolo_deploy.export.to_onnx(module, path, precision="fp16", **OPTIONS | {"imgsz": 64})
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = [types[node.output[0]] for node in graph.node if node.op_type == "Gemm"]
    assert products == [TensorProto.FLOAT, TensorProto.FLOAT16]
    assert fp16_layers(path) == {"1", "3"}
    # Turing has no FP32 GEMM, so this builds only if TensorRT reads the casts as they are meant.
    cli("export", path, "-o", tmp_path / "m.engine", "--architecture", "7.5")
