"""Plain modules and weights, from those that PyTorch's own tools have changed.

Weight norm, spectral norm, pruning and parametrizations compute a weight from other tensors on
every call. Here it is computed once, since FP16, INT8 and Winograd need constant weights.
"""

import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from yolo_deploy.errors import InputError
from yolo_deploy.networks.weights import CheckpointTensors, strip_wrappers

# Modules


def copy_module(module: nn.Module) -> nn.Module:
    """A copy with its own layers and tensors. It shares what cannot be copied, such as a lock."""
    with InputError.explaining("cannot copy the module", Exception):
        layers = list(module.modules())
        # `deepcopy` shares functions, so a lambda or a hook would keep the original's layers.
        functions = (each for each in _attributes(layers) if isinstance(each, FunctionType))
        closures = {id(each): _with_own_cells(each) for each in functions if each.__closure__}
        with torch.inference_mode(False), _DetachedCopies():
            copies = {id(each): each for each in _uncopyable(layers)} | closures
            copied = copy.deepcopy(module, copies)
    for cell in (cell for each in closures.values() for cell in each.__closure__ or ()):
        cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    return copied


@contextmanager
def statistics_guarded(original: nn.Module) -> Iterator[None]:
    """Raise `InputError` before a run in this thread updates a batch norm of the original.

    A copy can get there through a global variable, or anything else outside the module.
    """
    thread = threading.get_ident()
    learning = {
        id(layer): name
        for name, layer in original.named_modules()
        if layer.training and getattr(layer, "track_running_stats", False)
    }

    def refuse(layer: nn.Module, inputs: object) -> None:
        if id(layer) in learning and threading.get_ident() == thread:
            raise InputError(
                f"`forward` reaches {learning[id(layer)]} from outside the module, so a copy "
                "cannot put it in eval mode. Call `eval()` on the module first."
            )

    with register_module_forward_pre_hook(refuse):
        yield


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DataParallel and torch.compile. Raises `InputError` for TorchScript."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            "the network is TorchScript, which PyTorch's exporter does not take. Give the module "
            "as it was before `torch.jit.script` or `torch.jit.trace`, or export it with "
            "`torch.onnx.export(..., dynamo=False)` and give that file."
        )
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


@torch.no_grad()
def make_weights_constant(module: nn.Module) -> None:
    """Replace each computed weight of a module in eval mode by a parameter with its value."""
    for layer in reversed(list(module.modules())):  # a parametrization's input may be pruned
        for key, hook in reversed(list(layer._forward_pre_hooks.items())):
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                # Removing a mask changes the weight in place, and another layer may share it.
                for name, weight in list(layer.named_parameters(recurse=False)):
                    setattr(layer, name, nn.Parameter(weight.clone()))
                hook.remove(layer)
                del layer._forward_pre_hooks[key]
        if parametrize.is_parametrized(layer):
            # `remove_parametrizations` would edit the class, which a copy shares with its original.
            computed: Any = layer.parametrizations
            weights = {name: getattr(layer, name) for name in computed}
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            for name, weight in weights.items():
                setattr(layer, name, nn.Parameter(weight.contiguous()))


def _attributes(layers: Sequence[nn.Module]) -> Iterator[object]:
    """The things that the layers hold, other than layers, tensors and plain values."""
    seen = {id(layer) for layer in layers}
    waiting: list[object] = [vars(layer) for layer in layers]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, Tensor | str | int | float | None):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            waiting += value.values() if isinstance(value, dict) else value
        else:
            yield value


def _uncopyable(layers: Sequence[nn.Module]) -> Iterator[object]:
    """The things in the layers' attributes that `deepcopy` fails on."""
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    known = {id(each): each for each in [*layers, *weights]}
    for value in _attributes(layers):
        try:
            copy.deepcopy(value, dict(known))
        except MemoryError:
            raise
        except Exception:
            yield value


def _with_own_cells(function: FunctionType) -> FunctionType:
    """A copy of a closure, whose variables can be set without changing the original's."""
    cells = tuple(CellType(cell.cell_contents) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, function)  # type: ignore[return-value]


class _DetachedCopies(TorchFunctionMode):
    """Makes `deepcopy` take a tensor that autograd computed, and put each copy on the CPU."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.__deepcopy__:
            return arguments[0].detach().to("cpu", copy=True)
        return function(*arguments, **keywords or {})


# Checkpoints


def with_plain_weights(saved: CheckpointTensors, kept: Collection[str] = ()) -> CheckpointTensors:
    """The checkpoint with `weight` in place of `weight_orig` and `weight_mask`, and the like.

    `kept` lists the network's own keys. A network that computes a weight itself gets its parts.
    """
    tensors, holders = dict(saved.tensors), dict(saved.holders)
    own = tuple(f".{strip_wrappers(key)}" for key in kept)
    for patterns, compute in _FORMS:
        for key in list(tensors):
            if not (weight := _weight_of(key, patterns[0])) or f".{key}".endswith(own):
                continue
            layer, dot, name = weight.rpartition(".")
            parts = [layer + dot + pattern.format(name) for pattern in patterns]
            if weight in tensors or not all(part in tensors for part in parts):
                continue
            if (value := compute(*(tensors[part].float() for part in parts))) is not None:
                tensors[weight], holders[weight] = value, holders[key]
                for part in parts:
                    del tensors[part], holders[part]
    return replace(saved, tensors=tensors, holders=holders)


def _weight_of(key: str, pattern: str) -> str | None:
    """`conv.weight` for the key `conv.weight_g` and the pattern `{}_g`."""
    before, after = pattern.split("{}")
    layer, dot, name = key.removesuffix(after).rpartition(".")
    if not key.endswith(after) or not (layer + dot).endswith(before):
        return None
    return (layer + dot).removesuffix(before) + name


def _pruned(weight: Tensor, mask: Tensor) -> Tensor | None:
    return weight * mask if weight.shape == mask.shape else None


def _weight_normed(length: Tensor, direction: Tensor) -> Tensor | None:
    """The shape of `length` shows which axis the norm leaves out, where -1 means none."""
    for axis in range(-1, direction.ndim):
        norm = torch.norm_except_dim(direction, 2, axis)
        if norm.shape == length.shape:
            return direction * (length / norm)
    return None


def _spectral_normed(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """The file does not say which axis the singular vectors are for. Theirs gives the most."""
    matrices = [
        weight.movedim(axis, 0).flatten(1) for axis in range(weight.ndim) if weight.ndim > 1
    ]
    values = [left @ each @ right for each in matrices if each.shape == left.shape + right.shape]
    return weight / torch.stack(values).max() if values else None


_PARAMETRIZED = "parametrizations.{}."
# The keys that each tool saves in place of a weight, and how they give that weight.
_FORMS: list[tuple[list[str], Callable[..., Tensor | None]]] = [
    (["{}_orig", "{}_mask"], _pruned),
    (["{}_g", "{}_v"], _weight_normed),
    (["{}_orig", "{}_u", "{}_v"], _spectral_normed),
    ([_PARAMETRIZED + part for part in ("original0", "original1")], _weight_normed),
    ([_PARAMETRIZED + part for part in ("original", "0._u", "0._v")], _spectral_normed),
]
