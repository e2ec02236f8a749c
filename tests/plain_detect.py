"""A small network and a detect function as users write them, with places to vary them."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms

SIDE, GRID, CLASSES = 40, 5, 4
CONF, IOU = 0.3, 0.45


class Network(nn.Module):
    def __init__(self, conf_bias=0.0, seed=0):
        super().__init__()
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(seed)
            self.body = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.LeakyReLU(0.1))
            self.head = nn.Sequential(nn.Conv2d(8, 10 + CLASSES, 1), nn.Sigmoid())
            self.head[0].weight *= 6
            self.head[0].bias[[4, 9]] += conf_bias
        self.eval()

    def forward(self, images):
        return self.head(self.body(images)).permute(0, 2, 3, 1)


def decode(output):
    """Boxes as fractions, scores and class ids, for a batch."""
    slots = output[..., :10].unflatten(-1, (2, 5))
    rows, columns = torch.meshgrid(torch.arange(GRID), torch.arange(GRID), indexing="ij")
    centres = (slots[..., :2] + torch.stack([columns, rows], -1)[:, :, None]) / GRID
    boxes = torch.cat([centres - slots[..., 2:4] / 2, centres + slots[..., 2:4] / 2], -1)
    best, ids = output[..., 10:].max(-1, keepdim=True)
    scores = slots[..., 4] * best
    return boxes.flatten(1, 3), scores.flatten(1), ids.expand_as(scores).flatten(1)


def everything(boxes, scores, classes):
    return slice(None)


def plain_function(
    run,
    edit=lambda image: image,
    decode=decode,
    before=everything,
    after=everything,
    form=lambda boxes, size: boxes,
):
    """`before` and `after` choose rows, on either side of NMS."""

    def by_nms(*rows):
        return batched_nms(*rows, IOU)

    def detect(path):
        image = Image.open(path).convert("RGB")
        size = torch.tensor(image.size * 2)
        pixels = np.array(edit(image).resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        with torch.no_grad():
            found = decode(run(torch.tensor(pixels).permute(2, 0, 1)[None] / 255))
        boxes, scores, classes = (each[0] for each in found)
        rows = boxes * size, scores, classes
        for choose in (lambda *rows: rows[1] > CONF, before, by_nms, after):
            chosen = choose(*rows)
            rows = [each[chosen] for each in rows]
        return form(rows[0], size), *rows[1:]

    return detect


def rows_of(detect, photo):
    """Rows of class, score and box, with the boxes clipped to the photo."""
    boxes, scores, classes = detect(str(photo))
    return np.column_stack([classes, scores, boxes.numpy().clip(0, Image.open(photo).size * 2)])


detect = plain_function(Network())
