import collections
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, numpy_helper
from PIL import Image
from torch import nn

import yolo_deploy
from tests.graphs import output_of
from tests.swatches import OPTIONS, Swatches, assert_scene, scene
from yolo_deploy.export import build as writer
from yolo_deploy.extras import require
from yolo_deploy.graph.builder import GraphBuilder, port
from yolo_deploy.passes.int8 import quantize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def crops(photos, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("crops"), np.random.default_rng(0)
    for name, path in photos.items():
        pixels = np.asarray(Image.open(path))
        for index, (top, left, bottom, right) in enumerate(rng.integers(1, 50, (20, 4))):
            view = pixels[top:-bottom, left:-right][:, :: (-1) ** (index // 2)]
            Image.fromarray(view).save(folder / f"{name}{index:02}.jpg")
    return folder


@pytest.fixture(scope="module")
def bundled_int8(bundled_onnx, crops, tmp_path_factory):
    from yolo_deploy.export import export_file
    from yolo_deploy.export.options import ExportOptions

    path = tmp_path_factory.mktemp("int8") / "m.onnx"
    export_file(bundled_onnx, path, ExportOptions(precision="int8", images=crops))
    return path


def kernels(path, folder):
    """What ONNX Runtime makes of a file, with its default options."""
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = str(folder / "rewritten.onnx")
    onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    return collections.Counter(x.op_type for x in onnx.load(folder / "rewritten.onnx").graph.node)


def test_the_file_is_small_and_runs_in_integer_kernels(bundled_int8, bundled_onnx, tmp_path):
    onnx.checker.check_model(model := onnx.load(bundled_int8), full_check=True)
    assert bundled_int8.stat().st_size < 0.5 * bundled_onnx.stat().st_size
    assert {x.name.partition("/")[0] for x in model.graph.node if "Quant" in x.op_type} == {
        "network"
    }
    stored = [x for x in model.graph.initializer if x.data_type == TensorProto.INT8]
    assert max(np.abs(numpy_helper.to_array(weight)).max() for weight in stored) == 63
    in_float = yolo_deploy.load(bundled_int8).metadata.float_layers
    assert kernels(bundled_int8, tmp_path)["QLinearConv"] == 48 - len(in_float) >= 40


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_stock_runtime_gives_the_runners_boxes(bundled_int8, photos, runtime):
    image = np.asarray(Image.open(photos["cat"]).resize((224, 224)))
    feed = {"images": image[None], "thresholds": np.float32([[0.1, 0.5]])}
    if runtime == "onnxruntime":
        (count,), _, scores, *_ = onnxruntime.InferenceSession(bundled_int8).run(None, feed)
    else:
        compiled = require("openvino").Core().compile_model(bundled_int8, "CPU")
        (count,), _, scores, *_ = compiled(feed).to_tuple()
    found = yolo_deploy.load(bundled_int8, runtime=runtime).predict(image, 0.1)
    assert found.class_name[0] == "cat"
    # On a CPU that has BF16, stock OpenVINO runs the float layers in it.
    atol = 0.05 if runtime == "openvino" else 0
    np.testing.assert_allclose(scores[0, 0], found.confidence[0], atol=atol)
    assert runtime == "openvino" or count == len(found)


def test_it_is_judged_only_on_images_that_calibration_did_not_see(
    cli, bundled_int8, bundled_onnx, crops, tmp_path
):
    metadata = yolo_deploy.load(bundled_int8).metadata
    assert (len(metadata.calibration), metadata.parity.images) == (30, 30)
    command = "verify", bundled_int8, "--against", bundled_onnx, "--runtime", "onnxruntime"
    assert cli(*command, "--images", crops, "--json").json["images"] == 30
    cli(*command, "--images", crops / "*1.jpg", fails="did not calibrate it")
    cli(*command, fails="--images")
    cli("export", bundled_int8, "-o", tmp_path / "m.engine", fails="already int8")


@pytest.mark.parametrize("copies", [1, 40])
def test_one_photo_is_refused(cli, swatch_onnx, tmp_path, copies):
    for index in range(copies):
        Image.fromarray(scene(2)).save(tmp_path / f"{index}.png")
    flags = "--precision", "int8", "--images", tmp_path
    cli("export", swatch_onnx, "-o", tmp_path / "m.onnx", *flags, fails="at least 32 different")


def test_one_photo_saved_in_many_ways_is_refused(cli, swatch_onnx, photos, tmp_path):
    photo = Image.open(photos["cat"])
    for index in range(40):
        photo.resize((400 + index, 300)).save(tmp_path / f"{index}.jpg", quality=55 + index)
    flags = "--precision", "int8", "--images", tmp_path
    cli("export", swatch_onnx, "-o", tmp_path / "m.onnx", *flags, fails="not 1 image")


def test_it_needs_no_pytorch_and_names_only_what_it_needs(
    cli, swatch_onnx, scenes, tmp_path, monkeypatch
):
    command = "export", swatch_onnx, "-o", tmp_path / "m.onnx", "--precision", "int8"
    monkeypatch.setitem(sys.modules, "torch", None)
    cli(*command, "--images", scenes)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    cli(*command, "--images", scenes, fails='pip install ".[onnx]"')


def test_an_engine_is_symmetric_with_fp16_for_the_rest(
    cli, bundled_onnx, crops, tmp_path, monkeypatch
):
    build, graphs = writer.build_engine, []

    def watched(graph, **settings):
        graphs.append(onnx.load(graph).graph)
        return build(graph=graph, **settings)

    monkeypatch.setattr(writer, "build_engine", watched)
    flags = "--precision", "int8", "--images", crops, "--architecture", "7.5", "--json"
    assert (
        cli("export", bundled_onnx, "-o", tmp_path / "m.engine", *flags).json["precision"] == "int8"
    )
    types = {x.data_type for x in graphs[-1].initializer if x.name.startswith("network")}
    assert types - {TensorProto.INT64} == {TensorProto.INT8, TensorProto.FLOAT16}


def test_a_failed_attempt_is_followed_by_one_with_the_worst_layer_in_float(scenes, tmp_path):
    module = Swatches()
    layers = [nn.Conv2d(3, 3, 1) for _ in range(8)]
    for layer in layers:
        layer.weight.data, layer.bias.data = torch.eye(3)[..., None, None], torch.zeros(3)
    # Between these two the signal rides on an offset that leaves it only a level or two.
    layers[3].bias.data += 3000
    layers[4].bias.data -= 3000
    module.middle = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    path = tmp_path / "m.onnx"
    metadata = yolo_deploy.export.to_onnx(module, path, precision="int8", images=scenes, **OPTIONS)
    assert {"middle.6/Conv", "middle.8/Conv", "head/Conv"} <= set(metadata.float_layers)
    assert kernels(path, tmp_path)["QLinearConv"] == 10 - len(metadata.float_layers) >= 6
    assert_scene(yolo_deploy.load(path).predict(scene(2)), 2)


def test_fully_connected_and_grouped_layers_pools_and_leaky_activations(scenes, tmp_path):
    module = nn.Sequential(
        nn.Conv2d(3, 3, 3, 2, 2, dilation=2, groups=3, bias=False),
        nn.LeakyReLU(0.1),
        nn.MaxPool2d(4),
        nn.Flatten(),
        nn.Linear(48, 48, bias=False),
        nn.LeakyReLU(0.1),
        nn.Linear(48, 16 * 13),
    )
    head = Swatches().head
    module[0].weight.data.zero_()[..., 1, 1] = 1
    module[4].weight.data = torch.eye(48).view(3, 16, 48).transpose(0, 1).flatten(0, 1)
    module[6].weight.data = torch.block_diag(*[head.weight.data[..., 0, 0]] * 16)
    module[6].bias.data = head.bias.data.repeat(16)
    path = tmp_path / "m.onnx"
    metadata = yolo_deploy.export.to_onnx(module, path, precision="int8", images=scenes, **OPTIONS)
    assert metadata.float_layers == ("6/Gemm",)
    assert kernels(path, tmp_path).keys() >= {"QLinearConv", "QGemm", "QLinearLeakyRelu"}
    assert_scene(yolo_deploy.load(path).predict(scene(2)), 2)


class RowForEachCell(Swatches):
    """Its fully connected layers take a row for each cell, and one reads no image at all."""

    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(3, 3, bias=False), nn.Linear(3, 13)
        self.inner.weight.data = torch.eye(3)
        self.last.weight.data, self.last.bias = self.head.weight.data[..., 0, 0], self.head.bias
        # Too large for the exporter to compute ahead
        self.places, self.embed = nn.Parameter(torch.zeros(16, 800)), nn.Linear(800, 3, bias=False)

    def forward(self, images):
        cells = self.body(images).clamp(-9, 9).flatten(2).mT + self.embed(self.places)
        return self.last(self.inner(cells.flatten(0, 1)).relu()).view(images.size(0), -1)


def test_layers_whose_rows_are_not_images(scenes, tmp_path):
    module, path = RowForEachCell(), tmp_path / "m.onnx"
    metadata = yolo_deploy.export.to_onnx(module, path, precision="int8", images=scenes, **OPTIONS)
    assert [name.partition("/")[0] for name in metadata.float_layers] == ["embed", "last"]
    assert_scene(yolo_deploy.load(path).predict(scene(2)), 2)


def test_only_large_inner_layers_get_int8_weights(monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((3, 40), np.float32)
    op, source = GraphBuilder("network"), port("network_input", "float32", ["N", 40])
    inner, last = rng.uniform(-0.1, 0.1, (2, 40, 40))
    hidden = port("hidden", "float32", ["N", 40], op.Gemm(source, inner, rng.random(40), transB=1))
    network = op.graph([source], [port("result", "float32", ["N", 40], op.Gemm(hidden, last))])

    assert not quantize.large_layers(network)
    monkeypatch.setattr(quantize, "LARGE_LAYER", 1)
    assert not quantize.large_layers(network, keep=["Gemm"])
    lighter = quantize.with_int8_weights(network, quantize.large_layers(network))
    assert [node.op_type for node in lighter] == ["DequantizeLinear", "MatMul", "Add", "Gemm"]
    assert 0 < np.abs(output_of(lighter, features) - output_of(network, features)).max() < 0.01
