"""What it costs to start serving a model."""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from yolo_deploy.errors import RuntimeFailure, YoloDeployError
from yolo_deploy.files import scratch_folder
from yolo_deploy.images.textures import textured
from yolo_deploy.measure.machine import proc_field
from yolo_deploy.runner.runner import Runner

# Not `multiprocessing`, whose child would run the caller's script again.
CHILD = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as it; it._answer(sys.argv[1])"


class Footprint(NamedTuple):
    """What it took a fresh process to load a model and run it."""

    load_seconds: float  # imports and warm-up included
    peak_memory_mb: float | None  # resident host memory; known on Linux


def footprint(load: Callable[[], Runner], batch: int = 1) -> Footprint:
    """Load a model and run a batch in a fresh process. `load` must be picklable."""
    with scratch_folder() as folder:
        answer = folder / "answer"
        command = [sys.executable, "-W", "ignore", "-c", CHILD, str(answer), *sys.path]
        child = subprocess.run(command, input=pickle.dumps((load, batch)), capture_output=True)
        if not answer.exists():
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeFailure(
                f"loading the model in a fresh process ended with status {child.returncode}. "
                f"{last_words}"
            )
        result: Footprint | YoloDeployError = pickle.loads(answer.read_bytes())
    if isinstance(result, YoloDeployError):
        raise result
    return result


def _answer(file: str) -> None:
    """In the child. A user's module may print, so the result does not go to stdout."""
    result: Footprint | YoloDeployError
    try:
        result = _serve(*pickle.load(sys.stdin.buffer))
    except YoloDeployError as error:
        result = error
    Path(file).write_bytes(pickle.dumps(result))


def _serve(load: Callable[[], Runner], batch: int) -> Footprint:
    start = time.perf_counter()
    with load() as runner:
        seconds = time.perf_counter() - start
        for _ in range(2):
            runner.predict_batch(textured(runner.metadata.input_size, 1) * batch)
    return Footprint(seconds, memory_mb("VmHWM"))


def memory_mb(field: str = "VmRSS") -> float | None:
    """A field of /proc/self/status, by default the resident memory. None off Linux."""
    kilobytes = proc_field("self/status", field)
    return int(kilobytes.split()[0]) * 1024 / 1e6 if kilobytes else None
