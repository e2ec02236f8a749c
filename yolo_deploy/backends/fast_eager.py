"""Channels-last, which makes a network faster in PyTorch and leaves its answers alone."""

import torch

from yolo_deploy.backends.torch_detector import Flat
from yolo_deploy.spec.spec import Size


def try_channels_last(network: Flat, size: Size, device: torch.device, channels: int = 3) -> None:
    """Switch to channels-last, unless the network calls `view` on its feature maps."""
    probe = torch.zeros(2, channels, size.height, size.width, device=device)
    try:
        _arrange(network, torch.channels_last)(probe)
    except RuntimeError:
        _arrange(network, torch.contiguous_format)


def _arrange(network: Flat, memory_format: torch.memory_format) -> Flat:
    network.memory_format = memory_format
    network.to(memory_format=memory_format)
    return network
