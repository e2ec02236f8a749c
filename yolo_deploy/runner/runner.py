"""`Runner`: the calls that an application makes, the same for every runtime.

Every call is three stages: `prepare` reads and resizes an image, `infer` runs a batch through the
graph, and `finish` turns one image's outputs into `Detections`.
"""

import itertools
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import (
    Any,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    cast,
    get_args,
    overload,
)

import numpy as np

from yolo_deploy import fork
from yolo_deploy.backends import gpu_frames
from yolo_deploy.backends.base import Backend, InputImage, LayerSeconds
from yolo_deploy.backends.gpu_frames import GpuFrame, is_tensor
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import InputError, YoloDeployError, option
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.preprocess import (
    Threads,
    canvas_for,
    from_network_input,
    resize,
    to_network_input,
)
from yolo_deploy.images.read import (
    Color,
    HostImage,
    ImageLike,
    Pixels,
    check_color,
    check_size,
    is_file_object,
    pin,
    pixels_of,
    read_image,
    size_of,
    snapshot,
    stat_of,
    with_content,
)
from yolo_deploy.images.textures import textured
from yolo_deploy.runner.class_filter import Classes, class_ids, of_classes
from yolo_deploy.runner.many import OnFailure, Streamed, as_they_come, log_failure
from yolo_deploy.runner.scheduler import FORKED, MAX_READERS, Job, MakeJob, Scheduler
from yolo_deploy.runner.stats import Recorder, Stats
from yolo_deploy.runner.stream import OnError, in_order
from yolo_deploy.spec.metadata import check_thresholds
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.spec import Size
from yolo_deploy.spec.tensors import Outputs
from yolo_deploy.video.source import frames

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

LARGEST_COPIED_FILE = 32 << 20  # bytes; a larger file waits as its resized pixels


class Prepared(NamedTuple):
    """An image as the backend takes it, and the size that it came in."""

    pixels: InputImage
    original: Size


class CallOptions(NamedTuple):
    """A call's arguments, checked and with the defaults filled in."""

    thresholds: tuple[float, float]
    class_ids: tuple[int, ...] | None
    color: Color


def _ends_before_close(
    method: Callable[Concatenate["Runner", Arguments], Returned],
) -> Callable[Concatenate["Runner", Arguments], Returned]:
    """Refuse the call on a closed Runner. Once it has begun, `close` waits for it."""

    @wraps(method)
    def call(runner: "Runner", /, *given: Arguments.args, **named: Arguments.kwargs) -> Returned:
        return runner._scheduler.before_close(partial(method, runner, *given, **named))

    return call


