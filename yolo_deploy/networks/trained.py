"""The networks that `train` makes, and the safetensors checkpoint that carries their spec."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError, RuntimeFailure, option
from yolo_deploy.extras import require
from yolo_deploy.files import staged
from yolo_deploy.networks.yolov1 import SLOPE, YoloV1, feature_side
from yolo_deploy.spec.metadata import KEY, Versioned, from_json, to_json
from yolo_deploy.spec.spec import TRAINED_DIALECT, Dialect, Spec

Weights = dict[str, Tensor]

PAPER_BACKBONE = "yolov1"
HEAD_WIDTH = 192
DIALECT = Dialect(
    name=TRAINED_DIALECT,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    channels_first=False,
    box_activation="sigmoid",
    class_activation="clamp",
    size_sqrt=True,
)


class ModelConfig(Versioned, frozen=True, kw_only=True):
    """What a checkpoint of `train` records beside its weights, so that it opens with no options."""

    backbone: str
    spec: Spec
    unfinished_run: str | None = None  # the id of the run that wrote these weights, until it ends

    def build(self, *, pretrained: bool = False) -> nn.Module:
        """A new network. With `pretrained`, timm downloads the backbone's weights."""
        if self.backbone != PAPER_BACKBONE:
            return BackboneYolo(self.backbone, self.spec, pretrained=pretrained)
        if not feature_side(self.spec.size.width):
            raise InputError(f"the 24-layer network needs an {option('imgsz')} of at least 32")
        return YoloV1(self.spec.output_width, imgsz=self.spec.size.width)


class BackboneYolo(nn.Module):
    """A timm backbone under a convolutional head. Returns `[N, S, S, 5B + C]`."""

    def __init__(self, backbone: str, spec: Spec, *, pretrained: bool) -> None:
        super().__init__()
        timm = require("timm")

        # Only a registered name: timm would fetch or open what "hf-hub:" and the like point at.
        name = backbone.removeprefix("timm/")
        if ":" in name or not timm.is_model(name):
            raise InputError(f"timm has no backbone named {backbone!r}")
        with (
            InputError.explaining(f"cannot make the backbone {backbone}", Exception),
            RuntimeFailure.explaining(f"cannot fetch the weights of {backbone}", OSError),
        ):
            self.body = timm.create_model(name, pretrained, features_only=True, out_indices=[-1])
            with torch.no_grad():
                features = self.body.eval()(torch.zeros(1, 3, *spec.size))[0]
        _, channels, side, _ = features.shape
        self.head = nn.Sequential(
            *_convolution(channels, HEAD_WIDTH, kernel=1),
            nn.Identity() if side == spec.columns else nn.Upsample(spec.columns, mode="bilinear"),
            *_convolution(HEAD_WIDTH, HEAD_WIDTH, kernel=3),
            nn.Dropout(0.1),
            nn.Conv2d(HEAD_WIDTH, spec.cell_width, 3, padding=1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """`images` is `[N, 3, H, W]`, normalised."""
        cells: Tensor = self.head(self.body(images)[0])
        return cells.permute(0, 2, 3, 1)


def _convolution(channels: int, filters: int, kernel: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(filters), nn.LeakyReLU(SLOPE)]


def save(weights: Weights, config: ModelConfig, path: Path) -> None:
    """Write a checkpoint, whole or not at all."""
    state = {key: value.cpu().contiguous() for key, value in weights.items()}
    with staged(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(state, {KEY: to_json(config)}))


def read_model_config(path: Path) -> ModelConfig | None:
    """What `save` recorded, or None for a checkpoint from elsewhere."""
    if path.suffix.lower() != ".safetensors":
        return None
    with (
        InputError.explaining(
            f"{path} is truncated or not a safetensors file", safetensors.SafetensorError
        ),
        safetensors.safe_open(path, "pt") as file,
    ):
        text = (file.metadata() or {}).get(KEY)
    return from_json(text, ModelConfig, path) if text else None
