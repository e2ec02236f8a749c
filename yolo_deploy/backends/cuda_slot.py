"""A CUDA stream with its buffers: how images of any size reach the graph, and results return."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from yolo_deploy.backends.base import Frame, Thresholds
from yolo_deploy.backends.cuda import Block, Buffer, Cuda, Types, aligned, capture_lock
from yolo_deploy.backends.dlpack import DEFAULT_STREAM, GpuFrame
from yolo_deploy.backends.gpu_resize import GpuResize, plan
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.images.preprocess import to_frame
from yolo_deploy.images.views import Pixels, extent, is_dense, memory_of, size_of
from yolo_deploy.spec.tensors import IMAGES, THRESHOLDS

PIECE_BYTES = 2**20  # each piece crosses the bus while the next is copied into pinned memory
STAGING_BYTES = 2**24  # two 1080p frames; it grows in such steps for a larger one


class Slot:
    """A stream with its buffers and events, for one call at a time. `cleanup` frees them."""

    def __init__(
        self, cuda: Cuda, inputs: Types, outputs: Types, max_batch: int, cleanup: ExitStack
    ) -> None:
        self.cuda, self.cleanup, self.max_batch = cuda, cleanup, max_batch
        self.stream = cuda.call(cuda.api.cudaStreamCreateWithFlags, cuda.api.cudaStreamNonBlocking)
        cleanup.callback(cuda.api.cudaStreamDestroy, self.stream)
        self.frames_ready, self.started, self.finished = (self._new_event() for _ in range(3))
        # The inputs stay in place at every batch size, so the thresholds outlast a call.
        self.inputs = Block(cuda, inputs, max_batch, cleanup, packed=False)
        self.outputs = Block(cuda, outputs, max_batch, cleanup, packed=True)
        self.resize: GpuResize | None = None  # without it, images come at the graph's input size
        self._offsets, _ = self.inputs.layout(max_batch)
        self._image_shape = inputs[IMAGES].shape
        self._image_bytes = math.prod(self._image_shape)
        self._thresholds = b""  # those that the GPU holds
        self._free_staging = cleanup.enter_context(ExitStack())
        self._staging, self._staged = Buffer(cuda, STAGING_BYTES, self._free_staging), 0

    def upload(self, images: Sequence[Frame], thresholds: Thresholds) -> None:
        """Enqueue all that puts a batch into `inputs` on the GPU. The stream must be idle."""
        self._staged = 0
        for index, image in enumerate(images):
            offset = self._offsets[IMAGES] + index * self._image_bytes
            if self.resize and not self._is_ready(image):
                self._upload_resized(image, offset, self.resize)
            else:
                self._upload(np.ascontiguousarray(image).reshape(-1), self.inputs, offset)
        wanted = thresholds.tobytes()
        if THRESHOLDS in self._offsets and not self._thresholds.startswith(wanted):
            self._thresholds = b""  # in case the upload is interrupted
            self._upload(np.frombuffer(wanted, np.uint8), self.inputs, self._offsets[THRESHOLDS])
            self._thresholds = wanted

    def download(self, buffer: Buffer, size: int) -> None:
        """Enqueue the copy of a buffer's first bytes to the host."""
        api = self.cuda.api
        kind = api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self.cuda.call(api.cudaMemcpyAsync, buffer.host, buffer.device, size, kind, self.stream)

    def synchronize(self) -> None:
        """Wait for this stream, and no other."""
        self.cuda.call(self.cuda.api.cudaStreamSynchronize, self.stream)

    def _is_ready(self, image: Frame) -> bool:
        """Whether an image is already what the graph takes, on the host."""
        packed = isinstance(image, np.ndarray) and image.flags.c_contiguous
        return packed and image.shape == self._image_shape

    def _upload_resized(self, image: Frame, offset: int, resize: GpuResize) -> None:
        """Upload the image's memory as it is, unless the GPU has it, and enqueue the kernel."""
        taps, arguments = plan(size_of(image), resize.frame, resize.dialect)
        if isinstance(image, GpuFrame):
            parts, (origin, _) = [taps], extent(image.shape, image.strides)
        else:
            image = image if is_dense(image) else np.ascontiguousarray(image)
            memory, origin = memory_of(image)
            parts = [taps, memory]
        if not self._make_room(sum(aligned(len(part)) for part in parts)):
            small = to_frame(np.asarray(image), resize.frame, resize.dialect)
            self._upload(small.reshape(-1), self.inputs, offset)
            return
        addresses = [self._stage(part) for part in parts]
        if isinstance(image, GpuFrame):
            self._wait_for_producer()
            addresses.append(image.address - origin)
        target = self.inputs.device + offset
        resize.launch(int(self.stream), target, *addresses, origin, *image.strides, *arguments)

    def _wait_for_producer(self) -> None:
        call, api = self.cuda.call, self.cuda.api
        call(api.cudaEventRecord, self.frames_ready, DEFAULT_STREAM)
        call(api.cudaStreamWaitEvent, self.stream, self.frames_ready, 0)

    def _make_room(self, size: int) -> bool:
        """Make so many bytes of the staging buffer free. False if there is no memory for that."""
        if self._staged + size > len(self._staging.memory):
            self.synchronize()  # the earlier images of the batch are then done with the buffer
            self._staged = 0
        if size > len(self._staging.memory):
            with ExitStack() as undo:
                try:
                    larger = math.ceil(size / STAGING_BYTES) * STAGING_BYTES
                    self._staging = Buffer(self.cuda, larger, undo)
                except RuntimeFailure:
                    return False
                with capture_lock:  # freeing waits for the whole GPU
                    self._free_staging.close()
                self._free_staging.push(undo.pop_all())
        return True

    def _stage(self, data: Pixels) -> int:
        """Upload bytes for the next kernel, and return their address on the GPU."""
        start = self._staged
        self._upload(data, self._staging, start)
        self._staged += aligned(len(data))
        return self._staging.device + start

    def _upload(self, data: Pixels, buffer: Buffer, offset: int) -> None:
        call, api = self.cuda.call, self.cuda.api
        kind = api.cudaMemcpyKind.cudaMemcpyHostToDevice
        for start in range(0, len(data), PIECE_BYTES):
            piece, at = data[start : start + PIECE_BYTES], offset + start
            buffer.memory[at : at + len(piece)] = piece
            ends = buffer.device + at, buffer.host + at
            call(api.cudaMemcpyAsync, *ends, len(piece), kind, self.stream)

    def _new_event(self) -> Any:
        event = self.cuda.call(self.cuda.api.cudaEventCreate)
        self.cleanup.callback(self.cuda.api.cudaEventDestroy, event)
        return event
