"""A strict stand-in for `cuda.bindings.runtime`. A pass on it is no GPU result.

Work on a stream happens only when the stream is synchronised, and new memory is not zero.
"""

import ctypes
import enum
import itertools
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2


OK = Status.cudaSuccess


@dataclass
class Resource:
    kind: str
    device: int
    memory: object = None
    size: int = 0
    work: list = field(default_factory=list)


class Runtime:
    __spec__ = None
    cudaError_t = Status
    cudaStreamNonBlocking = 1
    cudaMemcpyKind = enum.IntEnum(
        "cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost cudaMemcpyDeviceToDevice"
    )
    cudaStreamCaptureMode = enum.IntEnum(
        "cudaStreamCaptureMode", "cudaStreamCaptureModeThreadLocal"
    )

    def __init__(self):
        self.live, self.violations, self.calls = {}, [], []
        self.allocations_left = float("inf")
        self.capturing = None
        self._handles, self._thread = itertools.count(1), threading.local()

    # The rules

    def require(self, holds, rule):
        if not holds:
            self.violations.append(rule)
            raise AssertionError(rule)

    @property
    def device(self):
        return getattr(self._thread, "device", 0)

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

    def enqueue(self, stream, work):
        self.resource(stream, "stream").work.append(work)

    def _create(self, kind, **fields):
        self.live[handle := next(self._handles)] = Resource(kind, self.device, **fields)
        return OK, handle

    def _allocate(self, size, kind):
        self.require(self.capturing is None, "allocation during a capture")
        self.calls.append("allocate")
        if (left := self.allocations_left) < 1:
            return Status.cudaErrorMemoryAllocation, None
        self.allocations_left = left - 1
        memory = ctypes.create_string_buffer(b"\x7f" * (size + 256))
        address = -(-ctypes.addressof(memory) // 256) * 256
        self.live[address] = Resource(kind, self.device, memory, size)
        return OK, address

    def _destroy(self, handle, kind):
        self.resource(handle, kind)
        del self.live[handle]
        return (OK,)

    # The API

    def cudaGetErrorString(self, error):
        return OK, b"out of memory"

    def cudaGetDeviceCount(self):
        return OK, 2

    def cudaGetDeviceProperties(self, device):
        return OK, SimpleNamespace(name=b"Stand-in", major=0, minor=device)

    def cudaGetDevice(self):
        return OK, self.device

    def cudaSetDevice(self, device):
        self._thread.device = device
        self.calls.append(f"use {device}")
        return (OK,)

    def cuCtxGetCurrent(self):
        return OK, int(hasattr(self._thread, "device"))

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
        work = self.resource(stream, "stream").work
        while work:
            work.pop(0)()
        return (OK,)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        sides = kind.name.removeprefix("cudaMemcpy").split("To")
        source, target = ({"Host": "pinned memory", "Device": "device memory"}[s] for s in sides)
        self.calls.append("copy")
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
        return self._create("graph", work=work)

    def cudaGraphInstantiate(self, graph, flags):
        return self._create("executable graph", work=self.resource(graph, "graph").work)

    def cudaGraphLaunch(self, graphExec, stream):
        self.calls.append("launch")
        queue = self.resource(stream, "stream").work
        self.require(not queue, "two callers on one stream")
        queue += self.resource(graphExec, "executable graph").work
        return (OK,)

    def cudaGraphDestroy(self, graph):
        return self._destroy(graph, "graph")

    def cudaGraphExecDestroy(self, graphExec):
        return self._destroy(graphExec, "executable graph")
