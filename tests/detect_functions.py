"""A user's detect function for any dialect, written without the package's own decode and NMS."""

import math

import cv2
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from tests.random_dialects import CELL

ACTIVATIONS = {
    "none": lambda x: x,
    "clamp": lambda x: x.clamp(0, 1),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "softmax": lambda x: x.softmax(-1),
}


class CellNetwork(nn.Module):
    """Two layers over each cell's pixels, with the spec's order of axes."""

    def __init__(self, spec, flat=True):
        super().__init__()
        dialect = spec.dialect
        self.flat, self.channels_first = flat or dialect.layout == "blocks", dialect.channels_first
        self.first = nn.Conv2d(dialect.input_channels, 16, CELL, CELL)
        self.last = nn.Conv2d(16, spec.cell_width, 1)
        with torch.no_grad():
            self.first.weight *= dialect.divisor * dialect.std[0] / 60
            self.last.weight *= 3
            self.last.bias += 0.4
        self.eval()

    def forward(self, images):
        grid = self.last(self.first(images).tanh())
        grid = grid if self.channels_first else grid.permute(0, 2, 3, 1)
        return grid.flatten(1) if self.flat else grid


def stretch(pixels, size, dialect):
    if dialect.float_resize or dialect.resize == "darknet":
        planes = torch.tensor(pixels).permute(2, 0, 1)[None].float()
        planes = functional.interpolate(
            planes,
            size[::-1],
            mode="bicubic" if "bicubic" in dialect.resize else "bilinear",
            antialias="pillow" in dialect.resize,
            align_corners=dialect.resize == "darknet",
        )
        return planes[0].permute(1, 2, 0).numpy()
    if dialect.resize == "opencv":
        return cv2.resize(pixels, size)
    return np.asarray(Image.fromarray(pixels).resize(size, 3 if "bicubic" in dialect.resize else 2))


