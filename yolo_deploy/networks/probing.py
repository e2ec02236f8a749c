"""Running a network on made-up images, to learn what it takes and what it gives."""

import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError
from yolo_deploy.networks.batches import run_alone
from yolo_deploy.networks.output_layer import suggest_layers
from yolo_deploy.networks.user_module import describe
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

PAPER_SIZE = Size(448, 448)
HALF_SIZE = Size(224, 224)
USUAL_SIZES = [Size(side, side) for side in sorted([112, 300, *range(32, 641, 32)])]

# The grid that an output of this shape is at this size. Raises `InputError` if it is none.
GridOf = Callable[[Size, tuple[int, ...]], Size | None]


class Probe(NamedTuple):
    """An input that a network runs on, and the shape of its output for one image."""

    size: Size
    channels: int
    shape: tuple[int, ...]


class ForwardFails(InputError):
    """`forward` raised an exception, as it may for another size or number of channels."""


class NotOneTensor(InputError):
    """`forward` returned something else, as it will at any size."""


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
        raise NotOneTensor(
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


def assume_size(module: nn.Module, channels: int, grid_of: GridOf, own_grid: Size) -> Probe:
    """Probe at 448 px if that makes `own_grid`, or else at the only usual size that works.

    Raises `InputError` where the size is in doubt, since a wrong one only makes the boxes worse.
    """
    working: dict[Size, tuple[Probe, Size | None]] = {}
    failures: dict[Size, InputError] = {}

    def works(size: Size) -> bool:
        if size not in working and size not in failures:
            try:
                found = probe(module, size, channels)
                working[size] = found, grid_of(size, found.shape)
            except NotOneTensor:
                raise
            except InputError as error:
                failures[size] = error
        return size in working

    def makes_own_grid(size: Size) -> bool:
        return works(size) and working[size][1] == own_grid

    if makes_own_grid(PAPER_SIZE):
        paper, _ = working[PAPER_SIZE]
        if not makes_own_grid(HALF_SIZE):
            return paper
        if working[HALF_SIZE][0].shape == paper.shape:
            log.warning(
                "assumed --imgsz 448, but the network pools to the same grid at other sizes too. "
                "If it was trained at another size, give that."
            )
            return paper
    works(HALF_SIZE)
    for size in itertools.takewhile(lambda _: len(working) < 2, USUAL_SIZES):
        works(size)
    if not working:  # why the output does not fit says more than a size that does not run
        raise min(failures.values(), key=lambda error: isinstance(error, ForwardFails))
    if len(working) == 1:
        [(size, (found, _))] = working.items()
        log.info("Assumed --imgsz %d, the only usual size that the network works at", size.width)
        return found
    examples = " and ".join(
        f"{size.width} px (a {grid} grid)" if grid else f"{size.width} px"
        for size, (_, grid) in working.items()
    )
    raise InputError(
        f"the network works at several sizes, such as {examples}, and its weights do not say "
        "which it was trained at. Give that size with --imgsz."
    )
