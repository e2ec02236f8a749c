"""CUDA's devices, memory, streams and graphs, with every status checked.

This is the only file that imports cuda-bindings, and `driver.open_gpu` is the way into it.
Whatever a method creates is freed by the `cleanup` stack that the method is given.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver, runtime
from numpy.typing import NDArray

from yolo_deploy.errors import RuntimeFailure


class Buffer(NamedTuple):
    """Pinned memory on the host, and the same amount of memory on the GPU."""

    host: int
    device: int
    memory: NDArray[np.uint8]  # the pinned memory as an array


class Cuda:
    """One GPU. Use it, and its streams, only inside a `with cuda.current()` block."""

    def __init__(self, index: int) -> None:
        self.index = index
        with RuntimeFailure.explaining("cannot load CUDA", RuntimeError):
            count = _call(runtime.cudaGetDeviceCount)
        if index >= count:
            raise RuntimeFailure(f"cuda:{index} is not available: there are {count} GPUs")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's GPU, and restore the application's choice afterwards."""
        previous = _call(runtime.cudaGetDevice)
        had_context = int(driver.cuCtxGetCurrent()[1] or 0)
        # In the default mode, our calls fail while ONNX Runtime captures a graph on another thread.
        thread_local = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        previous_mode = _call(runtime.cudaThreadExchangeStreamCaptureMode, thread_local)
        try:
            _call(runtime.cudaSetDevice, self.index)
            yield
        finally:
            runtime.cudaThreadExchangeStreamCaptureMode(previous_mode)
            if previous != self.index and had_context:
                _call(runtime.cudaSetDevice, previous)
            elif previous != self.index:  # selecting GPU 0 would create a context on it
                driver.cuCtxSetCurrent(0)

    def allocate(self, size: int, cleanup: ExitStack) -> int:
        """Allocate memory on the GPU, and return its address."""
        address: int = _call(runtime.cudaMalloc, max(size, 1))  # 0 bytes would give address 0
        cleanup.callback(runtime.cudaFree, address)
        return address

    def create_buffer(self, size: int, cleanup: ExitStack) -> Buffer:
        """Allocate `size` bytes of pinned memory, and `size` bytes on the GPU."""
        host = _call(runtime.cudaMallocHost, size)
        cleanup.callback(runtime.cudaFreeHost, host)
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host))
        return Buffer(host, self.allocate(size, cleanup), memory)

    def create_stream(self, cleanup: ExitStack) -> "Stream":
        """Create a stream that does not synchronise with the default stream."""
        handle = _call(runtime.cudaStreamCreateWithFlags, runtime.cudaStreamNonBlocking)
        cleanup.callback(runtime.cudaStreamDestroy, handle)
        return Stream(handle, cleanup)

    def load_kernel(self, cubin: bytes, name: bytes, cleanup: ExitStack) -> Any:
        """Load a compiled kernel, for `Stream.launch_kernel`."""
        module = _call(driver.cuModuleLoadData, cubin)
        cleanup.callback(driver.cuModuleUnload, module)
        return _call(driver.cuModuleGetFunction, module, name)

    def copy_to_host(self, address: int, size: int) -> NDArray[np.uint8]:
        """Wait for the default stream, and return a copy of these bytes of the GPU's memory."""
        memory = np.empty(size, np.uint8)
        kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _call(runtime.cudaMemcpy, memory.ctypes.data, address, size, kind)
        return memory


