r"""Export a network with an anchor head, which no dialect describes, with its own decode function.

    python export/tiny_yolov2.py OUT.onnx [WEIGHTS.pt [IMGSZ]]

The command line does the same with:

    yolo-deploy export WEIGHTS.pt --model export/tiny_yolov2.py:TinyYoloV2 \
        --decode export/tiny_yolov2.py:decode --dialect darknet --imgsz 416 -o OUT.onnx
"""

import itertools
import sys

import torch
from torch import Tensor, nn

import yolo_deploy

# Widths and heights in cells, as tiny YOLOv2 has them for VOC
ANCHORS = torch.tensor([[1.08, 1.19], [3.42, 4.41], [6.63, 11.38], [9.42, 5.11], [16.62, 10.52]])
CLASSES = 20


class TinyYoloV2(nn.Sequential):
    """416 px in, and `[N, 125, 13, 13]` out: x, y, w, h, conf and 20 classes for each anchor."""

    def __init__(self) -> None:
        super().__init__()
        widths = [3, 16, 32, 64, 128, 256, 512, 1024, 1024]
        for depth, (channels, filters) in enumerate(itertools.pairwise(widths)):
            self.append(nn.Conv2d(channels, filters, 3, padding=1, bias=False))
            self.extend([nn.BatchNorm2d(filters), nn.LeakyReLU(0.1)])
            if depth < 5:
                self.append(nn.MaxPool2d(2))
            elif depth == 5:  # a pool that keeps the size
                self.extend([nn.ReplicationPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, stride=1)])
        self.append(nn.Conv2d(widths[-1], len(ANCHORS) * (5 + CLASSES), 1))


def decode(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes `[N, K, 4]` as xyxy fractions of the input, scores `[N, K]` and class ids `[N, K]`."""
    _, _, rows, columns = output.shape
    fields = output.permute(0, 2, 3, 1).unflatten(3, (len(ANCHORS), 5 + CLASSES))
    cell = torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy")
    corner = torch.stack(cell, dim=-1)[:, :, None]  # [rows, columns, 1, 2]
    grid = torch.tensor([columns, rows])

    centre = (corner + fields[..., :2].sigmoid()) / grid
    size = ANCHORS * fields[..., 2:4].exp() / grid
    boxes = torch.cat([centre - size / 2, centre + size / 2], dim=-1)
    probability, class_ids = fields[..., 5:].softmax(dim=-1).max(dim=-1)
    scores = fields[..., 4].sigmoid() * probability
    return boxes.flatten(1, 3), scores.flatten(1), class_ids.flatten(1)


def main(output: str, weights: str | None = None, imgsz: str = "416") -> None:
    module = TinyYoloV2()
    if weights:
        module.load_state_dict(torch.load(weights, weights_only=True))
    # The dialect gives the preprocessing and the rules of NMS.
    metadata = yolo_deploy.export.to_onnx(
        module, output, decode=decode, dialect="darknet", imgsz=imgsz
    )
    print(f"Wrote {output}: {metadata.spec}")


if __name__ == "__main__":
    main(*sys.argv[1:])
