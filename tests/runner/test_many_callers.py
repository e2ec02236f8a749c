"""A Runner that is closed or swapped under load, its stats, and several sources at once."""

import io
import itertools
import logging
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import yolo_deploy
from tests.clips import Camera, film, number_in
from tests.helpers import ROOT
from tests.runner.blocking_backend import MODEL, PATIENCE, HeldBackend, source_threads
from tests.swatches import assert_scene, scene
from yolo_deploy import Detections, InputError, RuntimeFailure, frames

pytestmark = pytest.mark.slow


@pytest.fixture
def runner():
    with HeldBackend().runner() as runner:
        yield runner


@pytest.fixture
def camera():
    with closing(Camera()) as server:
        server.url = f"http://{server.address}/live"
        yield server


class SlowFile(io.BytesIO):
    def __init__(self, seed):
        super().__init__()
        Image.fromarray(scene(seed)).save(self, "PNG")
        self.reading, self.go = threading.Event(), threading.Event()

    def read(self, *size):
        self.reading.set()
        assert self.go.wait(PATIENCE)
        return super().read(*size)


@pytest.mark.parametrize(
    "call",
    [
        lambda runner, file: runner.predict(file),
        lambda runner, file: runner.predict_batch([file, *[scene(1)] * 20])[0],
        lambda runner, file: runner.submit(file).result(),
    ],
)
def test_close_waits_for_a_call_that_is_still_reading_its_image(runner, call):
    with ThreadPoolExecutor(2) as pool:
        result = pool.submit(call, runner, file := SlowFile(1))
        assert file.reading.wait(PATIENCE)
        closed = pool.submit(runner.close)
        with pytest.raises(RuntimeFailure, match="closed"):
            all(map(runner.predict, itertools.repeat(scene(0))))
        assert not closed.done()
        file.go.set()
        assert_scene(result.result(), 1)


def test_the_documented_swap_fails_no_call(monkeypatch, tmp_path):
    text = (ROOT / "docs/how-to/runner.md").read_text("utf-8")
    code = re.search(r"## Swapping.*?```python\n(.*?)```", text, re.S)[1]
    exec(code.replace('"model.onnx"', repr(str(MODEL))), names := {"yolo_deploy": yolo_deploy})
    done = threading.Event()

    def keep_calling():
        while not done.is_set():
            assert_scene(names["detect"](scene(2)), 2)

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(keep_calling) for _ in range(8)]
        try:
            for _ in range(10):
                names["swap"](MODEL)
        finally:
            done.set()
    assert [caller.result() for caller in callers] == [None] * 8


def test_stats_count_what_the_backend_ran():
    backend = HeldBackend()
    runner = backend.runner()
    first = backend.occupy(runner, scene(0))
    queued = [runner.submit(scene(seed)) for seed in range(3)]
    queued[0].cancel()
    early = runner.stats()
    backend.go.set()
    assert all(len(future.result()) for future in (first, *queued[1:]))
    runner.predict_batch([scene(0)] * 10)
    with pytest.raises(InputError):
        runner.predict(b"junk")
    runner.close()

    stats = runner.stats()
    assert (early.images, early.queue_depth) == (0, 3)
    assert (stats.images, stats.failures, stats.queue_depth) == (13, 1, 0)
    assert stats.batch_sizes == Counter([1, *backend.sizes()])
    assert (stats.stages["wait"].count, stats.stages["finish"].count) == (3, 13)
    assert (stats + stats).stages["infer"].count == 2 * sum(stats.batch_sizes.values())


def test_load_logs_its_choices(caplog):
    with caplog.at_level(logging.DEBUG, "yolo_deploy"):
        yolo_deploy.load(MODEL, device="cpu", threads=1).close()
    assert "in onnxruntime on cpu in fp32, with 1 threads" in caplog.text


