"""A backend on CUDA calls that do nothing, which leaves only the host's share of a call."""

import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np

from tests.standin import cuda
from tests.standin.driver import Library
from yolo_deploy import Runner
from yolo_deploy.backends import driver, resize_kernel
from yolo_deploy.backends.base import Settings
from yolo_deploy.backends.cuda_backend import CudaBackend, FixedBatch, graph_sizes

IN_A_CALL = (
    "cudaGetDevice", "cuCtxGetCurrent", "cudaThreadExchangeStreamCaptureMode", "cudaSetDevice",
    "cudaMemcpyAsync", "cuLaunchKernel", "cudaGraphLaunch", "cudaStreamSynchronize",
)  # fmt: skip


class NoNetwork(CudaBackend):
    runtime = "none"

    @classmethod
    def probe(cls, package):
        return ""

    def load(self, model):
        pass

    def fill(self, slot):
        sizes = graph_sizes(slot.max_batch)
        batches = [FixedBatch(slot, size, lambda: None) for size in sizes]
        for batch in batches:
            batch.capture()
        return batches


@contextmanager
def idle_runner(metadata):
    """It loads on the stand-in device, which then stops working. Each image gets one box."""
    device = cuda.Runtime()
    device.library = Library(device)
    modules = {f"cuda.bindings.{name}": device for name in ("runtime", "driver")}
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.object(driver, "open_library", return_value=device.library),
        mock.patch.object(resize_kernel, "machine_code", return_value=(device.machine_code, b"")),
        Runner(backend := NoNetwork(None, metadata, Settings("cuda", "fp32"))) as runner,
    ):
        for name in IN_A_CALL:
            setattr(device, name, lambda *arguments: (cuda.OK, 0))
        one = backend.batches[0][0]
        one.slot.outputs.memory[:] = 0
        np.copyto(one.outputs["num_detections"], 1)
        try:
            yield runner
        finally:
            for name in IN_A_CALL:
                delattr(device, name)
