"""Wrappers that make a user's `forward` give the raw grid, for a batch of any size.

`for_any_batch` deals with a `forward` that loses the batch's axis or takes only one image, and
`UpToLayers` with one that goes on to decode the grid.
"""

import difflib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.networks.probed import BATCH_TOLERANCE
from yolo_deploy.networks.user_module import describe_error
from yolo_deploy.networks.weights import strip_wrappers

# Batches


def for_any_batch(
    module: nn.Module, pair: Tensor, shape: Sequence[int]
) -> tuple[nn.Module, str | None]:
    """The module, wrapped if necessary, so that an image gets the same output in a batch as alone.

    `pair` holds two different images to check that with, and `shape` is that of one image's output.
    If the wrapper has to run the images one by one, the second result says why.
    """
    first, squeezes = run_alone(module, pair[:1])
    second, _ = run_alone(module, pair[1:])
    wanted = torch.stack([first, second]).reshape(2, *shape)
    candidates = [module] if first.shape == (1, *shape) else []
    # Even a `squeeze` that PyTorch gets past would be traced into a graph that fails on one image.
    candidates.insert(0 if squeezes else 1, KeepBatchAxis(module, shape))
    failures = []
    for candidate in candidates:
        try:
            if _matches(candidate(pair.clone()), wanted):
                return candidate, None
        except MemoryError:
            raise
        except Exception as error:
            failures.append(describe_error(error))

    if not _matches(run_alone(module, pair[:1])[0].reshape(shape), wanted[0]):
        raise InputError(
            "`forward` gives another output each time for the same image, even in eval mode. "
            "A call of `F.dropout` without `training=self.training` does that."
        )
    problem = "gives an image another output in a batch than alone"
    if failures:
        problem = f"works on one image, but not on a batch of two: {failures[0]}"
    try:
        module(pair[:1].clone())
    except Exception:  # then it is the `squeeze` that fails, as in `run_alone`
        module = KeepBatchAxis(module, shape)
    return OneByOne(module, shape), f"`forward` {problem}"


def run_alone(module: nn.Module, image: Tensor) -> tuple[Any, bool]:
    """The output for `[1, C, H, W]`, and whether `forward` squeezes the batch's axis."""
    watcher = _SqueezeMode(keep_batch_axis=False)
    try:
        with watcher:
            return module(image.clone()), watcher.hit_batch_axis
    except Exception:
        if not watcher.hit_batch_axis:
            raise
    with _SqueezeMode(keep_batch_axis=True):
        return module(image.clone()), True


