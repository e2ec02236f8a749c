"""Decoding the network's flat output into candidate boxes, by the rules of the spec's dialect."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.graph.builder import GraphBuilder, Value
from yolo_deploy.spec.spec import BOX_FIELDS, Spec

LARGEST_LOG = 20.0  # with a larger exponent, a box's area could overflow FP32


class Candidates(NamedTuple):
    """G groups of n boxes. NMS runs on each group separately.

    There is one group, or one for each class in a dialect where every class is a candidate.
    """

    groups: int
    in_group: int  # n
    corners: Value  # [N, 4, 1, n]: x1, y1, x2, y2
    score: Value  # [N, 1, G, n]
    label: Value  # [N, 1, G, n], and -1 for a box that is not eligible
    rank: Value  # [N, 1, G, n]: what NMS orders by
    table: Value  # [N, 6, G, n]: corners, score and label


def decode(op: GraphBuilder, output: Value, threshold: Value, spec: Spec) -> Candidates:
    """Decode the network's `output`, `[N, width]`.

    A candidate is eligible for NMS if it has a positive size and exceeds its image's confidence
    `threshold`, `[N, 1, 1, 1]`.
    """
    if spec.dialect.decoded:
        return _read_rows(op, output, threshold, spec)
    dialect, activations = spec.dialect, spec.dialect.activations
    groups = len(spec.names) if dialect.candidates == "every-class" else 1
    count = spec.candidate_count // groups
    cell = np.arange(spec.cells).repeat(count // spec.cells)  # of each box
    box_indices, class_indices = _field_indices(spec)

    offset, size, conf = op.split(_box_fields(op, output, box_indices, spec), [2, 2, 1], axis=1)
    offset = _activate(op, offset, activations["centre"])
    size = _activate(op, size, activations["size"])
    conf = _activate(op, conf, activations["conf"])
    if dialect.size_sqrt:
        size = op.Mul(size, size)
    corners = _corners(op, offset, size, cell, spec)

    classes = op.Gather(output, class_indices[:, None, cell], axis=1)  # [N, C, 1, n]
    label, class_value = _classes(op, classes, count, spec)
    score = conf if dialect.score == "conf" else op.Mul(conf, class_value)

    def in_each_group(values: Value) -> Value:
        return op.Expand(values, [1, 1, groups, 1]) if groups > 1 else values

    tested = conf if dialect.threshold_on == "conf" else score
    eligible = op.And(op.Greater(tested, threshold), op.Greater(op.ReduceMin(size, [1]), 0.0))
    if dialect.min_box_conf is not None:
        eligible = op.And(eligible, op.GreaterOrEqual(conf, float(dialect.min_box_conf)))
    label = op.Where(eligible, label, -1.0)
    rank = in_each_group(conf) if dialect.rank_by == "conf" else score
    table = op.Concat(in_each_group(corners), score, label, axis=1)
    return Candidates(groups, count, corners, score, label, rank, table)


def _read_rows(op: GraphBuilder, output: Value, threshold: Value, spec: Spec) -> Candidates:
    """The rows of the user's decode function. One whose class id names no class is not eligible."""
    by_field = np.arange(spec.output_width).reshape(spec.cells, 1, -1).T
    low, high, score, label = op.split(op.Gather(output, by_field, axis=1), [2, 2, 1, 1], axis=1)
    sized = op.Greater(op.ReduceMin(op.Sub(high, low), [1]), 0.0)
    named = op.Equal(label, op.Clip(op.Floor(label), 0.0, len(spec.names) - 1.0))
    eligible = op.And(op.And(op.Greater(score, threshold), sized), named)
    label = op.Where(eligible, label, -1.0)
    corners = op.Concat(low, high, axis=1)
    table = op.Concat(corners, score, label, axis=1)
    return Candidates(1, spec.cells, corners, score, label, score, table)


