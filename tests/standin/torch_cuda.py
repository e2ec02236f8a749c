"""Stand-ins for the parts of `torch.cuda` that the product uses. The CPU does the sums."""

import math
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CUDAGraph(TorchDispatchMode):
    """Replays the recorded operations on the same tensors. No Python of the module runs again."""

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*arguments, **keywords or {})
        self._steps.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operation, arguments, keywords, result in self._steps:
            if result is not None and not operation.is_view:
                fresh = operation(*arguments, **keywords)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    old.copy_(new)


class Module:
    """What replaces the functions of the same names in `torch.cuda`."""

    CUDAGraph = CUDAGraph

    def __init__(self, cuda):
        self._cuda = cuda

    def ExternalStream(self, stream_ptr, device=None):
        self._cuda.resource(stream_ptr, "stream")
        return stream_ptr

    @contextmanager
    def stream(self, stream):
        self._cuda.drain(self._cuda.resource(stream, "stream").work)  # PyTorch's work follows it
        yield

    def graph(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self._cuda.require(capture_error_mode == "thread_local", "it would fail other threads")
        return cuda_graph

    def graph_pool_handle(self):
        return 0, 0

    def synchronize(self, device=None):
        pass

    def empty_cache(self):
        self._cuda.calls.append("empty the cache")


def as_tensor(cuda, real, data, **keywords):
    """`torch.as_tensor`, which also takes the stand-in device's memory."""
    if not (interface := getattr(data, "__cuda_array_interface__", None)):
        return real(data, **keywords)
    shape, dtype = interface["shape"], np.dtype(interface["typestr"])
    memory = cuda.span(interface["data"][0], math.prod(shape) * dtype.itemsize, "device memory")
    return torch.from_numpy(np.ndarray(shape, dtype, memory))
