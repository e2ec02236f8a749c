"""Timings are never asserted here. Where a test needs a winner, it passes a timer."""

import functools
import json
import logging
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from torch import nn

import yolo_deploy
from tests.graphs import edited
from tests.standin import tensorrt
from tests.swatches import OPTIONS, Swatches, assert_scene, scene
from yolo_deploy.export import tuning
from yolo_deploy.passes import winograd, winograd_tuning
from yolo_deploy.passes.winograd import Tiling
from yolo_deploy.runner.doctor import gpu_names
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.artifacts import read_metadata, sha256

pytestmark = pytest.mark.slow


def last_is_fastest(runners, images, batch):
    """The candidates are tried from the plainest, so the boldest that holds then wins."""
    return [[0.5**index] * 10 for index in range(len(runners))]


@pytest.fixture
def optimize(no_fresh_processes, monkeypatch):
    """`optimize` with `last_is_fastest`, where Winograd's largest tile is always the fastest."""

    def time_layer(layer, shape, tiles, *_):
        return {Tiling(tile, True): 1 / tile for tile in tiles}

    monkeypatch.setattr(winograd_tuning, "_time_layer", time_layer)
    return functools.partial(yolo_deploy.export.optimize, timer=last_is_fastest)


@pytest.fixture
def command(cli, optimize, monkeypatch):
    """`yolo-deploy optimize` with a timer."""

    def call(*arguments, timer=last_is_fastest):
        timed = functools.partial(optimize, timer=timer)
        monkeypatch.setattr("yolo_deploy.cli.optimize.optimize", timed)
        return cli("optimize", *arguments)

    return call


def test_it_writes_the_fastest_and_needs_no_pytorch(cli, swatch_onnx, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(tuning, "SECONDS_EACH", 0)
    flags = "--batch", 12, "--threads", 1, "--device", "cpu", "--json"
    report = cli("optimize", swatch_onnx, "-o", tmp_path / "m.onnx", *flags).json
    rows, record = report["candidates"], report["metadata"]["tuning"]
    assert {(x["runtime"], x["precision"]) for x in rows} == {
        ("onnxruntime", "fp32"),
        ("openvino", "fp32"),
    }
    (chosen,) = (row for row in rows if row["chosen"])
    fastest = min(rows, key=lambda row: row["latency_ms"])
    assert fastest["chosen"] or "timing noise" in fastest["passed_over"]
    for row in rows:
        assert row["peak_memory_mb"] > row["file_mb"] > 0
    assert (record["runtime"], record["batch"], record["threads"]) == (chosen["runtime"], 12, 1)
    assert report["metadata"]["parity"]["largest_batch"] == 12


def test_a_tuned_file_is_plain_onnx_that_load_follows(
    cli, command, convolutional, tmp_path, monkeypatch
):
    path = tmp_path / "m.onnx"
    printed = command(convolutional, "-o", path, "--device", "cpu").out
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
    for name in ("export", "optimize"):
        cli(name, path, "-o", tmp_path / "again.onnx", fails="Start from source.onnx")

    record = json.loads(model.metadata_props[0].value)["tuning"] | {"precision": "bf16"}
    monkeypatch.setitem(sys.modules, "openvino", None)  # another machine
    with yolo_deploy.load(
        edited(path, tmp_path / "moved.onnx", tuning=record), device="cpu"
    ) as runner:
        assert (runner.runtime, runner.precision) == ("onnxruntime", "fp32")
        assert_scene(runner.predict(scene(2)), 2)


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
    command, swatch_onnx, scenes, tmp_path, request, name, batch, plain
):
    def timer(runners, *_):
        return [[0.98 if runner.precision == "int8" else 1.0] * 10 for runner in runners]

    if on_gpu := name.endswith(".engine"):
        request.getfixturevalue("standin")
    flags = "--images", scenes, "--batch", batch, "--device", "cuda" if on_gpu else "cpu"
    path = tmp_path / name
    printed = command(swatch_onnx, "-o", path, *flags, "--no-fast-resize", timer=timer).out
    record = read_metadata(path).tuning
    assert plain.startswith(" ".join([record.precision, *record.passes, "in", record.runtime]))
    assert "Although int8" in printed
    assert f"its lead over {plain}" in " ".join(printed.split())