def test_a_file_object_is_an_image_and_detections_come_back_from_a_dict(runner, tmp_path):
    Image.fromarray(scene(2)).save(path := tmp_path / "a.png")
    with path.open("rb") as file:
        found = runner.predict(file)
        assert found.draw(file).size == (32, 32)  # it is read from its start again
        later = runner.submit(file)
        with pytest.raises(InputError, match="several images"):
            runner.predict_batch(file)
    assert_scene(later.result(), 2)
    two = io.BytesIO((first := SlowFile(1).getvalue()) + path.read_bytes())
    two.seek(len(first))
    assert_scene(runner.predict(two), 2)
    for broken, reason in ((file, "closed"), (io.StringIO("a.png"), "binary")):
        with pytest.raises(InputError, match=reason):
            runner.predict(broken)

    for each in (found, found[:0]):
        again = Detections.from_dict(each.to_dict() | {"truncated": True})
        assert (again.to_dict(), again.truncated) == (each.to_dict(), True)
        assert again.xyxy.shape == each.xyxy.shape
    for fields in ({"detail": "busy"}, found.to_dict() | {"class_id": [0]}):
        with pytest.raises(InputError, match="no detections"):
            Detections.from_dict(fields)


def test_several_sources_share_batches_and_none_starves():
    backend = HeldBackend()
    runner, before = backend.runner(), source_threads()
    held = backend.occupy(runner, scene(0))
    sources = {seed: itertools.repeat(scene(seed)) for seed in range(4)}

    def release_once_all_wait():
        while runner.stats().stages["prepare"].count < 5:
            threading.Event().wait(0.01)
        threading.Event().wait(0.2)
        backend.go.set()

    threading.Thread(target=release_once_all_wait).start()
    counts = Counter()
    with closing(runner.stream_many(sources)) as stream:
        while any(counts[seed] < 20 for seed in sources):
            seed, frame, found = next(stream)
            assert np.array_equal(frame, scene(seed))
            assert_scene(found, seed)
            counts[seed] += 1
            assert counts.total() < 2000
    assert held.result()
    assert backend.sizes()[0] == 4
    assert not source_threads() - before


def test_a_source_that_fails_or_is_lost_does_not_stop_the_others(runner, camera, tmp_path, caplog):
    clip, failures = film(tmp_path / "a.mp4"), []
    with closing(Camera()) as flaky:
        lost = frames(f"http://{flaky.address}/live")
        sources = {"steady": camera.url, "lost": lost, "clip": clip, "bad": tmp_path / "no.mp4"}
        stream = runner.stream_many(sources, on_failure=lambda *failure: failures.append(failure))
        numbers = []
        for source, frame, _ in stream:
            numbers += [frame.number] * (source == "clip")
            if len(numbers) == 50 and source == "lost":
                break
        flaky.hang_up()
        flaky.wait_until(lambda: not flaky.streaming)
        sent = flaky.sent % 256
        next(x for x in stream if x.source == "lost" and number_in(x.frame) >= sent)
        next(x for x in stream if x.source == "steady")
        stream.close()
        for server in (camera, flaky):
            server.wait_until(lambda server=server: not server.streaming)
    assert numbers == list(range(50))
    assert [source for source, _ in failures] == ["bad"]
    with pytest.raises(InputError, match=r"no\.mp4"):
        list(runner.stream_many([tmp_path / "no.mp4"] * 2))
    assert "the others go on" in caplog.text


@pytest.mark.parametrize("ending", ["runner", "several", "source", "timeout"])
def test_a_wait_for_a_camera_that_is_down_can_be_ended(runner, ending):
    camera, before = Camera(), source_threads()
    source = frames(f"http://{camera.address}/live", timeout=1 if ending == "timeout" else None)
    assert not source.connected
    reading = {"runner": runner.stream, "several": lambda x: runner.stream_many([x])}
    results = reading.get(ending, iter)(source)
    next(results)
    assert source.connected
    camera.close()
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, results)
        while source.connected:
            threading.Event().wait(0.01)
        threading.Event().wait(0.2)
        {"source": source.close, "timeout": lambda: None}.get(ending, runner.close)()
        error = rest.exception(PATIENCE)
    wanted = {"source": "None", "timeout": "no frame for 1 s"}.get(ending, "closed")
    assert wanted in str(error)
    assert not source_threads() - before
    assert "yolo-deploy-live" not in {thread.name for thread in threading.enumerate()}
