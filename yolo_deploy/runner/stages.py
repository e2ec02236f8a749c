"""The stages of a call: read and resize, run the graph, build `Detections`."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from yolo_deploy.backends import dlpack
from yolo_deploy.backends.base import Backend, Frame
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import InputError
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.files import check_size
from yolo_deploy.images.preprocess import boxes_in_pixels, to_frame
from yolo_deploy.images.read import (
    Color,
    ImageLike,
    pin,
    read_image,
    snapshot,
    stat_of,
    with_content,
)
from yolo_deploy.images.resize import resize
from yolo_deploy.images.threads import Threads
from yolo_deploy.images.views import pixels_of, size_of
from yolo_deploy.runner.batcher import MAX_READERS, Job
from yolo_deploy.runner.class_filter import Classes, class_ids, of_classes
from yolo_deploy.runner.slots import Slots
from yolo_deploy.spec.metadata import check_thresholds
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.spec import Size
from yolo_deploy.spec.tensors import Outputs

LARGEST_COPIED_FILE = 32 << 20  # bytes; a larger file waits as its resized pixels


class Prepared(NamedTuple):
    """An image as the backend takes it, and the size that it came in."""

    pixels: Frame
    original: Size


class Options(NamedTuple):
    """A call's arguments, checked and with the defaults filled in."""

    thresholds: tuple[float, float]
    class_ids: tuple[int, ...] | None
    color: Color


class Stages:
    """What every call of a `Runner` is made of. Measurements use the stages one by one."""

    def __init__(self, backend: Backend, max_pixels: int | None = None) -> None:
        self.max_pixels = max_pixels
        self.metadata, self.spec = backend.metadata, backend.metadata.spec
        self.runtime = backend.runtime
        self.device, self.precision = backend.settings.device, backend.settings.precision
        self._names = np.array(self.spec.names)
        self._slots = Slots(backend)
        self._resizing_gpu = backend.settings.gpu if backend.resizes else None
        threads = min(backend.settings.threads or usable_cores(), MAX_READERS)
        self._threads = Threads(1 if backend.resizes else threads)
        fast = self.metadata.fast_resize and self.device == "cpu"  # a GPU's pixels are always exact
        self._resize = functools.partial(resize, fast=fast, threads=self._threads)

    def thresholds(
        self, conf: float | None = None, iou: float | None = None
    ) -> tuple[float, float]:
        """The `(conf, iou)` that a call with these arguments uses. None is the model's default.

        Raises:
            InputError: One is not from 0 to 1, or differs from the model's fixed thresholds.
        """
        fixed = self.metadata.fixed_thresholds
        default = fixed or (self.metadata.conf, self.spec.dialect.iou)
        if conf is None and iou is None:
            return default
        chosen = (default[0] if conf is None else conf, default[1] if iou is None else iou)
        check_thresholds(*chosen)
        if fixed and not np.allclose(chosen, fixed, rtol=1e-6, atol=0):
            raise InputError(
                f"this model's thresholds are fixed at conf {fixed[0]} and iou {fixed[1]}; "
                "export it without --fixed-thresholds to choose others"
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

    def prepare(self, image: ImageLike, color: Color = "rgb") -> Prepared:
        """Read an image, as `predict` takes it, and resize it unless the GPU will.

        The pixels may be a view of the caller's array or tensor.

        Raises:
            InputError: The image is unreadable, too large, or not of the model's `source_size`.
        """
        if hasattr(image, "__dlpack__") or isinstance(image, dlpack.GpuFrame):  # decoded already
            rgb = dlpack.read_rgb(image, color, self._resizing_gpu)
        else:
            rgb = read_image(image, self.max_pixels)
        original, source = size_of(rgb), self.metadata.source_size
        check_size(original, self.max_pixels)
        if source and original != source:
            raise InputError(
                f"the image is {original}, and this model takes only {source} (--source-size)"
            )
        if isinstance(rgb, dlpack.GpuFrame):
            return Prepared(rgb, original)
        if self._resizing_gpu is not None:
            return Prepared(pixels_of(rgb), original)
        pixels = to_frame(rgb, self.metadata.input_size, self.spec.dialect, self._resize)
        return Prepared(pixels, original)

    def infer(self, images: Sequence[Frame], thresholds: tuple[float, float]) -> Outputs:
        """Run exactly this batch, and return the graph's outputs. The caller owns them.

        Args:
            images: The pixels of 1 to `max_batch` prepared images. They are not checked again.
            thresholds: The `(conf, iou)` of all of them.

        Raises:
            RuntimeFailure: The runtime failed, or the Runner is closed.
        """
        return self._slots.run(images, [thresholds] * len(images))

    def device_seconds(self, images: Sequence[Frame]) -> float | None:
        """Run a batch as `infer` does, and return the GPU's own time for it, or None on a CPU."""
        rows = np.full((len(images), 2), self.thresholds(), np.float32)
        return self._slots.use(lambda backend, slot: backend.device_seconds(images, rows, slot))

    def finish(
        self, outputs: Outputs, index: int, original: Size, options: Options | None = None
    ) -> Detections | InputError:
        """The detections of image `index` in a batch, in pixels of its `original` size.

        `options` may name the classes to keep. Where the network's output is not finite, the
        error is returned, not raised, since it concerns only this image.
        """
        count = outputs.counts[index, 0]
        if count < 0:
            message = "the network's output is not finite for this image."
            if self.precision == "fp16":
                message += " Export it again with --images like this one."
            return InputError(message)
        used = index, slice(count)
        found = Found(outputs.boxes[used], outputs.scores[used], outputs.classes[used])
        if options and options.class_ids is not None:
            output = outputs.network_output[index]
            found = of_classes(found, output, options.thresholds, options.class_ids, self.metadata)
        most = self.metadata.max_det
        boxes, scores, classes = found.boxes[:most], found.scores[:most], found.classes[:most]
        return Detections(
            boxes_in_pixels(boxes.astype(np.float32), original, self.metadata),
            scores.astype(np.float32),
            classes.astype(np.int32),
            self._names[classes],
            original,
            truncated=len(scores) == most < self.spec.candidate_count,
        )

    def _job(self, image: ImageLike, options: Options) -> Job:
        pixels, original = self.prepare(image, options.color)
        finish = functools.partial(self.finish, original=original, options=options)
        return Job(pixels, options.thresholds, finish)

    def _detached_job(self, image: ImageLike, options: Options) -> Job:
        """The image's job, whose pixels stay as they are when the caller reuses its buffer."""
        if dlpack.is_tensor(image):
            image = dlpack.snapshot(image)
        job = self._job(image, options)
        if isinstance(image, np.ndarray) and np.may_share_memory(job.pixels, image):
            return job._replace(pixels=dlpack.snapshot(job.pixels))
        return job

    def _resize_now(self, image: ImageLike, options: Options) -> Callable[[], Job]:
        """As `_copy_now`, but all the work is done here, and only the small frame waits."""
        job = self._detached_job(image, options)
        return lambda: job

    def _copy_now(self, image: ImageLike, options: Options) -> Callable[[], Job]:
        """Copy what an image holds, and return the function that makes its job on any thread."""
        if isinstance(image, str | os.PathLike):
            file = pin(image)
            # A device states no size, and may have no end to read to.
            if not 0 < stat_of(file).st_size <= LARGEST_COPIED_FILE:
                return self._resize_now(file, options)
            image = with_content(file)
        elif dlpack.is_tensor(image):
            image = dlpack.snapshot(image)
        else:
            image = snapshot(image, self.max_pixels)
        return functools.partial(self._job, image, options)
