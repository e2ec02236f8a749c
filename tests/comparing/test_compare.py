"""`compare` on swatch networks, whose boxes are known, and on a clock that the tests set."""

import json
import shutil

import numpy as np
import pytest
import torch

import yolo_deploy
from tests.helpers import write_scenes
from tests.swatches import NAMES, OPTIONS, Swatches, lit_cells, scene
from yolo_deploy import InputError

pytestmark = pytest.mark.slow

SCENES = [scene(seed) for seed in range(48)]
CELLS = [cell for seed in range(48) for cell in lit_cells(seed)]


def outcomes(comparison):
    return {gate.name: gate.outcome for gate in comparison.gates}


def blind_to_blue():
    module = Swatches()
    with torch.no_grad():
        module.middle.weight[2] = 0
    return module


def dimmed(factor):
    module = Swatches()
    with torch.no_grad():
        module.head.weight[3] *= factor
    return module


@pytest.mark.parametrize(
    ("cost", "noise", "load", "outcome"),
    [
        (1.0, 0.02, 0, "passed"),
        (0.5, 0.1, 0, "passed"),
        (1.25, 0.02, 0, "failed"),
        (1.25, 0.1, 0, "failed"),
        (1.1, 0.02, 0, "undecided"),
        (1.0, 0.8, 0.5, "undecided"),
        (1.7, 0, 0.75, "undecided"),  # as two copies of one file were seen to differ
        (10, 0.3, 0.75, "failed"),
    ],
)
def test_a_slowdown_fails_only_on_evidence(
    machine, swatch_onnx, export_swatches, cost, noise, load, outcome
):
    machine.cost, machine.noise, machine.other_load = {100: 0.01, 50: 0.01 * cost}, noise, load
    comparison = yolo_deploy.compare(swatch_onnx, export_swatches(max_det=50), images=SCENES)
    assert outcomes(comparison) == {"max_slowdown": outcome, "min_agreement": "passed"}
    assert comparison.passed is (outcome != "failed")
    change = comparison.latency_ms.change
    assert change.low <= cost - 1 <= change.high
    assert ("too busy" in comparison.gates[0].reason) is (load > 0 and outcome == "undecided")


def test_two_copies_pass_on_the_real_clock_with_real_processes(cli, swatch_onnx, scenes, tmp_path):
    copy = shutil.copy(swatch_onnx, tmp_path)
    flags = "--data", scenes, "--seconds", 0, "--max-slowdown", "inf", "--max-loss", 0.05, "--json"
    report = cli("compare", swatch_onnx, copy, *flags).json
    assert (report["verdict"], report["agreement"]["value"]) == ("passed", 1)
    no_change = {"value": 0, "low": -3 / len(CELLS), "high": 3 / len(CELLS)}
    assert report["map_11point"] == {"old": 1, "new": 1, "change": no_change}
    assert report["file_mb"]["old"] == swatch_onnx.stat().st_size / 1e6
    assert report["peak_memory_mb"]["change"]["low"] <= report["peak_memory_mb"]["change"]["high"]
    assert len({result["name"] for result in report["bench"]["results"]}) == 2


def test_a_model_that_misses_a_class_fails_on_accuracy_and_agreement(machine, swatch_onnx, scenes):
    comparison = yolo_deploy.compare(swatch_onnx, blind_to_blue(), data=scenes, **OPTIONS)
    assert list(outcomes(comparison).values()) == ["passed", "failed", "failed"]
    seen = sum(colour != 2 for _, _, colour, _ in CELLS)
    assert comparison.agreement.share.value == seen / len(CELLS)
    assert comparison.ap_11point["blue"].change.value == -1
    assert comparison.map_11point.change.value == pytest.approx(-1 / 3)

    def blueness(seed):
        return sum(level for _, _, colour, level in lit_cells(seed) if colour == 2)

    figures = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    assert blueness(int(figures["most_different"][0][:3])) == max(map(blueness, range(48)))
    assert figures["boxes"]["old"] == {
        "conf": 0.25,
        "found": len(CELLS),
        "shared": seen,
        "narrowly_missed": 0,
    }


