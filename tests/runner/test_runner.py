"""One suite for every backend. What no backend can change is tested on ONNX Runtime alone."""

import functools
import io
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import yolo_deploy
from tests import planted, swatches
from tests.frames import LAYOUTS, in_pillow, noise
from tests.runner.blocking_backend import MODEL
from tests.swatches import assert_scene, scene
from yolo_deploy import InputError, RuntimeFailure
from yolo_deploy.spec.reference import overlap

pytestmark = pytest.mark.slow

OPTIONS = swatches.OPTIONS | {"model": f"{swatches.__file__}:Swatches"}


@pytest.fixture
def runner(open_runner, swatch_checkpoint, export_swatches):
    with open_runner(swatch_checkpoint[0], OPTIONS, export_swatches) as runner:
        yield runner


@pytest.fixture
def cpu_runner():
    with yolo_deploy.load(MODEL, runtime="onnxruntime", device="cpu") as runner:
        yield runner


def test_finds_each_kind_of_image(cpu_runner, tmp_path):
    picture, file = Image.fromarray(scene(2)), io.BytesIO()
    picture.save(file, "PNG")
    picture.save(path := tmp_path / "a scène.png")
    for image in (scene(2), picture, file.getvalue(), path, str(path)):
        assert_scene(cpu_runner.predict(image), 2)
    assert_scene(cpu_runner.predict(scene(2)[..., ::-1].copy(), color="bgr"), 2)
    assert_scene(cpu_runner.predict(path, color="bgr"), 2)


def test_boxes_are_in_pixels_of_the_original(runner):
    small, large = scene(0), scene(0).repeat(5, 0).repeat(3, 1)
    found = runner.predict(large)
    np.testing.assert_allclose(found.xyxy, runner.predict(small).xyxy * [3, 5, 3, 5], atol=0.2)
    assert found.image_size == (96, 160)


def test_a_batch_equals_its_images_alone(runner):
    for count in (0, 1, 2, 3, 8, 19):
        images = [scene(seed) if seed != 1 else np.zeros_like(scene(0)) for seed in range(count)]
        results = runner.predict_batch(images)
        assert len(results) == count
        for seed, found in enumerate(results):
            if seed == 1:
                assert found.xyxy.shape == (0, 4)
            else:
                assert_scene(found, seed)


def test_thresholds_change_from_call_to_call(runner):
    assert [len(runner.predict(scene(2), conf=conf)) for conf in (0.9, 0.1, 0.7, 1)] == [1, 3, 2, 0]


def test_strided_input_is_read_as_a_copy_would_be(runner):
    padded, frozen = np.pad(scene(2), [(3, 3), (5, 5), (0, 1)]), scene(2)
    frozen.flags.writeable = False
    reversed_view = scene(2)[..., ::-1].copy()[..., ::-1]
    for image in (padded[3:-3, 5:-5], np.asfortranarray(scene(2)), reversed_view, frozen):
        assert_scene(runner.predict(image), 2)
        assert_scene(runner.predict_batch(deque([image, image]))[1], 2)


def test_1080p_frames_in_any_layout_give_the_result_of_pillows_resize(runner):
    frame = noise(1920, 1080) // 8 + scene(2).repeat(34, 0).repeat(60, 1)[:1080] // 4 * 3
    small = in_pillow(frame, (32, 32))
    expected = runner.infer([small], runner.thresholds()).network_output
    for store, view, color in LAYOUTS.values():
        pixels = runner.prepare(view(store(frame)), color).pixels
        assert pixels.shape == (small if runner.device == "cpu" else frame).shape
        output = runner.infer([pixels], runner.thresholds()).network_output
        np.testing.assert_array_equal(output, expected)
    first, second = runner.predict_batch([frame[..., ::-1].copy(), small[..., ::-1]], color="bgr")
    np.testing.assert_allclose(first.confidence, second.confidence, atol=1e-6)
    np.testing.assert_allclose(first.xyxy, second.xyxy * ([60, 33.75] * 2), rtol=1e-5)


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    """What `open_runner` takes, for the planted chain of boxes."""
    folder = tmp_path_factory.mktemp("chain")
    torch.save(planted.Chain().state_dict(), folder / "chain.pt")

    @functools.cache
    def exported():
        for module in ("onnxruntime", "onnxscript"):
            pytest.importorskip(module)
        yolo_deploy.export.to_onnx(planted.Chain(), folder / "chain.onnx", **planted.OPTIONS)
        return folder / "chain.onnx"

    return folder / "chain.pt", planted.OPTIONS | {"model": f"{planted.__file__}:Chain"}, exported


