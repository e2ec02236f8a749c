"""Faults are planted in exported graphs, and the parity check must see each."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import yolo_deploy
from tests.graphs import edited, spoil_one_batch_size, tamper
from tests.helpers import run_checkpoint
from tests.swatches import OPTIONS, Swatches, scene
from yolo_deploy import YoloDeployError
from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.matching import selection_fault
from yolo_deploy.checks.parity import check_parity
from yolo_deploy.export.source import from_checkpoint
from yolo_deploy.images.textures import textured
from yolo_deploy.networks.checkpoint import from_module
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.reference import Found

pytestmark = pytest.mark.slow


def swap_channels(model):
    tamper(model, "network_input", "Gather", np.int64([2, 1, 0]), axis=1)


def shift_boxes(model):
    tamper(model, "detection_boxes", "Mul", np.float32([0.999]))


def overflow(model):
    tamper(model, "network_input", "Mul", np.float32([3e38]))


def lose_a_row(model):
    tamper(model, "num_detections", "Sub", np.int32([1]))


def skip_an_nms_step(model):
    step = next(node for node in model.graph.node if node.name == "postprocess/nms/Slice_1")
    tamper(model, step.output[0], "Mul", np.int32([0]))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (swap_channels, "the network differs"),
        (shift_boxes, "decode or NMS is wrong"),
        (skip_an_nms_step, "decode or NMS is wrong"),
        (overflow, "not finite"),
        (lose_a_row, "not zero"),
    ],
)
def test_a_planted_fault_fails(cli, bundled_onnx, photos, tmp_path, fault, message):
    fault(model := onnx.load(bundled_onnx))
    onnx.save(model, tmp_path / "m.onnx")
    flags = "--against", bundled_onnx, "--images", photos["person"]
    cli("verify", tmp_path / "m.onnx", *flags, fails=message)


def test_the_sound_file_passes_in_every_runtime(cli, bundled_onnx, photos):
    flags = "--against", yolo_deploy.BUNDLED, "--images", photos["person"], "--json"
    record = cli("verify", bundled_onnx, *flags).json
    assert record["runtimes"][-2:] == ["onnxruntime on cpu", "openvino on cpu"]
    assert record["matched_detections"] == record["reference_detections"] > 0
    assert "onnxruntime on cpu and openvino on cpu" in cli("inspect", bundled_onnx).out


class PicksTheBetterBox(Swatches):
    """In a dark cell, the export picks another box than PyTorch does, as a tie can make it."""

    def __init__(self, darker_than, columns):
        super().__init__()
        self.darker_than, self.columns = darker_than, torch.eye(13)[columns].sum(0)

    def forward(self, images):
        cells = super().forward(images - 0.3)
        moved = (cells[..., 3:4] < self.darker_than) * torch.onnx.is_in_onnx_export()
        return cells + 0.2 * moved * self.columns


DARK, X, RED = np.zeros((32, 32, 3), np.uint8), 4, 0


@pytest.mark.parametrize(
    ("darker_than", "columns", "images", "passes"),
    [
        (1e-4, [X], [DARK, scene(2)], True),
        (1e-4, [X], [DARK], False),  # there are no other boxes
        (0.4, [X], [DARK, scene(2)], False),  # a clear box moves too
        (1e-4, [X, RED], [DARK, scene(2)], False),  # no tie changes a class value
    ],
)
def test_a_tie_may_move_a_faint_box(tmp_path, darker_than, columns, images, passes):
    module, path = PicksTheBetterBox(darker_than, columns), tmp_path / "m.onnx"
    with nullcontext() if passes else pytest.raises(YoloDeployError, match="the network differs"):
        record = yolo_deploy.export.to_onnx(module, path, images=images, max_batch=1, **OPTIONS)
        assert record.parity.boxes_compared == 3
    assert path.exists() == passes


def test_an_iou_of_zero_excuses_no_lost_box(swatch_onnx):
    cells = np.zeros((16, 13))
    cells[[0, 15]] = [1, 0, 0, 0.9, 0.5, 0.5, 1, 1, 0, 0, 0, 0, 0]  # two corners of the grid
    both = Found(np.array([[0, 0, 1, 1], [3, 3, 4, 4]]) / 4, np.full(2, 0.9), np.zeros(2, int))
    arguments = read_metadata(swatch_onnx), (0.1, 0.0)
    assert selection_fault(cells.ravel(), both, *arguments) is None
    assert "keeps 1 others" in selection_fault(cells.ravel(), both.rows(np.s_[:1]), *arguments)


def test_the_images_run_grow_in_step_with_max_batch(cli, swatch_onnx, tmp_path, monkeypatch):
    sizes, infer = [], yolo_deploy.Runner.infer

    def counting(self, images, thresholds):
        sizes.append(len(images))
        return infer(self, images, thresholds)

    monkeypatch.setattr(yolo_deploy.Runner, "infer", counting)
    said = cli("export", swatch_onnx, "-o", tmp_path / "m.onnx", "--max-batch", 100).out
    assert set(sizes) == {*range(1, 9), 16, 32, 64, 100}
    assert "12 batch sizes from 1 to 100" in said


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("size", [2, 5, 8])
def test_every_batch_size_is_run(cli, swatch_onnx, scenes, tmp_path, size, precision):
    wrong = edited(
        swatch_onnx,
        tmp_path / "m.onnx",
        lambda model: spoil_one_batch_size(model, size),
        precision=precision,
    )
    images = scenes / "JPEGImages" / ("000.png" if precision == "fp32" else "")
    cli("verify", wrong, "--against", swatch_onnx, "--images", images, fails=f"a batch of {size},")


def test_results_that_depend_on_the_rest_of_the_batch_fail(tmp_path):
    module = Swatches()
    module.body[1] = nn.BatchNorm2d(3, track_running_stats=False)
    with pytest.raises(YoloDeployError, match="batch"):
        yolo_deploy.export.to_onnx(module, tmp_path / "m.onnx", images=[scene(2)], **OPTIONS)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("tolerance", [7, 1e9])
def test_no_tolerance_passes_a_network_of_zeros(
    cli, swatch_onnx, scenes, tmp_path, precision, tolerance
):
    zeros = edited(
        swatch_onnx,
        tmp_path / "m.onnx",
        lambda model: tamper(model, "network_output", "Mul", np.float32([0])),
        precision=precision,
    )
    flags = "--against", swatch_onnx, "--images", scenes, "--tolerance", tolerance
    cli("verify", zeros, *flags, fails="parity failed")


def test_tolerance_scales_the_limits(cli, swatch_onnx, swatch_checkpoint, tmp_path):
    tamper(model := onnx.load(swatch_onnx), "network_output", "Add", np.float32([5e-4]))
    onnx.save(model, tmp_path / "m.onnx")
    command = "verify", tmp_path / "m.onnx", "--against", *swatch_checkpoint[:3], "--json"
    cli(*command, fails="the network differs")
    record = cli(*command, "--tolerance", 20).json
    assert (record["tolerance"], record["boxes_compared"]) == (20, 6 * 16)
    assert 5e-4 <= record["score_error"] < 2e-3


def test_a_wrong_resize_fails_its_own_step(cli, export_swatches, swatch_onnx, tmp_path):
    graph = export_swatches(source_size=(160, 96))
    assert cli("verify", graph, "--against", swatch_onnx, "--json").json["resize_error"] <= 1
    tamper(model := onnx.load(graph), "resized", "Add", np.float32([3]))
    onnx.save(model, tmp_path / "m.onnx")
    cli("verify", tmp_path / "m.onnx", "--against", swatch_onnx, fails="grey levels")


def test_another_spec_is_not_compared(cli, swatch_onnx, bundled_onnx):
    cli("verify", swatch_onnx, "--against", bundled_onnx, fails="differ in names, grid")


def on_conf(value, rest, cells=16):
    """An operand for the swatch network's output, with `value` at the first confs."""
    operand = np.full((16, 13), rest, np.float32)
    operand[:cells, 3] = value
    return operand.ravel()