def pad(pixels, width, height, dialect):
    rows, columns = pixels.shape[:2]
    centred = dialect.letterbox_align == "centre"
    left, top = ((width - columns) // 2, (height - rows) // 2) if centred else (0, 0)
    if centred and dialect.pad_first and dialect.letterbox_rounding == "down":
        width, height = columns + 2 * left, rows + 2 * top
    canvas = np.full((height, width, 3), dialect.pad_value, pixels.dtype)
    canvas[top : top + rows, left : left + columns] = pixels
    return canvas, left, top


def preprocess(path, spec):
    """The network's input, and the scale and shift from its fractions to the photo's pixels."""
    dialect, (width, height) = spec.dialect, spec.size
    pixels = np.array(Image.open(path).convert("RGB"))
    rows, columns = pixels.shape[:2]
    whole = round if dialect.letterbox_rounding == "nearest" else int
    scale, shift = (columns, rows), (0, 0)
    if not dialect.letterbox:
        pixels = stretch(pixels, spec.size, dialect)
    elif dialect.pad_first:
        wide, high = whole(rows * width / height), whole(columns * height / width)
        pixels, left, top = pad(pixels, max(wide, columns), max(high, rows), dialect)
        scale, shift = pixels.shape[1::-1], (-left, -top)
        pixels = stretch(pixels, spec.size, dialect)
    else:
        ratio = min(width / columns, height / rows)
        pixels = stretch(pixels, (whole(ratio * columns), whole(ratio * rows)), dialect)
        pixels, left, top = pad(pixels, width, height, dialect)
        scale, shift = (width / ratio, height / ratio), (-left / ratio, -top / ratio)
    if dialect.channels == "grey":
        pixels = (pixels @ [0.299, 0.587, 0.114]).round()[..., None]
    if dialect.channels == "bgr":
        pixels = pixels[..., ::-1]
    count = pixels.shape[-1]
    values = (pixels / dialect.divisor - dialect.mean[:count]) / dialect.std[:count]
    return torch.tensor(values).permute(2, 0, 1)[None].float(), np.tile(scale, 2), np.tile(shift, 2)


def fields_of(output, spec):
    dialect, fields = spec.dialect, {}
    rest = output.flatten()
    if dialect.layout != "blocks":
        rest = rest.view(-1, spec.cells).T if dialect.channels_first else rest.view(spec.cells, -1)
    for group in dialect.groups:
        width = len(spec.names) if "classes" in group else len(group) * dialect.boxes
        width *= spec.cells if dialect.layout == "blocks" else 1
        part, rest = rest[..., :width].reshape(spec.cells, -1), rest[..., width:]
        fields |= {field: part[:, place :: len(group)] for place, field in enumerate(group)}
    parts = {"x": "centre", "y": "centre", "w": "size", "h": "size"}
    return {
        field: ACTIVATIONS[dialect.activations[parts.get(field, field)]](values.double()).tolist()
        for field, values in fields.items()
    }


def candidates(output, spec):
    """Rows of box, conf, score, class and cell."""
    dialect, fields = spec.dialect, fields_of(output, spec)
    for cell in range(spec.cells):
        confs, classes = fields["conf"][cell], fields["classes"][cell]
        slots = [np.argmax(confs)] if dialect.candidates == "best-box" else range(dialect.boxes)
        every_class = dialect.candidates == "every-class"
        for slot in slots:
            edges = []
            for axis, (centre, side) in enumerate(["xw", "yh"]):
                cells = (spec.columns, spec.rows)[axis]
                across = {"image": 1, "cell": cells, "pixel": spec.size[axis]}
                place = divmod(cell, spec.columns)[1 - axis]
                origin = {"corner": place, "centre": place + 0.5, "image": 0}[dialect.centre_origin]
                middle = origin / cells + fields[centre][cell][slot] / across[dialect.centre_unit]
                length = fields[side][cell][slot] ** (1 + dialect.size_sqrt)
                edges.append(
                    [middle + sign * length / across[dialect.size_unit] for sign in (-0.5, 0.5)]
                )
            (x1, x2), (y1, y2) = edges
            for label in range(len(classes)) if every_class else [np.argmax(classes)]:
                score = confs[slot] * (1 if dialect.score == "conf" else classes[label])
                if x1 < x2 and y1 < y2:
                    box = [x1, y1, x2, y2]
                    yield {
                        "box": box,
                        "conf": confs[slot],
                        "score": score,
                        "label": label,
                        "cell": cell,
                    }


def overlap(one, other, spec):
    dialect = spec.dialect
    if dialect.clip_before_nms:
        one, other = ([min(max(side, 0), 1) for side in box] for box in (one, other))
    extra = [dialect.overlap_padding / side for side in spec.size]

    def area(box):
        return math.prod(max(box[axis + 2] - box[axis] + extra[axis], 0) for axis in (0, 1))

    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    areas = area(one), area(other)
    return shared / ((sum(areas) - shared if dialect.overlap == "iou" else min(areas)) or 1)


def select(rows, spec, conf):
    dialect, kept = spec.dialect, []
    rows = [row for row in rows if row[dialect.threshold_on] > conf]
    rows = [row for row in rows if row["conf"] >= (dialect.min_box_conf or -math.inf)]
    for row in sorted(rows, key=lambda row: -row[dialect.rank_by]):
        rivals = [x for x in kept if dialect.nms_scope == "all" or x["label"] == row["label"]]
        if dialect.iou == 1 or all(
            overlap(row["box"], x["box"], spec) <= dialect.iou for x in rivals
        ):
            kept.append(row)
    kept.sort(key=lambda row: -row["score"])
    if dialect.one_per_cell:
        kept = list({row["cell"]: row for row in reversed(kept)}.values())
    return sorted(kept, key=lambda row: -row["score"])


def detect_function(network, spec, conf, max_det=None):
    def detect(path):
        planes, scale, shift = preprocess(path, spec)
        with torch.no_grad():
            kept = select(candidates(network(planes), spec), spec, conf)[:max_det]
        boxes = np.reshape([row["box"] for row in kept], (-1, 4)) * scale + shift
        return boxes, [row["score"] for row in kept], [row["label"] for row in kept]

    return detect
