"""Normalisation, decode and NMS in plain NumPy: the definition of the right answer.

Written to be read, one image at a time. It shares no code with the graph, which it checks.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.spec.spec import Dialect, Size, Spec

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Rows = NDArray[np.bool_] | Ints | slice
Threshold = np.float32 | Floats  # one number, or one for each row

GREY_WEIGHTS = np.array([19595, 38470, 7471]) / 65536  # ITU-R 601, as Pillow has them
LARGEST_LOG = 20.0  # the area of a larger box would near the end of FP32


class Grid(NamedTuple):
    """All that a network says about an image, before any selection."""

    boxes: Floats  # [cells, B, 4] x1, y1, x2, y2 as fractions of the network's input, not clipped
    conf: Floats  # [cells, B]
    classes: Floats  # [cells, C]
    sized: NDArray[np.bool_]  # [cells, B] whether width and height are both positive
    input_size: Size


class Candidates(NamedTuple):
    """The rows that enter NMS."""

    boxes: Floats
    scores: Floats
    classes: Ints
    ranks: Floats  # what NMS orders by
    tested: Floats  # what the conf threshold is compared with
    cells: Ints
    slots: Ints  # which of its cell's B boxes a row is
    nms_boxes: Floats  # the boxes whose overlaps NMS measures

    def rows(self, which: Rows) -> "Candidates":
        """Those that a mask, a slice or some indices pick."""
        columns: list[Any] = [column[which] for column in self]
        return Candidates(*columns)


class Found(NamedTuple):
    """Final detections by falling score, with boxes as fractions of the network's input."""

    boxes: Floats
    scores: Floats
    classes: Ints

    def rows(self, which: Rows) -> "Found":
        """Those that a mask, a slice or some indices pick."""
        return Found(self.boxes[which], self.scores[which], self.classes[which])

    def in_pixels(self, size: tuple[int, int]) -> "Found":
        """The same, with boxes scaled to this width and height."""
        return self._replace(boxes=self.boxes * np.tile(size, 2))


def normalise(images: NDArray[np.uint8], dialect: Dialect) -> NDArray[np.float32]:
    """RGB `[N, H, W, 3]` to the network's input, `[N, 3, H, W]`, or `[N, 1, H, W]` if grey."""
    pixels: NDArray[Any] = images
    if dialect.channels == "bgr":
        pixels = images[..., ::-1]
    elif dialect.channels == "grey":
        pixels = np.floor(images @ GREY_WEIGHTS + 0.5)[..., None]
    count = dialect.input_channels
    values = (pixels / dialect.divisor - dialect.mean[:count]) / dialect.std[:count]
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2), dtype=np.float32)


def detect(output: Floats, spec: Spec, conf: float, iou: float, max_det: int = 100) -> Found:
    """One image's detections from its flat network output."""
    rows = candidates(decode(output, spec), spec.dialect)
    return greedy_nms(rows, spec.dialect, np.float32(conf), np.float32(iou), max_det)


def decode(output: Floats, spec: Spec) -> Grid:
    """Every box, conf and class value in one image's network output."""
    if spec.dialect.decoded:
        return _read_rows(output, spec)
    dialect, activations = spec.dialect, spec.dialect.activations
    fields = split_fields(output.astype(np.float64).ravel(), spec)
    offset = activate(np.stack([fields["x"], fields["y"]], axis=-1), activations["centre"])
    size = activate(np.stack([fields["w"], fields["h"]], axis=-1), activations["size"])
    conf = activate(fields["conf"], activations["conf"])
    classes = activate(fields["classes"], activations["classes"])

    across = {
        "image": np.ones(2),
        "cell": np.array([spec.columns, spec.rows]),
        "pixel": np.array(spec.size),
    }
    row, column = np.divmod(np.arange(spec.cells), spec.columns)
    corner = np.stack([column, row], axis=-1)[:, None]
    origin = {"corner": corner, "centre": corner + 0.5, "image": 0 * corner}[dialect.centre_origin]
    centre = origin / across["cell"] + offset / across[dialect.centre_unit]
    if dialect.size_sqrt:
        size = size**2
    size = size / across[dialect.size_unit]
    boxes = np.concatenate([centre - size / 2, centre + size / 2], axis=-1)
    return Grid(boxes, conf, classes, (size[..., 0] > 0) & (size[..., 1] > 0), spec.size)


def _read_rows(output: Floats, spec: Spec) -> Grid:
    """A decode function's rows as a grid. The conf is the score, and the classes are one-hot.

    A row whose class id names no class takes no part, like a box without a size.
    """
    rows = output.astype(np.float64).reshape(spec.cells, 1, -1)
    boxes, scores, ids = rows[..., :4], rows[..., 4], rows[..., 5]
    is_class = ids == np.arange(len(spec.names))
    usable = (boxes[..., 2:] > boxes[..., :2]).all(axis=-1) & is_class.any(axis=1, keepdims=True)
    return Grid(boxes, scores, is_class.astype(np.float64), usable, spec.size)