def _field_indices(spec: Spec) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Indices into the flat output: of the box fields `[5, B, cells]` and classes `[C, cells]`."""
    dialect, cells = spec.dialect, spec.cells
    cell, indices, start = np.arange(cells), {}, 0
    for group in dialect.groups:
        width = len(spec.names) if "classes" in group else len(group) * dialect.boxes
        for position, field in enumerate(group):
            slot = np.arange(position, width, len(group))[:, None]
            if dialect.layout == "blocks":
                indices[field] = start * cells + cell * width + slot
            elif dialect.channels_first:
                indices[field] = (start + slot) * cells + cell
            else:
                indices[field] = cell * spec.cell_width + start + slot
        start += width
    return np.stack([indices[field] for field in BOX_FIELDS]), indices["classes"]


def _box_fields(op: GraphBuilder, output: Value, indices: NDArray[np.int64], spec: Spec) -> Value:
    """x, y, w, h and conf as `[N, 5, 1, n]`, for all boxes or for the best box of each cell."""
    if spec.dialect.candidates != "best-box":
        return op.Gather(output, indices.swapaxes(1, 2).reshape(5, 1, -1), axis=1)
    boxes = spec.dialect.boxes
    conf = op.Gather(output, indices[-1:], axis=1)
    if spec.dialect.activations["conf"] == "clamp":  # no other activation makes ties
        conf = _activate(op, conf, "clamp")
    is_best = op.Equal(first_max(op, conf, boxes, axis=-2), positions(boxes, 1))
    return op.ReduceSum(op.Where(is_best, op.Gather(output, indices, axis=1), 0.0), [2])


def _corners(
    op: GraphBuilder, offset: Value, size: Value, cell: NDArray[np.int64], spec: Spec
) -> Value:
    dialect = spec.dialect
    counts = {"image": (1, 1), "cell": (spec.columns, spec.rows), "pixel": spec.size}
    units = {name: 1 / np.reshape(count, (2, 1, 1)) for name, count in counts.items()}
    corner = np.stack([cell % spec.columns, cell // spec.columns])[:, None]
    origin = {"corner": corner, "centre": corner + 0.5, "image": 0 * corner}[dialect.centre_origin]
    centre = op.Add(op.Mul(offset, units[dialect.centre_unit]), origin * units["cell"])
    half = op.Mul(size, units[dialect.size_unit] / 2)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=1)


def _classes(op: GraphBuilder, classes: Value, count: int, spec: Spec) -> tuple[Value, Value]:
    """Each candidate's label and class value, both broadcasting to `[N, 1, G, n]`."""
    activation, total = spec.dialect.class_activation, len(spec.names)
    values = _activate(op, classes, activation)
    if spec.dialect.candidates == "every-class":
        return op.constant(positions(total, 1)), op.Reshape(values, [-1, 1, total, count])
    # In FP32 a sigmoid gives exactly 1 for all large inputs, so its inputs are compared instead.
    compared = values if activation == "clamp" else classes
    return first_max(op, compared, total, axis=-3), op.ReduceMax(values, [1])


def _activate(op: GraphBuilder, values: Value, activation: str) -> Value:
    match activation:
        case "clamp":
            return op.Clip(values, 0.0, 1.0)
        case "sigmoid":
            return op.Sigmoid(values)
        case "softmax":
            return op.Softmax(values, axis=1)
        case "tanh":
            return op.Tanh(values)
        case "exp":
            return op.Exp(op.Min(values, LARGEST_LOG))
    return values


def first_max(op: GraphBuilder, values: Value, count: int, axis: int) -> Value:
    """`ArgMax` with ties going to the lower index, which runtimes do not promise.

    `axis` is negative and has `count` values. The index is returned as a float.
    """
    lesser = op.Less(values, op.ReduceMax(values, [axis]))
    indices = op.Where(lesser, float(count), positions(count, -axis - 1))
    return op.ReduceMin(indices, [axis])


def positions(count: int, trailing_axes: int = 0) -> NDArray[np.float32]:
    """0, 1, 2, ... as floats, with shape `[count]` followed by `trailing_axes` axes of size 1."""
    return np.arange(count, dtype=np.float32).reshape(-1, *[1] * trailing_axes)
