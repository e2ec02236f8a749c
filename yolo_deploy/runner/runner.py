"""`Runner`: the calls that an application makes, the same for every runtime."""

import inspect
import itertools
import os
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, Self, get_args, overload

import numpy as np

from yolo_deploy.backends.base import Backend
from yolo_deploy.backends.dlpack import borrow
from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.read import Color, ImageLike, check_color, pin
from yolo_deploy.runner.batcher import Batcher, Job, run_batch
from yolo_deploy.runner.class_filter import Classes
from yolo_deploy.runner.slots import CLOSED
from yolo_deploy.runner.stages import Options, Stages
from yolo_deploy.runner.streaming import OnError, in_order


class Runner(Stages):
    """Finds objects in images. `yolo_deploy.load` makes one, to share between threads and tasks.

    Attributes:
        runtime, device, precision: What `load` chose.
        max_pixels: The limit on an image that `load` was given, or None.
        spec, metadata: The model's description, with `spec.names` and `metadata.max_batch`.
    """

    def __init__(self, backend: Backend, max_pixels: int | None = None) -> None:
        super().__init__(backend, max_pixels)
        self._batcher = Batcher(self._slots)
        self._closed = False
        width, height = self.metadata.input_size
        for _ in range(self._slots.count):  # they take turns, so this warms each one
            self.infer([np.zeros((height, width, 3), np.uint8)], self.thresholds())

    def predict(
        self,
        image: ImageLike,
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes | None = None,
        color: Color = "rgb",
    ) -> Detections:
        """Find the objects in one image, on the calling thread.

        Args:
            image: A path, encoded bytes, a PIL image, or a uint8 array or DLPack tensor shaped
                `[H, W, 3]`, `[H, W, 4]` or `[H, W]`.
            conf: A box needs more than this, from 0 to 1. The default is `metadata.conf`.
            iou: NMS drops a box that overlaps a better one by more than this, from 0 to 1. The
                default is the dialect's.
            classes: The names or ids of the classes to keep, or one of them. The default is all.
            color: The order of an array's or tensor's channels. Other images say their own.

        Returns:
            At most `max_det` boxes, by falling score, in pixels of the upright image.

        Raises:
            InputError: The image or an argument is bad, or the network's output is not finite.
            RuntimeFailure: The runtime failed, or the Runner is closed or from before a fork.
        """
        options = self._check_call(conf, iou, classes, color)
        return self._run([self._job(image, options)])[0]

    def predict_batch(
        self,
        images: Iterable[ImageLike],
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes | None = None,
        color: Color = "rgb",
    ) -> list[Detections]:
        """`predict` for each of any number of images, run in batches of up to `max_batch`.

        `images` may be a tensor or array `[N, H, W, 3]`. The other arguments and the errors are
        those of `predict`, and one bad image fails the whole call.
        """
        options = self._check_call(conf, iou, classes, color)
        _check_several(images)
        # An iterator may reuse one buffer or one file, so each image is read before the next.
        at_hand = isinstance(images, list | tuple) or hasattr(images, "__dlpack__")
        make_job = self._job if at_hand else self._detached_job
        jobs = (make_job(image, options) for image in images)
        found = []
        while batch := list(itertools.islice(jobs, self.metadata.max_batch)):
            found += self._run(batch)
        return found

    async def predict_async(
        self,
        image: ImageLike,
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes | None = None,
        color: Color = "rgb",
    ) -> Detections:
        """`predict` on other threads, in one batch with the calls that are waiting too.

        The arguments, the result and the errors are those of `predict`. The event loop neither
        reads nor copies the image, so leave it unchanged until the call returns. A call that is
        cancelled before its batch starts is not run.
        """
        import asyncio  # slow to import, and most programs have no use for it

        options = self._check_call(conf, iou, classes, color)
        future = self._batcher.submit(partial(self._job, borrow(image), options))
        return await asyncio.wrap_future(future)

    def submit(
        self,
        image: ImageLike,
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes | None = None,
        color: Color = "rgb",
    ) -> Future[Detections]:
        """Start `predict` on other threads, in one batch with the calls that are waiting too.

        The arguments are those of `predict`. The image is taken at the call, so its buffer or its
        file may be reused at once. This waits while `(concurrency + 1) * max_batch` submitted
        calls are unfinished.

        Returns:
            A future of what `predict` would return or raise for the image. It can be cancelled
            until its batch starts.

        Raises:
            InputError: An argument other than the image is bad.
            RuntimeFailure: The Runner is closed, or from before a fork.
        """
        options = self._check_call(conf, iou, classes, color)
        return self._batcher.submit_when_room(_failing_later(self._copy_now, image, options))

    @overload
    def stream(
        self,
        images: Iterable[ImageLike],
        conf: float | None = ...,
        iou: float | None = ...,
        *,
        classes: Classes | None = ...,
        color: Color = ...,
        errors: Literal["raise", "skip"] = ...,
    ) -> Generator[Detections, None, None]: ...

    @overload
    def stream(
        self,
        images: Iterable[ImageLike],
        conf: float | None = ...,
        iou: float | None = ...,
        *,
        classes: Classes | None = ...,
        color: Color = ...,
        errors: Literal["yield"],
    ) -> Generator[Detections | InputError, None, None]: ...

    def stream(
        self,
        images: Iterable[ImageLike],
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes | None = None,
        color: Color = "rgb",
        errors: OnError = "raise",
    ) -> Generator[Detections | InputError, None, None]:
        """`predict` for each image, in order, while other threads work on those that follow.

        Closing or dropping the generator stops its threads. The other arguments are those of
        `predict`.

        Args:
            images: Any iterable, even an endless one. It is read on another thread, at most twice
                `max_batch` images ahead, and may reuse one buffer or one file for its frames. A
                live source from `frames` is not read ahead.
            errors: What a bad image does in its turn: "raise" its `InputError`, "yield" that in
                place of a result, or "skip" it, so that there are fewer results than images.

        Raises:
            InputError: An argument is bad, or an image is and `errors` is "raise".
            RuntimeFailure: As in `predict`, whatever `errors` is.
        """
        options = self._check_call(conf, iou, classes, color)
        _check_several(images)
        if errors not in get_args(OnError):
            raise InputError(f'errors must be "raise", "skip" or "yield", not {errors!r}')
        # The paths in a list are all given at this call, and an iterator's as it yields them.
        folder = _working_folder() if isinstance(images, list | tuple | np.ndarray) else None

        def take(image: ImageLike) -> Callable[[], Job]:
            if isinstance(image, np.ndarray):  # this spares a copy of the whole frame
                return self._resize_now(image, options)
            if isinstance(image, str | os.PathLike):
                image = pin(image, folder)
            return self._copy_now(image, options)

        return in_order(iter(images), partial(_failing_later, take), self._slots, errors)

    def close(self) -> None:
        """Finish the running batches and queued async calls, refuse all else, free everything.

        It may be called more than once. In a signal handler that interrupted a call, or in a
        future's callback, it returns at once and another thread does the waiting.
        """
        if self._slots.inherited:
            return  # the threads and the GPU belong to the parent
        self._closed = True
        if _inside_a_call():
            threading.Thread(target=self._free, name="yolo-deploy-close", daemon=False).start()
        else:
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Runner: {self.runtime} on {self.device} in {self.precision}; {self.spec}>"

    def __reduce__(self) -> str:
        raise InputError("a Runner cannot be copied or pickled; call load() in each process")

    def _check_call(
        self, conf: float | None, iou: float | None, classes: Classes | None, color: Color
    ) -> Options:
        self._slots.check_process()
        if self._closed:
            raise RuntimeFailure(CLOSED)
        check_color(color)
        return Options(self.thresholds(conf, iou), self.class_ids(classes), color)

    def _run(self, jobs: Sequence[Job]) -> list[Detections]:
        """Run one batch on the calling thread."""
        found = []
        for result in run_batch(self._slots, jobs):
            if isinstance(result, InputError):
                raise result
            found.append(result)
        return found

    def _free(self) -> None:
        self._batcher.close()
        self._slots.close()
        self._threads.close()


def _failing_later(take: Callable[..., Callable[[], Job]], *arguments: object) -> Callable[[], Job]:
    """Call `take`. If it fails, return a function that raises its error, in the call's turn."""
    try:
        return take(*arguments)
    except YoloDeployError as error:
        return partial(_raise, error)


def _raise(error: Exception) -> Job:
    raise error


def _working_folder() -> Path | None:
    """None if it has been deleted, which does no harm to an absolute path."""
    with suppress(OSError):
        return Path.cwd()
    return None


def _check_several(images: object) -> None:
    # An array with one axis may hold paths, as a column of a table does.
    lone = hasattr(images, "__dlpack__") and getattr(images, "ndim", 0) in (0, 2, 3)
    if lone or isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise InputError("expected several images, such as a list; `predict` takes one")


def _inside_a_call() -> bool:
    """Whether this thread left a call or a future midway, and may hold a slot or a lock."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    callers = itertools.dropwhile(lambda module: module == __name__, modules)
    return any(module.startswith((f"{__package__}.", Future.__module__)) for module in callers)
