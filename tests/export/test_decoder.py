"""A network with the user's decode function, from the export to every runtime."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn
from torchvision.ops import batched_nms

import yolo_deploy
from tests import anchors
from tests.anchors import checkpoint, rows_by_loops
from tests.graphs import edited, output_of, tamper
from tests.helpers import assert_same_rows, run_checkpoint
from yolo_deploy import InputError
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.open_vino import OpenVinoBackend
from yolo_deploy.checks.parity import ParityError, check_parity
from yolo_deploy.export.build import Pipeline, Recipe, export
from yolo_deploy.export.decoder import joined, network_and_decoder
from yolo_deploy.export.options import ExportOptions
from yolo_deploy.export.source import from_checkpoint, open_source
from yolo_deploy.runner.fingerprint import matches
from yolo_deploy.runner.load import open_model
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata

pytestmark = pytest.mark.slow

IMAGES = list(np.random.default_rng(0).integers(0, 256, (40, 32, 48, 3), np.uint8))


@pytest.fixture(scope="module")
def fp32(tmp_path_factory):
    path = tmp_path_factory.mktemp("decoded") / "m.onnx"
    export(from_checkpoint(checkpoint()), path, ExportOptions(max_batch=2))
    return path


def wanted(image, conf=0.2):
    """Rows of box, score and class, from plain loops and torchvision's NMS."""
    with torch.no_grad():
        output = anchors.network()(torch.tensor(image / 255).float().permute(2, 0, 1)[None])[0]
    rows = torch.tensor(rows_by_loops(output.numpy()))
    rows = rows[rows[:, 4] > conf]
    rows = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.5)].numpy()
    rows[:, :4] = rows[:, :4].clip(0, 1)
    assert 3 < len(rows) < 48
    return rows


def found(runner, image, **options):
    boxes = runner.predict(image, conf=0.2, **options)
    return np.column_stack([boxes.xyxy / [48, 32, 48, 32], boxes.confidence, boxes.class_id])


