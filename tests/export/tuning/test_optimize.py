"""Timings are never asserted here. Where a test needs a winner, it sets the clock's results."""

import json
import sys
from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import yolo_deploy
from tests.graphs import edited
from tests.swatches import OPTIONS, Swatches, assert_scene, scene
from yolo_deploy.export import optimize
from yolo_deploy.export.tuning import measuring, search, variants
from yolo_deploy.measure import latency
from yolo_deploy.measure.footprint import Footprint
from yolo_deploy.passes.winograd import convolution, timing
from yolo_deploy.passes.winograd.convolution import Tiling
from yolo_deploy.runner.doctor import gpu_names
from yolo_deploy.spec.artifacts import read_metadata


@pytest.fixture
def last_is_fastest(monkeypatch):
    """The candidates are tried from the plainest, so the boldest that holds then wins."""

    def measure(cases, seconds, on_round):
        for index, case in enumerate(cases):
            case.rounds = [0.5**index] * 10

    def time_layer(layer, shape, tiles, *_):
        return {Tiling(tile, True): 1 / tile for tile in tiles}

    monkeypatch.setattr(latency, "measure", measure)
    monkeypatch.setattr(timing, "_time_layer", time_layer)
    monkeypatch.setattr(search, "footprint", lambda *_: Footprint(1, 100))


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    """The swatch network, with a 3x3 layer that is wide enough for Winograd."""
    module = Swatches()
    module.middle = nn.Sequential(
        nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 3, 1)
    )
    with torch.no_grad():
        for layer in module.middle:
            nn.init.dirac_(layer.weight)
            layer.bias.zero_()
    path = tmp_path_factory.mktemp("source") / "source.onnx"
    yolo_deploy.export.to_onnx(module, path, **OPTIONS)
    return path


