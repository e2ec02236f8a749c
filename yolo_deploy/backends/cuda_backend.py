"""What TensorRT, ONNX Runtime and PyTorch share on a GPU.

A `CudaBackend` has one `Slot`, a stream with its buffers, for each unit of `concurrency`. A slot
has a `FixedBatch` for each batch size that it runs. A call uploads its images through the slot,
launches the CUDA graph of a `FixedBatch`, and waits for that slot's stream.

This file imports no CUDA package, so that a backend can be imported to ask what it lacks.
"""

from __future__ import annotations

import math
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.backends import driver
from yolo_deploy.backends.base import Backend, InputImage, RunOptions, Thresholds
from yolo_deploy.backends.gpu_frames import GpuFrame
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import require
from yolo_deploy.images.preprocess import resize_as_on_gpu, to_network_input
from yolo_deploy.images.read import Pixels, extent, is_dense, memory_of, size_of
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Size
from yolo_deploy.spec.tensors import (
    IMAGES,
    THRESHOLDS,
    Outputs,
    TensorType,
    input_types,
    output_types,
)

if TYPE_CHECKING:
    from yolo_deploy.backends.cuda_api import Buffer, Cuda
    from yolo_deploy.backends.gpu_resize import GpuResize

ALIGNMENT = 256  # TensorRT needs every address to be a multiple of this
MAX_PADDING = 4  # a batch that padding would make this many times larger runs one image at a time
CHUNK_BYTES = 2**20  # one chunk crosses the bus while the next is copied into pinned memory
STAGING_BYTES = 2**24  # room for two 1080p images; the buffer grows in steps of this size

Types = Mapping[str, TensorType]

# Held while capturing a CUDA graph, and by any step that waits for the whole GPU, since such a step
# would break a capture on another thread.
capture_lock = threading.Lock()


class CudaBackend(Backend):
    """A runtime that runs on our streams and buffers, after our resize kernel."""

    def __init__(self, model: Any, metadata: Metadata, settings: RunOptions) -> None:
        super().__init__(model, metadata, settings)
        self.cuda = driver.open_gpu(settings.gpu or 0)  # first: TensorRT crashes without a driver
        self.inputs, self.outputs = input_types(metadata), output_types(metadata)
        self.cleanup = ExitStack()
        self.batches: list[list[FixedBatch]] = []  # for each slot, in order of size
        self._warned = False
        try:
            with self.cuda.current():
                self.load(model)
                for _ in range(settings.concurrency):
                    types = self.inputs, self.outputs
                    slot = Slot(self.cuda, *types, metadata.max_batch, self.cleanup)
                    self.batches.append(self.create_batches(slot))
                self._enable_resize([batches[0].slot for batches in self.batches])
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def load(self, model: Any) -> None:
        """Load the parts of the model that all slots share."""

    @abstractmethod
    def create_batches(self, slot: Slot) -> list[FixedBatch]:
        """Set up the batch sizes that a slot runs, in order from 1 to `max_batch`."""

    def run(self, images: Sequence[InputImage], thresholds: Thresholds, slot: int) -> Outputs:
        with self.cuda.current():
            parts = [
                batch.run(images[rows], thresholds[rows])
                for batch, rows in self._split(len(images), slot)
            ]
        if len(parts) == 1:
            return Outputs(*parts[0])
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))

    def device_seconds(
        self, images: Sequence[InputImage], thresholds: Thresholds, slot: int
    ) -> float:
        seconds = 0.0
        with self.cuda.current():
            for batch, rows in self._split(len(images), slot):
                batch.run(images[rows], thresholds[rows], timed=True)
                seconds += batch.slot.stream.elapsed_seconds()
        return seconds

    def close(self) -> None:
        with self.cuda.current():
            self.batches.clear()
            self.cleanup.close()

    def warn_no_graph(self, reason: str) -> None:
        """Warn, only the first time, that a CUDA graph could not be captured."""
        if not self._warned:
            message = f"{self.runtime} runs without a CUDA graph, which is slower: {reason}"
            warnings.warn(message, stacklevel=1)
        self._warned = True

    def _split(self, count: int, slot: int) -> Iterator[tuple[FixedBatch, slice]]:
        """Choose the batch size for `count` images, and yield it with the rows of each run."""
        batches = self.batches[slot]
        batch = next(batch for batch in batches if batch.size >= count)
        if batch.size >= MAX_PADDING * count:
            batch = batches[0]
        for start in range(0, count, batch.size):
            yield batch, slice(start, start + batch.size)

    def _enable_resize(self, slots: Sequence[Slot]) -> None:
        """Give the slots the resize kernel if it works on this GPU, and warn if it does not."""
        resize = None
        try:
            require("numba_cuda")
            from yolo_deploy.backends.gpu_resize import GpuResize

            slots[0].resize = GpuResize(self.cuda, self.metadata, self.cleanup)
            for size in slots[0].resize.test_sizes:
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
        """Raise `RuntimeFailure` unless the GPU and the host resize a BGR image alike."""
        image = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)[..., ::-1]
        dialect = self.metadata.spec.dialect
        expected = to_network_input(image, self.metadata.input_size, dialect, resize_as_on_gpu)
        try:
            slot.upload([image], np.ones((1, 2), np.float32))
            slot.stream.download(slot.inputs.buffer, expected.size)
        finally:
            slot.stream.synchronize()
        if wrong := np.count_nonzero(slot.inputs.arrays(1)[IMAGES][0] != expected):
            raise RuntimeFailure(f"in a test frame, {wrong} values differ from the host's")


