"""A detect function as a YOLOv1 project would have it, in plain PyTorch. The tutorial exports it.

    yolo-deploy export --detect export/detect.py:detect --images photos/ -o model.onnx

It takes nothing from yolo-deploy but the path of some trained weights.
"""

import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torchvision.ops import batched_nms
from torchvision.transforms import v2

from yolo_deploy import BUNDLED

S, B, C = 7, 2, 20  # cells along a side, boxes in a cell, and classes
CONF, IOU = 0.25, 0.5


def block(channels: int, filters: int, kernel: int) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(filters), nn.LeakyReLU(0.1)]


class Yolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = timm.create_model(
            "mobilenetv4_conv_small", features_only=True, out_indices=[-1]
        )
        self.head = nn.Sequential(
            *block(960, 192, kernel=1),
            nn.Identity(),
            *block(192, 192, kernel=3),
            nn.Dropout(0.1),
            nn.Conv2d(192, 5 * B + C, 3, padding=1),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(images)[0]).permute(0, 2, 3, 1)


model = Yolo().eval()
model.load_state_dict(load_file(BUNDLED))
preprocess = v2.Compose(
    [
        v2.Resize((224, 224)),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


@torch.no_grad()
def detect(path: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Boxes as x1, y1, x2, y2 in the photo's pixels, their scores, and their class ids."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    cells = model(preprocess(photo)[None])[0]
    x, y, w, h, conf = cells[..., : 5 * B].sigmoid().unflatten(-1, (B, 5)).unbind(-1)
    class_value, class_ids = cells[..., 5 * B :].clamp(0, 1).max(-1, keepdim=True)

    row, column = torch.meshgrid(torch.arange(S), torch.arange(S), indexing="ij")
    centres = torch.stack([column[..., None] + x, row[..., None] + y], -1) / S
    sizes = torch.stack([w, h], -1) ** 2
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1) * torch.tensor(photo.size * 2)

    scores = conf * class_value
    sure = scores > CONF
    boxes, scores, class_ids = boxes[sure], scores[sure], class_ids.expand(S, S, B)[sure]
    kept = batched_nms(boxes, scores, class_ids, IOU)
    return boxes[kept], scores[kept], class_ids[kept]
