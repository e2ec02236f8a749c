import shutil

import pytest
from PIL import Image

from tests.helpers import annotation
from yolo_deploy.runtimes.health import gpu_names


def test_eval_compares_models_and_gates(cli, swatch_checkpoint, export_swatches, scenes, tmp_path):
    strict = export_swatches(fixed_thresholds=(0.7, 0.5))  # it misses the dimmest cells
    command = "eval", *swatch_checkpoint, export_swatches(), strict, "--data", scenes
    report = cli(*command, "--json", "--plot", tmp_path / "pr.png", "--min-map", 0.5).json
    assert (report["map_11point"], report["map_area"], report["images"]) == (
        1,
        pytest.approx(1),
        48,
    )
    _, same, worse = (result["difference_11point"] for result in report["results"])
    assert worse < same == 0
    assert Image.open(tmp_path / "pr.png").width > 300
    assert f"({worse:+.4f})" in cli(*command, "--min-map", 0.99, fails="below --min-map").out


@pytest.mark.parametrize(
    ("file", "content"),
    [("Annotations/007.xml", annotation([("mauve", 1, 1, 2, 2)])), ("JPEGImages/007.png", "junk")],
)
def test_eval_names_a_bad_file(cli, swatch_onnx, scenes, tmp_path, file, content):
    (shutil.copytree(scenes, tmp_path / "voc") / file).write_text(content)
    cli("eval", swatch_onnx, "--data", tmp_path / "voc", fails=file)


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
    for eager, result in zip(results[:4] * 2, results, strict=True):
        assert 0 < result["p50_ms"] <= result["p90_ms"] <= result["p99_ms"]
        assert result["samples"] >= 10
        assert result["speedup"] == pytest.approx(eager["p50_ms"] / result["p50_ms"])
        assert sum(result["stage_shares"].values()) == pytest.approx(1)
    assert results[-1]["peak_memory_mb"] < results[0]["peak_memory_mb"]  # it has no PyTorch
    assert "onnxruntime" in report["versions"]
    assert Image.open(tmp_path / "b.png").width > 300


def test_bench_prints_tables(cli, swatch_onnx, photos):
    flags = "--runtime", "onnxruntime,openvino", "--images", photos["cat"], "--seconds", 0
    printed = cli("bench", swatch_onnx, *flags).out
    assert all(word in printed for word in ("openvino cpu fp32", "451x300", "p99 ms", "Hardware"))
    cli("bench", swatch_onnx, "--batch", 0, fails="--batch")


def test_inspect(cli, swatch_onnx, swatch_checkpoint):
    assert "detection_boxes: float32 [N, 16, 4]" in cli("inspect", swatch_onnx).out
    assert cli("inspect", swatch_onnx, "--layers").out.startswith("body.0/Conv\n")
    toml = 'base = "aladdinpersson"\nimgsz = 32\nnames = ["red", "green", "blue"]\n'
    assert (
        cli("inspect", swatch_onnx, "--toml").out
        == cli("inspect", *swatch_checkpoint, "--toml").out
        == toml
    )


def test_doctor(cli):
    report = {(r["runtime"], r["device"]): r for r in cli("doctor", "--json").json["runtimes"]}
    assert all(report[runtime, "cpu"]["works"] for runtime in ("torch", "onnxruntime", "openvino"))
    if not gpu_names():
        assert not any(row["works"] for (_, device), row in report.items() if device == "cuda")
        assert 'pip install ".[gpu]"' in cli("doctor").out
