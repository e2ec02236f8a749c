"""A strict stand-in for TensorRT. A plan is an ONNX graph, which ONNX Runtime runs."""

import enum
import json
import threading
import weakref
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

from tests.standin.onnxruntime import run_on_device
from yolo_deploy.backends import driver
from yolo_deploy.backends.onnx_runtime import open_session
from yolo_deploy.extras import require

BuilderFlag = enum.IntEnum("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION")
NetworkFlag = enum.IntEnum("NetworkFlag", {"STRONGLY_TYPED": 5})
Allocation = enum.Enum("Allocation", "STATIC USER_MANAGED")
ComputeCapability = enum.Enum("ComputeCapability", "CURRENT SM75 SM86 SM120")
SCRATCH_BYTES = 5000


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING")


class IProfiler:
    def report_layer_time(self, layer_name, ms):
        raise NotImplementedError


def module(cuda, *, rtx):
    """One library, as its Python module shows it."""
    library = SimpleNamespace(
        __spec__=ModuleSpec("tensorrt", None),
        __version__="1.7.0" if rtx else "10.3.0",
        ILogger=ILogger,
        IProfiler=IProfiler,
        BuilderFlag=BuilderFlag,
        NetworkDefinitionCreationFlag=NetworkFlag,
        OnnxParser=OnnxParser,
        DynamicShapesKernelSpecializationStrategy=enum.Enum("Strategy", "EAGER"),
        ExecutionContextAllocationStrategy=Allocation,
    )
    if rtx:
        library.ComputeCapability = ComputeCapability
    library.state = state = SimpleNamespace(
        cuda=cuda, rtx=rtx, library=library, loggers=set(), caches=[], capturable=True
    )
    state.configs, state.runs = [], []  # each run is (batch, the batch that it was tuned for)
    library.Runtime = lambda logger: Runtime(state, logger)
    library.Builder = lambda logger: Builder(state, logger)
    return library


class WithLogger:
    def __init__(self, state, logger):
        self._state, self._logger = state, logger
        self._signature = f"plan {state.library.__version__} ".encode()
        state.loggers.add(logger)
        state.cuda.require(len(state.loggers) == 1, "more than one logger in a process")


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        self._network.graph = Path(model).read_bytes()
        return True


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        assert all(low <= best <= high for low, best, high in zip(min, opt, max, strict=True))
        self._batches = min[0], opt[0], max[0]


class ITimingCache:
    def __init__(self, stored):
        self._stored = stored

    def serialize(self):
        return self._stored + b"timing;"


class IBuilderConfig:
    builder_optimization_level = 3
    num_compute_capabilities = 0

    def __init__(self, state):
        self._state, self._flags = state, {BuilderFlag.TF32}
        self._profiles, self._targets = [], []
        state.configs.append(self)

    def set_compute_capability(self, compute_capability, index):
        self._targets.append(compute_capability.name)
        return index < self.num_compute_capabilities

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.remove(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._batches)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        self._state.caches.append(serialized_timing_cache)
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        return not cache._stored.replace(b"timing;", b"")


class Builder(WithLogger):
    def create_network(self, flags):
        self._state.cuda.require(flags == 1 << NetworkFlag.STRONGLY_TYPED, "a weakly typed network")
        return SimpleNamespace()

    def create_builder_config(self):
        return IBuilderConfig(self._state)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        wanted = {BuilderFlag.REQUIRE_USER_ALLOCATION} if self._state.rtx else set()
        self._state.cuda.require(config._flags == wanted, "TF32 is on, or capture is not allowed")
        header = json.dumps([config._profiles, config._targets]).encode()
        return self._signature + header + b"\n" + network.graph


class Runtime(WithLogger):
    def deserialize_cuda_engine(self, serialized_engine):
        if not serialized_engine.startswith(self._signature):
            self._logger.log(ILogger.Severity.ERROR, "Version tag does not match.")
            return None
        header, _, graph = serialized_engine.removeprefix(self._signature).partition(b"\n")
        profiles, targets = json.loads(header)
        here = "SM" + driver.gpus()[self._state.cuda.device].architecture.replace(".", "")
        if self._state.rtx and here not in (targets or ["SM86", "SM120"]):  # never Turing unasked
            self._logger.log(ILogger.Severity.ERROR, "Compute capability does not match.")
            return None
        return ICudaEngine(self._state, self._logger, profiles, graph)


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None
    _allocation = Allocation.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy


