"""What every runtime shares on a GPU: slots, batches of fixed sizes, and CUDA graphs."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.backends.base import Backend, Frame, Settings, Thresholds
from yolo_deploy.backends.cuda import Cuda, capture_lock
from yolo_deploy.backends.cuda_slot import Slot
from yolo_deploy.backends.gpu_resize import GpuResize
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.images.preprocess import to_frame
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Size
from yolo_deploy.spec.tensors import IMAGES, Outputs, input_types, output_types

MOST_PADDING = 4  # a batch that would grow this many times is run an image at a time


def graph_sizes(max_batch: int) -> list[int]:
    """The batch sizes that get a CUDA graph: 1, 2, 4, ... and the largest."""
    return sorted({min(2**power, max_batch) for power in range(max_batch.bit_length() + 1)})


class FixedBatch:
    """One batch size in one slot. `work` enqueues the detector on the slot's stream."""

    def __init__(self, slot: Slot, size: int, work: Callable[[], None]) -> None:
        self.slot, self.size, self.work = slot, size, work
        self.outputs = slot.outputs.arrays(size)
        _, self.output_bytes = slot.outputs.layout(size)
        self.graph = None

    def run(
        self, images: Sequence[Frame], thresholds: Thresholds, timed: bool = False
    ) -> list[NDArray[Any]]:
        """Run up to `size` images. If `timed`, the slot's events enclose all but the upload."""
        slot, call, api = self.slot, self.slot.cuda.call, self.slot.cuda.api
        try:
            slot.upload(images, thresholds)
            if timed:
                call(api.cudaEventRecord, slot.started, slot.stream)
            if self.graph is None:
                self._enqueue()
            else:
                call(api.cudaGraphLaunch, self.graph, slot.stream)
            if timed:
                call(api.cudaEventRecord, slot.finished, slot.stream)
        except BaseException:
            api.cudaStreamSynchronize(slot.stream)  # its error would hide the cause
            raise
        slot.synchronize()
        return [array[: len(images)].copy() for array in self.outputs.values()]

    def warm_up(self) -> None:
        """Run a full batch, so that `work` sets up whatever it needs on first use."""
        black = np.zeros(self.slot.inputs.types[IMAGES].shape, np.uint8)
        self.run([black] * self.size, np.ones((self.size, 2), np.float32))

    def capture(self) -> str | None:
        """After a warm-up, make the work and the download one CUDA graph, or return why not."""
        reason = None
        try:
            self.graph = self._record()
            self.slot.cleanup.callback(self.slot.cuda.api.cudaGraphExecDestroy, self.graph)
        except RuntimeFailure as error:
            self.slot.cuda.api.cudaGetLastError()  # which clears it
            reason = str(error)
        self.warm_up()  # a graph's first launch is slow; without one, the stream must still work
        return reason

    def _record(self) -> Any:
        cuda, api, stream = self.slot.cuda, self.slot.cuda.api, self.slot.stream
        with capture_lock:
            cuda.call(api.cudaStreamBeginCapture, stream, cuda.thread_local)
            try:
                self._enqueue()
            except BaseException:
                status, unused = api.cudaStreamEndCapture(stream)  # its error would hide the cause
                if status == api.cudaError_t.cudaSuccess:
                    api.cudaGraphDestroy(unused)
                raise
            recording = cuda.call(api.cudaStreamEndCapture, stream)
        try:
            return cuda.call(api.cudaGraphInstantiate, recording, 0)
        finally:
            api.cudaGraphDestroy(recording)

    def _enqueue(self) -> None:
        self.work()
        self.slot.download(self.slot.outputs, self.output_bytes)


