"""Folding batch norms into the convolutions before them, however the modules are arranged.

The pairs are found by watching the network run, since the order of its modules does not say what
`forward` connects. Unlike torch.fx, this also follows a `forward` that branches on shapes.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, conv2d
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
Keywords = Mapping[str, Any] | None


def fold_batch_norms(network: nn.Module, shape: Sequence[int]) -> nn.Module:
    """A copy of the network for inference, with the same answers and fewer batch norms to run.

    `shape` is that of the largest input, `[N, C, H, W]`. A norm is folded only if nothing else
    reads the convolution's output, and both layers run exactly once. This must hold for the
    largest input and for a single image.
    """
    network = copy.deepcopy(network).eval()
    pairs = _foldable_pairs(network, shape) & _foldable_pairs(network, (1, *shape[1:]))
    layers: dict[str, Any] = dict(network.named_modules())
    for conv_name, norm_name in pairs:
        conv, norm = layers[conv_name], layers[norm_name]
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        norm.running_mean = norm.running_mean.clone()  # a tensor of its own identifies the norm
    return _Folded(network, [layers[norm_name] for _, norm_name in pairs])


class _Folded(nn.Module):
    """Runs a network without the `batch_norm` calls of its folded norms.

    The norms' modules cannot simply be removed, because timm's also apply the activation.
    """

    def __init__(self, module: nn.Module, norms: Sequence[nn.BatchNorm2d]) -> None:
        super().__init__()
        self.module, self.norms = module, norms

    def forward(self, planes: Tensor) -> Any:
        with _SkipNorms(self.norms):
            return self.module(planes)


class _SkipNorms(TorchFunctionMode):
    """Makes `batch_norm` return its input when it is given the mean of one of these norms."""

    def __init__(self, norms: Sequence[nn.BatchNorm2d]) -> None:
        super().__init__()
        self.means = {norm.running_mean for norm in norms}

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[Any] = (), kwargs: Keywords = None
    ) -> Any:
        if function is batch_norm and args[1] in self.means:
            return args[0]
        return function(*args, **kwargs or {})


def _foldable_pairs(network: nn.Module, shape: Sequence[int]) -> set[tuple[str, str]]:
    """The names of each foldable convolution and its norm, from a run on the meta device."""
    network = copy.deepcopy(network).to("meta")
    convs = {name: x for name, x in network.named_modules() if isinstance(x, nn.Conv2d)}
    norms = {name: x for name, x in network.named_modules() if isinstance(x, nn.BatchNorm2d)}
    for conv in convs.values():
        if conv.bias is None:  # folding adds one, so the run must show that it would be used
            conv.bias = nn.Parameter(torch.empty(conv.out_channels, device="meta"))
    calls, reads = _CallRecorder(), _ReadCounter()
    try:
        with torch.no_grad(), calls, reads:
            network(torch.empty(*shape, device="meta")).clone()  # returning a tensor reads it
    except Exception:  # `forward` needs values, so one run cannot show all that it may do
        return set()

    conv_names = {_identities(x.weight, x.bias): name for name, x in convs.items()}
    norm_names = {
        (_identities(x.running_mean, x.running_var, x.weight, x.bias), x.eps): name
        for name, x in norms.items()
    }
    pairs = set()
    for source, mean, variance, weight, bias, training, _, eps in calls.norms:
        conv_tensors = calls.convolutions.get(source, ())
        conv_name = conv_names.get(_identities(*conv_tensors))
        norm_name = norm_names.get((_identities(mean, variance, weight, bias), eps))
        read_once = all(reads.counts[x] == 1 for x in (source, mean, *conv_tensors))
        if conv_name and norm_name and read_once and not training:
            pairs.add((conv_name, norm_name))
    return pairs


def _identities(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple(map(id, tensors))


class _CallRecorder(TorchFunctionMode):
    """Records the calls of `conv2d` and `batch_norm`."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: dict[Tensor, Sequence[Tensor]] = {}  # by output: the weight and bias
        self.norms: list[tuple[Any, ...]] = []  # all the arguments

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[Any] = (), kwargs: Keywords = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function is conv2d:
            self.convolutions[result] = args[1:3]
        elif function is batch_norm:
            self.norms.append(inspect.signature(batch_norm).bind(*args, **kwargs or {}).args)
        return result


class _ReadCounter(TorchDispatchMode):
    """Counts the operators that read each tensor, in TorchScript too. Shapes do not count."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[Tensor] = Counter()

    def __torch_dispatch__(
        self, function: Function, types: object, args: Sequence[Any] = (), kwargs: Keywords = None
    ) -> Any:
        self.counts.update(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        return function(*args, **kwargs or {})
