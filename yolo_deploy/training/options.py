"""The options of `train`. `--help` imports this module, so it must not import PyTorch or NumPy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from yolo_deploy.errors import UsageError, option
from yolo_deploy.spec.flags import Flag, Options
from yolo_deploy.spec.options import BUNDLED

DEFAULT_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
DEFAULT_HOLD_OUT = 0.1


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    """A setting of the network that is None follows `weights`, or else the backbone."""

    split: Annotated[
        str | None, Flag("The part of the data to train on. [default: trainval, or else train]")
    ] = None
    val_split: Annotated[
        str | None, Flag("Chooses the best epoch, and is never trained on. [default: val, if any]")
    ] = None
    hold_out: Annotated[
        float | None,
        Flag(f"Validate on this share of the training images. [default: {DEFAULT_HOLD_OUT}]"),
    ] = None
    weights: Annotated[
        str | None, Flag("Start from a checkpoint that train wrote.", "bundled|FILE")
    ] = None
    backbone: Annotated[
        str | None,
        Flag(f"A timm model, or yolov1 for the 24 layers. [default: {DEFAULT_BACKBONE}]"),
    ] = None
    pretrained: Annotated[bool, Flag("Download the timm backbone's weights.")] = True
    names: Annotated[
        str | None, Flag("The class names. [default: the classes in the data]", "voc|FILE")
    ] = None
    imgsz: Annotated[
        int | None,
        Flag("The side of the network's input. [default: 224, or 448 for yolov1]", least=32),
    ] = None
    grid: Annotated[int | None, Flag("S, the cells along a side. [default: 7]", least=1)] = None
    boxes: Annotated[int | None, Flag("B, the boxes in a cell. [default: 2]", least=1)] = None
    epochs: Annotated[int, Flag("The passes over the training images.", least=1)] = 18
    batch: Annotated[int, Flag("The images in one step.", least=1)] = 32
    lr: Annotated[
        float | None, Flag("The learning rate. [default: 0.002, or 0.0001 for yolov1]")
    ] = None
    augment: Annotated[bool, Flag("Crop, zoom, flip and recolour.")] = True
    seed: Annotated[int, Flag("Seeds the weights, the order and the augmentation.", least=0)] = 0
    device: Annotated[str | None, Flag("cpu, cuda or cuda:N. [default: a GPU if there is one]")] = (
        None
    )
    overwrite: Annotated[bool, Flag("Replace an existing output.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is not None and not 0 < self.lr <= 1:
            raise UsageError(f"{option('lr')} must be above 0 and at most 1, not {self.lr}")
        if self.weights and (self.backbone or not self.pretrained):
            raise UsageError(
                f"{option('weights')} brings its own backbone, so {option('backbone')} and "
                f"{option('pretrained')} must be left as they are"
            )
        if self.hold_out is not None and (self.val_split or not 0 <= self.hold_out < 1):
            raise UsageError(
                f"{option('hold_out')} is a share from 0 to below 1, in place of "
                f"{option('val_split')}"
            )

    @property
    def start(self) -> Path | None:
        """The checkpoint that `weights` names."""
        if not self.weights:
            return None
        return BUNDLED if self.weights == "bundled" else Path(self.weights)
