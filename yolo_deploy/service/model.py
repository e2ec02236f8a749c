"""The model that is being served, which a reload replaces with no failed request."""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yolo_deploy.backends.base import RunOptions
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.read import ImageLike
from yolo_deploy.runner.class_filter import split_classes
from yolo_deploy.runner.load import load, resolve
from yolo_deploy.runner.runner import Runner
from yolo_deploy.runner.stats import Stats
from yolo_deploy.service.memory import return_free_memory
from yolo_deploy.spec.artifacts import read_metadata, sha256
from yolo_deploy.spec.kinds import FileKind

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """A Runner, and the digest of the file that it runs."""

    runner: Runner
    sha256: str


def load_to_serve(path: Path, *, threads: int | None, concurrency: int, **more: Any) -> Runner:
    """`load`, with no more busy threads than cores, which under load is a seventh faster.

    In ONNX Runtime each slot's own thread works beside one pool, which `threads` counts once.
    """
    if threads is None and FileKind.of(path) is FileKind.ONNX:
        asked = RunOptions(**{name: more[name] for name in ("runtime", "device", "precision")})
        row, _ = resolve(path, FileKind.ONNX, read_metadata(path), asked)
        if row.where == "onnxruntime on cpu" and concurrency > 1:
            threads = max(usable_cores() - concurrency + 1, 1)
    return load(path, threads=threads, concurrency=concurrency, **more)


class ServedModel:
    """One file's model. Requests use `current`, which another thread may replace at any time."""

    def __init__(self, path: Path, opener: Callable[[Path], Runner]) -> None:
        self.path, self._load = path, opener
        self.current = self._read()
        self.reloads = {"done": 0, "failed": 0}
        self._open, self._retired = [self.current.runner], Stats()
        self._counting = threading.Lock()  # so that no Runner is counted twice, or not at all

    async def detect(
        self, image: ImageLike, conf: float | None, iou: float | None, classes: Sequence[str]
    ) -> tuple[Detections, str]:
        """The detections, and the digest of the model that made them."""
        while True:
            runner, digest = loaded = self.current
            wanted = split_classes(classes, runner.spec.names) or None
            try:
                return await runner.predict_async(image, conf, iou, classes=wanted), digest
            except RuntimeFailure:
                if loaded is self.current:  # or else it was closed just before this call began
                    raise

    def reload(self) -> None:
        """Load the file again and swap it in. If that fails, the old model stays."""
        try:
            new = self._read()
        except Exception as error:  # a checkpoint's own code may raise anything
            self.reloads["failed"] += 1
            log.error("%s was not reloaded, and the old model goes on: %s", self.path, error)
            return
        with self._counting:
            self._open.append(new.runner)
        old, self.current = self.current, new
        old.runner.close()  # which finishes the requests that it has
        with self._counting:
            self._open.remove(old.runner)
            self._retired += old.runner.stats()
        del old
        return_free_memory()
        self.reloads["done"] += 1
        log.info("Reloaded %s, with SHA-256 %s", self.path, new.sha256)

    def stats(self) -> Stats:
        """Of all the models that have been served, so that a reload resets no counter."""
        with self._counting:
            return sum((runner.stats() for runner in self._open), self._retired)

    def _read(self) -> Loaded:
        with InputError.explaining(f"cannot read {self.path}", OSError):
            before = sha256(self.path)
            runner = self._load(self.path)
            if sha256(self.path) != before:
                runner.close()
                raise InputError(f"{self.path} changed while it was being loaded")
        return Loaded(runner, before)