@pytest.mark.parametrize(("noise", "least", "most"), [(0, 1, 1.2), (1, 4, 4.5)])
def test_noise_makes_the_timing_longer(
    optimize, machine, swatch_onnx, tmp_path, noise, least, most
):
    machine.noise = noise
    rows = optimize(swatch_onnx, tmp_path / "m.onnx", device="cpu", timer=None).candidates
    assert least <= machine.now / len(rows) < most
    assert rows[0].chosen
    assert all(row.speedup_interval[0] < 1 < row.speedup_interval[1] for row in rows[1:])


def spoil_tiles(monkeypatch, smallest):
    """Make the results of tiles of this size and more 1% too large."""
    transforms = winograd.transforms

    def spoilt(tile):
        to_input, to_weights, to_output = transforms(tile)
        return to_input, to_weights, to_output * (1.005 if tile >= smallest else 1)

    monkeypatch.setattr(winograd, "transforms", spoilt)


@pytest.mark.parametrize(("smallest_wrong", "tile"), [(8, 7), (5, 4), (3, 2)])
def test_smaller_tiles_replace_those_that_fail_the_check(
    optimize, convolutional, tmp_path, monkeypatch, smallest_wrong, tile
):
    spoil_tiles(monkeypatch, smallest_wrong)
    monkeypatch.setattr(winograd_tuning, "TILES_TIMED", len(winograd.POINTS))
    result = optimize(convolutional, tmp_path / "m.onnx", device="cpu", max_batch=1)
    assert "winograd" in result.metadata.tuning.passes
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    (split,) = (x for x in nodes if x.op_type == "Split" and "middle" in x.name)
    assert len(split.output) == (tile + 2) ** 2


def test_a_wrong_candidate_is_dropped_with_its_reason(
    command, convolutional, tmp_path, monkeypatch
):
    spoil_tiles(monkeypatch, 2)
    printed = command(convolutional, "-o", tmp_path / "m.onnx", "--device", "cpu").out
    assert "1: dropped: parity failed" in printed
    assert read_metadata(tmp_path / "m.onnx").tuning.passes == ("loop-nms",)


def int8_loses_two_points(runner, samples):
    return SimpleNamespace(map_11point=0.98 if runner.precision == "int8" else 1.0)


def test_labels_add_int8_and_its_map_on_unseen_images(
    optimize, swatch_onnx, scenes, tmp_path, monkeypatch
):
    result = optimize(swatch_onnx, tmp_path / "m.onnx", data=scenes, device="cpu")
    assert result.metadata.precision == result.metadata.tuning.precision == "int8"
    assert result.map_images <= 48 - len(result.metadata.calibration) < 48
    assert {row.map_11point for row in result.candidates} == {result.source_map_11point} == {1}

    monkeypatch.setattr(tuning, "score", int8_loses_two_points)
    result = optimize(swatch_onnx, tmp_path / "m.onnx", data=scenes, device="cpu")
    assert result.metadata.precision == "fp32"
    assert "loses 0.0200 mAP" in result.candidates[-1].dropped


def test_labels_of_other_classes_fail_before_anything_is_built(
    optimize, bundled_onnx, scenes, tmp_path
):
    with pytest.raises(yolo_deploy.InputError, match=r"red|green|blue"):
        optimize(bundled_onnx, tmp_path / "m.onnx", data=scenes, on_step=pytest.fail)


def test_too_few_images_drop_only_int8(optimize, swatch_onnx, tmp_path):
    result = optimize(swatch_onnx, tmp_path / "m.onnx", images=[scene(2)], device="cpu")
    assert result.metadata.precision == "fp32"
    assert "at least 32" in result.candidates[-1].dropped


def test_keep_fp32_spares_layers_in_the_lower_precisions(optimize, convolutional, scenes, tmp_path):
    options = {"images": scenes, "keep_fp32": ["middle.1"], "device": "cpu", "max_batch": 1}
    result = optimize(convolutional, tmp_path / "m.onnx", **options)
    assert result.metadata.float_layers == ("middle.1/Conv", "head/Conv")


