"""Making a network give each image the same answer in a batch of any size as it does alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError
from yolo_deploy.networks.output_layer import suggest_layers
from yolo_deploy.networks.squeezes import Squeezes
from yolo_deploy.networks.user_module import describe

TOLERANCE = 1e-3  # of the largest output: far above rounding, which varies with the batch


class KeepBatchAxis(nn.Module):
    """Runs a `module` that squeezes the batch's axis away, or merges it with the cells."""

    def __init__(self, module: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.module, self.shape = module, tuple(shape)

    def forward(self, planes: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, *shape]`."""
        with Squeezes(keep_batch_axis=True):
            output: Tensor = self.module(planes)
        return output.reshape(planes.shape[0], *self.shape)


def run_alone(module: nn.Module, image: Tensor) -> tuple[Any, bool]:
    """The output for `[1, C, H, W]`, and whether `forward` squeezes the batch's axis."""
    watcher = Squeezes(keep_batch_axis=False)
    try:
        with watcher:
            return module(image.clone()), watcher.hit_batch_axis
    except Exception:
        if not watcher.hit_batch_axis:
            raise
    with Squeezes(keep_batch_axis=True):
        return module(image.clone()), True


def for_any_batch(module: nn.Module, pair: Tensor, shape: Sequence[int]) -> nn.Module:
    """`module`, or a wrapper of it, that gives two unlike images what each of them gets alone.

    `shape` is that of one image's output. Raises `InputError` if there is no such wrapper.
    """
    (first, squeezes), (second, _) = (run_alone(module, image) for image in pair.split(1))
    wanted = torch.stack([first, second]).reshape(2, *shape)
    candidates = [module] if first.shape == (1, *shape) else []
    # Even a `squeeze` that PyTorch gets past would be traced into a graph that fails on one image.
    candidates.insert(0 if squeezes else 1, KeepBatchAxis(module, shape))
    failures = []
    for candidate in candidates:
        try:
            if _matches(candidate(pair.clone()), wanted):
                return candidate
        except MemoryError:
            raise
        except Exception as error:
            failures.append(describe(error))

    if not _matches(run_alone(module, pair[:1])[0].reshape(shape), wanted[0]):
        raise InputError(
            "`forward` gives another output each time for the same image, even in eval mode. "
            "A call of `F.dropout` without `training=self.training` does that."
        )
    problem = "gives an image another output in a batch than alone"
    if failures:
        problem = f"works on one image, but not on a batch of two: {failures[0]}"
    raise InputError(
        f"`forward` {problem}. Make it keep the images apart, on its first axis. If the cause "
        f"lies after the last layer, {suggest_layers(module, pair[:1].clone())}"
    )


def _matches(output: Tensor, wanted: Tensor) -> bool:
    limit = TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item()
    alike = output.shape == wanted.shape
    return alike and torch.allclose(output, wanted, rtol=0, atol=limit, equal_nan=True)
