"""Signal handlers, Ctrl-C and forks."""

import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from PIL import Image

from tests import swatches
from tests.runner.blocking_backend import MODEL, PATIENCE, HeldBackend
from tests.swatches import assert_scene, lit_cells, scene
from yolo_deploy import RuntimeFailure

IMAGE = scene(2)
CALLS = {
    "predict": lambda runner: runner.predict(IMAGE),
    "submit": lambda runner: runner.submit(IMAGE).result(),
    "stream": lambda runner: [*runner.stream([IMAGE])].pop(),
}
WATCHED = ("yolo_deploy.runner", "concurrent.futures._base")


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
    runner = HeldBackend().runner()

    def work():
        with suppress(KeyboardInterrupt):
            runner.submit(IMAGE)

    steps = itertools.takewhile(lambda n: interrupted(n, press_ctrl_c, work), itertools.count())
    assert len(list(steps)) > 10
    runner.close()
    assert runner._batcher._room.qsize() == 16


def test_ctrl_c_as_a_stream_starts_leaves_no_thread():
    runner, before = HeldBackend().runner(), set(threading.enumerate())

    def work():
        with suppress(KeyboardInterrupt):
            for _ in runner.stream(itertools.repeat(IMAGE)):
                pass

    for step in range(60):
        assert interrupted(step, press_ctrl_c, work)
        assert set(threading.enumerate()) <= before


def test_a_callback_may_close_the_runner():
    backend = HeldBackend()
    runner = backend.runner()
    backend.occupy(runner, IMAGE).add_done_callback(lambda _: runner.close())
    queued = runner.submit(IMAGE)
    backend.go.set()
    assert_scene(queued.result(PATIENCE), 2)
    assert backend.freed.wait(PATIENCE)


def run(script, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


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


def test_a_signal_is_handled_after_models_are_replaced(swatch_onnx):
    command = [sys.executable, "-c", SWAP, swatch_onnx]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "handled\n"


def test_close_in_a_real_signal_handler():
    result = run(ON_SIGNAL, MODEL)
    assert (result.returncode, result.stderr) == (7, "")


FORKS = """
import json, os, signal, sys, yolo_deploy
model, options, image = sys.argv[1:]

def load():
    return yolo_deploy.load(model, device="cpu", threads=2, **json.loads(options))

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(40)  # ends a child that hangs
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0, work

def use_the_parents():
    try:
        runner.submit(image)
    except yolo_deploy.RuntimeFailure as error:
        assert "call load() in the child" in str(error)
        runner.close()
    else:
        sys.exit("it ran")

def load_again():
    global runner
    runner = load()
    for found in (runner.predict(image), runner.submit(image).result()):
        assert found.class_id.tolist() == expected

runner = load()
expected = runner.predict(image).class_id.tolist()
in_child(use_the_parents)
busy = [runner.submit(image) for _ in range(8)]
in_child(load_again)
assert all(future.result().class_id.tolist() == expected for future in busy)
runner.close()
in_child(lambda: None)
print(expected)
"""


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "torch"])
def test_a_forked_child_may_exit_or_load_again(runtime, tmp_path, swatch_checkpoint):
    model, options = MODEL, {"runtime": runtime}
    Image.fromarray(IMAGE.repeat(16, 0).repeat(16, 1)).save(image := tmp_path / "scene.png")
    if runtime == "torch":  # only a large frame starts OpenMP's threads
        network = {"model": f"{swatches.__file__}:Swatches", "source_size": (512, 512)}
        model, options = swatch_checkpoint[0], swatches.OPTIONS | network
    result = run(FORKS, model, json.dumps(options), image)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [colour for _, _, colour, _ in lit_cells(2)]