def builds():
    """The configuration of each build that the stand-in has made."""
    return sys.modules["tensorrt"].state.configs


def fail_to_build(monkeypatch, *numbers):
    """Make these of the stand-in's builds fail, counting from 1."""
    succeed = tensorrt.Builder.build_serialized_network

    def build_or_fail(builder, network, config):
        return None if len(builds()) in numbers else succeed(builder, network, config)

    monkeypatch.setattr(tensorrt.Builder, "build_serialized_network", build_or_fail)


@pytest.mark.usefixtures("standin")
def test_engines_are_tried_at_each_precision_and_level(
    optimize, swatch_onnx, scenes, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "yolo_deploy")
    result = optimize(swatch_onnx, tmp_path / "m.engine", images=scenes)
    assert [(row.precision, row.passes, row.dropped) for row in result.candidates] == [
        (precision, (f"level-{level}",), None)
        for precision in ("fp16", "int8")
        for level in (3, 4, 5)
    ]
    assert [row.speedup for row in result.candidates] == [1, 2, 4, 8, 16, 32]
    assert [config.builder_optimization_level for config in builds()] == [3, 4, 5] * 2
    assert caplog.text.count("Calibrating INT8") == 1
    with yolo_deploy.load(tmp_path / "m.engine") as runner:
        assert runner.metadata.tuning.passes == ("level-5",)
        assert_scene(runner.predict(scene(2)), 2)


@pytest.mark.usefixtures("standin")
def test_too_few_images_drop_only_the_int8_engines(optimize, swatch_onnx, tmp_path):
    result = optimize(swatch_onnx, tmp_path / "m.engine", images=[scene(2)])
    assert [row.dropped for row in result.candidates[:3]] == [None] * 3
    assert ["at least 32" in row.dropped for row in result.candidates[3:]] == [True] * 3
    assert read_metadata(tmp_path / "m.engine").precision == "fp16"


@pytest.mark.usefixtures("standin")
def test_a_level_that_fails_to_build_drops_only_itself(
    optimize, swatch_onnx, scenes, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "yolo_deploy")
    fail_to_build(monkeypatch, 2, 4, 6)  # FP16 at level 4, and INT8 at levels 3 and 5
    result = optimize(swatch_onnx, tmp_path / "m.engine", images=scenes, max_batch=1)
    assert ["build" in (row.dropped or "") for row in result.candidates] == [False, True] * 3
    assert (result.metadata.precision, result.metadata.tuning.passes) == ("int8", ("level-4",))
    assert caplog.text.count("Calibrating INT8") == 1


