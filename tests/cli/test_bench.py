import re
import shutil

import pytest
from PIL import Image

from yolo_deploy.measure.footprint import Footprint

pytestmark = pytest.mark.slow


def test_bench_reports_a_consistent_sweep(cli, swatch_checkpoint, swatch_onnx, tmp_path):
    flags = "--batch", "1,12", "--callers", 1, "--callers", 2, "--seconds", 0, "--device", "cpu"
    report = cli(
        "bench", *swatch_checkpoint, swatch_onnx, *flags, "--json", "--plot", tmp_path / "b.png"
    ).json
    results = report["results"]
    assert [(r["runtime"], r["batch"], r["callers"]) for r in results] == [
        (runtime, batch, callers)
        for runtime in ("torch", "onnxruntime")
        for batch in (1, 12)
        for callers in (1, 2)
    ]
    assert min(result["samples"] for result in results) >= 10
    assert results[-1]["peak_memory_mb"] < results[0]["peak_memory_mb"]  # it has no PyTorch
    assert "onnxruntime" in report["versions"]
    assert Image.open(tmp_path / "b.png").width > 300


def test_one_table_fits_and_tells_models_of_one_name_apart(cli, machine, swatch_onnx, tmp_path):
    models = [tmp_path / run / "weights" / "best.onnx" for run in ("first", "second")]
    for model in models:
        model.parent.mkdir(parents=True)
        shutil.copy(swatch_onnx, model)
    machine.cost = {100: 0.25}
    flags = "--runtime", "onnxruntime,openvino", "--batch", "1,64", "--frame-size", "640x360"
    header, table, notes = cli("bench", *models, *flags).out.split("\n\n")
    assert "generated frames of 640x360" in header
    assert max(map(len, table.splitlines())) <= 80
    assert re.findall(r"^(.+) \((\w+) cpu fp32", table, re.M) == [
        (f"{run}/weights/best.onnx", runtime)
        for run in ("first", "second")
        for runtime in ("onnxruntime", "openvino")
    ]
    last = "64 1 16000 16000-16000 - - 4.00 1.00x 0.97-1.03"
    assert table.splitlines()[-1].split() == last.split()
    assert "The speed-up is over first/weights/best.onnx (onnxruntime" in notes


def test_a_profile_of_photos_has_every_stage(cli, swatch_onnx, photos):
    printed = cli("bench", swatch_onnx, "--images", photos["cat"], "--seconds", 0, "--profile").out
    assert "1 photo of 451x300" in printed
    stages = re.findall(r"^([a-zA-Z]+) +\d+\.\d\d +[\d.]+%$", printed, re.M)
    assert stages[:6] == ["reading", "resize", "normalise", "network", "decode", "NMS"]
    assert "slowest layers" in printed


def test_bench_times_a_gpu_apart_from_the_host(cli, standin, swatch_onnx, tmp_path, monkeypatch):
    # The stand-in device does not reach into a fresh process.
    monkeypatch.setattr("yolo_deploy.measure.bench.footprint", lambda *_: Footprint(1.0, None))
    cli("export", swatch_onnx, "-o", engine := tmp_path / "m.engine")
    flags = "--runtime", "openvino", "--batch", "1,9", "--seconds", 0
    results = cli("bench", swatch_onnx, engine, *flags, "--json").json["results"]
    # Its clock counts 1 ms a run, and 9 images take two.
    assert [(r["runtime"], r["device_ms"]) for r in results] == [
        *[("openvino", None)] * 2,
        *[("tensorrt", 1), ("tensorrt", 2)],
    ]
    assert results[2]["host_ms"] == max(results[2]["p50_ms"] - 1, 0)
    assert "device 1.00 ms" in cli("bench", engine, "--seconds", 0).out
    cli("bench", engine, "--runtime", "openvino", fails="openvino runs an .onnx file")
