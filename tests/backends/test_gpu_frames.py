"""Tensors as images: on the CPU, on the stand-in device, and on a real GPU."""

import asyncio
import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import yolo_deploy
from tests import swatches
from tests.frames import LAYOUTS, in_pillow, noise
from tests.standin.driver import Tensor
from tests.swatches import assert_scene, scene
from yolo_deploy import InputError, RuntimeFailure
from yolo_deploy.backends.gpu_frames import read_rgb
from yolo_deploy.export import to_engine


@pytest.fixture
def runner(standin, swatch_onnx, tmp_path):
    to_engine(swatch_onnx, tmp_path / "m.engine")
    with yolo_deploy.load(tmp_path / "m.engine") as runner:
        standin.calls.clear()
        yield runner


def test_a_frame_on_the_gpu_never_visits_the_host(standin, runner):
    for seed, (store, view, color) in enumerate(LAYOUTS.values()):
        assert_scene(runner.predict(Tensor(standin, store(scene(seed)), view), color=color), seed)
        frame = noise(45 + 9 * seed, 101 - 7 * seed)
        found = runner.predict(Tensor(standin, store(frame), view), color=color)
        expected = runner.predict(in_pillow(frame, (32, 32)))
        assert found.confidence.tolist() == expected.confidence.tolist() != []
    grey = scene(0).max(axis=2)
    np.testing.assert_array_equal(
        runner.predict(Tensor(standin, grey)).confidence, runner.predict(grey).confidence
    )
    assert "download a frame" not in standin.calls


def test_a_batch_may_mix_frames_from_anywhere(standin, runner):
    frames = [
        Tensor(standin, scene(0)),
        scene(1),
        torch.tensor(scene(2)),
        Tensor(standin, scene(3)),
    ]
    for seed, found in enumerate(runner.predict_batch(frames)):
        assert_scene(found, seed)
    assert standin.calls.count("resize") == 2


def test_a_frame_on_any_gpu_gives_the_result_of_its_array(standin, runner, swatch_onnx):
    large = scene(2).repeat(3, 0).repeat(2, 1)
    with yolo_deploy.load(swatch_onnx, device="cpu") as on_cpu:
        for each, array, view, gpu in [
            (runner, large, lambda x: x, 0),
            (runner, scene(2), lambda x: x[::-1, ::-1], 0),
            (runner, scene(2), lambda x: x, 1),
            (on_cpu, scene(2), lambda x: x, 0),
        ]:
            found = each.predict(Tensor(standin, array, view, gpu), color="bgr")
            assert len(found) == 3
            assert found.to_dict() == each.predict(view(array), color="bgr").to_dict()


def test_calls_on_other_threads_wait_for_the_callers_stream(standin, runner):
    async def call():
        return await runner.predict_async(Tensor(standin, scene(1)))

    assert_scene(asyncio.run(call()), 1)
    assert "download a frame" not in standin.calls
    assert_scene(runner.submit(Tensor(standin, scene(2))).result(), 2)
    (found,) = runner.stream(Tensor(standin, scene(4)) for _ in range(1))
    assert_scene(found, 4)


def test_a_tensor_that_is_no_image_is_refused(standin, runner):
    for array in (scene(0) / 255, scene(0).transpose(2, 0, 1).copy(), np.zeros(5, np.uint8)):
        for tensor in (Tensor(standin, array), torch.tensor(array)):
            with pytest.raises(InputError, match="uint8"):
                runner.predict(tensor)
    with pytest.raises(InputError, match="several"):
        runner.predict_batch(torch.tensor(scene(0)))


def on_gpu(capsule):
    """A producer that says that the memory in this DLPack capsule is on the first GPU."""
    return SimpleNamespace(__dlpack_device__=lambda: (2, 0), __dlpack__=lambda **_: capsule)


def test_a_capsule_of_pytorch_is_read_as_pytorch_describes_it(standin):
    tensor = torch.zeros(3, 9, 7, dtype=torch.uint8).permute(1, 2, 0)[2:]
    frame = read_rgb(on_gpu(tensor.__dlpack__()), "rgb", gpu=0)
    assert frame.address == tensor.data_ptr()
    assert (frame.shape, frame.strides) == (tensor.shape, tensor.stride())


def test_a_producer_may_give_a_byte_offset_and_no_strides(standin):
    array = noise(5, 4)
    capsule = array.__dlpack__()
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    words = (ctypes.c_uint64 * 6).from_address(address)
    data, strides, byte_offset = 0, 4, 5  # their places in dlpack.h's DLTensor
    words[data], words[strides], words[byte_offset] = array.ctypes.data - 64, 0, 64
    frame = read_rgb(on_gpu(capsule), "rgb", gpu=0)
    assert (frame.address, frame.strides) == (array.ctypes.data, array.strides)


@pytest.mark.parametrize("package", [None, SimpleNamespace(__spec__=None, __version__="1.1.0")])
def test_only_a_tensor_on_a_gpu_needs_cuda_core(standin, swatch_onnx, monkeypatch, package):
    monkeypatch.setitem(sys.modules, "cuda.core", package)
    with yolo_deploy.load(swatch_onnx, device="cpu") as runner:
        assert_scene(runner.predict(torch.tensor(scene(2))), 2)
        for call in (runner.predict, lambda image: runner.submit(image).result()):
            with pytest.raises(RuntimeFailure, match=r"cuda.core.*pip install"):
                call(Tensor(standin, scene(2)))


def test_pytorch_tensors_give_the_result_of_their_arrays(
    backend, open_runner, swatch_checkpoint, export_swatches
):
    options = swatches.OPTIONS | {"model": f"{swatches.__file__}:Swatches"}
    real_gpu = torch.cuda.is_available() and not backend.startswith("standin")
    scenes = torch.tensor(np.stack([scene(seed) for seed in range(3)]))
    with open_runner(swatch_checkpoint[0], options, export_swatches) as runner:
        for batch in (scenes, scenes.cuda()) if real_gpu else (scenes,):
            for seed, found in enumerate(runner.predict_batch(batch)):
                assert_scene(found, seed)
            assert_scene(runner.predict(batch[2].flip(2), color="bgr"), 2)
            assert_scene(runner.predict(batch[1].permute(2, 0, 1).contiguous().permute(1, 2, 0)), 1)
        if real_gpu:
            frame = noise(1920, 1080)
            expected = runner.predict(in_pillow(frame, (32, 32))).confidence
            packed = torch.tensor(frame, device="cuda")
            planar = packed.permute(2, 0, 1).contiguous().permute(1, 2, 0)
            for tensor, color in [(packed, "rgb"), (packed.flip(2), "bgr"), (planar, "rgb")]:
                found = runner.predict(tensor, color=color)
                np.testing.assert_array_equal(found.confidence, expected)
            with torch.cuda.stream(torch.cuda.Stream()):
                frame, late = torch.zeros_like(batch[0]), batch[2].clone()
                torch.cuda._sleep(100_000_000)  # the frame is written long after the call begins
                assert_scene(runner.predict(frame.copy_(late)), 2)