class CudaBackend(Backend):
    """A runtime that works on our streams and buffers, behind our resize kernel."""

    warned = False

    def __init__(self, model: Any, metadata: Metadata, settings: Settings) -> None:
        super().__init__(model, metadata, settings)
        self.cuda = Cuda(settings.gpu or 0)  # first, since TensorRT crashes without a driver
        self.inputs, self.outputs = input_types(metadata), output_types(metadata)
        self.cleanup = ExitStack()
        self.batches: list[list[FixedBatch]] = []  # for each slot, by rising size from 1
        try:
            with self.cuda.current():
                self.load(model)
                for _ in range(settings.concurrency):
                    types = self.inputs, self.outputs
                    slot = Slot(self.cuda, *types, metadata.max_batch, self.cleanup)
                    self.batches.append(self.fill(slot))
                self._start_resizing([batches[0].slot for batches in self.batches])
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def load(self, model: Any) -> None:
        """Open what all slots share."""

    @abstractmethod
    def fill(self, slot: Slot) -> list[FixedBatch]:
        """The batch sizes that a slot runs, rising from 1 to `max_batch`."""

    def run(self, images: Sequence[Frame], thresholds: Thresholds, slot: int) -> Outputs:
        with self.cuda.current():
            parts = [
                batch.run(images[rows], thresholds[rows])
                for batch, rows in self._split(len(images), slot)
            ]
        if len(parts) == 1:
            return Outputs(*parts[0])
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))

    def device_seconds(self, images: Sequence[Frame], thresholds: Thresholds, slot: int) -> float:
        milliseconds = 0.0
        with self.cuda.current():
            for batch, rows in self._split(len(images), slot):
                batch.run(images[rows], thresholds[rows], timed=True)
                events = batch.slot.started, batch.slot.finished
                milliseconds += self.cuda.call(self.cuda.api.cudaEventElapsedTime, *events)
        return milliseconds / 1000

    def close(self) -> None:
        with self.cuda.current():
            self.batches.clear()
            self.cleanup.close()

    def warn_no_graph(self, reason: str) -> None:
        """Say, once, that calls will be slower than they could be."""
        if not self.warned:
            message = f"{self.runtime} runs without a CUDA graph, which is slower: {reason}"
            warnings.warn(message, stacklevel=1)
        self.warned = True

    def _start_resizing(self, slots: Sequence[Slot]) -> None:
        """Give the slots the resize kernel if it works here, and else warn."""
        resize = None
        try:
            slots[0].resize = GpuResize(self.cuda, self.metadata, self.cleanup)
            for size in _test_sizes(self.metadata):
                self._check_resize(slots[0], size)
            resize = slots[0].resize
        except Exception as error:  # the compilers raise many kinds
            reason = str(error).strip().partition("\n")[0] or repr(error)
            message = f"frames are resized on the host, not the GPU, which is slower: {reason}"
            warnings.warn(message, stacklevel=1)
        for slot in slots:
            slot.resize = resize
        self.resizes = resize is not None

    def _check_resize(self, slot: Slot, size: Size) -> None:
        """Raise `RuntimeFailure` unless a BGR frame of this size gets the pixels of the host."""
        frame = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)[..., ::-1]
        expected = to_frame(frame, self.metadata.input_size, self.metadata.spec.dialect)
        try:
            slot.upload([frame], np.ones((1, 2), np.float32))
            slot.download(slot.inputs, expected.size)
        finally:
            slot.synchronize()
        if wrong := np.count_nonzero(slot.inputs.arrays(1)[IMAGES][0] != expected):
            raise RuntimeFailure(f"in a test frame, {wrong} values differ from the host's")

    def _split(self, count: int, slot: int) -> Iterator[tuple[FixedBatch, slice]]:
        batches = self.batches[slot]
        batch = next(batch for batch in batches if batch.size >= count)
        if batch.size >= MOST_PADDING * count:
            batch = batches[0]
        for start in range(0, count, batch.size):
            yield batch, slice(start, start + batch.size)


def _test_sizes(metadata: Metadata) -> list[Size]:
    """The sizes of the frames that the resize kernel is tried on."""
    if metadata.source_size:  # the model takes no other size
        return [metadata.source_size]
    # Pillow may take its two passes in one order for a wide frame, and in the other for a tall one.
    width, height = metadata.input_size
    return [Size(2 * width + 101, height + 37), Size(width + 37, 2 * height + 101)]
