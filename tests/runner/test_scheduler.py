"""`submit` and `predict_async`."""

import asyncio
import gc
import io
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from PIL import Image

from tests.runner.blocking_backend import PATIENCE, HeldBackend
from tests.swatches import assert_scene, scene
from yolo_deploy import InputError, RuntimeFailure


@pytest.fixture
def backend():
    return HeldBackend()


@pytest.fixture
def runner(backend):
    with backend.runner() as runner:
        yield runner
        backend.go.set()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture
def until_ready(runner, monkeypatch):
    """Wait until this many images have been prepared, beside the one that occupies the slot."""
    prepared, prepare = [], runner.prepare

    def counted(*arguments):
        prepared.append(result := prepare(*arguments))
        return result

    def wait_for(count):
        until(lambda: len(prepared) > count)
        time.sleep(0.1)  # lets the last worker queue its image

    monkeypatch.setattr(runner, "prepare", counted)
    return wait_for


class Watched(os.PathLike):
    """A path that notes the threads that read it."""

    def __init__(self, folder, seed):
        self.path, self.readers = folder / f"{seed}.png", set()
        Image.fromarray(scene(seed)).save(self.path)

    def __fspath__(self):
        self.readers.add(threading.current_thread())
        return str(self.path)


def test_a_lone_call_runs_without_company(runner, backend):
    assert_scene(runner.submit(scene(2)).result(PATIENCE), 2)
    assert_scene(asyncio.run(runner.predict_async(scene(5)[..., ::-1], color="bgr")), 5)
    assert backend.sizes() == [1, 1]


def test_calls_that_wait_together_are_one_batch_with_their_own_options(
    runner, backend, until_ready
):
    backend.occupy(runner, scene(0))
    futures = [runner.submit(scene(2), conf) for conf in (0.9, 0.1, 0.7, 1)]
    futures.append(runner.submit(scene(2), classes=[]))
    until_ready(5)
    backend.go.set()
    assert [len(future.result(PATIENCE)) for future in futures] == [1, 3, 2, 0, 0]
    assert backend.sizes() == [5]


def test_a_batch_forms_while_predict_holds_the_slot(runner, backend, until_ready):
    backend.go.clear()
    with ThreadPoolExecutor(1) as caller:
        caller.submit(runner.predict, scene(0))
        assert backend.batches.get(timeout=PATIENCE) == 1
        futures = [runner.submit(scene(seed)) for seed in range(5)]
        until_ready(5)
        backend.go.set()
    assert not wait(futures, PATIENCE).not_done
    assert backend.sizes() == [5]


def test_a_bad_image_fails_only_its_own_call(runner, backend):
    backend.occupy(runner, scene(0))
    first, bad, last = map(runner.submit, (scene(1), b"junk", scene(2)))
    assert isinstance(bad.exception(PATIENCE), InputError)
    backend.go.set()
    assert_scene(first.result(PATIENCE), 1)
    assert_scene(last.result(PATIENCE), 2)


def test_a_failure_of_the_runtime_reaches_its_batch_and_no_later_call(runner, backend):
    backend.failure = RuntimeFailure("out of memory")
    futures = [runner.submit(scene(seed)) for seed in range(12)]
    assert [future.exception(PATIENCE) for future in futures] == [backend.failure] * 12
    backend.failure = None
    assert_scene(runner.submit(scene(1)).result(PATIENCE), 1)


def test_a_bad_option_raises_at_once(runner):
    with pytest.raises(InputError, match="conf must be"):
        runner.submit(scene(0), conf=7)


def test_a_cancelled_call_is_not_run(runner, backend, until_ready):
    running = backend.occupy(runner, scene(0))
    futures = [runner.submit(scene(seed)) for seed in range(14)]
    until_ready(8)
    assert not running.cancel()
    assert all(future.cancel() for future in futures[::2])  # some are read already, some not
    backend.go.set()
    assert not wait(futures, PATIENCE).not_done
    for seed in range(1, 14, 2):
        assert_scene(futures[seed].result(), seed)
    assert sum(backend.sizes()) == 7


def test_submit_waits_while_the_queue_is_full(runner, backend):
    futures = [backend.occupy(runner, scene(0))]
    futures += [runner.submit(scene(seed)) for seed in range(1, 16)]
    with ThreadPoolExecutor(1) as producer:
        submitting = producer.submit(runner.submit, scene(16))
        assert wait([submitting], 0.2).not_done
        assert futures[-1].cancel()  # which makes room
        late = submitting.result(PATIENCE)
    backend.go.set()
    assert_scene(late.result(PATIENCE), 16)


def test_a_submitted_buffer_may_be_reused_at_once(runner, backend):
    backend.occupy(runner, scene(0))
    buffer, futures = np.empty_like(scene(0)), []
    for seed in range(12):
        buffer[...] = scene(seed)
        futures.append(runner.submit(buffer))
    backend.go.set()
    for seed, future in enumerate(futures):
        assert_scene(future.result(PATIENCE), seed)