def test_nms_settles_a_long_chain_and_a_non_finite_output_fails_alone(open_runner, chain):
    plain, marked = np.zeros((28, 28, 3), np.uint8), np.full((28, 28, 3), planted.MARKER, np.uint8)
    with open_runner(*chain) as runner:
        for iou, step in [(0.6, 1), (0.4, 2), (0.1, 3)]:
            scores = runner.predict(plain, iou=iou).confidence
            np.testing.assert_allclose(scores, 0.9 - np.arange(0, 49, step) / 100, atol=4e-3)
        outputs = runner.infer([plain, marked, plain], (0.25, 0.4))
        assert outputs.counts.ravel().tolist() == [25, -1, 25]
        with pytest.raises(InputError, match="not finite"):
            runner.predict(marked)


def test_the_next_call_leaves_a_result_alone(runner):
    first = runner.predict(scene(2))
    raw = runner.infer([scene(2)], (0.25, 0.5))
    kept = [array.copy() for array in raw]
    runner.predict(scene(5))
    assert_scene(first, 2)
    np.testing.assert_equal(list(raw), kept)


def test_threads_get_their_own_results(runner):
    def work(seed):
        for size in (1, 2, 3) * 4:
            for found in runner.predict_batch([scene(seed)] * size):
                assert_scene(found, seed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_stream_keeps_order(cpu_runner):
    results = list(cpu_runner.stream(scene(seed) for seed in range(40)))
    assert len(results) == 40
    for seed, found in enumerate(results):
        assert_scene(found, seed)


def test_submitted_calls_keep_their_own_thresholds(runner):
    futures = [runner.submit(scene(2), conf) for conf in (0.9, 0.1, 0.7, 1) * 5]
    assert [len(future.result()) for future in futures] == [1, 3, 2, 0] * 5


def test_works_after_a_refused_call_and_not_after_close(cpu_runner):
    with pytest.raises(InputError, match="uint8"):
        cpu_runner.predict_batch([scene(0), scene(0) / 255])
    with pytest.raises(InputError, match="conf must be"):
        cpu_runner.predict(scene(0), conf=float("nan"))
    assert_scene(cpu_runner.predict(scene(4)), 4)
    cpu_runner.close()
    with pytest.raises(RuntimeFailure, match="closed"):
        cpu_runner.predict(scene(4))


def test_resize_in_the_graph_agrees_with_the_host(open_runner, swatch_checkpoint, export_swatches):
    size, frame = (160, 96), scene(2).repeat(3, 0).repeat(5, 1)
    on_host = np.asarray(Image.fromarray(frame).resize((32, 32), Image.Resampling.BILINEAR))
    brightness = on_host.reshape(4, 8, 4, 8, 3).mean(axis=(1, 3)).sum(-1) / 255
    options = OPTIONS | {"source_size": size}
    with open_runner(
        swatch_checkpoint[0], options, lambda: export_swatches(source_size=size)
    ) as runner:
        scores = runner.predict(frame).confidence
        np.testing.assert_allclose(scores, np.sort(brightness.ravel())[:-4:-1], atol=1e-2)
        with pytest.raises(InputError, match=r"32x32.*160x96"):
            runner.predict(scene(2))


def test_the_bundled_model_finds_real_things(open_runner, photos, bundled_onnx):
    # Model-labelled: the rough extent of each photo's subject.
    subjects = {
        "person": (20, 15, 365, 512),
        "cat": (0, 0, 410, 300),
        "motorbike": (115, 75, 690, 450),
    }
    with open_runner(yolo_deploy.BUNDLED, {}, lambda: bundled_onnx) as runner:
        for name, path in photos.items():
            found = runner.predict(path, conf=0.2)
            assert found.class_name[0] == name
            assert overlap(found.xyxy[0], np.array(subjects[name])) > 0.5


def test_a_stream_may_reuse_one_buffer_for_frames_of_any_size(runner):
    def camera(factor):
        buffer = np.empty((32 * factor, 32 * factor, 3), np.uint8)
        for seed in range(12):
            buffer[...] = scene(seed).repeat(factor, 0).repeat(factor, 1)[..., ::-1]
            yield buffer

    for factor in (1, 3):
        expected = [runner.predict(frame, color="bgr") for frame in camera(factor)]
        for found, alone in zip(runner.stream(camera(factor), color="bgr"), expected, strict=True):
            np.testing.assert_allclose(found.xyxy, alone.xyxy, atol=0.1)
