"""A small network with an anchor head, its decode function, and the same decoding as loops."""

import itertools
import math

import numpy as np
import torch
from torch import nn

from yolo_deploy.networks.checkpoint import Checkpoint
from yolo_deploy.networks.decoder import with_decoder
from yolo_deploy.networks.probe import probe_network
from yolo_deploy.spec.dialects import read_dialect

NAMES = ("ant", "bee", "cow")
ANCHORS = [(1.1, 0.7), (1.9, 2.3)]
COLUMNS, ROWS, IMGSZ = 6, 4, "48x32"


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1), nn.ReLU()
    module = nn.Sequential(*layers, nn.Conv2d(16, len(ANCHORS) * (5 + len(NAMES)), 2, 2))
    nn.init.normal_(module[-1].weight, std=1.5)
    with torch.no_grad():  # centred, so that every class is the top one somewhere
        module[-1].bias -= module(torch.rand(8, 3, 32, 48)).mean((0, 2, 3))
    return module


def decode(output):
    """Written as projects write it: in place, with constants on the CPU."""
    fields = output.view(output.size(0), len(ANCHORS), -1, ROWS, COLUMNS).permute(0, 3, 4, 1, 2)
    fields[..., :2] = fields[..., :2].sigmoid()
    x = (fields[..., 0] + torch.arange(COLUMNS)[:, None]) / COLUMNS
    y = (fields[..., 1] + torch.arange(ROWS)[:, None, None]) / ROWS
    w, h = (fields[..., 2:4].exp() * torch.tensor(ANCHORS) / torch.tensor([COLUMNS, ROWS])).unbind(
        4
    )
    boxes = torch.stack([x - w / 2, y - h / 2, x + w / 2, y + h / 2], dim=-1)
    best, ids = fields[..., 5:].softmax(-1).max(-1)
    return boxes.flatten(1, 3), (fields[..., 4].sigmoid() * best).flatten(1), ids.flatten(1)


def rows_by_loops(output, anchors=ANCHORS):
    """Rows of x1, y1, x2, y2, score and class from one image's `[channels, rows, columns]`."""
    _, rows, columns = output.shape
    found = []
    for row, column, slot in itertools.product(range(rows), range(columns), range(len(anchors))):
        tx, ty, tw, th, conf, *logits = (
            output[:, row, column].reshape(len(anchors), -1)[slot].tolist()
        )
        x, y = (column + 1 / (1 + math.exp(-tx))) / columns, (row + 1 / (1 + math.exp(-ty))) / rows
        w, h = anchors[slot][0] * math.exp(tw) / columns, anchors[slot][1] * math.exp(th) / rows
        score = math.exp(max(logits)) / sum(map(math.exp, logits)) / (1 + math.exp(-conf))
        found.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2, score, logits.index(max(logits))])
    return np.array(found)


def probed(module=None, dialect="aladdinpersson", **options):
    options = {"imgsz": IMGSZ, "names": NAMES} | options
    return probe_network(module or network(), "anchors", options, dialect and read_dialect(dialect))


def checkpoint(function=decode, module=None, **options):
    decoded = with_decoder(probed(module, **options), function)
    return Checkpoint(decoded.module, decoded.spec(), decoded.name)