def decoder_of(path):
    """The decode function's nodes and constants, and whether anything in it is FP16."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    nodes = [node for node in graph.node if node.name.startswith("decode/")]
    used = {name for node in nodes for name in [*node.input, *node.output]}
    types = {x.type.tensor_type.elem_type for x in graph.value_info if x.name in used}
    assert TensorProto.FLOAT16 not in types
    constants = [numpy_helper.to_array(x).tobytes() for x in graph.initializer if x.name in used]
    return [node.op_type for node in nodes], sorted(constants)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "torch"])
def test_the_boxes_are_those_of_plain_loops(fp32, runtime):
    on_cpu = runtime == "torch" and run_checkpoint(checkpoint(), "cpu")
    with on_cpu or yolo_deploy.load(fp32, runtime=runtime) as runner:
        for image in IMAGES[:3]:
            assert_same_rows(found(runner, image), wanted(image))


def test_the_class_filter_reaches_past_max_det():
    one_row = Metadata(spec=(opened := checkpoint()).spec, max_det=1)
    rows = wanted(IMAGES[0])
    with open_model(opened, one_row, RunOptions(device="cpu")) as runner:
        other = rows[rows[:, 5] != rows[0, 5]]
        assert_same_rows(found(runner, IMAGES[0], classes=int(other[0, 5])), other[:1])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lowering_a_file_leaves_the_function_as_it_is(fp32, tmp_path, precision, cli):
    options = ExportOptions(precision=precision, images=IMAGES)
    metadata = export(open_source(fp32, {}), path := tmp_path / "m.onnx", options)
    assert decoder_of(path) == decoder_of(fp32)
    assert metadata.float_layers == (("4/Conv",) if precision == "int8" else ())
    assert "with the decode function in fp32" in cli("inspect", path).out


def test_winograd_and_the_loop_leave_the_function_as_it_is(fp32, tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_deploy.passes.winograd_tuning.MARGIN", np.inf)
    source = open_source(fp32, {})
    pipeline = Pipeline(source, FileKind.ONNX, source.metadata, ExportOptions())
    pipeline.build(Recipe("fp32", winograd=True, loop_nms=True), path := tmp_path / "m.onnx")
    assert decoder_of(path) == decoder_of(fp32)


def test_an_engine_compiles(fp32, tmp_path):
    assert not {"ArgMax", "MatMul"} & set(decoder_of(fp32)[0])
    built = yolo_deploy.export.to_engine(fp32, tmp_path / "m.engine", architecture="7.5")
    assert (built.engine.builder, built.precision) == ("tensorrt-rtx", "fp16")


def test_only_the_network_has_layers_to_keep_in_fp32(fp32, cli):
    layers = cli("inspect", fp32, "--layers").out
    assert "4/Conv" in layers
    assert "Softmax" not in layers


def assert_corners_are_fp32(runner):
    """Few of the corners are numbers that 16 bits can hold."""
    (rows,) = runner.infer([IMAGES[0]], (0.3, 0.5)).network_output.reshape(1, -1, 6)
    assert (rows[:, :4] != rows[:, :4].astype(np.float16)).mean() > 0.9


def test_openvino_lowers_only_the_network(fp32, monkeypatch):
    monkeypatch.setattr("yolo_deploy.backends.open_vino.has_bf16", lambda: True)
    with yolo_deploy.load(fp32, runtime="openvino", precision="bf16") as runner:
        assert_corners_are_fp32(runner)
        assert matches(runner, runner.metadata.fingerprint)
        backend = OpenVinoBackend(
            fp32, runner.metadata, RunOptions(precision="bf16", concurrency=1)
        )
    ((_, lowered, _),) = backend.requests
    assert [port.get_names() for port in lowered.model_outputs] == [{"raw_output"}]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_pytorch_on_a_gpu_lowers_only_the_network(standin_torch, precision, recwarn):
    source = from_checkpoint(checkpoint())
    with run_checkpoint(source.checkpoint, "cuda", precision) as runner:
        assert_corners_are_fp32(runner)
        assert check_parity(runner, source.baseline(), IMAGES[:2], batch_sizes=[2])
    assert not [each for each in recwarn if "without a CUDA graph" in str(each.message)]


def test_constants_that_the_function_makes_on_the_cpu_move_to_the_device():
    decoder = checkpoint().network.decoder.on_device(torch.device("meta"))
    assert decoder(torch.zeros(3, 16 * 4 * 6, device="meta")).shape == (3, 48, 6)


TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


def with_products_and_ties(output):
    """In FP64, with matrix products, and with class values that tie at 0 and at 1."""
    fields = output.flatten(2).mT.double()
    boxes = fields[..., :4].sigmoid() @ torch.from_numpy(TO_CORNERS)
    scores = fields[..., 4:6].sigmoid() @ torch.tensor([0.25, 0.75], dtype=torch.float64)
    classes = (9 * fields[..., 6:9]).clamp(0, 1)
    return boxes, scores, torch.where(scores > 0.5, classes.argmax(2), classes.argmin(-1))


def test_operators_that_some_runtime_gets_wrong_are_rewritten():
    source = from_checkpoint(checkpoint(with_products_and_ties))
    graph = joined(*network_and_decoder(source))
    assert not {"ArgMax", "ArgMin", "MatMul"} & {node.op_type for node in graph}
    assert TensorProto.DOUBLE not in {
        value.dtype for node in graph for value in node.inputs if value
    }
    pixels = np.array(IMAGES[:3])
    rows = output_of(graph, np.float32(pixels / 255).transpose(0, 3, 1, 2))
    np.testing.assert_allclose(rows, source.checkpoint.network_output(pixels), atol=1e-5)


def test_a_selection_by_a_mask_is_blamed_on_the_function(tmp_path):
    def halve_the_weak(output):
        boxes, scores, ids = anchors.decode(output)
        scores[scores < 0.3] /= 2
        return boxes, scores, ids

    with pytest.raises(InputError, match="the decode function uses NonZero"):
        network_and_decoder(from_checkpoint(checkpoint(halve_the_weak)))


def with_rows_changed(path, target, rows, column, step):
    change = np.zeros((48, 6), np.float32)
    change[rows, column] = step
    return edited(
        path, target, lambda model: tamper(model, "network_output", "Add", change.ravel())
    )


@pytest.mark.parametrize(
    ("rows", "column", "step", "fault", "loads"),
    [
        ([7], 0, -0.2, None, True),  # as if another box had won
        ([7], 5, 1, None, True),  # or another class
        ([7], 4, 0.01, "in scores", False),
        (np.s_[::8], 0, -0.01, "another box or class", True),
        (np.s_[:], 0, -0.01, "another box or class", False),
        (np.s_[:], 5, 1, "another box or class", False),
    ],
)
def test_a_rare_tie_passes_and_a_fault_fails(fp32, tmp_path, rows, column, step, fault, loads):
    path = with_rows_changed(fp32, tmp_path / "m.onnx", rows, column, step)
    baseline = open_source(fp32, {}).baseline()
    with yolo_deploy.load(path, runtime="onnxruntime") as runner:
        if column != 5:  # a fingerprint holds no class ids
            assert matches(runner, runner.metadata.fingerprint) == loads
        if fault:
            with pytest.raises(ParityError, match=fault):
                check_parity(runner, baseline, IMAGES[:1])
        else:
            check_parity(runner, baseline, IMAGES[:1])


def test_a_class_id_past_the_names_that_only_an_image_shows_stops_the_check():
    def odd_on_bright_images(output):
        boxes, scores, ids = anchors.decode(output)
        return boxes, scores, ids + 3 * (output.flatten(1).amax(1, keepdim=True) > 90)

    class Flash(nn.Sequential):
        def forward(self, planes):
            white = planes.flatten(1).amin(1)[:, None, None, None] == 1
            return super().forward(planes) + 100 * white * (torch.arange(16) % 8 > 4)[:, None, None]

    source = from_checkpoint(checkpoint(odd_on_bright_images, Flash(*anchors.network())))
    white = np.full((32, 48, 3), 255, np.uint8)
    with run_checkpoint(source.checkpoint, "cpu") as runner:
        assert len(runner.predict(white, conf=0)) == 0
        with pytest.raises(InputError, match=r"class id .* there are 3 class names"):
            check_parity(runner, source.baseline(), [white])