@pytest.mark.usefixtures("standin")
def test_int8_engines_that_fail_their_check_are_dropped(
    optimize, swatch_onnx, scenes, tmp_path, monkeypatch, caplog
):
    infer = Runner.infer

    def dark_in_int8(runner, images, *rest):
        wrong = runner.metadata.engine and runner.precision == "int8"
        return infer(runner, [image // 8 for image in images] if wrong else images, *rest)

    monkeypatch.setattr(Runner, "infer", dark_in_int8)
    caplog.set_level(logging.INFO, "yolo_deploy")
    result = optimize(swatch_onnx, tmp_path / "m.engine", images=scenes, max_batch=1)
    for row in result.candidates[3:]:
        assert row.dropped.startswith("parity failed: in tensorrt")
        assert row.latency_ms is None
    assert (result.metadata.precision, result.metadata.tuning.passes) == ("fp16", ("level-5",))
    assert caplog.text.count("Calibrating INT8") == 1


@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize(("batch", "tuned_for"), [(1, {1}), (12, {1, 12})])
def test_the_sidecar_records_the_engine_that_was_tuned_for_the_batch(
    optimize, swatch_onnx, tmp_path, batch, tuned_for
):
    path = tmp_path / "out" / "m.engine"
    result = optimize(swatch_onnx, path, batch=batch)
    assert {file.name for file in path.parent.iterdir()} == {"m.engine", "m.engine.json"}
    stored = read_metadata(path)
    assert stored == result.metadata
    assert (stored.engine.builder, stored.engine.sha256) == ("tensorrt", sha256(path))
    assert (stored.parity.against, stored.parity.passed_in) == (
        "swatches.onnx",
        ("tensorrt on cuda",),
    )
    assert stored.parity.largest_batch == stored.max_batch == max(batch, 8)
    assert stored.fingerprint
    record = stored.tuning
    assert (record.source, record.runtime, record.batch) == ("swatches.onnx", "tensorrt", batch)
    assert record.machine == stored.engine.gpu

    runs = sys.modules["tensorrt"].state.runs
    runs.clear()
    with yolo_deploy.load(path) as runner:
        for size in (1, stored.max_batch):
            assert_scene(runner.predict_batch([scene(2)] * size)[-1], 2)
    assert {profile for _, profile in runs} == tuned_for


@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize(("max_loss", "precision"), [(0.01, "fp16"), (0.02, "int8")])
def test_max_loss_decides_whether_an_int8_engine_may_win(
    command, swatch_onnx, scenes, tmp_path, monkeypatch, max_loss, precision
):
    monkeypatch.setattr(tuning, "score", int8_loses_two_points)
    flags = "--data", scenes, "--max-loss", max_loss, "--max-batch", 1, "--json"
    report = command(swatch_onnx, "-o", tmp_path / "m.engine", *flags).json
    rows = report["candidates"]
    assert [row["map_11point"] for row in rows] == [1] * 3 + [0.98] * 3
    assert report["map_images"] < 48
    reason = "it loses 0.0200 mAP, more than --max-loss 0.01" if precision == "fp16" else None
    assert [row["dropped"] for row in rows] == [None] * 3 + [reason] * 3
    assert read_metadata(tmp_path / "m.engine").precision == precision


@pytest.mark.usefixtures("standin")
@pytest.mark.parametrize("step", ["building", "timing"])
def test_a_failure_leaves_the_old_engine_and_no_scratch_files(
    optimize, swatch_onnx, tmp_path, monkeypatch, step
):
    def broken_timer(*_):
        raise yolo_deploy.RuntimeFailure("the timing failed")

    old = {"m.engine": b"the old plan", "m.engine.json": b"the old sidecar"}
    out, scratch = tmp_path / "out", tmp_path / "scratch"
    out.mkdir()
    scratch.mkdir()
    for name, content in old.items():
        (out / name).write_bytes(content)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    if step == "building":
        fail_to_build(monkeypatch, 1)
    with pytest.raises(yolo_deploy.RuntimeFailure, match=step.removesuffix("ing")):
        optimize(swatch_onnx, out / "m.engine", max_batch=1, timer=broken_timer)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == old
    assert not list(scratch.iterdir())


def test_an_unexpected_error_drops_only_its_candidate(
    optimize, convolutional, tmp_path, monkeypatch
):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(winograd_tuning, "_time_layer", out_of_memory)
    result = optimize(convolutional, tmp_path / "m.onnx", device="cpu", max_batch=1)
    assert "MemoryError" in result.candidates[-1].dropped
    assert result.metadata.tuning.passes == ("loop-nms",)


@pytest.mark.parametrize("step", ["footprint", "score"])
def test_a_candidate_that_cannot_be_measured_is_dropped(
    optimize, swatch_onnx, scenes, tmp_path, monkeypatch, step
):
    measure = getattr(tuning, step)

    def fail_in_int8(subject, *arguments):
        runner = subject if step == "score" else subject()  # `footprint` takes a loader
        if runner.precision == "int8":
            raise yolo_deploy.RuntimeFailure("it crashed")
        return measure(subject, *arguments)

    monkeypatch.setattr(tuning, step, fail_in_int8)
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


@pytest.mark.parametrize("step", ["Checking fp32 loop-nms", "Measuring memory"])
def test_an_interrupted_run_leaves_the_folder_as_it_was(optimize, swatch_onnx, tmp_path, step):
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


def test_a_large_fully_connected_layer_gets_int8_weights(optimize, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_deploy.passes.int8.quantize.LARGE_LAYER", 1000)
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