def split_fields(output: Floats, spec: Spec) -> dict[str, Floats]:
    """A flat output as x, y, w, h and conf, each `[cells, B]`, and classes, `[cells, C]`."""
    dialect, cells = spec.dialect, spec.cells
    repeats = [len(spec.names) if "classes" in group else dialect.boxes for group in dialect.groups]
    widths = [len(group) * count for group, count in zip(dialect.groups, repeats, strict=True)]
    ends = np.cumsum(widths)[:-1]
    if dialect.layout == "blocks":
        parts = np.split(output, ends * cells)
    elif dialect.channels_first:
        parts = np.split(output.reshape(-1, cells).T, ends, axis=1)
    else:
        parts = np.split(output.reshape(cells, -1), ends, axis=1)
    return {
        field: part.reshape(cells, -1, len(group))[..., position]
        for group, part in zip(dialect.groups, parts, strict=True)
        for position, field in enumerate(group)
    }


def activate(values: Floats, activation: str) -> Floats:
    """Apply an activation by its name in a dialect. Softmax is over the last axis."""
    if activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    elif activation == "softmax":
        values = np.exp(values - values.max(axis=-1, keepdims=True))
        values = values / values.sum(axis=-1, keepdims=True)
    elif activation == "clamp":
        values = values.clip(0, 1)
    elif activation == "tanh":
        values = np.tanh(values)
    elif activation == "exp":
        values = np.exp(np.minimum(values, LARGEST_LOG))
    return values


def candidates(grid: Grid, dialect: Dialect) -> Candidates:
    """The boxes that the dialect considers, by cell and box (and first by class, if every one)."""
    cell, box = np.indices(grid.conf.shape).reshape(2, -1)
    if dialect.candidates == "best-box":
        cell, box = np.arange(len(grid.conf)), grid.conf.argmax(axis=1)
    if dialect.candidates == "every-class":
        label, cell, box = np.indices((grid.classes.shape[1], *grid.conf.shape)).reshape(3, -1)
    else:
        label = grid.classes.argmax(axis=1)[cell]

    boxes, conf = grid.boxes[cell, box], grid.conf[cell, box]
    score = conf if dialect.score == "conf" else conf * grid.classes[cell, label]
    score = score.astype(np.float32)  # scores that FP32 cannot tell apart are a tie
    usable = grid.sized[cell, box]
    if dialect.min_box_conf is not None:
        usable &= conf >= np.float32(dialect.min_box_conf)
    rank = conf if dialect.rank_by == "conf" else score
    tested = conf if dialect.threshold_on == "conf" else score
    measured = nms_boxes(boxes, dialect, grid.input_size)
    return Candidates(boxes, score, label, rank, tested, cell, box, measured).rows(usable)


def nms_boxes(boxes: Floats, dialect: Dialect, input_size: Size) -> Floats:
    """The boxes as NMS measures them: clipped if the dialect says so, and then padded."""
    if dialect.clip_before_nms:
        boxes = boxes.clip(0, 1)
    margin = dialect.overlap_padding / 2 / np.array(input_size)
    padded: Floats = boxes + np.concatenate([-margin, margin])
    return padded


def greedy_nms(
    rows: Candidates, dialect: Dialect, conf: Threshold, iou: Threshold, max_det: int
) -> Found:
    """The detections that `survivors` picks, with their boxes clipped."""
    best = survivors(rows, dialect, conf, iou, max_det)
    return Found(rows.boxes[best].clip(0, 1), rows.scores[best], rows.classes[best])


def survivors(
    rows: Candidates, dialect: Dialect, conf: Threshold, iou: Threshold, max_det: int
) -> list[int]:
    """The best rows that NMS keeps. A row needs more than `conf`, and falls at more than `iou`.

    Equal ranks, and equal scores, go to the lower index. No overlap is more than 1, so an `iou` of
    1 means no NMS.
    """
    waiting = rows.tested > conf
    order = np.argsort(-rows.ranks, kind="stable")
    order = order[waiting[order]]
    scopes = rows.classes if dialect.nms_scope == "class" else np.zeros_like(rows.classes)
    rivals = {scope: order[scopes[order] == scope] for scope in np.unique(scopes[order])}
    limits = np.broadcast_to(iou, waiting.shape)
    kept: list[int] = []
    for index in order:
        if len(kept) == max_det and dialect.rank_by == "score" and not dialect.one_per_cell:
            break
        if waiting[index]:
            kept.append(index)
            waiting[index] = False
            others = rivals[scopes[index]]
            others = others[waiting[others]]
            shared = overlap(rows.nms_boxes[index], rows.nms_boxes[others], dialect.overlap)
            waiting[others[shared > limits[others]]] = False
    best = sorted(kept, key=lambda index: (-rows.scores[index], index))
    if dialect.one_per_cell:
        _, first_in_cell = np.unique(rows.cells[best], return_index=True)
        best = [best[position] for position in sorted(first_in_cell)]
    return best[:max_det]


def overlap(first: Floats, second: Floats, measure: str = "iou") -> Floats:
    """The shared area of xyxy boxes, which broadcast, over their union or the smaller one."""

    def area(low: Floats, high: Floats) -> Floats:
        sides = np.maximum(high - low, 0)
        return sides[..., 0] * sides[..., 1]

    low, high = np.s_[..., :2], np.s_[..., 2:]
    shared = area(np.maximum(first[low], second[low]), np.minimum(first[high], second[high]))
    one, other = area(first[low], first[high]), area(second[low], second[high])
    whole = one + other - shared if measure == "iou" else np.minimum(one, other)
    ratio: Floats = (shared / np.maximum(whole, 1e-30)).astype(np.float32)  # as thresholds are
    return ratio
