"""The 24-layer network of the YOLOv1 paper (arXiv 1506.02640)."""

from collections.abc import Sequence

from torch import Tensor, nn

# (kernel, filters, stride) of each convolution. A 2x2 pool follows each stage but the last.
STAGES = [
    [(7, 64, 2)],
    [(3, 192, 1)],
    [(1, 128, 1), (3, 256, 1), (1, 256, 1), (3, 512, 1)],
    [(1, 256, 1), (3, 512, 1)] * 4 + [(1, 512, 1), (3, 1024, 1)],
    [(1, 512, 1), (3, 1024, 1)] * 2 + [(3, 1024, 1), (3, 1024, 2), (3, 1024, 1), (3, 1024, 1)],
]
DEPTH = 24
SLOPE = 0.1


def feature_side(imgsz: int) -> int:
    """The side of the last feature map: two strides that round up, around four pools."""
    return ((imgsz + 1) // 2 // 16 + 1) // 2


class YoloV1(nn.Module):
    """`imgsz` is the input's side, or its width and height. `batch_norm` is by convolution."""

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