class ICudaEngine:
    device_memory_size_v2 = SCRATCH_BYTES

    def __init__(self, state, logger, profiles, graph):
        session, self._graph = open_session(graph, threads=1), graph
        self._state, self._logger, self._profiles, self._session = state, logger, profiles, session
        self._ports = {port.name: port for port in session.get_inputs() + session.get_outputs()}
        self._device, self._scratch_users = state.cuda.device, {}

    @property
    def num_optimization_profiles(self):
        return len(self._profiles)

    def get_tensor_profile_shape(self, name, profile_index):
        return [(batch, *self._ports[name].shape[1:]) for batch in self._profiles[profile_index]]

    @property
    def num_io_tensors(self):
        return len(self._ports)

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_shape(self, name):
        return (-1, *self._ports[name].shape[1:])

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy=Allocation.STATIC):
        require, config = self._state.cuda.require, strategy  # an overload takes the config here
        if self._state.rtx:
            require(config.dynamic_shapes_kernel_specialization_strategy, "lazy kernels in a graph")
            strategy = config._allocation
        require(strategy is Allocation.USER_MANAGED, "a context reserves its own scratch memory")
        return IExecutionContext(self)


class IExecutionContext:
    profiler = None

    def __init__(self, engine):
        self._engine, self._cuda = engine, engine._state.cuda
        self._shapes, self._addresses, self._profile, self._scratch = {}, {}, 0, None
        self._warm, self._busy = False, threading.Lock()

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if profile_index >= self._engine.num_optimization_profiles:
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        return True

    def set_device_memory(self, memory, size):
        self._cuda.require(memory % 256 == 0 and size >= SCRATCH_BYTES, "unfit scratch memory")
        self._scratch = memory

    def set_input_shape(self, name, shape):
        self._shapes[name], self._warm = shape, False
        least, _, most = self._engine.get_tensor_profile_shape(name, self._profile)
        return least[0] <= shape[0] <= most[0] and shape[1:] == most[1:]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._engine._ports and memory % 256 == 0

    def is_stream_capturable(self, stream):
        return self._engine._state.capturable

    def execute_async_v3(self, stream_handle):
        cuda, engine = self._cuda, self._engine
        inputs = {port.name for port in engine._session.get_inputs()}
        if self._addresses.keys() != engine._ports.keys() or self._shapes.keys() != inputs:
            return False
        cuda.require(cuda.device == engine._device, "the engine belongs to another device")
        cuda.require(cuda.last_error == 0, "an earlier CUDA error was not cleared")
        cuda.require(self._scratch, "a context has no scratch memory")
        user = engine._scratch_users.setdefault(self._scratch, stream_handle)
        cuda.require(user == stream_handle, "two streams share scratch memory")
        if cuda.capturing == stream_handle:
            cuda.require(self._warm, "a context's first enqueue cannot be captured")
            if not engine._state.capturable:
                engine._logger.log(ILogger.Severity.ERROR, "A layer synchronises.")
                cuda.capture_broken = True
                return False
        self._warm = True
        context, bound = weakref.ref(self), (dict(self._shapes), dict(self._addresses))

        def compute():
            cuda.require(context(), "a graph outlived its context")
            cuda.require(
                bound == (context()._shapes, context()._addresses), "a context was rebound"
            )
            context()._compute()

        cuda.enqueue(stream_handle, compute)
        if self.profiler:
            cuda.require(cuda.capturing is None, "a profiler waits for the stream")
            for node in require("onnx").load_from_string(engine._graph).graph.node:
                self.profiler.report_layer_time(node.name, 1.0 if node.op_type == "Conv" else 0.01)
        return True

    def _compute(self):
        self._cuda.require(self._busy.acquire(blocking=False), "two threads in one context")
        self._cuda.span(self._scratch, SCRATCH_BYTES, "device memory")
        engine, (batch, *_) = self._engine, self._shapes["images"]
        engine._state.runs.append((batch, engine._profiles[self._profile][1]))
        run_on_device(self._cuda, engine._session, self._addresses, batch)
        self._busy.release()
