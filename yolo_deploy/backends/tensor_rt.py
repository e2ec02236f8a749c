"""TensorRT: running an engine, and the library that both builds and runs engines.

All slots share one engine. Each slot has a context and a CUDA graph for each batch size.
"""

import functools
import math
import signal
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from yolo_deploy.backends import driver
from yolo_deploy.backends.base import LayerSeconds, Thresholds
from yolo_deploy.backends.cuda_backend import (
    CudaBackend,
    FixedBatch,
    Slot,
    capture_lock,
    graph_sizes,
)
from yolo_deploy.errors import InputError, RuntimeFailure, YoloDeployError
from yolo_deploy.extras import require
from yolo_deploy.images.read import Pixels
from yolo_deploy.spec.artifacts import rebuild_advice
from yolo_deploy.spec.metadata import Builder
from yolo_deploy.spec.tensors import IMAGES

OLDEST_TENSORRT = (10, 3)

Value = TypeVar("Value")


class IncompatibleEngineError(RuntimeFailure):
    """The engine was built for another GPU or another version of TensorRT."""


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run Python's signal handlers after the block, and not during it.

    TensorRT calls our logger, and swallows any exception raised there, such as that of Ctrl-C.
    """
    handlers: dict[int, Callable[..., object]] = {}
    received: list[int] = []
    if threading.current_thread() is threading.main_thread():  # handlers run only there
        present = {number: signal.getsignal(number) for number in signal.valid_signals()}
        handlers = {number: handler for number, handler in present.items() if callable(handler)}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            handlers[number](number, None)


class TensorRTBackend(CudaBackend):
    """Runs an engine with the library that built it, `tensorrt` or `tensorrt-rtx`."""

    runtime = "tensorrt"

    @classmethod
    def probe(cls, package: str) -> str:
        trt = library(cast(Builder, package))
        try:
            driver.open_gpu(0)
        except RuntimeFailure as error:
            raise RuntimeFailure(f"{trt.version} is installed, but {error}") from error
        return trt.version

    @defer_signals()
    def load(self, path: Path) -> None:
        assert self.metadata.engine
        trt = self.trt = library(self.metadata.engine.builder)
        advice = f"\n{rebuild_advice(path, self.metadata)}"
        step = f"load {path} on {driver.gpus()[self.cuda.index]}"
        runtime = self._keep(trt.api.Runtime(trt.logger))
        engine = runtime.deserialize_cuda_engine(path.read_bytes())
        self.engine = trt.check(engine, step, advice, IncompatibleEngineError)
        self.cleanup.callback(delattr, self, "engine")
        self._scratch: dict[Slot, tuple[int, int]] = {}
        # Buffers are sized from the sidecar, so an edited one must not reach the GPU.
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        actual = {name: tuple(engine.get_tensor_shape(name))[1:] for name in names}
        expected = self.inputs | self.outputs
        if actual != {name: shape for name, (_, shape) in expected.items()}:
            raise InputError(f"the tensors of {path} do not match its sidecar.{advice}")

    @defer_signals()
    def create_batches(self, slot: Slot) -> list[FixedBatch]:
        # A slot's contexts never run at once, so they share one block of scratch memory.
        needed = self.engine.device_memory_size_v2
        self._scratch[slot] = self.cuda.allocate(needed, self.cleanup), needed
        return [self._fixed_batch(slot, size) for size in graph_sizes(self.metadata.max_batch)]

    @defer_signals()
    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        """In a context of its own, since a CUDA graph reports no layers."""
        reports: list[LayerSeconds] = []

        class Profiler(self.trt.api.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                reports[-1][layer_name] += ms / 1000

        with self.cuda.current(), capture_lock:
            batch, context = self._bound_context(self.batches[slot][0].slot, len(images))
            context.profiler = self._keep(Profiler())
            for _ in range(runs):
                reports.append(defaultdict(float))
                batch.run(images, thresholds)
        return [dict(report) for report in reports if report]

    @defer_signals()
    def close(self) -> None:
        super().close()

    def _fixed_batch(self, slot: Slot, size: int) -> FixedBatch:
        """A CUDA graph is tied to one context's shapes and addresses, so each size gets one."""
        batch, context = self._bound_context(slot, size)
        if self.trt.rtx and not context.is_stream_capturable(slot.stream.pointer):
            self.warn_no_graph("tensorrt-rtx says that this engine cannot be captured")
        elif reason := batch.capture():
            self.warn_no_graph(reason)
        return batch

    def _bound_context(self, slot: Slot, size: int) -> tuple[FixedBatch, Any]:
        """A new context on the slot's buffers, and the batch that runs it, which has run once."""
        trt, context, stream = self.trt, self._keep(self._create_context()), slot.stream.pointer
        if profile := self._profile_for(size):
            try:
                context.set_optimization_profile_async(profile, stream)
            except RuntimeError:  # unlike the other calls, it raises; the reason is in the log
                trt.check(False, "choose a profile")
        context.set_device_memory(*self._scratch[slot])
        for name, (_, shape) in slot.inputs.types.items():
            trt.check(context.set_input_shape(name, (size, *shape)), f"take a batch of {size}")
        for name, address in (slot.inputs.addresses(size) | slot.outputs.addresses(size)).items():
            trt.check(context.set_tensor_address(name, address), f"bind {name}")

        def enqueue() -> None:
            trt.check(context.execute_async_v3(stream), "run the engine")

        batch = FixedBatch(slot, size, enqueue)
        batch.warm_up()
        return batch, context

    def _profile_for(self, size: int) -> int:
        """Of the profiles that take this batch size, the one that was tuned nearest to it."""
        distances = {}
        for index in range(self.engine.num_optimization_profiles):
            shapes = self.engine.get_tensor_profile_shape(IMAGES, index)
            least, tuned, most = (shape[0] for shape in shapes)
            if least <= size <= most:
                distances[index] = abs(math.log(tuned / size))
        return min(distances, key=distances.__getitem__, default=0)

    def _create_context(self) -> Any:
        trt = self.trt
        our_memory = trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not trt.rtx:
            return trt.check(self.engine.create_execution_context(our_memory), "create a context")
        config = self._keep(trt.check(self.engine.create_runtime_config(), "configure a context"))
        config.set_execution_context_allocation_strategy(our_memory)
        # By default a shape's fast kernels come later, and the graph would keep the slow ones.
        strategies = trt.api.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return trt.check(self.engine.create_execution_context(config), "create a context")

    def _keep(self, value: Any) -> Any:
        """Keep a TensorRT object alive until everything that was created after it is freed."""
        self.cleanup.callback([value].clear)
        return value


