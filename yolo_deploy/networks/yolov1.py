"""The YOLOv1 paper's 24-layer network (arXiv 1506.02640), and two projects' checkpoints of it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError, option
from yolo_deploy.networks.weights import CheckpointTensors, StateDict, load_weights
from yolo_deploy.spec.spec import Size

# (kernel, filters, stride) of each convolution. A 2x2 pool follows each stage but the last.
STAGES = [
    [(7, 64, 2)],
    [(3, 192, 1)],
    [(1, 128, 1), (3, 256, 1), (1, 256, 1), (3, 512, 1)],
    [(1, 256, 1), (3, 512, 1)] * 4 + [(1, 512, 1), (3, 1024, 1)],
    [(1, 512, 1), (3, 1024, 1)] * 2 + [(3, 1024, 1), (3, 1024, 2), (3, 1024, 1), (3, 1024, 1)],
]
DEPTH = 24
EXTRA_CONVOLUTIONS = 4  # those that follow the ImageNet backbone
SLOPE = 0.1

# For each project that is recognised: the key of its first weight, and its top-level submodules.
PROJECT_KEYS = {
    "aladdinpersson": ("darknet.0.conv.weight", {"darknet", "fcs"}),
    "motokimura": ("features.0.weight", {"features", "conv_layers", "fc_layers"}),
}


class YoloV1(nn.Module):
    """The paper's network, with the variations that public projects make.

    `imgsz` is the input's side, or its width and height. `batch_norm` says for each convolution
    whether a batch norm follows it.
    """

    def __init__(
        self,
        outputs: int,
        *,
        imgsz: int | tuple[int, int] = 448,
        channels: int = 3,
        hidden: int = 496,
        batch_norm: Sequence[bool] = (True,) * DEPTH,
        bias: bool = False,
        sigmoid: bool = False,
    ) -> None:
        super().__init__()
        self.features = nn.Sequential()
        normalised = iter(batch_norm)
        for stage in STAGES:
            for kernel, filters, stride in stage:
                convolution = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=bias)
                self.features.append(convolution)
                if next(normalised):
                    self.features.append(nn.BatchNorm2d(filters))
                self.features.append(nn.LeakyReLU(SLOPE))
                channels = filters
            if stage is not STAGES[-1]:
                self.features.append(nn.MaxPool2d(2))
        width, height = (imgsz, imgsz) if isinstance(imgsz, int) else imgsz
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(channels * feature_side(width) * feature_side(height), hidden),
            nn.LeakyReLU(SLOPE),
            nn.Linear(hidden, outputs),
            nn.Sigmoid() if sigmoid else nn.Identity(),
        )

    def forward(self, images: Tensor) -> Tensor:
        """`[N, channels, H, W]` to `[N, outputs]`."""
        output: Tensor = self.head(self.features(images))
        return output


def feature_side(imgsz: int) -> int:
    """The side of the last feature map: two strides that round up, around four pools."""
    return ((imgsz + 1) // 2 // 16 + 1) // 2


# Recognising the network in a checkpoint


class Recognised(NamedTuple):
    """A project's network, and a set of its weights to take the layers' sizes from."""

    project: str  # which is also the name of its dialect
    channels: int
    state: StateDict


def recognise(saved: CheckpointTensors) -> Recognised | None:
    """The project whose keys the checkpoint holds under any prefix, or None."""
    found = {}
    for project, (first_weight, parts) in PROJECT_KEYS.items():
        for key, weight in saved.tensors.items():
            if f".{key}".endswith(f".{first_weight}") and weight.ndim == 4:
                state = saved.under(prefix := key.removesuffix(first_weight))
                if parts <= {name.partition(".")[0] for name in state}:
                    found[prefix] = Recognised(project, weight.shape[1], state)
    # An average of the weights may lack the batch norms' statistics, and so misdescribe the layers.
    found = {p: each for p, each in found.items() if _has_batch_norm(each.state, "")} or found
    prefixes = saved.candidates(found) or list(found)
    if len({_layer_shapes(found[prefix].state) for prefix in prefixes}) > 1:
        raise saved.several_sets_error(prefixes)
    return found[prefixes[0]] if found else None


def build_recognised(found: Recognised, saved: CheckpointTensors, size: Size) -> YoloV1:
    """The network, with its weights. Raises `InputError` if they, or the size, do not fit."""
    advice = (
        f"For a fork, name its network with {option('model')} and its conventions with "
        f"{option('dialect')}."
    )
    state, motokimura = found.state, found.project == "motokimura"
    if motokimura:
        linears = "fc_layers.1", "fc_layers.4"
        backbone, extra = (_has_batch_norm(state, part) for part in ("features.", "conv_layers."))
    else:
        short = any(key.startswith(("fcs.0.", "fcs.2.")) for key in state)
        linears = ("fcs.0", "fcs.2") if short else ("fcs.1", "fcs.4")
        backbone = extra = True
    for key in (f"{linear}.weight" for linear in linears):
        if key not in state or state[key].ndim != 2:
            raise InputError(f"{saved.path} lacks the linear layer {key}. {advice}")
    (hidden, features), (outputs, _) = (state[f"{linear}.weight"].shape for linear in linears)
    if features != 1024 * feature_side(size.width) * feature_side(size.height):
        raise InputError(
            f"{linears[0]}.weight in {saved.path} takes {features} features, which {size} px does "
            f"not give. Set {option('imgsz')} to the size that it was trained at. {advice}"
        )

    with torch.device("meta"):  # random weights would only be overwritten
        network = YoloV1(
            outputs,
            imgsz=size,
            channels=found.channels,
            hidden=hidden,
            batch_norm=[backbone] * (DEPTH - EXTRA_CONVOLUTIONS) + [extra] * EXTRA_CONVOLUTIONS,
            bias=motokimura,
            sigmoid=motokimura,
        )
    name_layers = _motokimura_names if motokimura else _aladdinpersson_names
    saved_as = {f"features.{i}": name for i, name in enumerate(name_layers(network.features))}
    saved_as |= {"head.1": linears[0], "head.3": linears[1]}
    load_weights(network.to_empty(device="cpu"), saved, advice, saved_as)
    return network


def _layer_shapes(state: StateDict) -> frozenset[torch.Size]:
    return frozenset(tensor.shape for tensor in state.values() if tensor.ndim > 1)


def _has_batch_norm(state: StateDict, part: str) -> bool:
    return any(key.startswith(part) and ".running_" in key for key in state)


def _aladdinpersson_names(layers: nn.Sequential) -> list[str]:
    """Their name for each of our layers. They group a convolution with its batch norm."""
    entries = itertools.accumulate(isinstance(layer, nn.Conv2d | nn.MaxPool2d) for layer in layers)
    return [
        f"darknet.{entry - 1}.{'conv' if isinstance(layer, nn.Conv2d) else 'batchnorm'}"
        for entry, layer in zip(entries, layers, strict=True)
    ]


def _motokimura_names(layers: nn.Sequential) -> list[str]:
    """Their name for each of our layers. They have the same flat list, cut in two."""
    convolutions = [index for index, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)]
    cut = convolutions[-EXTRA_CONVOLUTIONS]
    return [f"features.{i}" if i < cut else f"conv_layers.{i - cut}" for i in range(len(layers))]
