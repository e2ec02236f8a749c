import json
import os
import pickle
import subprocess
import sys
import threading

import pytest
from PIL import Image

import yolo_deploy
from tests import swatches
from tests.runner.blocking_backend import MODEL
from tests.swatches import assert_scene, lit_cells, scene
from yolo_deploy import YoloDeployError, fork

pytestmark = pytest.mark.slow

IMAGE = scene(2)


def run(script, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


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

def read_the_parents_stream():
    try:
        next(stream)
    except yolo_deploy.RuntimeFailure as error:
        assert "call load() in the child" in str(error)
    else:
        sys.exit("it was read")

def load_again():
    global runner
    runner = load()
    for found in (runner.predict(image), runner.submit(image).result()):
        assert found.class_id.tolist() == expected

runner = load()
expected = runner.predict(image).class_id.tolist()
in_child(use_the_parents)
stream = runner.stream([image] * 3)
next(stream)
in_child(read_the_parents_stream)
assert len(list(stream)) == 2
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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_runner_stays_in_its_process():
    with yolo_deploy.load(MODEL) as runner:
        if not (child := os.fork()):
            try:
                runner.predict(scene(0))
            except YoloDeployError as error:
                runner.close()
                os._exit("fork" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(YoloDeployError, match="each process"):
            pickle.dumps(runner)
        assert_scene(runner.predict(scene(0)), 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_inherit_a_lock_as_held():
    lock = fork.lock_per_process()
    holder = threading.Thread(target=lock().acquire)
    holder.start()
    holder.join()
    assert not lock().acquire(blocking=False)
    if not (child := os.fork()):
        os._exit(not lock().acquire(blocking=False))
    assert os.waitpid(child, 0)[1] == 0
