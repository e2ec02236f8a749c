"""Running a network on made-up images, to learn what it takes and what it gives."""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError
from yolo_deploy.networks.batches import run_alone
from yolo_deploy.networks.output_layer import suggest_layers
from yolo_deploy.networks.user_module import describe
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

USUAL_SIDES = list(dict.fromkeys([448, 224, 112, 300, *range(32, 641, 32)]))  # the likeliest first
NEARBY = [-16, 16, -8, 8, -4, 4, -2, 2, -1, 1]  # a network may take only multiples of its stride


class Probe(NamedTuple):
    """An input that a network runs on, and the shape of its output for one image."""

    size: Size
    channels: int
    shape: tuple[int, ...]


class ForwardFails(InputError):
    """`forward` raised an exception, as it may for another size or number of channels."""


def made_up_images(size: Size, channels: int) -> Tensor:
    """`[2, channels, H, W]` of noise. The two differ in brightness and in contrast."""
    noise = torch.rand(2, channels, *size[::-1], generator=torch.Generator().manual_seed(0))
    noise[1] = 3 * noise[1] - 2.5
    return noise


def probe(module: nn.Module, size: Size, channels: int) -> Probe:
    """Run one image. Raises `InputError` unless the result is one tensor."""
    try:
        image = made_up_images(size, channels)[:1]
        output, _ = run_alone(module, image)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise ForwardFails(
            f"the network fails on one {size} image: {describe(error)}. Check --imgsz, and that "
            "`forward` takes a batch of any size. If it fails while it decodes, name the "
            "submodule that gives the raw grid with --output-layer."
        ) from error
    if not isinstance(output, Tensor):
        raise InputError(
            f"`forward` returns a {type(output).__name__}, not one tensor, so "
            + suggest_layers(module, image)
        )
    return Probe(
        size, channels, tuple(output.shape[1:] if output.shape[:1] == (1,) else output.shape)
    )


def either_channels(module: nn.Module, usual: int, attempt: Callable[[int], Probe]) -> Probe:
    """`attempt` with the usual number of channels or, if that fails, with the other of 1 and 3."""
    failures: dict[int, ForwardFails] = {}
    for channels in (usual, 1 if usual == 3 else 3):
        try:
            return attempt(channels)
        except ForwardFails as error:
            failures[channels] = error
    takes = (layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d))
    raise failures.get(next(takes, usual), failures[usual])


def only_size(module: nn.Module, channels: int) -> Probe:
    """Probe a network that runs at one input size and no other.

    Raises `InputError` for any other network, since a wrong size only makes the boxes worse.
    """
    failures: list[ForwardFails] = []

    def first_that_runs(sides: Iterable[int]) -> Probe | None:
        for side in sides:
            try:
                return probe(module, Size(side, side), channels)
            except ForwardFails as error:
                failures.append(error)
        return None

    if not (found := first_that_runs(USUAL_SIDES)):
        raise failures[0]
    side = found.size.width
    untried = USUAL_SIDES[USUAL_SIDES.index(side) + 1 :]
    if other := first_that_runs([*(side + step for step in NEARBY), *untried]):
        raise InputError(
            f"the network runs at several sizes, such as {side} and {other.size.width} px, and "
            "its weights do not say which it was trained at. Give that size with --imgsz "
            "(`imgsz` in Python or in a dialect file)."
        )
    log.info("The input size is %d px, since the network runs at no other", side)
    return found