class KeepBatchAxis(nn.Module):
    """Runs a `module` that squeezes the batch's axis away, or merges it with the cells."""

    def __init__(self, module: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.module, self.shape = module, tuple(shape)

    def forward(self, planes: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, *shape]`."""
        with _SqueezeMode(keep_batch_axis=True):
            output: Tensor = self.module(planes)
        return output.reshape(planes.shape[0], *self.shape)


class OneByOne(nn.Module):
    """Runs a `module` that is right only for a single image on each image in turn."""

    def __init__(self, module: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.module, self.shape = module, tuple(shape)

    def forward(self, planes: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, *shape]`."""
        return torch.cat([self.module(each).reshape(1, *self.shape) for each in planes.split(1)])


class _SqueezeMode(TorchFunctionMode):
    """Notices each `squeeze` that would remove the batch's axis, and can make it skip that axis."""

    def __init__(self, *, keep_batch_axis: bool) -> None:
        super().__init__()
        self.keep_batch_axis = keep_batch_axis
        self.hit_batch_axis = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in (torch.squeeze, Tensor.squeeze, Tensor.squeeze_) and arguments:
            tensor, *given = (*arguments, *(keywords or {}).values())
            axes = given[0] if given and not isinstance(given[0], int) else given
            axes = [axis % tensor.ndim for axis in axes or range(tensor.ndim) if tensor.ndim]
            self.hit_batch_axis |= 0 in axes
            if self.keep_batch_axis and 0 in axes:
                for axis in sorted(axes, reverse=True)[:-1]:
                    tensor = function(tensor, axis) if tensor.shape[axis] == 1 else tensor
                return tensor
        return function(*arguments, **keywords or {})


def _matches(output: Tensor, wanted: Tensor) -> bool:
    limit = BATCH_TOLERANCE * wanted.nan_to_num(0, 0, 0).abs().max().item()
    alike = output.shape == wanted.shape
    return alike and torch.allclose(output, wanted, rtol=0, atol=limit, equal_nan=True)


# Output layers


class UpToLayers(nn.Module):
    """Runs `module` until the named submodules have run, and returns what they gave."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        layers = {
            strip_wrappers(f"{name}.")[:-1]: name for name, _ in module.named_modules() if name
        }
        for name in names:
            if name not in layers and name not in layers.values():
                near = difflib.get_close_matches(name, layers)
                known = near or [child for child, _ in module.named_children()]
                raise InputError(
                    f"{option('output_layer')}: the network has no submodule {name!r}. "
                    f"It has {listed(known, 12) or 'none'}."
                )
        self.module = module
        self.names = [layers.get(name, name) for name in names]

    def forward(self, planes: Tensor) -> Tensor:
        """The submodule's output; or the outputs of several, joined along their channels."""
        outputs: dict[str, Tensor] = {}

        def keep(name: str, output: object) -> None:
            if not isinstance(output, Tensor):
                raise InputError(
                    f"{option('output_layer', name)} gives a {type(output).__name__}, not one "
                    "tensor. Name the layers inside it."
                )
            # While the other submodules run, an activation could change this output in place.
            outputs[name] = output.clone() if len(self.names) > 1 else output
            if outputs.keys() == set(self.names):
                raise _Finished

        with _on_outputs(self.module, self.names, keep), _until_finished():
            self.module(planes)
        if skipped := [name for name in self.names if name not in outputs]:
            raise InputError(f"{option('output_layer')}: `forward` never calls {listed(skipped)}")
        return joined([outputs[name] for name in self.names])

    def check_each_runs_once(self, planes: Tensor) -> None:
        """Raise `InputError` if `forward` calls a named submodule more than once."""
        calls = Counter(name for name, _ in _record_calls(self.module, self.names, planes))
        for name, count in calls.items():
            if count > 1:
                raise InputError(f"{option('output_layer')}: `forward` calls {name} {count} times")


def suggest_layers(module: nn.Module, planes: Tensor) -> str:
    """Advice for an error message, which lists the last layers to run and their output shapes."""
    names = [_block_of(module, layer) for layer in _weighted_layers(module) if layer]
    last = [f"{name} {shape}" for name, shape in _record_calls(module, names, planes)[-4:]]
    advice = f"name the submodule that gives the raw grid with {option('output_layer')}."
    return f"{advice} The last layers to run are {', '.join(last)}." if last else advice


def _weighted_layers(module: nn.Module, prefix: str = "") -> list[str]:
    layers = module.named_modules(prefix=prefix)
    return [name for name, layer in layers if isinstance(layer, nn.Conv2d | nn.Linear)]


def _block_of(module: nn.Module, layer: str) -> str:
    """The outermost `Sequential` that ends with this layer and its activation, or the layer."""
    name = layer
    while parent := name.rpartition(".")[0]:
        block = module.get_submodule(parent)
        if not isinstance(block, nn.Sequential) or _weighted_layers(block, parent)[-1] != layer:
            break
        name = parent
    return name


def _record_calls(
    module: nn.Module, names: Sequence[str], planes: Tensor
) -> list[tuple[str, list[int]]]:
    """The name and output shape of each call to these submodules, as far as `forward` gets."""
    calls: list[tuple[str, list[int]]] = []

    def note(name: str, output: object) -> None:
        calls.append((name, list(getattr(output, "shape", ()))))

    with _on_outputs(module, names, note), _SqueezeMode(keep_batch_axis=True), suppress(Exception):
        module(planes)
    return calls


@contextmanager
def _on_outputs(
    module: nn.Module, names: Sequence[str], callback: Callable[[str, object], None]
) -> Iterator[None]:
    """Call `callback(name, output)` whenever one of these submodules runs in this thread."""
    thread = threading.get_ident()

    def hook(name: str, layer: nn.Module, inputs: object, output: object) -> None:
        if threading.get_ident() == thread:
            callback(name, output)

    with ExitStack() as hooks:
        for name in dict.fromkeys(names):
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
        yield


class _Finished(BaseException):
    """Stops `forward` early, even if it catches `Exception`."""


@contextmanager
def _until_finished() -> Iterator[None]:
    """Catch `_Finished`, and tell PyTorch's tracer that the interrupted modules have been left."""
    entered: dict[str, object] = {}
    if torch.compiler.is_exporting():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        entered = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", entered)
    depth = len(entered)
    try:
        yield
    except _Finished:
        while len(entered) > depth:
            entered.popitem()


def joined(outputs: Sequence[Tensor]) -> Tensor:
    """Join along the axis on which the shapes differ, which holds the channels."""
    if len(outputs) == 1:
        return outputs[0]
    shapes = [list(output.shape[1:]) for output in outputs]
    axes = [n for n, sides in enumerate(zip(*shapes, strict=False), 1) if len(set(sides)) > 1]
    if len(axes) > 1 or len({len(shape) for shape in shapes}) > 1:
        raise InputError(
            f"{option('output_layer')}: outputs of the shapes {shapes} are not one grid"
        )
    return torch.cat(list(outputs), dim=axes[0] if axes else 1)
