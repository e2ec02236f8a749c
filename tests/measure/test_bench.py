"""`bench` on a clock that only the calls advance."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import yolo_deploy
from tests.swatches import OPTIONS, Swatches
from yolo_deploy import InputError
from yolo_deploy.measure.machine import watch_other_load
from yolo_deploy.measure.models import distinct_names

pytestmark = pytest.mark.slow


@pytest.fixture
def models(swatch_onnx, export_swatches):
    return [swatch_onnx, export_swatches(max_det=50)]


def test_the_figures_follow_from_the_times(machine, models):
    machine.cost = {100: 0.004, 50: 0.001}
    benchmark = yolo_deploy.bench(models, batch=[1, 3], device="cpu")
    figures = [(x.p50_ms, x.p90_ms, x.images_per_second, x.speedup) for x in benchmark.results]
    expected = [(4, 4, 250, 1), (12, 12, 250, 1), (1, 1, 1000, 4), (3, 3, 1000, 4)]
    assert figures == [pytest.approx(row) for row in expected]
    assert benchmark.results[0].speedup_interval is None
    assert benchmark.results[2].speedup_interval == pytest.approx((4 / 1.03, 4 * 1.03))
    assert benchmark.baseline == benchmark.results[0].title


def test_the_speed_up_counts_from_a_checkpoint_wherever_it_stands(machine, models):
    machine.cost = {100: 0.004, 50: 0.001}
    results = yolo_deploy.bench([models[1], Swatches()], device="cpu", **OPTIONS).results
    assert [each.speedup for each in results] == pytest.approx([4, 1])
    assert (results[1].name, results[1].peak_memory_mb) == ("Swatches", None)


@pytest.mark.parametrize(("cost", "given"), [(0.1, []), (0.01, ["p90"]), (0.001, ["p90", "p99"])])
def test_a_percentile_needs_five_samples_above_it(machine, swatch_onnx, cost, given):
    machine.cost = {100: cost}
    (result,) = yolo_deploy.bench(swatch_onnx, seconds=2).results
    assert [name for name in ("p90", "p99") if getattr(result, f"{name}_ms")] == given


@pytest.mark.parametrize(
    ("noise", "least", "most", "tight"), [(0, 2, 2.2, True), (0.2, 4, 40, True), (2, 40, 50, False)]
)
def test_it_measures_until_the_interval_is_tight_or_time_is_up(
    machine, swatch_onnx, noise, least, most, tight
):
    machine.noise = noise
    benchmark = yolo_deploy.bench(swatch_onnx, seconds=2, max_seconds=40)
    low, high = benchmark.results[0].p50_ms_interval
    assert least <= benchmark.conditions.seconds < most
    assert benchmark.conditions.tight is tight is (high / low <= 1.04)


def test_a_busy_machine_is_reported_by_every_interface(machine, cli, models, tmp_path, caplog):
    machine.cost, machine.other_load = {100: 0.004, 50: 0.001}, 0.75
    benchmark = yolo_deploy.bench(models)
    assert benchmark.conditions.busy
    assert benchmark.results[1].speedup_interval == pytest.approx((1, 16))
    assert "unreliable" in caplog.text
    assert "unreliable, because other processes took 75%" in cli("bench", *models).out
    optimized = cli("optimize", models[0], "-o", tmp_path / "m.onnx", "--json")
    assert optimized.json["busy"]
    assert "unreliable" in optimized.err


def test_other_processes_count_as_load_and_this_one_does_not(monkeypatch):
    """Whatever else runs here, a spinning child must show, and own work must be taken off."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        load = watch_other_load()
        time.sleep(0.3)
        seen = load()
        child.kill()
    assert seen > 0

    cores = [0.0, 0.0]
    monkeypatch.setattr("yolo_deploy.measure.machine._busy_seconds", lambda: cores)
    monkeypatch.setattr(time, "perf_counter", lambda: cores[0])
    monkeypatch.setattr(time, "process_time", lambda: 1.5 * cores[0])
    load = watch_other_load()
    cores[:] = 10, 10
    assert load() == 0.25


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("a/m.onnx b/n.onnx", ["m.onnx", "n.onnx"]),
        ("a/m.onnx b/m.onnx n.onnx", ["a/m.onnx", "b/m.onnx", "n.onnx"]),
        ("r/1/w/m.onnx r/2/w/m.onnx", ["1/w/m.onnx", "2/w/m.onnx"]),
        ("m.onnx ./x/../m.onnx", ["m.onnx", "m.onnx #2"]),
        ("/m.onnx /a/m.onnx", ["/m.onnx", "a/m.onnx"]),
    ],
)
def test_names_are_as_short_as_tells_them_apart(paths, names):
    assert distinct_names([Path(each) for each in paths.split()]) == names


def test_frames_have_the_size_that_was_asked_for(machine, swatch_onnx, export_swatches):
    benchmark = yolo_deploy.bench(swatch_onnx, frame_size=(640, 360))
    assert (benchmark.results[0].image_size, benchmark.timed) == (
        (640, 360),
        "generated frames of 640x360",
    )
    with pytest.raises(InputError, match="takes only 64x48"):
        yolo_deploy.bench(export_swatches(source_size=(64, 48)), frame_size="640x360")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": []}, "batch must be"),
        ({"callers": 0}, "callers must be"),
        ({"seconds": float("nan")}, "0 or more"),
        ({"frame_size": "30000x30000"}, "at most"),
        ({"frame_size": 64, "images": "photos"}, "not both"),
    ],
)
def test_wrong_arguments(swatch_onnx, options, message):
    with pytest.raises(InputError, match=message):
        yolo_deploy.bench(swatch_onnx, **options)
