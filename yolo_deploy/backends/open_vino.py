"""OpenVINO on the CPU.

Asked for BF16, OpenVINO would lower the whole graph and NMS would keep other boxes. So the graph is
cut into stages, and only the network's is lowered.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openvino as ov  # type: ignore[import-untyped]

from yolo_deploy.backends.base import Backend, InputImage, LayerSeconds, RunOptions, Thresholds
from yolo_deploy.cores import default_threads
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.fork import never_free
from yolo_deploy.images.read import Pixels
from yolo_deploy.spec.decoded import RAW_OUTPUT
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.tensors import (
    IMAGES,
    NETWORK_INPUT,
    NETWORK_OUTPUT,
    OUTPUTS,
    THRESHOLDS,
    Outputs,
)


def has_bf16() -> bool:
    """Whether this CPU has AVX-512 BF16 or AMX."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoBackend(Backend):
    """One compiled model, or three in BF16, with a request for each slot."""

    runtime = "openvino"

    def __init__(self, path: Path, metadata: Metadata, settings: RunOptions) -> None:
        super().__init__(path, metadata, settings)
        self.path = path
        _keep_thread_pool()
        compiled = self._compile()
        self.requests = [
            [stage.create_infer_request() for stage in compiled]
            for _ in range(settings.concurrency)
        ]

    @classmethod
    def precisions(cls, stored: str) -> tuple[str, ...]:
        return (stored, "bf16") if stored != "int8" and has_bf16() else (stored,)

    @classmethod
    def probe(cls, package: str) -> str:
        with RuntimeFailure.explaining("OpenVINO cannot start", RuntimeError):
            version = ov.__version__.partition("-")[0]
            return f"{version}, {'with' if has_bf16() else 'without'} BF16"

    def run(self, images: Sequence[InputImage], thresholds: Thresholds, slot: int) -> Outputs:
        return _run(self.requests[slot], self.feed(images, thresholds))

    def layer_seconds(
        self, images: Sequence[Pixels], thresholds: Thresholds, slot: int, runs: int
    ) -> list[LayerSeconds]:
        requests = [stage.create_infer_request() for stage in self._compile(PERF_COUNT=True)]
        for _ in range(runs):
            _run(requests, self.feed(images, thresholds))
        layers = (layer for request in requests for layer in request.profiling_info)
        return [{x.node_name: x.real_time.total_seconds() for x in layers if x.real_time}]

    def _compile(self, **config: object) -> list[Any]:
        """The whole model, or its three stages in BF16."""
        config |= {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.settings.threads or default_threads() or 0,
            "ENABLE_CPU_PINNING": False,  # the cores are shared with the application
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        network_end = RAW_OUTPUT if self.metadata.spec.dialect.decoded else NETWORK_OUTPUT
        with RuntimeFailure.explaining(f"OpenVINO cannot load {self.path}", RuntimeError):
            model = _core().read_model(self.path)
            stages = (
                zip(_cut(model, network_end), ("f32", "bf16", "f32"), strict=True)
                if self.settings.precision == "bf16"
                else [(model, "f32")]
            )
            return [
                _core().compile_model(stage, "CPU", config | {"INFERENCE_PRECISION_HINT": hint})
                for stage, hint in stages
            ]


def _run(requests: Sequence[Any], tensors: dict[str, Any]) -> Outputs:
    with RuntimeFailure.explaining("OpenVINO failed", RuntimeError):
        for request in requests:
            inputs = [tensors[_name(port)] for port in request.model_inputs]
            # On OpenVINO's own thread: on the callers', each would grow a heap of its own.
            request.start_async(inputs, share_inputs=True)
            request.wait()
            tensors |= {_name(port): array for port, array in request.results.items()}
    return Outputs(*(tensors[name] for name in OUTPUTS))


@functools.cache
def _core() -> Any:
    """The one Core of this process, which is never freed.

    Each Core gives its thread a stack for signal handlers. If two are freed in the wrong order, the
    thread is left with a stack that is gone, and the next Ctrl-C crashes the process.
    """
    core = ov.Core()
    never_free(core)
    return core


@functools.cache
def _keep_thread_pool() -> None:
    """Compile a tiny model that is never freed, so that OpenVINO's thread pool never ends.

    TBB ends its threads when the last compiled model is freed, and that aborts a forked child.
    """
    value = ov.opset13.parameter([1], ov.Type.f32)
    model = ov.Model([ov.opset13.relu(value)], [value])
    never_free(_core().compile_model(model, "CPU", {"ENABLE_CPU_PINNING": False}))


def _name(port: Any) -> str:
    known = {IMAGES, THRESHOLDS, NETWORK_INPUT, RAW_OUTPUT, *OUTPUTS}
    return str(min(port.get_names() & known))


def _cut(model: Any, network_end: str) -> list[Any]:
    """Three models: up to the network, the network, and what follows it."""
    images, *thresholds = model.get_parameters()
    ports = {
        name: port
        for op in model.get_ops()
        for port in op.outputs()
        for name in port.get_names()
        if op.get_type_name() != "Result"
    }
    stages, start = [], images
    for name in (NETWORK_INPUT, network_end):
        port = ports[name]
        readers = port.get_target_inputs()
        resumed = ov.opset13.parameter(port.get_partial_shape(), port.get_element_type())
        for reader in readers:
            reader.replace_source_output(resumed.output(0))
        resumed.output(0).set_names({name})
        port.set_names({name})
        stages.append(ov.Model([port], [start]))
        start = resumed
    results = [ports[name] for name in OUTPUTS if name != network_end]
    return [*stages, ov.Model(results, [start, *thresholds])]
