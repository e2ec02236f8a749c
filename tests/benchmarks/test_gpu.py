"""The GPU benchmark's logic, on the stand-in device. Its times mean nothing."""

import subprocess
import sys

import pytest

import yolo_deploy
from benchmarks import gpu, gpu_check
from benchmarks.bare_engine import bare_runner
from tests import swatches
from tests.helpers import ROOT
from tests.swatches import assert_scene, scene
from yolo_deploy.backends.tensor_rt import library
from yolo_deploy.networks.checkpoint import from_module
from yolo_deploy.spec.spec import Size


def test_the_bare_engine_with_numpy_finds_the_same_boxes(standin, swatch_onnx, tmp_path):
    (graph := tmp_path / "m.onnx").write_bytes(swatch_onnx.read_bytes())
    with bare_runner(graph, "tensorrt", 1) as runner:
        for seed, found in enumerate(runner.predict_batch([scene(seed) for seed in range(3)])):
            assert_scene(found, seed)


def fail_on_a_gpu(tensor):
    def make(*arguments, device=None, **keywords):
        if device == "cuda":
            raise RuntimeError("no tensor today")
        return tensor(*arguments, device=device, **keywords)

    return make


def test_a_runner_that_fails_is_reported_and_the_rest_are_timed(standin, monkeypatch):
    def refuse(logger):
        raise yolo_deploy.RuntimeFailure("no builder today")

    monkeypatch.setattr(library("tensorrt-rtx").api, "Builder", refuse)
    checkpoint = from_module(swatches.Swatches(), swatches.OPTIONS)
    loads = [gpu.Load(layout="on the GPU"), gpu.Load(2, size=Size(32, 32), layout="BGR")]
    monkeypatch.setattr(gpu.torch, "tensor", fail_on_a_gpu(gpu.torch.tensor))
    lines = list(gpu.report(checkpoint, loads, 0))
    rows = [line.split(" | ") for line in lines if line.startswith("| 2 of 32x32")]
    assert [row[1] for row in rows] == ["tensorrt fp16", "tensorrt fp16, bare + NumPy"]
    assert [row[4] for row in rows] == ["1.00", "1.00"]  # the stand-in's clock
    assert any(line.startswith("Decode and NMS, tensorrt, 2 of") for line in lines)
    assert "FAILED tensorrt-rtx fp16: no builder today" in lines
    assert "FAILED tensorrt fp16, 1 of 32x32 on the GPU, callers 1: no tensor today" in lines


def test_outcomes_are_counted_for_each_backend(tmp_path):
    backend = '<properties><property name="backend" value="tensorrt"/></properties>'
    (results := tmp_path / "results.xml").write_text(
        f"""<testsuite>
        <testcase name="a[tensorrt]">{backend}</testcase>
        <testcase name="b[tensorrt-3]">{backend}<failure message="wrong box"/></testcase>
        <testcase name="c"><skipped/></testcase>
        </testsuite>"""
    )
    assert list(gpu_check.outcomes(results)) == [
        "Tests, tensorrt: 1 passed, 1 failed",
        "Tests, other: 1 skipped",
        "FAILED b, tensorrt: wrong box",
    ]


def test_the_check_runs_every_gpu_test(request):
    files = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    assert files <= {ROOT / file for file in gpu_check.TEST_FILES}


def test_the_checks_tests_need_no_package_that_is_only_for_development():
    absent = "openvino cv2 tensorrt_rtx tensorrt_lean hypothesis playwright fastapi supervision"
    script = f"""if True:
        import sys, pytest
        sys.modules.update(dict.fromkeys({absent.split()}))
        sys.exit(pytest.main())
    """
    flags = ["--collect-only", "--quiet", "-m", "gpu", "--disable-plugin-autoload"]
    command = [sys.executable, "-c", script, *flags, *gpu_check.TEST_FILES]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert listed.returncode == 0, listed.stdout + listed.stderr
    assert all(f"{file}::" in listed.stdout for file in gpu_check.TEST_FILES)


def test_no_gpu_is_no_pass(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check.driver, "gpu_present", lambda: False)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    assert "Nothing was run" in capsys.readouterr().out


def test_a_step_that_fails_loses_no_other_part_of_the_report(standin, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "examine", lambda: 1 / 0)
    monkeypatch.setattr(gpu_check, "tests", lambda: ["Tests, torch: 3 passed"])
    monkeypatch.setattr(gpu_check, "figures", lambda: ["| a row |"])
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    printed = capsys.readouterr().out
    for part in ("GPU: Stand-in", "machine stopped with ZeroDivision", "3 passed", "| a row |"):
        assert part in printed
