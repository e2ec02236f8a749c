"""Stand-ins for NVIDIA's driver library, as ctypes shows it, and for a tensor on a GPU."""

import threading
import weakref

import numpy as np


class Library:
    def __init__(self):
        self.architecture, self.version, self.status = (8, 6), 13000, 0

    def cuInit(self, flags):
        return self.status

    def cuDriverGetVersion(self, answer):
        answer[0] = self.version

    def cuDeviceGetCount(self, answer):
        answer[0] = 2

    def cuDeviceGet(self, answer, index):
        answer[0] = index

    def cuDeviceGetName(self, name, length, device):
        name.value = b"Stand-in"

    def cuDeviceGetAttribute(self, answer, attribute, device):
        answer[0] = self.architecture[attribute - 75]


class Tensor:
    """`view(array)` on a GPU, which the real cuda.core reads through DLPack.

    Its pixels are written only once the consumer has waited for the producer's stream.
    """

    def __init__(self, cuda, array, view=lambda whole: whole, gpu=0):
        self._cuda, self._gpu, self._thread = cuda, gpu, threading.current_thread()
        _, address = cuda.cudaMalloc(array.nbytes)
        cuda.live[address].device = gpu
        whole = np.ndarray(
            array.shape, array.dtype, cuda.span(address, array.nbytes, "device memory")
        )
        self._view, self._write = view(whole), lambda: np.copyto(whole, array)
        self.ndim = self._view.ndim
        weakref.finalize(self._view, cuda.live.pop, address)  # a capsule holds the view too

    def __dlpack_device__(self):
        return 2, self._gpu

    def __dlpack__(self, *, stream=None, max_version=None):
        cuda = self._cuda
        if cuda.device != self._gpu:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        # A producer orders the stream after the current stream of the thread that calls this.
        if stream == cuda.cudaStreamLegacy and threading.current_thread() is self._thread:
            cuda.default_stream.append(self._write)
        return self._view.__dlpack__()