def test_a_callback_may_submit_though_the_queue_is_full(runner, backend):
    followers = []
    futures = [backend.occupy(runner, scene(0))] + [runner.submit(scene(1)) for _ in range(15)]
    for future in futures:
        future.add_done_callback(lambda _: followers.extend(map(runner.submit, [scene(2)] * 20)))
    backend.go.set()
    until(lambda: len(followers) == 16 * 20)
    for follower in followers:
        assert_scene(follower.result(PATIENCE), 2)


@pytest.mark.parametrize("exit_", [SystemExit, KeyboardInterrupt, GeneratorExit])
def test_a_callback_that_exits_strands_no_call_and_no_callback(
    runner, backend, caplog, until_ready, exit_
):
    def leave(_):
        raise exit_

    backend.occupy(runner, scene(0))
    futures, called = [runner.submit(scene(seed)) for seed in range(12)], threading.Event()
    futures[1].add_done_callback(leave)
    futures[1].add_done_callback(lambda _: called.set())
    until_ready(8)
    backend.go.set()
    for seed, future in enumerate(futures):
        assert_scene(future.result(PATIENCE), seed)
    assert called.wait(PATIENCE)
    assert exit_.__name__ in caplog.text
    with pytest.raises(exit_):  # on the caller's own thread
        futures[0].add_done_callback(leave)


def test_waiting_tasks_neither_block_the_loop_nor_fill_memory(
    runner, backend, tmp_path, until_ready
):
    paths = [Watched(tmp_path, seed) for seed in range(60)]

    async def main():
        backend.occupy(runner, scene(0))
        tasks = [asyncio.create_task(runner.predict_async(path)) for path in paths]
        await asyncio.to_thread(until_ready, 8)  # the loop turns while nothing can run
        assert 8 <= sum(bool(path.readers) for path in paths) <= 16
        for task in tasks[40:]:
            task.cancel()
        await asyncio.wait(tasks[40:])
        backend.go.set()
        return await asyncio.gather(*tasks[:40])

    results = asyncio.run(main())
    for seed in range(40):
        assert_scene(results[seed], seed)
    runner.close()
    assert sum(backend.sizes()) == 40
    assert not any(path.readers for path in paths[40:])
    assert not any(threading.current_thread() in path.readers for path in paths)


def test_calls_that_time_out_leave_no_image_behind_though_nothing_runs(runner, backend):
    async def time_out():
        call = asyncio.wait_for(runner.predict_async(image := scene(1).copy()), 0.001)
        with pytest.raises(TimeoutError):
            await call
        return weakref.ref(image)

    async def main():
        return [await time_out() for _ in range(60)]

    backend.occupy(runner, scene(0))
    images = asyncio.run(main())
    gc.collect()
    assert sum(image() is not None for image in images) <= 16  # those that were read ahead


def test_an_array_of_paths_is_several_images(runner, tmp_path):
    paths = np.array([str(Watched(tmp_path, seed).path) for seed in (1, 2)])
    for results in (runner.predict_batch(paths), runner.stream(paths)):
        for seed, found in zip((1, 2), results, strict=True):
            assert_scene(found, seed)


def test_one_unread_picture_may_go_to_many_calls(runner):
    large = Image.fromarray(scene(2).repeat(30, 0).repeat(30, 1))
    large.save(file := io.BytesIO(), "PNG", compress_level=0)

    async def main():
        picture = Image.open(file)
        return await asyncio.gather(*(runner.predict_async(picture) for _ in range(8)))

    for found in asyncio.run(main()):
        np.testing.assert_equal(found.to_dict(), runner.predict(large).to_dict())


def test_loops_and_threads_share_a_runner():
    async def calls(runner, seed):
        return await asyncio.gather(*(runner.predict_async(scene(seed)) for _ in range(30)))

    def work(seed):
        futures = [runner.submit(scene(seed)) for _ in range(30)]
        results = [*asyncio.run(calls(runner, seed)), runner.predict(scene(seed))]
        for found in results + [future.result(PATIENCE) for future in futures]:
            assert_scene(found, seed)

    with HeldBackend(concurrency=2).runner() as runner, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_close_finishes_the_queue_and_ends_the_threads(backend):
    before = set(threading.enumerate())
    with backend.runner() as runner:
        futures = [runner.submit(scene(seed)) for seed in range(40)]
    assert set(threading.enumerate()) <= before
    assert backend.freed.is_set()
    for seed, future in enumerate(futures):
        assert_scene(future.result(0), seed)
    with pytest.raises(RuntimeFailure, match="closed"):
        runner.submit(scene(0))
    with pytest.raises(RuntimeFailure, match="closed"):
        asyncio.run(runner.predict_async(scene(0)))


def test_close_finishes_the_queue_while_another_thread_waits_for_it(runner, backend, until_ready):
    futures = [backend.occupy(runner, scene(0)), runner.submit(scene(1))]
    threading.Thread(target=wait, args=[futures]).start()
    until_ready(1)
    threading.Timer(0.05, backend.go.set).start()
    runner.close()
    assert backend.freed.is_set()


def test_a_dropped_runner_finishes_its_calls_and_is_freed_without_the_collector(backend):
    before = set(threading.enumerate())
    gc.disable()
    try:
        assert_scene(backend.runner().submit(scene(2)).result(PATIENCE), 2)
        assert backend.freed.wait(PATIENCE)
    finally:
        gc.enable()
    until(lambda: set(threading.enumerate()) <= before)