@pytest.mark.parametrize(
    ("operator", "operand", "message"),
    [
        ("Mul", on_conf(0.97, 1), None),
        ("Mul", on_conf(0.2, 1), r"INT8 keeps 0%"),
        ("Max", on_conf(0.5, -9, cells=15), r"keeps 100% of the boxes"),
    ],
)
def test_int8_is_judged_in_both_directions(
    cli, swatch_onnx, scenes, tmp_path, operator, operand, message
):
    changed = edited(
        swatch_onnx,
        tmp_path / "m.onnx",
        lambda model: tamper(model, "network_output", operator, operand),
        precision="int8",
    )
    cli("verify", changed, "--against", swatch_onnx, "--images", scenes, fails=message)


@pytest.mark.parametrize(
    ("own", "factor", "message"),
    [({}, 0.5, None), ({"conf": 0.6}, 0.5, "over conf 0.6"), ({"conf": 0.01}, 0.2, "conf 0.25")],
)
def test_int8_is_judged_at_the_files_own_threshold_too(
    cli, swatch_onnx, scenes, tmp_path, own, factor, message
):
    weaker = edited(
        swatch_onnx,
        tmp_path / "m.onnx",
        lambda model: tamper(model, "network_output", "Mul", on_conf(factor, 1)),
        precision="int8",
        **own,
    )
    cli("verify", weaker, "--against", swatch_onnx, "--images", scenes, fails=message)


