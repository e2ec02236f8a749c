"""TensorRT: one shared engine, and a context and a CUDA graph for each slot and batch size."""

import math
from pathlib import Path
from typing import Any, cast

from yolo_deploy.backends import driver
from yolo_deploy.backends.cuda import Cuda
from yolo_deploy.backends.cuda_backend import CudaBackend, FixedBatch, graph_sizes
from yolo_deploy.backends.cuda_slot import Slot
from yolo_deploy.backends.trt_library import library, signals_put_off
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.spec.artifacts import rebuild_advice
from yolo_deploy.spec.metadata import Builder
from yolo_deploy.spec.tensors import IMAGES


class ForeignEngineError(RuntimeFailure):
    """The plan is for another GPU or another version of TensorRT."""


class TensorRTBackend(CudaBackend):
    """Runs an engine with the library that built it, `tensorrt` or `tensorrt-rtx`."""

    runtime = "tensorrt"

    @classmethod
    def probe(cls, package: str) -> str:
        trt = library(cast(Builder, package))
        try:
            Cuda(0)
        except RuntimeFailure as error:
            state = "is installed and compiles engines" if trt.rtx else "is installed"
            raise RuntimeFailure(f"{trt.version} {state}, but {error}") from error
        return trt.version

    @signals_put_off()
    def load(self, path: Path) -> None:
        assert self.metadata.engine
        trt = self.trt = library(self.metadata.engine.builder)
        advice = f"\n{rebuild_advice(path, self.metadata)}"
        step = f"load {path} on {driver.gpus()[self.cuda.index]}"
        runtime = self._keep(trt.api.Runtime(trt.logger))
        engine = runtime.deserialize_cuda_engine(path.read_bytes())
        self.engine = trt.check(engine, step, advice, ForeignEngineError)
        self.cleanup.callback(delattr, self, "engine")
        # Buffers are sized from the sidecar, so an edited one must not reach the GPU.
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        actual = {name: tuple(engine.get_tensor_shape(name))[1:] for name in names}
        expected = self.inputs | self.outputs
        if actual != {name: shape for name, (_, shape) in expected.items()}:
            raise InputError(f"the tensors of {path} do not match its sidecar.{advice}")

    @signals_put_off()
    def fill(self, slot: Slot) -> list[FixedBatch]:
        # A slot's contexts never run at once, so they share one block of scratch memory.
        needed = self.engine.device_memory_size_v2
        scratch = self.cuda.allocate(needed, self.cleanup), needed
        sizes = graph_sizes(self.metadata.max_batch)
        return [self._fixed_batch(slot, size, scratch) for size in sizes]

    @signals_put_off()
    def close(self) -> None:
        super().close()

    def _fixed_batch(self, slot: Slot, size: int, scratch: tuple[int, int]) -> FixedBatch:
        """A graph is tied to its context's shapes and addresses, so each has its own context."""
        trt, context, stream = self.trt, self._keep(self._new_context()), int(slot.stream)
        if profile := self._profile_for(size):
            try:
                context.set_optimization_profile_async(profile, stream)
            except RuntimeError:  # unlike the other calls, it raises; the reason is in the log
                trt.check(False, "choose a profile")
        context.set_device_memory(*scratch)
        for name, (_, shape) in slot.inputs.types.items():
            trt.check(context.set_input_shape(name, (size, *shape)), f"take a batch of {size}")
        for name, address in (slot.inputs.addresses(size) | slot.outputs.addresses(size)).items():
            trt.check(context.set_tensor_address(name, address), f"bind {name}")

        def enqueue() -> None:
            trt.check(context.execute_async_v3(stream), "run the engine")

        batch = FixedBatch(slot, size, enqueue)
        batch.warm_up()
        if trt.rtx and not context.is_stream_capturable(stream):
            self.warn_no_graph("tensorrt-rtx says that this engine cannot be captured")
        elif reason := batch.capture():
            self.warn_no_graph(reason)
        return batch

    def _profile_for(self, size: int) -> int:
        """Of the profiles that take this batch size, the one that was tuned nearest to it."""
        distances = {}
        for index in range(self.engine.num_optimization_profiles):
            shapes = self.engine.get_tensor_profile_shape(IMAGES, index)
            least, tuned, most = (shape[0] for shape in shapes)
            if least <= size <= most:
                distances[index] = abs(math.log(tuned / size))
        return min(distances, key=distances.__getitem__, default=0)

    def _new_context(self) -> Any:
        trt = self.trt
        our_memory = trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not trt.rtx:
            return trt.check(self.engine.create_execution_context(our_memory), "create a context")
        config = self._keep(trt.check(self.engine.create_runtime_config(), "configure a context"))
        config.set_execution_context_allocation_strategy(our_memory)
        # By default it compiles a shape's kernels later, and the graph would keep the slow ones.
        strategies = trt.api.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return trt.check(self.engine.create_execution_context(config), "create a context")

    def _keep(self, value: Any) -> Any:
        """Hold one of TensorRT's objects until all that was made after it is freed."""
        self.cleanup.callback([value].clear)
        return value
