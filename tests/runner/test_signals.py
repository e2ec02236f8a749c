"""Closing a Runner in a signal handler or a callback, and Ctrl-C in a call."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import suppress

import pytest

from tests.runner.blocking_backend import MODEL, PATIENCE, HeldBackend, source_threads
from tests.swatches import assert_scene, scene
from yolo_deploy import RuntimeFailure

IMAGE = scene(2)
CALLS = {
    "predict": lambda runner: runner.predict(IMAGE),
    "submit": lambda runner: runner.submit(IMAGE).result(),
    "wait": lambda runner: wait([runner.submit(IMAGE)]).done.pop().result(),
    "as_completed": lambda runner: next(as_completed([runner.submit(IMAGE)])).result(),
    "stream": lambda runner: [*runner.stream([IMAGE])].pop(),
}
WATCHED = ("yolo_deploy.runner", "yolo_deploy.fork", "concurrent.futures._base")


def interrupted(step, handler, work):
    """Run `handler` at the step-th place where a signal's could, and say if there was one."""
    steps, ran, failures = itertools.count(), [], []

    def profile(frame, event, _):
        watched = frame.f_globals.get("__name__", "").startswith(WATCHED)
        if watched and event in ("call", "c_return") and next(steps) == step:
            ran.append(step)
            handler()

    def target():
        sys.setprofile(profile)
        try:
            work()
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert not thread.is_alive(), f"stuck after step {step}"
    assert not failures
    return bool(ran)


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_close_may_interrupt_a_call_anywhere(call):
    backend = HeldBackend(concurrency=2)
    for step in itertools.count():
        backend.freed.clear()
        runner = backend.runner()

        def work(runner=runner):
            with suppress(RuntimeFailure):
                assert_scene(call(runner), 2)

        if not interrupted(step, runner.close, work):
            break
        assert backend.freed.wait(PATIENCE)
    assert step > 10


def test_ctrl_c_anywhere_in_predict_loses_no_slot():
    runner = HeldBackend().runner()

    def work():
        with suppress(KeyboardInterrupt):
            runner.predict(IMAGE)

    steps = itertools.takewhile(lambda n: interrupted(n, press_ctrl_c, work), itertools.count())
    assert len(list(steps)) > 10  # each needs the one slot


def test_ctrl_c_anywhere_in_submit_loses_no_place_in_the_queue():
    backend = HeldBackend()
    runner = backend.runner()

    def work():
        with suppress(KeyboardInterrupt):
            runner.submit(IMAGE)

    steps = itertools.takewhile(lambda n: interrupted(n, press_ctrl_c, work), itertools.count())
    assert len(list(steps)) > 10

    with ThreadPoolExecutor(1) as producer:
        try:
            # This first lets the interrupted calls that were queued run, and free their places.
            assert not wait([runner.submit(IMAGE) for _ in range(16)], PATIENCE).not_done
            backend.go.clear()
            admitted = [producer.submit(runner.submit, IMAGE) for _ in range(17)]
            assert not wait(admitted[:16], PATIENCE).not_done
            assert wait(admitted[16:], 0.1).not_done
        finally:
            backend.go.set()


def test_ctrl_c_as_a_stream_starts_leaves_no_thread():
    runner, before = HeldBackend().runner(), source_threads()

    def work():
        with suppress(KeyboardInterrupt):
            for _ in runner.stream(itertools.repeat(IMAGE)):
                pass

    for step in range(60):
        assert interrupted(step, press_ctrl_c, work)
        assert not source_threads() - before
    assert_scene(runner.submit(IMAGE).result(PATIENCE), 2)


def test_close_that_interrupts_a_batch_returns_at_once():
    class Interrupted(HeldBackend):
        handler = None

        def run(self, *arguments):
            if self.handler:
                self.handler()
            return super().run(*arguments)

    backend = Interrupted()
    runner = backend.runner()
    backend.handler = runner.close
    assert runner.infer([IMAGE], runner.thresholds()).counts.item() == 3
    assert backend.freed.wait(PATIENCE)


def test_a_callback_may_close_the_runner():
    backend = HeldBackend()
    runner = backend.runner()
    backend.occupy(runner, IMAGE).add_done_callback(lambda _: runner.close())
    queued = runner.submit(IMAGE)
    backend.go.set()
    assert_scene(queued.result(PATIENCE), 2)
    assert backend.freed.wait(PATIENCE)


ON_SIGNAL = """
import os, signal, sys, threading, numpy, yolo_deploy
runner = yolo_deploy.load(sys.argv[1])
signal.signal(signal.SIGTERM, lambda *_: (runner.close(), sys.exit(7)))
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
while True:
    runner.predict_batch([numpy.zeros((32, 32, 3), "uint8")] * 8)
"""


SWAP = """
import gc, signal, sys, yolo_deploy

signal.signal(signal.SIGINT, lambda *_: print("handled"))
runners = [yolo_deploy.load(sys.argv[1], runtime="openvino") for _ in range(3)]
while runners:
    runners.pop(0).close()
    gc.collect()
signal.raise_signal(signal.SIGINT)
"""


def test_a_signal_is_handled_after_models_are_replaced():
    command = [sys.executable, "-c", SWAP, MODEL]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "handled\n"


def test_close_in_a_real_signal_handler():
    command = [sys.executable, "-c", ON_SIGNAL, MODEL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr) == (7, "")
