import pytest
import torch
from torch import nn

import yolo_deploy
from tests.swatches import OPTIONS, Swatches, scene
from yolo_deploy.backends.onnx_runtime import layers_in
from yolo_deploy.measure import profile as profiling
from yolo_deploy.measure.profile import profile, stages_of

pytestmark = pytest.mark.slow


def with_a_heavy_layer():
    """`middle.1` does a thousand times the work of any other layer."""
    module = Swatches()
    module.middle = nn.Sequential(
        nn.Conv2d(3, 512, 1), nn.Conv2d(512, 512, 5, padding=2), nn.ReLU(), nn.Conv2d(512, 3, 1)
    )
    return module


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    path = tmp_path_factory.mktemp("heavy") / "heavy.onnx"
    torch.manual_seed(0)
    yolo_deploy.export.to_onnx(module := with_a_heavy_layer(), path, **OPTIONS, max_batch=2)
    return module, path


def test_each_runtime_names_the_heavy_layer(open_runner, backend, heavy, monkeypatch, caplog):
    monkeypatch.setattr(profiling, "SECONDS", 0)
    module, path = heavy
    with open_runner(module, OPTIONS, lambda: path) as runner:
        before = runner.predict(scene(0), conf=0).xyxy
        found = profile(runner, [scene(0)], [], batch=2)
        assert (runner.predict(scene(0), conf=0).xyxy == before).all()

    assert {"reading", "resize", "making Detections"} <= set(found.stages_ms)
    if "reports none" in caplog.text:  # ONNX Runtime on CUDA, without CUPTI
        assert (found.layers_ms, runner.runtime, runner.device) == ({}, "onnxruntime", "cuda")
        return
    assert len(found.layers_ms) == 10
    assert list(found.layers_ms.values()) == sorted(found.layers_ms.values(), reverse=True)
    if runner.device == "cpu" or "standin" in backend:  # a real engine fuses and renames more
        assert any(name.startswith("middle.1/Conv") for name in found.layers_ms)
        assert {"network", "decode", "NMS"} <= set(found.stages_ms)


def test_the_stages_add_up_to_the_call(monkeypatch, swatch_onnx):
    layers = {"normalise/Div": 1, "network/a/Conv": 6, "Reorder": 1, "network/b/Conv": 4}
    layers |= {"postprocess/decode/Mul": 2, "postprocess/nms/TopK": 2}
    with yolo_deploy.load(swatch_onnx) as runner:
        monkeypatch.setattr(runner, "layer_seconds", lambda *_: [layers])
        # With a shorter call, each layer first loses the profiler's overhead, and then a share.
        for infer, inside in {
            20: [1, 11, 2, 2, 4],
            13: [0.5, 9.5, 1.5, 1.5],
            5: [4, 0.5, 0.5],
        }.items():
            monkeypatch.setattr(profiling, "interleave", lambda *_, t=infer: [[3], [5], [t], [7]])
            found = profile(runner, [scene(0)], [], 1)
            assert [ms / 1000 for ms in found.stages_ms.values()] == [3, 5, *inside, 7]
            assert list(found.layers_ms)[:2] == ["a/Conv", "b/Conv"]


@pytest.mark.parametrize(
    "layers",
    [
        {
            "Multiply_5853": "normalise",
            "Multiply_5853_abcd_acdb_network/body.0/Conv": "network",
            "ReorderOutput": "network",
            "network:decode/Conv+Relu_nchwc": "network",
            "VariadicSplit_1": "decode",
            "postprocess/decode/Abs": "decode",
            "postprocess/nms/step/Gather": "NMS",
            "Convert_9": "NMS",
        },
        {
            "__myl_CastTranMul_myl0_0": "normalise",
            "network/0/Conv + network/1/LeakyRelu": "network",
            "__myl_AbsLtSele_myl2_1": "decode and NMS",
        },
        {"resize/Cast": "resize", "network/Conv": "network", "postprocess/Abs": "decode and NMS"},
    ],
)
def test_a_layer_without_a_stage_in_its_name_goes_by_its_neighbours(layers):
    assert stages_of(list(layers)) == list(layers.values())


def test_onnx_runtimes_events_count_once():
    def event(kind, name, microseconds, **details):
        return {"cat": kind, "name": name, "dur": microseconds, "args": details}

    run = [
        event("Node", "a_kernel_time", 5, op_name="Conv"),
        event("Kernel", "sm90_gemm", 300, op_name="Conv", parent_name="a_kernel_time"),
        *[event("Node", "step_kernel_time", 10, op_name="Add")] * 2,
        event("Node", "loop_kernel_time", 25, op_name="Loop"),
        event("Session", "model_run", 40),
    ]
    assert layers_in(run * 2, on_gpu=False) == [{"a": 5e-6, "step": 2e-5}] * 2
    assert layers_in(run, on_gpu=True) == [{"a": 3e-4}]
