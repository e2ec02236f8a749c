"""ONNX Runtime on CUDA, with a session for each slot and batch size.

A convolution remembers only its last shape, and plans again for any other. Nor can a session
safely hold several CUDA graphs: operators such as Concat record reads from pinned buffers, which
the next capture overwrites. Each session has a copy of the weights, so there are only two sizes.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from yolo_deploy.backends import driver
from yolo_deploy.backends.base import LayerSeconds, Thresholds
from yolo_deploy.backends.cuda_backend import Bindings, CudaBackend, FixedBatch, Slot, capture_lock
from yolo_deploy.backends.onnx_runtime import CUDA, open_session, profile_session, try_convolution
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.extras import install_command, require, versions
from yolo_deploy.images.read import Pixels


class OnnxRuntimeCudaBackend(CudaBackend):
    """Runs batches of 1 and of `max_batch`, each as one of ONNX Runtime's own CUDA graphs."""

    runtime = "onnxruntime"

    @classmethod
    def check_installed(cls) -> None:
        # An onnxruntime-gpu that the CPU package has overwritten still counts as installed, so
        # that `load` reports the problem and does not move to the CPU.
        if not _has_cuda() and "onnxruntime-gpu" not in versions():
            raise RuntimeFailure(
                "this ONNX Runtime has no CUDA support. "
                f"Uninstall onnxruntime, then run {install_command('gpu')}."
            )

    @classmethod
    def probe(cls, package: str) -> str:
        _check_not_overwritten()
        with driver.open_gpu(0).current(), capture_lock:
            try_convolution(gpu=0)
        return str(require(package).__version__)

    def load(self, path: Path) -> None:
        _check_not_overwritten()
        self.path = path

    def create_batches(self, slot: Slot) -> list[FixedBatch]:
        return [self._fixed_batch(slot, size) for size in sorted({1, self.metadata.max_batch})]

    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        with self.cuda.current(), capture_lock:
            feed = self.feed(images, thresholds)
            return profile_session(self._opener(len(images)), feed, runs, on_gpu=True)

    def _fixed_batch(self, slot: Slot, size: int) -> FixedBatch:
        try:
            return self._start(slot, size, graph=True)
        except RuntimeFailure as error:
            reason = str(error)
            batch = self._start(slot, size, graph=False)
        self.warn_no_graph(reason)
        return batch

    def _opener(self, size: int, **options: object) -> Callable[..., Any]:
        # Turning TF32 off also turns off Tensor Cores for FP16, and TF32 is as precise as FP16.
        options["use_tf32"] = int(self.metadata.precision == "fp16")
        options["arena_extend_strategy"] = "kSameAsRequested"  # the shapes never change
        return functools.partial(
            open_session, self.path, self.cuda.index, threads=1, batch=size, cuda_options=options
        )

    def _start(self, slot: Slot, size: int, graph: bool) -> FixedBatch:
        stream = slot.stream.pointer
        opener = self._opener(size, user_compute_stream=stream, enable_cuda_graph=int(graph))
        session = _Session(slot, size, graph)
        try:
            with capture_lock:  # opening waits for the whole GPU, and the first run captures
                session.open(opener)
                batch = FixedBatch(slot, size, session.run)
                batch.warm_up()
        except BaseException:
            session.close()
            raise
        self.cleanup.callback(session.close)
        return batch


def _has_cuda() -> bool:
    return CUDA in require("onnxruntime").get_available_providers()


def _check_not_overwritten() -> None:
    if not _has_cuda():
        raise RuntimeFailure("the onnxruntime package has overwritten onnxruntime-gpu")


class _Session:
    """A session that is bound to a slot's buffers.

    It runs on a thread of its own, because ONNX Runtime captures a new graph for each new thread.
    """

    def __init__(self, slot: Slot, size: int, graph: bool) -> None:
        self.slot, self.size, self.graph = slot, size, graph
        self.thread = ThreadPoolExecutor(1, "yolo-deploy-cuda")
        self.session: Any = None
        self.binding: Any = None

    def open(self, opener: Callable[[], Any]) -> None:
        self._on_thread(self._open, opener)

    def run(self) -> None:
        self._on_thread(self._run)

    def close(self) -> None:
        self.thread.shutdown(wait=False)  # the garbage collector may call this on that thread
        self.binding = self.session = None

    def _on_thread(self, step: Callable[..., None], *arguments: object) -> None:
        def on_this_gpu() -> None:
            with self.slot.cuda.current():
                step(*arguments)

        with RuntimeFailure.explaining("ONNX Runtime failed", Exception):
            future = self.thread.submit(on_this_gpu)
            try:
                future.result()
            finally:
                future.exception()  # after Ctrl-C too, the buffers are in use until it is done

    def _open(self, opener: Callable[[], Any]) -> None:
        self.session = opener()
        self.binding = self.session.io_binding()
        self._bind(self.binding.bind_input, self.slot.inputs)
        self._bind(self.binding.bind_output, self.slot.outputs)

    def _run(self) -> None:
        if not self.graph:
            # A node may run on the CPU, and its input is copied there when it is bound.
            self.slot.stream.synchronize()
            self._bind(self.binding.bind_input, self.slot.inputs)
        self.session.run_with_iobinding(self.binding)

    def _bind(self, bind: Callable[..., None], tensors: Bindings) -> None:
        addresses, gpu = tensors.addresses(self.size), self.slot.cuda.index
        for name, (dtype, shape) in tensors.types.items():
            bind(name, "cuda", gpu, np.dtype(dtype).type, [self.size, *shape], addresses[name])
