import itertools
import threading

import numpy as np
import pytest
from PIL import Image

import yolo_deploy
from tests.runner.blocking_backend import MODEL, PATIENCE, HeldBackend, source_threads
from tests.swatches import assert_scene, scene
from yolo_deploy import InputError, RuntimeFailure


@pytest.fixture(scope="module")
def runner():
    with yolo_deploy.load(MODEL) as runner:
        yield runner


def test_an_endless_source_is_read_only_a_little_ahead_and_then_let_go(runner):
    drawn, before = itertools.count(), source_threads()
    stream = runner.stream(scene(seed) for seed in drawn)
    for seed in range(30):
        assert_scene(next(stream), seed)
    stream.close()
    assert next(drawn) <= 30 + 2 * runner.metadata.max_batch
    assert not source_threads() - before


def test_a_stream_that_is_not_read_holds_up_no_other_call():
    with HeldBackend().runner() as runner:
        streams = [runner.stream(itertools.repeat(scene(0))) for _ in range(12)]
        for stream in streams:
            assert_scene(next(stream), 0)
        futures = [runner.submit(scene(seed)) for seed in range(40)]
        assert_scene(futures[-1].result(PATIENCE), 39)
        assert_scene(runner.predict(scene(1)), 1)
        assert len(list(runner.stream([scene(2)] * 40))) == 40


def test_closing_a_stream_cancels_the_images_that_it_read_ahead():
    backend, wanted, exhausted = HeldBackend(), threading.Event(), threading.Event()

    def source():
        yield scene(0)
        assert wanted.wait(PATIENCE)
        yield from map(scene, range(10))
        exhausted.set()

    with backend.runner() as runner:
        stream = runner.stream(source())
        assert_scene(next(stream), 0)
        backend.sizes()
        backend.occupy(runner, scene(0))
        wanted.set()
        assert exhausted.wait(PATIENCE)
        stream.close()
        backend.go.set()
    assert backend.sizes() == []


def test_a_live_source_gets_each_result_before_its_next_frame(runner):
    answered = threading.Semaphore(0)

    def camera():
        for seed in range(5):
            yield scene(seed)
            assert answered.acquire(timeout=PATIENCE)

    for seed, found in zip(range(5), runner.stream(camera()), strict=True):
        assert_scene(found, seed)
        answered.release()


def test_a_live_frame_is_taken_only_when_its_result_is_wanted(runner):
    class Live(np.ndarray):
        live = True

    now = 0
    stream = runner.stream(scene(now).view(Live) for _ in itertools.count())
    for now in range(0, 50, 10):
        assert_scene(next(stream), now)
        runner.predict(scene(0))  # a slow consumer, while the scene moves on


@pytest.mark.parametrize("method", ["stream", "predict_batch"])
@pytest.mark.parametrize("as_picture", [False, True])
def test_a_source_may_reuse_its_buffer(runner, method, as_picture):
    def camera():
        array, picture = np.empty_like(scene(0)), Image.new("RGB", (32, 32))
        for seed in range(30):
            array[...] = scene(seed)
            picture.paste(Image.fromarray(array))
            yield picture if as_picture else array

    for seed, found in zip(range(30), getattr(runner, method)(camera()), strict=True):
        assert_scene(found, seed)


def test_a_bad_image_raises_in_its_turn(runner):
    stream = runner.stream([scene(0), scene(1), b"junk", scene(3)])
    assert_scene(next(stream), 0)
    assert_scene(next(stream), 1)
    with pytest.raises(InputError, match="not an image"):
        next(stream)


def test_a_bad_image_can_yield_its_error(runner):
    _, error, last = runner.stream([scene(0), None, scene(2)], errors="yield")
    assert "NoneType" in str(error)
    assert_scene(last, 2)


def test_a_bad_image_can_be_skipped(runner):
    first, last = runner.stream([None, scene(0), b"junk", scene(2), "missing.jpg"], errors="skip")
    assert_scene(first, 0)
    assert_scene(last, 2)


def test_an_unknown_way_with_errors_is_refused(runner):
    with pytest.raises(InputError, match=r"errors must be .* not 'ignore'"):
        runner.stream([], errors="ignore")


@pytest.mark.parametrize("errors", ["skip", "yield"])
def test_a_failure_of_the_runtime_is_never_taken_for_a_bad_image(errors):
    backend = HeldBackend()
    runner = backend.runner()
    backend.failure = RuntimeFailure("out of memory")
    with pytest.raises(RuntimeFailure, match="out of memory"):
        list(runner.stream([scene(0)], errors=errors))

    backend.failure = None
    stream = runner.stream(itertools.repeat(scene(0)), errors=errors)
    assert_scene(next(stream), 0)
    runner.close()
    with pytest.raises(RuntimeFailure, match="closed"):
        next(stream)


def test_the_sources_own_failure_arrives_after_its_images(runner):
    def camera():
        yield scene(0)
        raise ConnectionError("unplugged")

    stream = runner.stream(camera())
    assert_scene(next(stream), 0)
    with pytest.raises(ConnectionError, match="unplugged"):
        next(stream)


@pytest.mark.parametrize("lone", [scene(0), "photo.jpg", b"bytes"])
def test_one_image_is_not_taken_for_many(runner, lone):
    with pytest.raises(InputError, match="several images"):
        runner.stream(lone)
