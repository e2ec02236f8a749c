"""The time of each layer of a `Detector`, from PyTorch's profiler."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function

from yolo_deploy.backends.base import LayerSeconds
from yolo_deploy.backends.torch_detector import Detector
from yolo_deploy.networks.decoder import Decoder
from yolo_deploy.spec.decoded import DECODE_STAGE
from yolo_deploy.spec.tensors import NETWORK_PREFIX, without_wrappers


def layer_seconds(detector: Detector, inputs: Sequence[Tensor], runs: int) -> list[LayerSeconds]:
    """Run the detector under the profiler, with a label on each module and each graph node."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop is printed
    on_gpu, reports = inputs[0].is_cuda, []
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with ExitStack() as undo, torch.inference_mode():
        for step in (*detector.front.steps, *detector.back.steps):
            vars(step)["run"] = record_function(step.name)(step.run)
            undo.callback(delattr, step, "run")
        for name, module in _named(detector.network):
            _label(module, name, undo)
        for _ in range(runs):
            with profile(activities=activities, acc_events=True) as profiler:
                detector(*inputs)
            reports.append(_own_seconds(profiler.events(), on_gpu))
    return reports


def _named(network: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module, named as its nodes are in an exported graph."""
    for path, module in network.named_modules():
        path = without_wrappers(path)
        name = "/".join(filter(None, [path, type(module).__name__]))
        yield (f"{DECODE_STAGE}/" if isinstance(module, Decoder) else NETWORK_PREFIX) + name, module


def _label(module: nn.Module, name: str, undo: ExitStack) -> None:
    open_label = ExitStack()

    def enter(*_: object) -> None:
        open_label.enter_context(record_function(name))

    undo.enter_context(module.register_forward_pre_hook(enter))
    undo.enter_context(module.register_forward_hook(lambda *_: open_label.close()))


def _own_seconds(events: Iterable[Any], on_gpu: bool) -> LayerSeconds:
    """The time under each label, less that under the labels within it."""
    seconds: LayerSeconds = defaultdict(float)
    for event in events:
        if not event.is_user_annotation or event.device_type != torch.profiler.DeviceType.CPU:
            continue
        total = (event.device_time_total if on_gpu else event.cpu_time_total) / 1e6
        seconds[event.name] += total
        if event.cpu_parent:
            seconds[event.cpu_parent.name] -= total
    return dict(seconds)