@functools.cache  # TensorRT keeps the first logger that it is given, for the life of the process
def library(name: Builder) -> "Library":
    """Open either TensorRT package. Raises `RuntimeFailure` if it is missing or too old."""
    return Library(name)


class Library:
    """`tensorrt` or `tensorrt-rtx`, with a logger that keeps its errors for our messages."""

    def __init__(self, name: Builder) -> None:
        self.name, self.rtx = name, name == "tensorrt-rtx"
        self.api = _import_api(name)
        self.version: str = self.api.__version__
        if not self.rtx and tuple(map(int, self.version.split(".")[:2])) < OLDEST_TENSORRT:
            raise RuntimeFailure(f"TensorRT {self.version} is too old; 10.3 or later is needed")
        self.errors: deque[str] = deque(maxlen=10)
        errors, base = self.errors, self.api.ILogger

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def check(
        self,
        result: Value | None,
        step: str,
        advice: str = "",
        kind: type[YoloDeployError] = RuntimeFailure,
    ) -> Value:
        """Return the result of a TensorRT call, or raise `kind` with the logged errors.

        TensorRT fails by returning None or False, and gives the reason only to its logger.
        """
        if result is None or result is False:
            reasons = " ".join(self.errors) or "no reason was logged"
            self.errors.clear()
            raise kind(f"{self.name} {self.version} cannot {step}: {reasons}{advice}")
        return result


def _import_api(name: Builder) -> Any:
    """Either package may be the only one installed, so neither is imported at the top."""
    require(name)
    if name == "tensorrt-rtx":
        import tensorrt_rtx

        return tensorrt_rtx
    import tensorrt

    return tensorrt
