"""Running a network on noise, to learn its input size, its channels and its output's shape."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from yolo_deploy.errors import InputError, option
from yolo_deploy.networks.plain import make_weights_constant
from yolo_deploy.networks.probed import Probed
from yolo_deploy.networks.user_module import STAY_ON_DEVICE, describe_error, gpu_advice
from yolo_deploy.networks.wrappers import UpToLayers, for_any_batch, run_alone, suggest_layers
from yolo_deploy.spec.dialects import DialectFile
from yolo_deploy.spec.options import CheckpointOptions, given_size
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

USUAL_SIDES = list(dict.fromkeys([448, 224, 112, 300, *range(32, 641, 32)]))  # the likeliest first
NEARBY = [-16, 16, -8, 8, -4, 4, -2, 2, -1, 1]  # a network may take only multiples of its stride


@dataclass(frozen=True, kw_only=True)
class Network(Probed):
    """A module that is known to run, before its output is read as a grid."""

    module: nn.Module  # FP32, on the CPU, in eval mode; gives one tensor for a batch of any size

    def run(self, planes: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[N, channels, H, W]` to the flat output, `[N, width]`."""
        return flat_output(self.module, planes)


def probe_network(
    module: nn.Module,
    name: str,
    options: CheckpointOptions,
    known: DialectFile | None,
    *,
    check_batches: bool = True,
) -> Network:
    """Find the module's input, and wrap the module if `forward` does not give a batch's raw grids.

    Only a user's own `forward` needs `check_batches`. Raises `InputError`.
    """
    module.float().cpu().eval()
    make_weights_constant(module)
    own = module
    if layers := output_layers(options):
        module = UpToLayers(module, layers).eval()
    if known:
        known = known._replace(names=known.class_names(options.get("names")))
    size = given_size(options) or (known.imgsz if known else None)
    usual_channels = known.dialect.input_channels if known else 3

    with _trial_runs():
        size, channels, shape = _find_input(module, size, usual_channels)
        network = Network(
            module=module, name=name, size=size, channels=channels, shape=shape, known=known
        )
        if not check_batches:
            return network
        pair = _noise_images(size, channels)
        if isinstance(module, UpToLayers):
            module.check_each_runs_once(pair[:1].clone())
        module, batch_fault = for_any_batch(module, pair, shape)
    module.eval()  # not chained, since a module's own `train` often returns None

    @_trial_runs()
    def advice() -> str:
        return (
            f" If `forward` decodes the grid, {suggest_layers(own, pair[:1].clone())} For an "
            f"encoding that no dialect describes, there is {option('decode')}."
        )

    return replace(network, module=module, batch_fault=batch_fault, no_grid_advice=advice)


def flat_output(module: nn.Module, planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """The module's output as `[N, width]`, for `[N, C, H, W]`."""
    with torch.inference_mode():
        output: NDArray[np.float32] = (
            module(torch.from_numpy(planes).contiguous()).flatten(1).float().numpy()
        )
    return output


@contextmanager
def _trial_runs() -> Iterator[None]:
    """Keep runs of the user's `forward` from printing to stdout or using up random numbers."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]), redirect_stdout(sys.stderr):
        yield


class _Signature(NamedTuple):
    """An input that a network runs on, and the shape of its output for one image."""

    size: Size
    channels: int
    shape: tuple[int, ...]


class _ForwardError(InputError):
    """`forward` raised an exception, perhaps only for this size or number of channels."""


def output_layers(options: CheckpointOptions) -> list[str]:
    """The names that the option `output_layer` lists."""
    given = options.get("output_layer") or []
    values = [given] if isinstance(given, str) else given
    return [name.strip() for value in values for name in value.split(",")]


def _find_input(module: nn.Module, size: Size | None, usual_channels: int) -> _Signature:
    """Try the usual number of channels and, if that fails, the other of 1 and 3."""
    failures: dict[int, _ForwardError] = {}
    for channels in (usual_channels, 1 if usual_channels == 3 else 3):
        try:
            return _run_once(module, size, channels) if size else _find_only_size(module, channels)
        except _ForwardError as error:
            failures[channels] = error
    # The failure to report is the one with the channels that the first convolution takes.
    takes = (layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d))
    raise failures.get(next(takes, usual_channels), failures[usual_channels])


def _find_only_size(module: nn.Module, channels: int) -> _Signature:
    """Find the size of a network that runs at one input size and no other.

    Raises `InputError` for any other network, since a wrong size only makes the boxes worse.
    """
    failures: list[_ForwardError] = []

    def first_that_runs(sides: Iterable[int]) -> _Signature | None:
        for side in sides:
            try:
                return _run_once(module, Size(side, side), channels)
            except _ForwardError as error:
                failures.append(error)
        return None

    if not (found := first_that_runs(USUAL_SIDES)):
        raise failures[0]
    side = found.size.width
    untried = USUAL_SIDES[USUAL_SIDES.index(side) + 1 :]
    if other := first_that_runs([*(side + step for step in NEARBY), *untried]):
        raise InputError(
            f"the network runs at several sizes, such as {side} and {other.size.width} px, and "
            "its weights do not say which it was trained at. Give that size with "
            f"{option('imgsz')}, or in a dialect file."
        )
    log.info("The input size is %d px, since the network runs at no other", side)
    return found


def _run_once(module: nn.Module, size: Size, channels: int) -> _Signature:
    """Run one image. Raises `InputError` unless the output is one tensor."""
    try:
        image = _noise_images(size, channels)[:1]
        output, _ = run_alone(module, image)
    except (InputError, MemoryError):
        raise
    except ImportError as error:
        raise InputError(
            f"an import inside `forward` fails: {describe_error(error)}. A project's own modules "
            "can be imported only until its network is built, so move that import to the top of "
            "the file."
        ) from error
    except Exception as error:
        if gpu_advice(error):
            raise InputError(f"`forward` fails on the CPU: {describe_error(error)}") from error
        raise _ForwardError(
            f"the network fails on one {size} image: {describe_error(error)}. Check "
            f"{option('imgsz')}, and that `forward` takes a single image. If it fails while "
            f"it decodes, name the submodule that gives the raw grid with {option('output_layer')}."
        ) from error
    if not isinstance(output, Tensor):
        raise InputError(
            f"`forward` returns a {type(output).__name__}, not one tensor, so "
            + suggest_layers(module, image)
        )
    if output.device.type != "cpu":
        raise InputError(f"`forward` moves its output to {output.device}. {STAY_ON_DEVICE}")
    has_batch_axis = output.shape[:1] == (1,)
    return _Signature(size, channels, tuple(output.shape[1:] if has_batch_axis else output.shape))


def _noise_images(size: Size, channels: int) -> Tensor:
    """Two images, `[2, channels, H, W]`, that differ in brightness and in contrast."""
    generator = torch.Generator().manual_seed(0)
    shape = 2, channels, size.height, size.width
    noise = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    noise[1] = 3 * noise[1] - 2.5
    return noise
