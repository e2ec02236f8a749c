"""Darknet's own `.cfg` and `.weights` files, read into a PyTorch module."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError
from yolo_deploy.files import read_text
from yolo_deploy.spec.spec import Size

# Options that change what a layer computes, with the only value that is supported.
FIXED_OPTIONS = {
    "antialiasing": 0, "binary": 0, "channels": 3, "coords": 4, "dilation": 1, "dontload": 0,
    "dontloadscales": 0, "flipped": 0, "maxpool_depth": 0, "stride_x": 0, "stride_y": 0, "xnor": 0,
}  # fmt: skip
ALIASES = {"network": "net", "conv": "convolutional", "conn": "connected", "max": "maxpool"}


class Darknet(NamedTuple):
    """A network with its weights, and what its cfg says."""

    network: nn.Sequential
    size: Size
    grid: Size
    classes: int
    dialect_fields: dict[str, object]  # those that the cfg decides, whatever the dialect says


def read_darknet(weights: Path, cfg: Path) -> Darknet:
    """Build the cfg's network with its weights. Raises `InputError` unless the two files agree."""
    sections = _read_sections(cfg)
    if len(sections) < 3 or sections[0].kind != "net" or sections[-1].kind != "detection":
        raise InputError(f"{cfg} is no YOLOv1: it must run from [net] to [detection]")
    net, *layers, head = sections
    size = Size(net.number("width"), net.number("height"))
    network = nn.Sequential()
    with torch.no_grad():
        example = torch.zeros(1, 3, size.height, size.width)
        for section in layers:
            with InputError.explaining(
                section.place, RuntimeError, ValueError, IndexError, ZeroDivisionError
            ):
                added = nn.Sequential(*_layers(section, example.shape[1:])).eval()
                example = torch.zeros_like(added(example))
            network.extend(added)
        classes, boxes = head.number("classes", 1), head.number("num", 1)
        side = head.number("side", 7)
        wanted = side**2 * (5 * boxes + classes)
        if example.numel() != wanted:
            raise InputError(f"{head.place} needs {wanted} values, and gets {example.numel()}")
        _load_weights(network, weights, cfg)
    dialect_fields: dict[str, object] = {
        "boxes": boxes,
        "size_sqrt": bool(head.number("sqrt", 0)),
        "class_activation": "softmax" if head.number("softmax", 0) else "none",
    }
    return Darknet(network.append(nn.Flatten()), size, Size(side, side), classes, dialect_fields)


# The cfg


class Section(NamedTuple):
    """One `[kind]` of a cfg."""

    kind: str
    place: str  # the file and the line, for messages
    options: dict[str, str]

    def number(self, key: str, default: int | None = None) -> int:
        """An option's value. Raises `InputError` unless it is a whole number."""
        text = self.options.get(key, str(default))
        if not text.isdecimal():
            raise InputError(f"{self.place} needs a whole number for `{key}`")
        return int(text)


def _read_sections(cfg: Path) -> list[Section]:
    sections: list[Section] = []
    for number, written in enumerate(read_text(cfg).splitlines(), 1):
        line = "".join(written.partition("#")[0].partition(";")[0].split())
        key, equals, value = line.partition("=")
        if line.startswith("["):
            kind = ALIASES.get(line.strip("[]"), line.strip("[]"))
            if kind not in (*LAYER_KINDS, "net", "detection"):
                layers = ", ".join(f"[{each}]" for each in LAYER_KINDS)
                raise InputError(
                    f"{cfg}, line {number}: the section {line} is not supported. "
                    f"A YOLOv1 has [net], {layers} and [detection]."
                )
            sections.append(Section(kind, f"{cfg}, line {number}: {line}", {}))
        elif equals and sections:
            if key in FIXED_OPTIONS and value != str(FIXED_OPTIONS[key]):
                raise InputError(f"{cfg}, line {number}: {line} is not supported")
            sections[-1].options.setdefault(key, value)  # Darknet takes the first, too
        elif line:
            raise InputError(f"{cfg}, line {number}: expected [section] or key=value")
    return sections


# The layers


def _layers(section: Section, shape: torch.Size) -> Iterator[nn.Module]:
    """The PyTorch layers of one section, whose input has this shape for one image."""
    if section.kind not in LAYER_KINDS:
        raise ValueError("it cannot stand between layers")
    yield from LAYER_KINDS[section.kind](section, shape)
    if section.kind in ("convolutional", "connected", "local"):
        activation = section.options.get("activation", "logistic")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation={activation} is not one of {', '.join(ACTIVATIONS)}")
        yield ACTIVATIONS[activation]()


def _convolutional(section: Section, shape: torch.Size) -> list[nn.Module]:
    filters, size, stride = (section.number(key, 1) for key in ("filters", "size", "stride"))
    pad = size // 2 if section.number("pad", 0) else section.number("padding", 0)
    normalised, groups = section.number("batch_normalize", 0), section.number("groups", 1)
    layer = nn.Conv2d(shape[0], filters, size, stride, pad, groups=groups, bias=not normalised)
    return [layer, nn.BatchNorm2d(filters)] if normalised else [layer]


def _connected(section: Section, shape: torch.Size) -> list[nn.Module]:
    outputs, normalised = section.number("output", 1), section.number("batch_normalize", 0)
    layers = [nn.Flatten(), nn.Linear(shape.numel(), outputs, bias=not normalised)]
    return [*layers, nn.BatchNorm1d(outputs)] if normalised else layers