class Runner:
    """Finds objects in images. `yolo_deploy.load` makes one, to share between threads and tasks.

    Attributes:
        runtime, device, precision: What `load` chose.
        max_pixels: The limit on an image that `load` was given, or None.
        spec, metadata: The model's description, with `spec.names` and `metadata.max_batch`.
    """

    def __init__(self, backend: Backend, max_pixels: int | None = None) -> None:
        self.max_pixels = max_pixels
        self.metadata, self.spec = backend.metadata, backend.metadata.spec
        self.runtime = backend.runtime
        self.device = backend.settings.device or "cpu"
        self.precision = backend.settings.precision or self.metadata.precision
        self._names = np.array(self.spec.names)
        self._input_size = self.metadata.input_size
        self._scheduler = Scheduler(backend)

        self._resizing_gpu = backend.settings.gpu if backend.resizes else None
        threads = min(backend.settings.threads or usable_cores(), MAX_READERS)
        self._threads = Threads(1 if backend.resizes else threads)
        fast = self.metadata.fast_resize and self.device == "cpu"  # a GPU's pixels are always exact
        self._resize = partial(resize, fast=fast, threads=self._threads)

        width, height = self._input_size
        for _ in range(backend.settings.concurrency):  # the slots take turns, so each is warmed up
            self.infer([np.zeros((height, width, 3), np.uint8)], self.thresholds())
        self._scheduler.recorder = Recorder()  # the warm-up does not count

    @_ends_before_close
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
            image: A path, encoded bytes, a binary file object, a PIL image, or a uint8 array or
                DLPack tensor shaped `[H, W, 3]`, `[H, W, 4]` or `[H, W]`.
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
        pixels, original = self.prepare(image, color)
        outputs = self.infer([pixels], options.thresholds)
        return _detections_or_raise(self.finish(outputs, 0, original, options))

    @_ends_before_close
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
            outputs = self.infer([job.pixels for job in batch], options.thresholds)
            for index, job in enumerate(batch):
                found.append(_detections_or_raise(job.finish(outputs, index)))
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
        make_job = partial(self._job, gpu_frames.borrow(image), options)
        future = self._scheduler.before_close(partial(self._scheduler.submit, make_job))
        return await asyncio.wrap_future(future)

    @_ends_before_close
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
        return self._scheduler.submit_when_room(_failing_later(self._copy_now, image, options))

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

        Closing or dropping the generator stops the reading, and cancels the images that were read
        ahead. The other arguments are those of `predict`.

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
        self._scheduler.check_open()
        options = self._check_call(conf, iou, classes, color)
        _check_several(images)
        if errors not in get_args(OnError):
            raise InputError(f'errors must be "raise", "skip" or "yield", not {errors!r}')
        # The paths in a list are all given at this call, and an iterator's as it yields them.
        folder = _working_folder() if isinstance(images, list | tuple | np.ndarray) else None

        def take(image: ImageLike) -> MakeJob:
            if isinstance(image, np.ndarray):  # this spares a copy of the whole frame
                return self._resize_now(image, options)
            if isinstance(image, str | os.PathLike):
                image = pin(image, folder)
            return self._copy_now(image, options)

        def submit(image: ImageLike) -> Future[Detections]:
            return self._scheduler.submit(_failing_later(take, image))

        most_ahead = 2 * self.metadata.max_batch
        results = in_order(iter(images), submit, self._scheduler.check_open, most_ahead, errors)
        return fork.in_this_process(results, FORKED)

    def stream_many(
        self,
        sources: Iterable[Any] | Mapping[Any, Any],
        conf: float | None = None,
        iou: float | None = None,
        *,
        classes: Classes | None = None,
        color: Color = "rgb",
        on_failure: OnFailure = log_failure,
    ) -> Generator[Streamed, None, None]:
        """`predict` on several cameras or videos at once, in shared batches, starving none.

        It yields `(source, frame, detections)` as each is ready. A live source gives its newest
        frame each time. Closing or dropping the generator closes the sources that are from
        `frames`. The other arguments are those of `predict`.

        Args:
            sources: A list, or a dict that gives them names. Each is what `frames` takes, what it
                returns, or any other iterable of images.
            on_failure: Called with the source and its `InputError` when a source fails, which ends
                only that source. By default the error is logged.

        Raises:
            InputError: An argument is bad or, without `on_failure`, every source has failed.
            RuntimeFailure: As in `predict`.
        """
        self._scheduler.check_open()
        options = self._check_call(conf, iou, classes, color)
        if not isinstance(sources, list | tuple | set | Mapping):
            raise InputError("expected a list or a dict of sources; `stream` takes one")
        named = sources.items() if isinstance(sources, Mapping) else ((x, x) for x in sources)
        readers = []
        for key, source in named:
            if isinstance(source, str | os.PathLike | int):
                source = frames(source, max_pixels=self.max_pixels)
            readers.append((key, source))

        def submit(image: ImageLike) -> Future[Detections]:  # its source waits, so it needs no copy
            return self._scheduler.submit(partial(self._job, gpu_frames.borrow(image), options))

        results = as_they_come(readers, submit, self._scheduler.check_open, on_failure)
        return fork.in_this_process(results, FORKED)

    def stats(self) -> Stats:
        """The counts, batch sizes and times by stage since `load`, and the queue's depth now."""
        return self._scheduler.recorder.snapshot(self._scheduler.queue_depth)

    def close(self) -> None:
        """Finish every call that has begun on any thread, refuse new ones, and free everything.

        Open streams then raise. It may be called more than once. In a signal handler that
        interrupted a call, or in a future's callback, it returns at once and another thread does
        the waiting.
        """
        self._scheduler.close(then=self._threads.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Runner: {self.runtime} on {self.device} in {self.precision}; {self.spec}>"

    def __reduce__(self) -> str:
        raise InputError("a Runner cannot be copied or pickled; call load() in each process")

    def prepare(self, image: ImageLike, color: Color = "rgb") -> Prepared:
        """Read an image, as `predict` takes it, and resize it unless the GPU will.

        The pixels may be a view of the caller's array or tensor.

        Raises:
            InputError: The image is unreadable, too large, or not of the model's `source_size`.
        """
        start = time.perf_counter()
        try:
            prepared = self._prepare(image, color)
        except Exception:
            self._scheduler.recorder.failed()
            raise
        self._scheduler.recorder.stage("prepare", start)
        return prepared

    def _prepare(self, image: ImageLike, color: Color) -> Prepared:
        rgb = self._read_rgb(image, color)
        original, source_size = size_of(rgb), self.metadata.source_size
        check_size(original, self.max_pixels)
        if source_size and original != source_size:
            raise InputError(
                f"the image is {original}, and this model takes only {source_size}, "
                f"which is its {option('source_size')}"
            )
        if self.spec.dialect.pad_first:  # the limit holds for the padded image too
            canvas_for(original, self._input_size, self.spec.dialect, self.max_pixels)
        if isinstance(rgb, GpuFrame):
            return Prepared(rgb, original)
        if self._resizing_gpu is not None:
            return Prepared(pixels_of(rgb), original)
        pixels = to_network_input(rgb, self._input_size, self.spec.dialect, self._resize)
        return Prepared(pixels, original)

    def infer(self, images: Sequence[InputImage], thresholds: tuple[float, float]) -> Outputs:
        """Run exactly this batch, and return the graph's outputs. The caller owns them.

        Args:
            images: The pixels of 1 to `max_batch` prepared images. They are not checked again.
            thresholds: The `(conf, iou)` of all of them.

        Raises:
            RuntimeFailure: The runtime failed, or the Runner is closed.
        """
        rows = np.array([thresholds] * len(images), np.float32)
        run = self._scheduler.run_batch
        return self._scheduler.in_slot(lambda backend, slot: run(backend, images, rows, slot))

    def finish(
        self, outputs: Outputs, index: int, original: Size, options: CallOptions | None = None
    ) -> Detections | InputError:
        """The detections of image `index` in a batch, in pixels of its `original` size.

        `options` may name the classes to keep. Where the network's output is not finite, the
        error is returned, not raised, since it concerns only this image.
        """
        start, count = time.perf_counter(), outputs.counts[index, 0]
        if count < 0:
            self._scheduler.recorder.failed()
            message = "the network's output is not finite for this image."
            if self.precision == "fp16":
                message += f" Export it again, and give {option('images')} some photos like it."
            return InputError(message)
        used = index, slice(count)
        found = Found(outputs.boxes[used], outputs.scores[used], outputs.classes[used])
        if options and options.class_ids is not None:
            output = outputs.network_output[index]
            found = of_classes(found, output, options.thresholds, options.class_ids, self.metadata)
        most = self.metadata.max_det
        boxes, scores, classes = found.boxes[:most], found.scores[:most], found.classes[:most]
        boxes = from_network_input(
            boxes.astype(np.float32), original, self._input_size, self.spec.dialect
        )
        detections = Detections(
            np.multiply(boxes, [*original, *original], dtype=np.float32),  # fractions to pixels
            scores.astype(np.float32),
            classes.astype(np.int32),
            self._names[classes],
            original,
            truncated=len(scores) == most < self.spec.candidate_count,
        )
        self._scheduler.recorder.stage("finish", start, images=1)
        return detections

    def device_seconds(self, images: Sequence[InputImage]) -> float | None:
        """Run a batch as `infer` does, and return the GPU's own time for it, or None on a CPU."""
        rows = np.full((len(images), 2), self.thresholds(), np.float32)
        return self._scheduler.in_slot(
            lambda backend, slot: backend.device_seconds(images, rows, slot)
        )

    def layer_seconds(self, batch: int, runs: int) -> list[LayerSeconds]:
        """The time of each layer in some runs on generated images, from the runtime's profiler."""
        images = textured(self._input_size, 1) * batch
        rows = np.full((batch, 2), self.thresholds(), np.float32)
        return self._scheduler.in_slot(
            lambda backend, slot: backend.layer_seconds(images, rows, slot, runs)
        )

    def thresholds(
        self, conf: float | None = None, iou: float | None = None
    ) -> tuple[float, float]:
        """The `(conf, iou)` that a call with these arguments uses. None is the model's default.

        Raises:
            InputError: One is not from 0 to 1, or differs from the model's fixed thresholds.
        """
        fixed, default = self.metadata.fixed_thresholds, self.metadata.default_thresholds
        if conf is None and iou is None:
            return default
        chosen = (default[0] if conf is None else conf, default[1] if iou is None else iou)
        check_thresholds(*chosen)
        if fixed and not np.allclose(chosen, fixed, rtol=1e-6, atol=0):
            raise InputError(
                f"this model's thresholds are fixed at conf {fixed[0]} and iou {fixed[1]}; "
                f"export it without {option('fixed_thresholds')} to choose others"
            )
        return chosen

    def class_ids(self, classes: Classes | None) -> tuple[int, ...] | None:
        """The ids that a call with these `classes` keeps, or None for all.

        Args:
            classes: A name or an id, or several. Digits that are no class's name are an id.

        Raises:
            InputError: The model has no such class.
        """
        return None if classes is None else class_ids(classes, self.spec.names)

    def _check_call(
        self, conf: float | None, iou: float | None, classes: Classes | None, color: Color
    ) -> CallOptions:
        check_color(color)
        return CallOptions(self.thresholds(conf, iou), self.class_ids(classes), color)

    def _read_rgb(self, image: ImageLike, color: Color) -> HostImage | GpuFrame:
        if isinstance(image, np.ndarray):
            pixels = cast(Pixels, read_image(image))
            return pixels[..., ::-1] if color == "bgr" else pixels
        if is_tensor(image) or isinstance(image, GpuFrame):
            return gpu_frames.read_rgb(image, color, self._resizing_gpu)
        return read_image(image, self.max_pixels)

    def _job(self, image: ImageLike, options: CallOptions) -> Job:
        pixels, original = self.prepare(image, options.color)
        finish = partial(self.finish, original=original, options=options)
        return Job(pixels, options.thresholds, finish)

    def _detached_job(self, image: ImageLike, options: CallOptions) -> Job:
        """The image's job, whose pixels stay as they are when the caller reuses its buffer."""
        if is_tensor(image):
            image = gpu_frames.snapshot(image)
        job = self._job(image, options)
        if isinstance(image, np.ndarray) and np.may_share_memory(job.pixels, image):
            return job._replace(pixels=gpu_frames.snapshot(job.pixels))
        return job

    def _resize_now(self, image: ImageLike, options: CallOptions) -> MakeJob:
        """Read and resize an image at once, so that only its resized pixels wait in the queue."""
        job = self._detached_job(image, options)
        return lambda: job

    def _copy_now(self, image: ImageLike, options: CallOptions) -> MakeJob:
        """Copy what an image holds, and return the function that makes its job on any thread."""
        if isinstance(image, str | os.PathLike):
            file = pin(image)
            # A device states no size, and may have no end to read to.
            if not 0 < stat_of(file).st_size <= LARGEST_COPIED_FILE:
                return self._resize_now(file, options)
            image = with_content(file)
        elif is_tensor(image):
            image = gpu_frames.snapshot(image)
        else:
            image = snapshot(image, self.max_pixels)
        return partial(self._job, image, options)


def _detections_or_raise(result: Detections | InputError) -> Detections:
    if isinstance(result, InputError):
        raise result
    return result


def _failing_later(take: Callable[..., MakeJob], *arguments: object) -> MakeJob:
    """Call `take`. If it fails, return a function that raises its error, in the call's turn."""
    try:
        return take(*arguments)
    except YoloDeployError as error:
        return partial(_raise, error)


def _raise(error: Exception) -> Job:
    raise error


def _working_folder() -> Path | None:
    """The working folder, or None if it has been deleted. An absolute path still works then."""
    with suppress(OSError):
        return Path.cwd()
    return None


def _check_several(images: object) -> None:
    # An array with one axis may hold paths, as a column of a table does.
    lone = hasattr(images, "__dlpack__") and getattr(images, "ndim", 0) in (0, 2, 3)
    if (
        lone
        or is_file_object(images)
        or isinstance(images, str | bytes)
        or not isinstance(images, Iterable)
    ):
        raise InputError("expected several images, such as a list; `predict` takes one")