class Stream:
    """A queue of work for a GPU. Only `synchronize` waits until the work is done."""

    def __init__(self, handle: Any, cleanup: ExitStack) -> None:
        self.pointer = int(handle)  # the form in which other libraries take a stream
        self._handle, self._cleanup = handle, cleanup
        self._default_stream_done = self._create_event()
        self._started = self._create_event()
        self._stopped = self._create_event()

    def upload(self, buffer: Buffer, offset: int, size: int) -> None:
        """Copy a range of a buffer from the host to the GPU."""
        target, source = buffer.device + offset, buffer.host + offset
        kind = runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        _call(runtime.cudaMemcpyAsync, target, source, size, kind, self._handle)

    def download(self, buffer: Buffer, size: int) -> None:
        """Copy the first `size` bytes of a buffer from the GPU to the host."""
        kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _call(runtime.cudaMemcpyAsync, buffer.host, buffer.device, size, kind, self._handle)

    def launch_kernel(
        self, kernel: Any, blocks: int, threads: int, arguments: Sequence[int]
    ) -> None:
        """Run a kernel whose parameters, addresses included, are all 64-bit integers."""
        dimensions = blocks, 1, 1, threads, 1, 1
        parameters = tuple(arguments), (ctypes.c_int64,) * len(arguments)
        _call(driver.cuLaunchKernel, kernel, *dimensions, 0, self.pointer, parameters, 0)

    def launch_graph(self, graph: Any) -> None:
        """Run a CUDA graph that `capture` returned."""
        _call(runtime.cudaGraphLaunch, graph, self._handle)

    def wait_for_default_stream(self) -> None:
        """Hold later work back until all that the default stream has queued so far is done."""
        _call(runtime.cudaEventRecord, self._default_stream_done, runtime.cudaStreamLegacy)
        _call(runtime.cudaStreamWaitEvent, self._handle, self._default_stream_done, 0)

    def synchronize(self) -> None:
        """Wait for this stream, and for no other."""
        _call(runtime.cudaStreamSynchronize, self._handle)

    def start_timer(self) -> None:
        """Mark the start of the work that `elapsed_seconds` measures."""
        _call(runtime.cudaEventRecord, self._started, self._handle)

    def stop_timer(self) -> None:
        """Mark the end of the work that `elapsed_seconds` measures."""
        _call(runtime.cudaEventRecord, self._stopped, self._handle)

    def elapsed_seconds(self) -> float:
        """The GPU's time between the two marks. Call `synchronize` first."""
        milliseconds: float = _call(runtime.cudaEventElapsedTime, self._started, self._stopped)
        return milliseconds / 1000

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """Record the work that `enqueue` puts on this stream as a CUDA graph, without running it.

        Raises:
            RuntimeFailure: The work cannot be captured. The stream can still be used.
        """
        try:
            recording = self._record(enqueue)
            try:
                graph = _call(runtime.cudaGraphInstantiate, recording, 0)
            finally:
                runtime.cudaGraphDestroy(recording)
        except RuntimeFailure:
            runtime.cudaGetLastError()  # clears the error, which would fail a later call
            raise
        self._cleanup.callback(runtime.cudaGraphExecDestroy, graph)
        return graph

    def _record(self, enqueue: Callable[[], None]) -> Any:
        thread_local = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _call(runtime.cudaStreamBeginCapture, self._handle, thread_local)
        try:
            enqueue()
        except BaseException:
            # This status is not raised, because it would hide the cause.
            status, unused = runtime.cudaStreamEndCapture(self._handle)
            if status == runtime.cudaError_t.cudaSuccess:
                runtime.cudaGraphDestroy(unused)
            raise
        return _call(runtime.cudaStreamEndCapture, self._handle)

    def _create_event(self) -> Any:
        event = _call(runtime.cudaEventCreate)
        self._cleanup.callback(runtime.cudaEventDestroy, event)
        return event


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a function of `runtime` or `driver`. Return its value, or raise `RuntimeFailure`."""
    result = function(*arguments)
    status = result[0]
    if int(status):
        from_runtime = isinstance(status, runtime.cudaError_t)
        describe = runtime.cudaGetErrorString if from_runtime else driver.cuGetErrorString
        raise RuntimeFailure(f"{describe(status)[1].decode()} ({function.__name__})")
    return result[1] if len(result) > 1 else None