def graph_sizes(max_batch: int) -> list[int]:
    """The batch sizes that get a CUDA graph: 1, 2, 4, ... and the largest."""
    return sorted({min(2**power, max_batch) for power in range(max_batch.bit_length() + 1)})


class FixedBatch:
    """One batch size in one slot. `infer` enqueues the detector on the slot's stream."""

    def __init__(self, slot: Slot, size: int, infer: Callable[[], None]) -> None:
        self.slot, self.size = slot, size
        self.outputs = slot.outputs.arrays(size)
        _, self._output_bytes = slot.outputs.layout(size)
        self._infer, self._graph = infer, None

    def run(
        self, images: Sequence[InputImage], thresholds: Thresholds, timed: bool = False
    ) -> list[NDArray[Any]]:
        """Run up to `size` images. If `timed`, the stream's timer covers all but the upload."""
        stream = self.slot.stream
        try:
            self.slot.upload(images, thresholds)
            if timed:
                stream.start_timer()
            if self._graph is None:
                self._infer_and_download()
            else:
                stream.launch_graph(self._graph)
            if timed:
                stream.stop_timer()
        except BaseException:
            with suppress(RuntimeFailure):  # a second error would hide the cause
                stream.synchronize()
            raise
        stream.synchronize()
        return [array[: len(images)].copy() for array in self.outputs.values()]

    def warm_up(self) -> None:
        """Run a full batch, so that the runtime does the set-up that it leaves to its first run."""
        black = np.zeros(self.slot.inputs.types[IMAGES].shape, np.uint8)
        self.run([black] * self.size, np.ones((self.size, 2), np.float32))

    def capture(self) -> str | None:
        """After `warm_up`, capture inference and download as a CUDA graph, or return why not."""
        reason = None
        try:
            with capture_lock:
                self._graph = self.slot.stream.capture(self._infer_and_download)
        except RuntimeFailure as error:
            reason = str(error)
        self.warm_up()  # a graph's first launch is slow; without a graph, this tests the stream
        return reason

    def _infer_and_download(self) -> None:
        self._infer()
        self.slot.stream.download(self.slot.outputs.buffer, self._output_bytes)


