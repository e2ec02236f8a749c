"""A network whose weights are loaded, examined until it is known how to call it."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import nn

from yolo_deploy.errors import InputError
from yolo_deploy.networks import probing
from yolo_deploy.networks.batches import for_any_batch
from yolo_deploy.networks.output_layer import UpToLayers
from yolo_deploy.spec.dialects import Conventions
from yolo_deploy.spec.fitting import fit
from yolo_deploy.spec.options import CheckpointOptions, given_size
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Size, Spec


@dataclass(frozen=True)
class Network:
    """A module that runs, before its output is read as a grid."""

    module: nn.Module  # FP32, on the CPU, in eval mode; gives one tensor for a batch of any size
    name: str
    size: Size
    channels: int
    shape: tuple[int, ...]  # of the output for one image
    known: Conventions | None  # from --dialect or from the checkpoint, with --names applied
    assumed: bool = False  # whether `known` is a guess from the weights' keys

    def run(self, planes: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[N, channels, H, W]` to the flat output, `[N, width]`."""
        return run(self.module, planes)

    def spec(self) -> Spec:
        """Fit the known dialect to the network. Raises `InputError` if it does not fit."""
        assert self.known
        dialect = _for_channels(self.known.dialect, self.channels)
        return fit(dialect, self.known.names or VOC_NAMES, self.size, self.shape, self.known.grid)


def run(module: nn.Module, planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """The module's flat output, `[N, width]`, for `[N, C, H, W]`."""
    with torch.inference_mode():
        output: NDArray[np.float32] = module(torch.from_numpy(planes)).flatten(1).float().numpy()
    return output


def examine(
    module: nn.Module,
    name: str,
    options: CheckpointOptions,
    known: Conventions | None,
    *,
    ours: bool = False,
) -> Network:
    """Settle the module's input, and wrap it where `forward` does not give a batch's raw grids.

    `ours` skips the checks that only a user's `forward` needs. Raises `InputError`.
    """
    module.float().cpu().eval()
    if layers := _output_layers(options):
        module = UpToLayers(module, layers).eval()
    if known:
        known = known._replace(names=known.class_names(options.get("names")))
    size = given_size(options) or (known.imgsz if known else None)

    def attempt(channels: int) -> probing.Probe:
        if size:
            return probing.probe(module, size, channels)
        return probing.only_size(module, channels)

    with torch.no_grad(), redirect_stdout(sys.stderr):
        usual_channels = known.dialect.input_channels if known else 3
        found = probing.either_channels(module, usual_channels, attempt)
        if not ours:
            pair = probing.made_up_images(found.size, found.channels)
            if isinstance(module, UpToLayers):
                module.check_each_runs_once(pair[:1].clone())
            module = for_any_batch(module, pair, found.shape)
    module.eval()  # not chained: a module's own `train` often returns None
    return Network(module, name, found.size, found.channels, found.shape, known)


def _output_layers(options: CheckpointOptions) -> list[str]:
    given = options.get("output_layer") or []
    values = [given] if isinstance(given, str) else given
    return [name.strip() for value in values for name in value.split(",")]


def _for_channels(dialect: Dialect, channels: int) -> Dialect:
    """A network with one input channel takes grey, whatever its project's others take."""
    if channels == dialect.input_channels:
        return dialect
    if channels == 3:
        raise InputError('the network takes 3 channels, and the dialect says `channels = "grey"`')
    if len({*zip(dialect.mean, dialect.std, strict=True)}) > 1:
        raise InputError(
            f"the network takes 1 channel, and the dialect {dialect.name} normalises 3 "
            'differently. In a dialect file, set `channels = "grey"` with one `mean` and one `std`.'
        )
    return structs.replace(dialect, channels="grey")
