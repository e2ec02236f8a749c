import numpy as np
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


def test_the_figures_follow_from_the_times(cli, swatch_checkpoint, swatch_onnx, monkeypatch):
    def measure(cases, seconds, on_round):
        for case, slowest in zip(cases, (0.4, 0.1), strict=True):
            case.latencies = np.linspace(0, slowest, 101).tolist()
            case.elapsed, case.stage_seconds = 10.1, [1, 6, 1]

    monkeypatch.setattr("yolo_deploy.measure.bench.measure", measure)
    monkeypatch.setattr("yolo_deploy.measure.bench.footprint", lambda *_: Footprint(1.0, None))
    flags = "--batch", 3, "--device", "cpu", "--json"
    _, result = cli("bench", *swatch_checkpoint, swatch_onnx, *flags).json["results"]
    keys = "p50_ms", "p90_ms", "p99_ms", "speedup", "images_per_second"
    assert [result[key] for key in keys] == pytest.approx([50, 90, 99, 4, 30])
    assert result["stage_shares"] == {"prepare": 0.125, "infer": 0.75, "finish": 0.125}


def test_bench_prints_tables(cli, swatch_onnx, photos):
    flags = "--runtime", "onnxruntime,openvino", "--images", photos["cat"], "--seconds", 0
    printed = cli("bench", swatch_onnx, *flags).out
    assert all(word in printed for word in ("openvino cpu fp32", "451x300", "p99 ms", "Hardware"))
    cli("bench", swatch_onnx, "--batch", 0, fails="--batch")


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
    assert "device ms" in cli("bench", engine, "--seconds", 0).out
    cli("bench", engine, "--runtime", "openvino", fails="openvino runs an .onnx file")
