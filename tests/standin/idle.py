"""A backend on CUDA calls that do nothing, which leaves only the host's share of a call."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from tests.standin import cuda
from yolo_deploy import Runner
from yolo_deploy.backends import cuda_api, driver, gpu_resize
from yolo_deploy.backends.base import RunOptions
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

    def layer_seconds(self, images, thresholds, slot, runs):
        return []

    def create_batches(self, slot):
        sizes = graph_sizes(slot.max_batch)
        batches = [FixedBatch(slot, size, lambda: None) for size in sizes]
        for batch in batches:
            batch.capture()
        return batches


@contextmanager
def idle_runner(metadata):
    """It loads on the stand-in device, which then stops working. Each image gets one box."""
    device = cuda.Runtime()
    with (
        mock.patch.multiple(cuda_api, runtime=device, driver=device),
        mock.patch.object(driver, "open_library", return_value=device.library),
        mock.patch.object(gpu_resize, "compile_kernel", return_value=(device.machine_code, b"")),
        Runner(backend := NoNetwork(None, metadata, RunOptions("cuda", "fp32"))) as runner,
    ):
        for name in IN_A_CALL:
            setattr(device, name, lambda *arguments: (cuda.OK, 0))
        one = backend.batches[0][0]
        one.slot.outputs.buffer.memory[:] = 0
        np.copyto(one.outputs["num_detections"], 1)
        try:
            yield runner
        finally:
            for name in IN_A_CALL:
                delattr(device, name)
