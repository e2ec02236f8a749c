"""Staging frames for the resize kernel, and doing without it, on the stand-in device."""

import sys

import pytest
from PIL import Image

import yolo_deploy
from tests.frames import in_pillow, noise
from tests.graphs import edited
from tests.standin import cuda
from tests.standin.driver import Tensor
from tests.standin.kernel import resize_on_cpu
from tests.swatches import assert_scene, scene
from yolo_deploy.backends import cuda_backend


def large(seed, factor=3):
    return scene(seed).repeat(factor, 0).repeat(factor, 1)


@pytest.fixture
def on_host(swatch_onnx):
    with yolo_deploy.load(swatch_onnx, device="cpu") as runner:
        yield lambda image: runner.predict(image).to_dict()


def test_frames_are_staged_in_chunks_and_the_buffer_grows(
    on_host, swatch_onnx, standin, standin_onnxruntime, monkeypatch
):
    monkeypatch.setattr(cuda_backend, "STAGING_BYTES", 2**16)
    monkeypatch.setattr(cuda_backend, "CHUNK_BYTES", 10_000)
    images = [large(seed, factor) for seed, factor in enumerate([3, 3, 3, 2, 9, 3, 1, 9])]
    with yolo_deploy.load(swatch_onnx, device="cuda", concurrency=1) as runner:
        for allocations in (2, 0):
            standin.calls.clear()
            results = [found.to_dict() for found in runner.predict_batch(images)]
            assert results == list(map(on_host, images))
            assert standin.calls.count("resize") == 7
            assert standin.calls.count("allocate") == allocations
            assert standin.calls.count("upload") > sum(x.size for x in images) / 10_000


@pytest.mark.parametrize("allocations", [0, 1])
def test_a_frame_that_there_is_no_memory_for_is_resized_on_the_host(
    on_host, swatch_onnx, standin, standin_onnxruntime, monkeypatch, allocations
):
    monkeypatch.setattr(cuda_backend, "STAGING_BYTES", 2**16)
    images = [large(1), large(2, 9), large(3)]
    with yolo_deploy.load(swatch_onnx, device="cuda", concurrency=1) as runner:
        before, standin.allocations_left = set(standin.live), allocations
        results = [found.to_dict() for found in runner.predict_batch(images)]
        assert results == list(map(on_host, images))
        assert set(standin.live) == before


def test_the_parity_check_sends_photos_through_the_kernel(
    cli, swatch_onnx, standin, standin_onnxruntime, tmp_path, monkeypatch
):
    def wrong_on_the_photo(frame, taps, pixels, origin, row_step, *arguments):
        resize_on_cpu()(frame, taps, pixels, origin, row_step, *arguments)
        frame[:3000] //= 2 if row_step == 3 * 96 else 1

    Image.fromarray(large(2)).save(photo := tmp_path / "photo.png")
    fast = edited(swatch_onnx, tmp_path / "fast.onnx", fast_resize=True)
    command = "verify", fast, "--against", swatch_onnx, "--device", "cuda", "--images", photo
    assert "Its own resize" not in cli(*command).out
    monkeypatch.setattr(cuda, "resize_on_cpu", lambda: wrong_on_the_photo)
    cli(*command, fails="the network differs")


@pytest.mark.parametrize("reason", ["numba_cuda", "no kernel image", "values differ"])
def test_a_kernel_that_fails_leaves_the_resize_to_the_host(
    on_host, swatch_onnx, standin, standin_onnxruntime, monkeypatch, reason, tmp_path
):
    def off_by_one(frame, *arguments):
        resize_on_cpu()(frame, *arguments)
        frame[100] ^= 1

    if reason == "numba_cuda":
        monkeypatch.setitem(sys.modules, "numba_cuda", None)
    elif reason == "values differ":
        monkeypatch.setattr(cuda, "resize_on_cpu", lambda: off_by_one)
    else:
        standin.no_kernels = True
    fast = edited(swatch_onnx, tmp_path / "fast.onnx", fast_resize=True)
    with pytest.warns(UserWarning, match=f"resized on the host.*{reason}"):
        runner = yolo_deploy.load(fast, device="cuda")
    with runner:
        for frame in (noise(333 + seed, 101, seed) for seed in range(8)):
            assert (runner.prepare(frame).pixels == in_pillow(frame, (32, 32))).all()
        standin.calls.clear()
        assert runner.predict(large(2)).to_dict() == on_host(large(2))
        assert_scene(runner.predict(Tensor(standin, scene(2)[..., ::-1].copy()), color="bgr"), 2)
        assert "resize" not in standin.calls