def test_the_threshold_follows_a_model_whose_scores_are_low(cli, swatch_onnx, scenes, tmp_path):
    def scores_times(factor, name, **record):
        operand = on_conf(factor, 1)
        return edited(
            swatch_onnx,
            tmp_path / name,
            lambda model: tamper(model, "network_output", "Mul", operand),
            **record,
        )

    flags = "--against", scores_times(0.05, "weak.onnx"), "--images", scenes, "--json"
    record = cli("verify", scores_times(0.049, "near.onnx", precision="int8"), *flags).json
    assert record["conf"] < 0.05
    assert record["reference_detections"] >= 30
    cli("verify", scores_times(0.01, "far.onnx", precision="int8"), *flags, fails="keeps 0%")


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        ([scene(seed) for seed in range(5)], "Give at least 32 such images"),
        ([scene(2)] * 40, "finds 3 in 1."),
        ([np.zeros((32, 32, 3))], "finds nothing"),
    ],
)
def test_too_little_for_a_verdict_is_refused(cli, swatch_onnx, tmp_path, pictures, message):
    for index, picture in enumerate(pictures):
        Image.fromarray(picture.astype(np.uint8)).save(tmp_path / f"{index}.png")
    file = edited(swatch_onnx, tmp_path / "m.onnx", precision="int8")
    cli("verify", file, "--against", swatch_onnx, "--images", tmp_path, fails=message)


@pytest.mark.parametrize("dialect", ["explainingai", "holocron", "nsoul97", "motokimura"])
def test_near_ties_do_not_flicker(dialect):
    """Every cell says the same but for the last bits, so rounding decides every rank."""
    torch.manual_seed(0)
    linear = nn.Linear(3 * 8 * 8, 1470)
    nn.init.normal_(linear.weight, std=1e-8)
    linear.bias.data = torch.full([1470], 0.7)
    checkpoint = from_module(nn.Sequential(nn.Flatten(), linear), {"dialect": dialect, "imgsz": 8})
    images = textured(checkpoint.spec.size, 20)
    assert (
        check_parity(
            run_checkpoint(checkpoint), from_checkpoint(checkpoint).baseline(), images
        ).nms_detections
        > 20
    )


def test_a_reference_that_is_not_finite_is_blamed(swatch_onnx):
    runner = yolo_deploy.load(swatch_onnx)
    broken = Baseline("broken", "fp32", runner.spec.size, lambda pixels: np.float32([[np.nan]]))
    with pytest.raises(YoloDeployError, match="itself is not finite"):
        check_parity(runner, broken, textured(broken.size, 1))