class Slot:
    """A stream with its buffers, which one call uses at a time. `cleanup` frees them."""

    def __init__(
        self, cuda: Cuda, inputs: Types, outputs: Types, max_batch: int, cleanup: ExitStack
    ) -> None:
        self.cuda, self.max_batch = cuda, max_batch
        self.stream = cuda.create_stream(cleanup)
        # The inputs keep their place at every batch size, so the next call can reuse thresholds.
        self.inputs = Bindings(cuda, inputs, max_batch, cleanup, packed=False)
        self.outputs = Bindings(cuda, outputs, max_batch, cleanup, packed=True)
        self.resize: GpuResize | None = None  # without it, images arrive at the graph's input size
        self._offsets, _ = self.inputs.layout(max_batch)
        self._image_shape = inputs[IMAGES].shape
        self._image_bytes = math.prod(self._image_shape)
        self._uploaded_thresholds = b""
        # Images wait for the resize kernel in the staging buffer.
        self._free_staging = cleanup.enter_context(ExitStack())
        self._staging = cuda.create_buffer(STAGING_BYTES, self._free_staging)
        self._staged_bytes = 0

    def upload(self, images: Sequence[InputImage], thresholds: Thresholds) -> None:
        """Enqueue the copies and resizes that fill `inputs` on the GPU. The stream must be idle."""
        self._staged_bytes = 0
        inputs = self.inputs.buffer
        for index, image in enumerate(images):
            offset = self._offsets[IMAGES] + index * self._image_bytes
            if self.resize and not self._is_graph_input(image):
                self._upload_resized(image, offset, self.resize)
            else:
                self._copy(np.ascontiguousarray(image).reshape(-1), inputs, offset)
        wanted = thresholds.tobytes()
        if THRESHOLDS in self._offsets and not self._uploaded_thresholds.startswith(wanted):
            self._uploaded_thresholds = b""  # in case the upload is interrupted
            self._copy(np.frombuffer(wanted, np.uint8), inputs, self._offsets[THRESHOLDS])
            self._uploaded_thresholds = wanted

    def _is_graph_input(self, image: InputImage) -> bool:
        """Whether an image is a contiguous array of the graph's input size."""
        contiguous = isinstance(image, np.ndarray) and image.flags.c_contiguous
        return contiguous and image.shape == self._image_shape

    def _upload_resized(self, image: InputImage, offset: int, resize: GpuResize) -> None:
        """Stage the filter's taps, and the image if it is on the host, and launch the kernel."""
        taps, geometry = resize.parameters(size_of(image))
        if isinstance(image, GpuFrame):
            origin, _ = extent(image.shape, image.strides)
            parts = [taps]
        else:
            image = image if is_dense(image) else np.ascontiguousarray(image)
            memory, origin = memory_of(image)
            parts = [taps, memory]
        if not self._make_room(sum(_aligned(len(part)) for part in parts)):
            resized = to_network_input(np.asarray(image), resize.target_size, resize.dialect)
            self._copy(resized.reshape(-1), self.inputs.buffer, offset)
            return
        addresses = [self._stage(part) for part in parts]
        if isinstance(image, GpuFrame):
            self.stream.wait_for_default_stream()
            addresses.append(image.address - origin)
        target = self.inputs.buffer.device + offset
        resize.launch(self.stream, target, *addresses, origin, *image.strides, *geometry)

    def _make_room(self, size: int) -> bool:
        """Make `size` bytes of the staging buffer free. Returns False if memory has run out."""
        capacity = len(self._staging.memory)
        if self._staged_bytes + size > capacity:
            self.stream.synchronize()  # the batch's earlier images are then done with the buffer
            self._staged_bytes = 0
        if size > capacity:
            larger = math.ceil(size / STAGING_BYTES) * STAGING_BYTES
            with ExitStack() as free_larger:
                try:
                    self._staging = self.cuda.create_buffer(larger, free_larger)
                except RuntimeFailure:
                    return False
                with capture_lock:  # freeing memory waits for the whole GPU
                    self._free_staging.close()
                self._free_staging.push(free_larger.pop_all())
        return True

    def _stage(self, data: Pixels) -> int:
        """Upload bytes to the staging buffer, and return their address on the GPU."""
        start = self._staged_bytes
        self._copy(data, self._staging, start)
        self._staged_bytes += _aligned(len(data))
        return self._staging.device + start

    def _copy(self, data: Pixels, buffer: Buffer, offset: int) -> None:
        """Copy bytes into a buffer's pinned memory, and upload them, a chunk at a time."""
        for start in range(0, len(data), CHUNK_BYTES):
            chunk, at = data[start : start + CHUNK_BYTES], offset + start
            buffer.memory[at : at + len(chunk)] = chunk
            self.stream.upload(buffer, at, len(chunk))


class Bindings:
    """The graph's inputs, or its outputs, side by side in one buffer for `max_batch` images.

    If `packed`, a smaller batch's tensors lie together at the start, so one short copy moves them.
    """

    def __init__(
        self, cuda: Cuda, types: Types, max_batch: int, cleanup: ExitStack, packed: bool
    ) -> None:
        self.types, self._max_batch, self._packed = types, max_batch, packed
        _, size = self.layout(max_batch)
        self.buffer = cuda.create_buffer(size, cleanup)

    def layout(self, batch: int) -> tuple[dict[str, int], int]:
        """Each tensor's offset in the buffer, and their total size, in bytes."""
        rows = batch if self._packed else self._max_batch
        offsets, end = {}, 0
        for name, (dtype, shape) in self.types.items():
            offsets[name] = end
            end += _aligned(rows * math.prod(shape) * np.dtype(dtype).itemsize)
        return offsets, end

    def arrays(self, batch: int) -> dict[str, NDArray[Any]]:
        """Each tensor of a batch, as a view of the pinned memory."""
        offsets, _ = self.layout(batch)
        return {
            name: np.ndarray((batch, *shape), dtype, self.buffer.memory, offsets[name])
            for name, (dtype, shape) in self.types.items()
        }

    def addresses(self, batch: int) -> dict[str, int]:
        """The address of each tensor of a batch on the GPU."""
        offsets, _ = self.layout(batch)
        return {name: self.buffer.device + offset for name, offset in offsets.items()}


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
