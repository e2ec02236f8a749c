"""A real Runner whose batches a test can count, hold up and break."""

import queue
import threading

from tests.helpers import DATA
from yolo_deploy import Runner
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.onnx_runtime import OnnxRuntimeBackend
from yolo_deploy.spec.artifacts import read_metadata

MODEL = DATA / "format-1" / "swatches.onnx"
PATIENCE = 30  # seconds, after which a wait counts as a hang


def source_threads():
    """The threads that read streams' sources."""
    return {thread for thread in threading.enumerate() if thread.name == "yolo-deploy-source"}


class HeldBackend(OnnxRuntimeBackend):
    def __init__(self, concurrency=1):
        options = RunOptions("cpu", "fp32", threads=1, concurrency=concurrency)
        super().__init__(MODEL, read_metadata(MODEL), options)
        self.go, self.freed = threading.Event(), threading.Event()
        self.batches, self.failure = queue.SimpleQueue(), None
        self.go.set()

    def run(self, images, thresholds, slot):
        self.batches.put(len(images))
        assert self.go.wait(PATIENCE)
        assert not self.freed.is_set()
        if self.failure:
            raise self.failure
        return super().run(images, thresholds, slot)

    def close(self):
        self.freed.set()

    def runner(self, **options):
        runner = Runner(self, **options)
        self.sizes()  # the warm-up's
        return runner

    def sizes(self):
        """The sizes of the batches that have started since the last call of this method."""
        return [self.batches.get() for _ in range(self.batches.qsize())]

    def occupy(self, runner, image):
        """Submit a call that keeps the slot until `go` is set."""
        self.go.clear()
        future = runner.submit(image)
        assert self.batches.get(timeout=PATIENCE) == 1
        return future