def _local(section: Section, shape: torch.Size) -> list[nn.Module]:
    filters, size, stride = (section.number(key, 1) for key in ("filters", "size", "stride"))
    if (pad := section.number("pad", 0)) and (pad, size) != (1, 3):
        raise ValueError("Darknet pads a local layer soundly only with pad=1 and size=3")
    return [Local(shape, filters, size, stride, pad)]


def _maxpool(section: Section, shape: torch.Size) -> list[nn.Module]:
    stride = section.number("stride", 1)
    size = section.number("size", stride)
    padding = section.number("padding", size - 1)
    before = padding // 2
    # How far the last window reaches past the edge. Repeating the edge leaves its maximum alone.
    below, right = (max(padding - before - (n + padding - size) % stride, 0) for n in shape[1:])
    margins = (
        [nn.ReplicationPad2d((before, right, before, below))] if before + right + below else []
    )
    return [*margins, nn.MaxPool2d(size, stride)]


def _crop(section: Section, shape: torch.Size) -> list[nn.Module]:
    height, width = section.number("crop_height"), section.number("crop_width")
    return [Crop(height, width, adjust=not section.number("noadjust", 0))]


class Local(nn.Module):
    """A locally connected layer: a convolution with different weights at every position."""

    patches: Tensor

    def __init__(self, shape: torch.Size, filters: int, size: int, stride: int, pad: int) -> None:
        super().__init__()
        channels, height, width = shape[0], shape[1] + 2 * pad, shape[2] + 2 * pad
        places = torch.arange(channels * height * width).view(channels, height, width)
        windows = places.unfold(1, size, stride).unfold(2, size, stride)  # [C, H, W, size, size]
        self.register_buffer("patches", windows.permute(1, 2, 0, 3, 4).flatten(), persistent=False)
        self.pad = pad
        self.bias = nn.Parameter(torch.empty(filters, *windows.shape[1:3]))
        self.weight = nn.Parameter(torch.empty(self.bias[0].numel(), channels * size**2, filters))

    def forward(self, planes: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, filters, H', W']`."""
        padded = nn.functional.pad(planes, [self.pad] * 4).flatten(1)
        patches = padded.index_select(1, self.patches).reshape(-1, *self.weight.shape[:2])
        products = patches.transpose(0, 1) @ self.weight  # [positions, N, filters]
        return products.permute(1, 2, 0).reshape(-1, *self.bias.shape) + self.bias


class Crop(nn.Module):
    """Takes the centre, and maps 0..1 to -1..1."""

    def __init__(self, height: int, width: int, *, adjust: bool) -> None:
        super().__init__()
        self.height, self.width, self.adjust = height, width, adjust

    def forward(self, planes: Tensor) -> Tensor:
        """`[N, C, H, W]` to `[N, C, height, width]`."""
        top, left = (planes.shape[2] - self.height) // 2, (planes.shape[3] - self.width) // 2
        centre = planes.narrow(2, top, self.height).narrow(3, left, self.width)
        return 2 * centre - 1 if self.adjust else centre


class Ramp(nn.Module):
    """The activation of Darknet's first YOLO cfgs."""

    def forward(self, values: Tensor) -> Tensor:
        """A slope of 0.1 below zero, and of 1.1 above."""
        return values.relu() + 0.1 * values


LAYER_KINDS: dict[str, Callable[[Section, torch.Size], list[nn.Module]]] = {
    "convolutional": _convolutional,
    "maxpool": _maxpool,
    "local": _local,
    "connected": _connected,
    "dropout": lambda section, shape: [],
    "crop": _crop,
}
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "leaky": lambda: nn.LeakyReLU(0.1),
    "linear": nn.Identity,
    "logistic": nn.Sigmoid,
    "ramp": Ramp,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
}


# The weights


def _load_weights(network: nn.Sequential, weights: Path, cfg: Path) -> None:
    with InputError.explaining(f"{weights} is too short for a Darknet header", struct.error):
        major, minor, _ = struct.unpack("<3i", np.fromfile(weights, np.uint8, 12).tobytes())
    # Since version 0.2, the header counts the images seen in 8 bytes and not in 4.
    header = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16
    tensors = list(_in_file_order(network, transposed=max(major, minor) > 1000))
    expected = header + 4 * sum(tensor.numel() for tensor in tensors)
    if (actual := weights.stat().st_size) != expected:
        raise InputError(
            f"{weights} has the wrong length: {actual:,} bytes, where {cfg} needs {expected:,}. "
            "It is truncated, or belongs to another cfg."
        )
    with weights.open("rb") as file:
        file.seek(header)
        for tensor in tensors:
            tensor.copy_(
                torch.from_numpy(np.fromfile(file, "<f4", tensor.numel())).view(tensor.shape)
            )


def _in_file_order(network: nn.Sequential, *, transposed: bool) -> Iterator[Tensor]:
    """Views of the network's tensors, in the order and the layout in which Darknet saves them."""
    for layer, after in zip(network, [*network[1:], None], strict=True):
        if not isinstance(layer, nn.Conv2d | nn.Linear | Local):
            continue
        bias, scales = layer.bias, []
        if isinstance(after, nn.BatchNorm1d | nn.BatchNorm2d):
            bias, scales = after.bias, [after.weight, after.running_mean, after.running_var]
        if isinstance(layer, nn.Conv2d):
            tensors = [bias, *scales, layer.weight]
        elif isinstance(layer, nn.Linear):
            tensors = [bias, layer.weight.T if transposed else layer.weight, *scales]
        else:
            tensors = [bias, layer.weight.transpose(1, 2)]
        yield from (tensor for tensor in tensors if tensor is not None)
