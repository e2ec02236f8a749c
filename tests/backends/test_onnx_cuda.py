"""ONNX Runtime's CUDA path and the choice of a GPU, on the stand-in device."""

import pytest
from msgspec import structs

import yolo_deploy
from tests.swatches import assert_scene, scene
from yolo_deploy import RuntimeFailure
from yolo_deploy.backends import onnx_cuda
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.runner.load import open_model
from yolo_deploy.spec.artifacts import read_metadata


@pytest.fixture
def provider(swatch_onnx, standin_onnxruntime):
    return standin_onnxruntime


def test_batches_run_at_two_sizes_and_allocate_nothing(provider, standin, swatch_onnx):
    with yolo_deploy.load(swatch_onnx, device="cuda:1") as runner:
        assert standin.device == 0
        provider.runs.clear()
        standin.calls.clear()
        for count in (1, 2, 3, 8):
            for seed, found in enumerate(runner.predict_batch(map(scene, range(count)))):
                assert_scene(found, seed)
    assert provider.runs == [1, 1, 1, 8, 8]
    assert "allocate" not in standin.calls
    assert all(options["enable_cuda_graph"] for options in provider.options)


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", 0), ("fp16", 1)])
def test_only_fp16_may_use_tensor_cores(provider, swatch_onnx, precision, tf32):
    metadata = structs.replace(read_metadata(swatch_onnx), precision=precision)
    open_model(swatch_onnx, metadata, RunOptions()).close()
    assert {options["use_tf32"] for options in provider.options} == {tf32}


def test_it_runs_without_a_graph_and_says_why(provider, swatch_onnx):
    provider.capturable = False
    with pytest.warns(UserWarning, match="without a CUDA graph.*cannot use the graph capture"):
        runner = yolo_deploy.load(swatch_onnx)
    with runner:
        assert_scene(runner.predict(scene(2)), 2)


def test_the_default_is_the_gpu_but_for_int8(provider, swatch_onnx):
    metadata = read_metadata(swatch_onnx)
    for precision, device in [("fp32", "cuda"), ("int8", "cpu")]:
        with open_model(
            swatch_onnx, structs.replace(metadata, precision=precision), RunOptions()
        ) as runner:
            assert runner.device == device


def test_a_hidden_gpu_is_no_gpu(provider, standin, swatch_onnx):
    standin.library.status = 100
    assert yolo_deploy.load(swatch_onnx).device == "cpu"


@pytest.mark.parametrize("cause", ["out of memory", "spawn", "CUDA error 803", "overwritten"])
def test_a_gpu_that_fails_never_becomes_the_cpu(provider, standin, swatch_onnx, monkeypatch, cause):
    if cause == "out of memory":
        standin.allocations_left = 1
    elif cause == "overwritten":
        monkeypatch.setattr("onnxruntime.get_available_providers", list)
        monkeypatch.setattr(onnx_cuda, "versions", lambda: {"onnxruntime-gpu": "1.27.0"})
    else:
        standin.library.status = 3 if cause == "spawn" else 803
    with pytest.raises(RuntimeFailure, match=f"(?s){cause}.*device='cpu'"):
        yolo_deploy.load(swatch_onnx)
    assert_scene(yolo_deploy.load(swatch_onnx, device="cpu").predict(scene(2)), 2)


def test_nor_does_it_for_a_checkpoint(standin, swatch_checkpoint, cli, monkeypatch, photos):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.init", fail)
    path, *flags = swatch_checkpoint
    assert "too old" in cli("predict", path, photos["cat"], *flags, fails="--device cpu").err
