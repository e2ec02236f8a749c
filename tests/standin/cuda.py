"""A strict stand-in for the functions of cuda-bindings. A pass on it is no GPU result.

Work on a stream happens only when the stream is synchronised, and new memory is not zero.
"""

import ctypes
import enum
import itertools
import threading
from dataclasses import dataclass, field

import numpy as np

from tests.standin.driver import Library
from tests.standin.kernel import resize_on_cpu


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorNoKernelImageForDevice = 209
    cudaErrorStreamCaptureInvalidated = 901


OK = Status.cudaSuccess
REASONS = {
    2: b"out of memory",
    209: b"no kernel image is available",
    901: b"operation failed due to a previous error during capture",
}


@dataclass
class Resource:
    kind: str
    device: int
    memory: object = None
    size: int = 0
    work: list = field(default_factory=list)


class Runtime:
    cudaError_t = Status
    cudaStreamNonBlocking = 1
    cudaMemcpyKind = enum.IntEnum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")
    cudaStreamCaptureMode = enum.IntEnum(
        "cudaStreamCaptureMode", "cudaStreamCaptureModeGlobal cudaStreamCaptureModeThreadLocal"
    )
    cudaStreamLegacy = 1

    def __init__(self):
        self.live, self.violations, self.calls = {}, [], []
        self.allocations_left, self.no_kernels = float("inf"), False
        self.capturing, self.capture_broken, self.last_error = None, False, OK
        self.default_stream = []  # its work, which only an event or a blocking copy waits for
        self.clock = 0  # in milliseconds: each run of a network takes one
        self.library = Library()
        self._handles, self._thread = itertools.count(10), threading.local()

    # The rules

    def require(self, holds, rule):
        if not holds:
            self.violations.append(rule)
            raise AssertionError(rule)

    @property
    def device(self):
        return getattr(self._thread, "device", 0)

    @property
    def capture_mode(self):
        default = self.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal
        return getattr(self._thread, "mode", default)

    def resource(self, handle, kind):
        found = self.live.get(handle)
        self.require(found and found.kind == kind, f"{handle} is no live {kind}")
        self.require(found.device == self.device, f"the {kind} belongs to another device")
        return found

    def span(self, address, size, kind):
        blocks = ((start, block) for start, block in list(self.live.items()) if block.kind == kind)
        inside = any(start <= address <= start + block.size - size for start, block in blocks)
        self.require(inside, f"{size} bytes lie outside all {kind}")
        return (ctypes.c_byte * size).from_address(address)

    def allocation_at(self, address):
        for start, block in list(self.live.items()):
            if block.kind == "device memory" and start <= address < start + block.size:
                return start, block
        return self.require(False, "an address is in no device memory")

    def rest_of_allocation(self, address):
        start, block = self.allocation_at(address)
        size = start + block.size - address
        return np.frombuffer(self.span(address, size, "device memory"), np.uint8)

    @property
    def machine_code(self):
        return "SM {}.{}".format(*self.library.architecture).encode()

    def enqueue(self, stream, work):
        self.resource(stream, "stream").work.append(work)

    def drain(self, work):
        while work:
            work.pop(0)()

    def _create(self, kind, **fields):
        self.live[handle := next(self._handles)] = Resource(kind, self.device, **fields)
        return OK, handle

    def _allocate(self, size, kind):
        self.require(self.capturing is None, "allocation during a capture")
        self.calls.append("allocate")
        if (left := self.allocations_left) < 1:
            return Status.cudaErrorMemoryAllocation, None
        self.allocations_left = left - 1
        memory = np.full(size + 256, 0x7F, np.uint8)
        address = -(-memory.ctypes.data // 256) * 256
        self.live[address] = Resource(kind, self.device, memory, size)
        return OK, address

    def _destroy(self, handle, kind):
        self.resource(handle, kind)
        del self.live[handle]
        return (OK,)

    # The API

    def cudaGetErrorString(self, error):
        return OK, REASONS[error]

    def cudaGetLastError(self):
        error, self.last_error = self.last_error, OK
        return (error,)

    def cudaThreadExchangeStreamCaptureMode(self, mode):
        previous, self._thread.mode = self.capture_mode, mode
        return OK, previous

    def cudaGetDeviceCount(self):
        return OK, 2

    def cudaGetDevice(self):
        return OK, self.device

    def cudaSetDevice(self, device):
        self._thread.device = device
        self.calls.append(f"use {device}")
        return (OK,)

    def cuCtxGetCurrent(self):
        return OK, int(hasattr(self._thread, "device"))

    def cuCtxSetCurrent(self, ctx):
        self.require(ctx == 0, "only unbinding is modelled")
        del self._thread.device
        return (OK,)

    def cudaMalloc(self, size):
        return self._allocate(size, "device memory")

    def cudaMallocHost(self, size):
        return self._allocate(size, "pinned memory")

    def cudaFree(self, devPtr):
        return self._destroy(devPtr, "device memory")

    def cudaFreeHost(self, ptr):
        return self._destroy(ptr, "pinned memory")

    def cudaStreamCreateWithFlags(self, flags):
        self.require(flags == self.cudaStreamNonBlocking, "a blocking stream")
        return self._create("stream")

    def cudaStreamDestroy(self, stream):
        return self._destroy(stream, "stream")

    def cudaStreamSynchronize(self, stream):
        self.require(self.capturing != stream, "synchronising a stream that is being captured")
        local = self.capture_mode.name.endswith("ThreadLocal")
        self.require(local, "this would fail during a global capture on another thread")
        self.drain(self.resource(stream, "stream").work)
        return (OK,)

    def cudaEventCreate(self):
        return self._create("event")

    def cudaEventDestroy(self, event):
        return self._destroy(event, "event")

    def cudaEventRecord(self, event, stream):
        mark = self.resource(event, "event")
        mark.memory = None
        if stream == self.cudaStreamLegacy:
            mark.work = self.default_stream
        else:
            self.enqueue(stream, lambda: setattr(mark, "memory", self.clock))
        return (OK,)

    def cudaStreamWaitEvent(self, stream, event, flags):
        earlier = self.resource(event, "event").work
        self.enqueue(stream, lambda: self.drain(earlier))
        return (OK,)

    def cudaEventElapsedTime(self, start, end):
        first, last = (self.resource(event, "event").memory for event in (start, end))
        self.require(None not in (first, last), "timing an event that has not happened")
        return OK, float(last - first)

    def cuModuleLoadData(self, image):
        self.require(image == self.machine_code, "machine code for another architecture")
        if self.no_kernels:
            return Status.cudaErrorNoKernelImageForDevice, None
        return self._create("module")

    def cuModuleUnload(self, hmod):
        return self._destroy(hmod, "module")

    def cuModuleGetFunction(self, hmod, name):
        return OK, hmod

    def cuLaunchKernel(
        self, f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes,
        hStream, kernelParams, extra,
    ):  # fmt: skip
        self.resource(f, "module")
        values, kinds = kernelParams
        self.require(all(type(value) is int for value in values), "an argument is no plain int")
        self.require([ctypes.sizeof(kind) for kind in kinds] == [8] * len(values), "wrong sizes")
        self.calls.append("resize")

        def run():
            frame, taps, pixels = map(self.rest_of_allocation, values[:3])
            resize_on_cpu()(frame, taps[: len(taps) // 4 * 4].view(np.int32), pixels, *values[3:])

        self.enqueue(hStream, run)
        return (OK,)

    def cudaMemcpy(self, dst, src, count, kind):
        self.require(kind.name.endswith("DeviceToHost"), "only downloads are modelled")
        source = self.span(src, count, "device memory")
        _, block = self.allocation_at(src)
        self.require(block.device == self.device, "another GPU's default stream")
        self.calls.append("download a frame")
        self.drain(self.default_stream)
        ctypes.memmove(dst, source, count)
        return (OK,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        sides = kind.name.removeprefix("cudaMemcpy").split("To")
        source, target = ({"Host": "pinned memory", "Device": "device memory"}[s] for s in sides)
        self.calls.append("upload" if sides[0] == "Host" else "download")
        self.enqueue(
            stream,
            lambda: ctypes.memmove(
                self.span(dst, count, target), self.span(src, count, source), count
            ),
        )
        return (OK,)

    def cudaStreamBeginCapture(self, stream, mode):
        self.require(self.capturing is None, "two captures at once")
        self.require(not self.resource(stream, "stream").work, "capturing a busy stream")
        self.capturing = stream
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        self.require(self.capturing == stream, "ending a capture that never began")
        self.capturing, queue = None, self.resource(stream, "stream")
        work, queue.work = queue.work, []
        if self.capture_broken:
            self.capture_broken, self.last_error = False, Status.cudaErrorStreamCaptureInvalidated
            return self.last_error, None
        return self._create("graph", work=work)

    def cudaGraphInstantiate(self, graph, flags):
        return self._create("executable graph", work=self.resource(graph, "graph").work)

    def cudaGraphLaunch(self, graphExec, stream):
        self.calls.append("launch")
        queue = self.resource(stream, "stream").work
        graph = self.resource(graphExec, "executable graph").work
        self.require(not set(graph) & set(queue), "two callers on one stream")
        queue += graph
        return (OK,)

    def cudaGraphDestroy(self, graph):
        return self._destroy(graph, "graph")

    def cudaGraphExecDestroy(self, graphExec):
        return self._destroy(graphExec, "executable graph")
