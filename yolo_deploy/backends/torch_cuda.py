"""PyTorch on a GPU: eager FP32, and a tuned FP16 path for machines without TensorRT."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from yolo_deploy.backends import driver, torch_profile
from yolo_deploy.backends.base import LayerSeconds, RunOptions, Thresholds
from yolo_deploy.backends.cuda_backend import (
    Bindings,
    CudaBackend,
    FixedBatch,
    Slot,
    capture_lock,
    graph_sizes,
)
from yolo_deploy.backends.folding import fold_batch_norms
from yolo_deploy.backends.pytorch import full_precision, torch_device
from yolo_deploy.backends.torch_detector import Detector, try_channels_last
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.images.read import Pixels
from yolo_deploy.networks.decoder import Decoded
from yolo_deploy.spec.metadata import Metadata

WARM_UP_RUNS = 3


class TorchCudaBackend(CudaBackend):
    """FP32 runs the user's module unchanged. FP16 is folded, channels-last, and a CUDA graph."""

    runtime = "torch"

    def __init__(self, network: nn.Module, metadata: Metadata, settings: RunOptions) -> None:
        self.device, self.fp16 = torch_device(settings), settings.precision == "fp16"
        self.capture_failed = False
        with RuntimeFailure.explaining(f"PyTorch cannot use {self.device}", RuntimeError):
            super().__init__(network, metadata, settings)

    @classmethod
    def precisions(cls, stored: str) -> tuple[str, ...]:
        return (stored, "fp16")

    @classmethod
    def check_installed(cls) -> None:
        if not torch.version.cuda:
            raise RuntimeFailure(f"PyTorch {torch.__version__} has no CUDA: see pytorch.org")

    @classmethod
    def probe(cls, package: str) -> str:
        driver.start()
        with RuntimeFailure.explaining(f"{torch.__version__} is installed, but", RuntimeError):
            torch.ones(1, device="cuda").add(1).item()
        driver.open_gpu(0)
        return str(torch.__version__)

    def load(self, network: nn.Module) -> None:
        size, channels = self.metadata.spec.size, self.metadata.spec.dialect.input_channels
        decoder = None
        if isinstance(network, Decoded):
            decoder = network.decoder.on_device(self.device)
            network = network.module
        if self.fp16:
            shape = self.metadata.max_batch, channels, size.height, size.width
            folded = fold_batch_norms(network, shape).half()
            self.detector = Detector(folded, self.metadata, torch.float16, decoder)
        else:
            self.detector = Detector(copy.deepcopy(network), self.metadata, decoder=decoder)
        self.cleanup.callback(self._empty_cache)
        self.cleanup.callback(delattr, self, "detector")
        with capture_lock:  # these steps wait for the whole GPU
            self.detector.to(self.device)
            if self.fp16:
                with full_precision(benchmark=True):
                    try_channels_last(self.detector.network, size, self.device, channels)
            torch.cuda.synchronize(self.device)

    def create_batches(self, slot: Slot) -> list[FixedBatch]:
        # PyTorch's own streams come from a small pool, where graphs can free each other's memory.
        stream = torch.cuda.ExternalStream(slot.stream.pointer, self.device)
        self.cleanup.callback(self._empty_cache)  # runs before the stream is destroyed
        if self.fp16 and not self.capture_failed:
            try:
                return self._capture_batches(slot, stream)
            except RuntimeError as error:
                self.capture_failed = True
                # Ending a failed capture raises too, and the first error is the one that says why.
                self.warn_no_graph(str(error.__context__ or error).partition("\n")[0])
        return [self._eager_batch(slot, size, stream) for size in range(1, slot.max_batch + 1)]

    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        """Eagerly, since the profiler cannot tell the layers of a CUDA graph apart."""
        with (
            RuntimeFailure.explaining("PyTorch failed", RuntimeError),
            capture_lock,
            full_precision(benchmark=self.fp16),
        ):
            inputs = [torch.tensor(x).to(self.device) for x in (np.stack(images), thresholds)]
            return torch_profile.layer_seconds(self.detector, inputs, runs)

    def _eager_batch(self, slot: Slot, size: int, stream: torch.cuda.Stream) -> FixedBatch:
        step = full_precision()(self._step(slot, size))
        return FixedBatch(slot, size, partial(_run_on, stream, step))

    def _capture_batches(self, slot: Slot, stream: torch.cuda.Stream) -> list[FixedBatch]:
        batches: list[FixedBatch] = []
        pool = torch.cuda.graph_pool_handle()  # one graph of a slot runs at a time
        for size in reversed(graph_sizes(slot.max_batch)):
            step, graph = self._step(slot, size), torch.cuda.CUDAGraph()
            with capture_lock, torch.cuda.stream(stream), full_precision(benchmark=True):
                for _ in range(WARM_UP_RUNS):
                    step()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    step()
            batches.insert(0, FixedBatch(slot, size, partial(_run_on, stream, graph.replay)))
            batches[0].warm_up()  # a graph's first launch is slow
        return batches

    def _step(self, slot: Slot, size: int) -> Callable[[], None]:
        """A function that runs the detector from the slot's inputs into its outputs."""
        inputs, outputs = self._tensors(slot.inputs, size), self._tensors(slot.outputs, size)

        def step() -> None:
            for output, result in zip(outputs, self.detector(*inputs), strict=True):
                output.copy_(result)

        return step

    def _tensors(self, bindings: Bindings, size: int) -> list[Tensor]:
        """PyTorch tensors that share the bindings' memory on the GPU."""
        tensors = []
        for name, address in bindings.addresses(size).items():
            dtype, shape = bindings.types[name]
            interface = {
                "version": 2,
                "typestr": np.dtype(dtype).str,
                "data": (address, False),
                "shape": (size, *shape),
            }
            holder = SimpleNamespace(__cuda_array_interface__=interface)
            tensors.append(torch.as_tensor(holder, device=self.device))
        return tensors

    def _empty_cache(self) -> None:
        # After a failed capture, the allocator believes that the capture goes on, and may abort.
        if not self.capture_failed:
            torch.cuda.empty_cache()


def _run_on(stream: torch.cuda.Stream, work: Callable[[], None]) -> None:
    with (
        RuntimeFailure.explaining("PyTorch failed", RuntimeError),
        torch.cuda.stream(stream),
        torch.inference_mode(),
    ):
        work()