def test_too_little_data_neither_passes_nor_fails(machine, swatch_onnx, tmp_path):
    data = write_scenes(tmp_path, 3)
    comparison = yolo_deploy.compare(swatch_onnx, swatch_onnx, data=data)
    assert list(outcomes(comparison).values()) == ["passed", "undecided", "undecided"]
    assert all("to tell" in gate.reason for gate in comparison.gates[1:])
    assert (comparison.passed, comparison.verdict) == (True, "undecided")

    dark = yolo_deploy.compare(swatch_onnx, swatch_onnx, images=[0 * scene(0)] * 50)
    assert (dark.agreement.share, dark.verdict) == (None, "undecided")


def test_the_same_map_does_not_excuse_scores_that_fall_under_the_threshold(
    machine, swatch_onnx, scenes
):
    comparison = yolo_deploy.compare(
        swatch_onnx, dimmed(0.24), data=scenes, max_loss=0.05, **OPTIONS
    )
    assert list(outcomes(comparison).values()) == ["passed", "passed", "failed"]
    assert comparison.agreement.share.value == 0


def test_scores_that_just_cross_the_threshold_agree_only_as_far_as_they_balance(machine):
    def lit(colour):
        image = np.zeros_like(scene(0))
        image[:8, :8, colour] = 128  # it scores 0.502
        return image

    def agreement(images):
        return yolo_deploy.compare(*models, images=images, conf=0.5, **OPTIONS).agreement.share

    models = Swatches(), Swatches()
    for colour, model in enumerate(models):
        with torch.no_grad():
            model.head.weight[3, colour] = 0.99
    assert agreement([lit(0), lit(1)] * 4).value == 1
    assert agreement([lit(0), lit(1), lit(1), lit(1)]).value == 1 / 3


def test_a_photo_that_a_model_cannot_take_is_named(machine, swatch_onnx, export_swatches, scenes):
    with pytest.raises(InputError, match=r"swatches.onnx cannot run on .*000.png: .* only 64x48"):
        yolo_deploy.compare(swatch_onnx, export_swatches(source_size=(64, 48)), images=scenes)


def test_each_model_has_its_own_threshold(machine, swatch_onnx, export_swatches, scenes):
    strict = export_swatches(fixed_thresholds=(0.9, 0.5))
    comparison = yolo_deploy.compare(swatch_onnx, strict, data=scenes)
    assert comparison.agreement.share.value == 48 / len(CELLS)  # each scene's brightest cell
    assert comparison.map_11point.change.value == 0
    assert "conf threshold changes from 0.25 to 0.9" in comparison.notes[0]
    assert "only the boxes over conf 0.9" in comparison.notes[1]


def test_classes_are_matched_by_name(machine, swatch_onnx):
    swapped = Swatches()
    with torch.no_grad():
        swapped.head.weight[:3] = swapped.head.weight[:3].flip(0)
    options = OPTIONS | {"names": NAMES[::-1]}
    comparison = yolo_deploy.compare(swatch_onnx, swapped, images=SCENES, **options)
    assert comparison.agreement.share.value == 1
    assert comparison.notes == ["These classes have other ids in the new model: red, blue."]
    assert not yolo_deploy.compare(swatch_onnx, Swatches(), images=SCENES, **options).passed


@pytest.mark.parametrize("dialect", ["motokimura", "abeardear", "darknet"])
def test_a_model_agrees_with_itself_under_any_rules_for_the_list(machine, dialect):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 1470), torch.nn.Sigmoid())
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    options = {"dialect": dialect, "imgsz": 8, "names": "voc", "seconds": 0, "conf": 0.3}
    agreement = yolo_deploy.compare(module, module, images=images, **options).agreement
    assert agreement.counts[..., -1].min() > 0
    assert agreement.share.value == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either"),
        ({"images": "a", "data": "b"}, "give either"),
        ({"images": []}, "no images"),
        ({"images": "a", "max_loss": 0.1}, "go with"),
        ({"data": "a", "min_agreement": 90}, "from 0 to 1"),
        ({"data": "a", "max_slowdown": float("nan")}, "0 or more"),
        ({"data": "a", "report": "r.pdf"}, ".html or .md"),
    ],
)
def test_wrong_arguments_fail_before_any_model_is_read(options, message):
    with pytest.raises(InputError, match=message):
        yolo_deploy.compare("old.onnx", "new.onnx", **options)