def test_it_writes_the_fastest_and_needs_no_pytorch(cli, swatch_onnx, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(measuring, "SECONDS_EACH", 0)
    flags = "--batch", 12, "--threads", 1, "--device", "cpu", "--json"
    report = cli("optimize", swatch_onnx, "-o", tmp_path / "m.onnx", *flags).json
    rows, tuning = report["candidates"], report["metadata"]["tuning"]
    assert {(x["runtime"], x["precision"]) for x in rows} == {
        ("onnxruntime", "fp32"),
        ("openvino", "fp32"),
    }
    (chosen,) = (row for row in rows if row["chosen"])
    fastest = min(rows, key=lambda row: row["latency_ms"])
    assert fastest["chosen"] or "timing noise" in fastest["passed_over"]
    for row in rows:
        assert row["speedup"] == pytest.approx(rows[0]["latency_ms"] / row["latency_ms"])
        assert row["peak_memory_mb"] > row["file_mb"] > 0
    assert (tuning["runtime"], tuning["batch"], tuning["threads"]) == (chosen["runtime"], 12, 1)
    assert report["metadata"]["parity"]["largest_batch"] == 12


@pytest.mark.usefixtures("last_is_fastest")
def test_a_tuned_file_is_plain_onnx_that_load_follows(cli, convolutional, tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    printed = cli("optimize", convolutional, "-o", path, "--device", "cpu").out
    assert all(word in printed for word in ("winograd", "speed-up", "peak MB", "runs in openvino"))
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    source = onnx.load(convolutional).graph
    assert (model.graph.input, model.graph.output) == (source.input, source.output)
    assert {node.domain for node in model.graph.node} == {""}
    assert {"Loop", "MatMul"} <= {node.op_type for node in model.graph.node}

    feed = {
        "images": np.stack([scene(n) for n in range(11)]),
        "thresholds": np.float32([[0.25, 0.5]] * 11),
    }
    counts = onnxruntime.InferenceSession(path).run(["num_detections"], feed)[0]
    assert counts.ravel().tolist() == [1 + n % 3 for n in range(11)]
    assert yolo_deploy.load(path).runtime == "openvino"
    assert "from source.onnx, with winograd" in cli("inspect", path).out
    for command in ("export", "optimize"):
        cli(command, path, "-o", tmp_path / "again.onnx", fails="Start from source.onnx")

    tuning = json.loads(model.metadata_props[0].value)["tuning"] | {"precision": "bf16"}
    monkeypatch.setitem(sys.modules, "openvino", None)  # another machine
    with yolo_deploy.load(
        edited(path, tmp_path / "moved.onnx", tuning=tuning), device="cpu"
    ) as runner:
        assert (runner.runtime, runner.precision) == ("onnxruntime", "fp32")
        assert_scene(runner.predict(scene(2)), 2)


@pytest.mark.usefixtures("last_is_fastest")
@pytest.mark.parametrize(
    ("name", "batch", "plain"),
    [
        ("m.onnx", 1, "fp32 in onnxruntime on cpu"),
        ("m.onnx", 4, "fp32 in onnxruntime on cpu"),
        ("m.engine", 1, "fp16 level-3 in tensorrt on cuda"),
        ("m.engine", 4, "fp16 level-3 in tensorrt on cuda"),
    ],
)
def test_a_small_lead_keeps_the_plain_export_and_is_explained(
    cli, swatch_onnx, scenes, tmp_path, monkeypatch, request, name, batch, plain
):
    def measure(cases, seconds, on_round):
        for case in cases:
            case.rounds = [0.98 if case.runner.precision == "int8" else 1.0] * 10

    monkeypatch.setattr(latency, "measure", measure)
    if on_gpu := name.endswith(".engine"):
        request.getfixturevalue("standin")
    flags = "--images", scenes, "--batch", batch, "--device", "cuda" if on_gpu else "cpu"
    printed = cli("optimize", swatch_onnx, "-o", tmp_path / name, *flags, "--no-fast-resize").out
    tuning = read_metadata(tmp_path / name).tuning
    assert plain.startswith(" ".join([tuning.precision, *tuning.passes, "in", tuning.runtime]))
    assert "Although int8" in printed
    assert f"its lead over {plain}" in " ".join(printed.split())


@pytest.mark.parametrize(("swing", "rounds"), [(1.01, 10), (2, 40)])
def test_noise_makes_the_timing_longer(monkeypatch, swing, rounds):
    def measure(cases, seconds, on_round):
        cases[0].rounds, cases[1].rounds = [1.0] * 10, [swing, 1 / swing] * 5

    monkeypatch.setattr(latency, "measure", measure)
    steady, _ = measuring.time_rounds([nullcontext] * 2, [], 1, print)
    assert steady == [1000] * rounds


def spoil_tiles(monkeypatch, smallest):
    """Make the results of tiles of this size and more 1% too large."""
    transforms = convolution.transforms

    def spoilt(tile):
        to_input, to_weights, to_output = transforms(tile)
        return to_input, to_weights, to_output * (1.005 if tile >= smallest else 1)

    monkeypatch.setattr(convolution, "transforms", spoilt)


@pytest.mark.usefixtures("last_is_fastest")
@pytest.mark.parametrize(("smallest_wrong", "tile"), [(8, 7), (5, 4), (3, 2)])
def test_smaller_tiles_replace_those_that_fail_the_check(
    convolutional, tmp_path, monkeypatch, smallest_wrong, tile
):
    spoil_tiles(monkeypatch, smallest_wrong)
    monkeypatch.setattr(timing, "TILES_TIMED", len(convolution.POINTS))
    result = optimize(convolutional, tmp_path / "m.onnx", device="cpu", max_batch=1)
    assert "winograd" in result.metadata.tuning.passes
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    (split,) = (x for x in nodes if x.op_type == "Split" and "middle" in x.name)
    assert len(split.output) == (tile + 2) ** 2


@pytest.mark.usefixtures("last_is_fastest")
def test_a_wrong_candidate_is_dropped_with_its_reason(cli, convolutional, tmp_path, monkeypatch):
    spoil_tiles(monkeypatch, 2)
    printed = cli("optimize", convolutional, "-o", tmp_path / "m.onnx", "--device", "cpu").out
    assert "1: dropped: parity failed" in printed
    assert read_metadata(tmp_path / "m.onnx").tuning.passes == (variants.LOOP,)


@pytest.mark.usefixtures("last_is_fastest")
def test_labels_add_int8_and_its_map_on_unseen_images(swatch_onnx, scenes, tmp_path, monkeypatch):
    result = optimize(swatch_onnx, tmp_path / "m.onnx", data=scenes, device="cpu")
    assert result.metadata.precision == result.metadata.tuning.precision == "int8"
    assert result.map_images <= 48 - len(result.metadata.calibration) < 48
    assert {row.map_11point for row in result.candidates} == {result.source_map_11point} == {1}

    def map_of(load, samples):
        with load() as runner:
            return 0.98 if runner.precision == "int8" else 1.0

    monkeypatch.setattr(measuring, "map_of", map_of)
    result = optimize(swatch_onnx, tmp_path / "m.onnx", data=scenes, device="cpu")
    assert result.metadata.precision == "fp32"
    assert "loses 0.0200 mAP" in result.candidates[-1].dropped


def test_labels_of_other_classes_fail_before_anything_is_built(bundled_onnx, scenes, tmp_path):
    with pytest.raises(yolo_deploy.InputError, match=r"red|green|blue"):
        optimize(bundled_onnx, tmp_path / "m.onnx", data=scenes, on_step=pytest.fail)


@pytest.mark.usefixtures("last_is_fastest")
def test_too_few_images_drop_only_int8(swatch_onnx, tmp_path):
    result = optimize(swatch_onnx, tmp_path / "m.onnx", images=[scene(2)], device="cpu")
    assert result.metadata.precision == "fp32"
    assert "at least 32" in result.candidates[-1].dropped


@pytest.mark.usefixtures("last_is_fastest")
def test_keep_fp32_spares_layers_in_the_lower_precisions(convolutional, scenes, tmp_path):
    options = {"images": scenes, "keep_fp32": ["middle.1"], "device": "cpu", "max_batch": 1}
    result = optimize(convolutional, tmp_path / "m.onnx", **options)
    assert result.metadata.float_layers == ("middle.1/Conv", "head/Conv")


@pytest.mark.usefixtures("last_is_fastest", "standin")
def test_engines_are_tried_at_each_precision_and_level(swatch_onnx, scenes, tmp_path):
    result = optimize(swatch_onnx, tmp_path / "m.engine", images=scenes)
    assert [(row.precision, row.passes, row.dropped) for row in result.candidates] == [
        (precision, (f"level-{level}",), None)
        for precision in ("fp16", "int8")
        for level in (3, 4, 5)
    ]
    with yolo_deploy.load(tmp_path / "m.engine") as runner:
        assert runner.metadata.tuning.passes == ("level-5",)
        assert_scene(runner.predict(scene(2)), 2)


@pytest.mark.usefixtures("last_is_fastest", "standin")
def test_too_few_images_drop_only_the_int8_engines(swatch_onnx, tmp_path):
    result = optimize(swatch_onnx, tmp_path / "m.engine", images=[scene(2)])
    assert [row.dropped for row in result.candidates[:3]] == [None] * 3
    assert ["at least 32" in row.dropped for row in result.candidates[3:]] == [True] * 3
    assert read_metadata(tmp_path / "m.engine").precision == "fp16"


@pytest.mark.usefixtures("last_is_fastest")
def test_an_unexpected_error_drops_only_its_candidate(convolutional, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(timing, "_time_layer", out_of_memory)
    result = optimize(convolutional, tmp_path / "m.onnx", device="cpu", max_batch=1)
    assert "MemoryError" in result.candidates[-1].dropped
    assert result.metadata.tuning.passes == (variants.LOOP,)


@pytest.mark.usefixtures("last_is_fastest")
@pytest.mark.parametrize(("module", "step"), [(search, "footprint"), (measuring, "map_of")])
def test_a_candidate_that_cannot_be_measured_is_dropped(
    swatch_onnx, scenes, tmp_path, monkeypatch, module, step
):
    measure = getattr(module, step)

    def fail_in_int8(load, *arguments):
        with load() as runner:
            if runner.precision == "int8":
                raise yolo_deploy.RuntimeFailure("it crashed")
        return measure(load, *arguments)

    monkeypatch.setattr(module, step, fail_in_int8)
    result = optimize(swatch_onnx, tmp_path / "m.onnx", data=scenes, device="cpu", max_batch=1)
    assert {(x.precision, x.dropped) for x in result.candidates if x.precision != "bf16"} == {
        ("fp32", None),
        ("int8", "it crashed"),
    }
    assert result.metadata.precision == "fp32"


@pytest.mark.skipif(bool(gpu_names()), reason="needs a machine without a GPU")
def test_an_engine_needs_a_gpu(cli, swatch_onnx, tmp_path):
    cli("optimize", swatch_onnx, "-o", tmp_path / "m.engine", fails="needs a GPU")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("last_is_fastest")
@pytest.mark.parametrize("step", ["Checking fp32 loop-nms", "Measuring memory"])
def test_an_interrupted_run_leaves_the_folder_as_it_was(swatch_onnx, tmp_path, step):
    def interrupt(doing, done):
        if doing == step:
            raise KeyboardInterrupt

    (path := tmp_path / "m.onnx").write_bytes(b"the old file")
    with pytest.raises(KeyboardInterrupt):
        optimize(swatch_onnx, path, on_step=interrupt)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"the old file"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-loss", 0.1], "go with --data"),
        (["--batch", 9, "--max-batch", 4], "more than --max-batch"),
        (["--device", "tpu"], "cpu or cuda"),
        (["--images", "nowhere"], "nowhere"),
        (["--keep-fp32", "neck"], "matches none"),
    ],
)
def test_bad_flags(cli, swatch_onnx, tmp_path, flags, message):
    cli("optimize", swatch_onnx, "-o", tmp_path / "m.onnx", *flags, fails=message)


@pytest.mark.usefixtures("last_is_fastest")
def test_a_large_fully_connected_layer_gets_int8_weights(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_deploy.passes.int8.weights_only.LARGE", 1000)
    module = nn.Sequential(Swatches(), nn.Flatten(), nn.Linear(208, 208), nn.Linear(208, 208))
    for layer in module[2:]:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    yolo_deploy.export.to_onnx(module, tmp_path / "source.onnx", **OPTIONS)
    result = optimize(tmp_path / "source.onnx", tmp_path / "m.onnx", images=scenes, device="cpu")
    rows = [row for row in result.candidates if "weights-only" in row.passes]
    assert [(row.runtime, row.dropped, row.agreement) for row in rows] == [
        ("onnxruntime", None, 1),
        ("openvino", None, 1),
    ]
