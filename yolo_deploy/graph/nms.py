"""Exact greedy NMS from ordinary operators, in two forms. docs/formats.md gives the methods.

Both forms compare every pair of boxes, so a long list is cut into parts that are settled in turn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolo_deploy.graph.builder import FLOAT, INT32, Builder, Value, port
from yolo_deploy.graph.decode import Candidates
from yolo_deploy.graph.nms_tables import BLOCK, rival_sets, survivors
from yolo_deploy.graph.ranking import (
    MOST_PAIRS,
    keys_by_counting,
    keys_by_sorting,
    lowest,
    positions,
)
from yolo_deploy.spec.spec import Dialect

# The blocks that one chain of look-ups settles. Groups multiply its tables, so theirs is shorter.
SEGMENT, SEGMENT_IN_GROUPS = 14, 5
LONGEST_PART = 600  # boxes. Longer parts make more pairs, and shorter ones more nodes.


class _Lists(NamedTuple):
    """G lists of n boxes, which NMS treats apart."""

    groups: int
    length: int  # n
    corners: Value  # [N, 4, G, n], or [N, 4, 1, n] if `shared`
    label: Value  # [N, 1, G, n], and -1 for a box that is not eligible
    rank: Value  # [N, 1, G, n]
    shared: bool = False  # whether several lists hold the same boxes in the same order


def nms(
    op: Builder, found: Candidates, iou: Value, dialect: Dialect, rows: int, *, for_cpu: bool
) -> Value:
    """Bool `[N, 1, G, n]`: which candidates stay. It is exact down to the `rows` best survivors."""
    groups, count = found.groups, found.in_group
    keep = _keep_by_loop if for_cpu else _keep_by_tables
    longest = min(max(math.isqrt(MOST_PAIRS // groups), BLOCK), LONGEST_PART)
    if count <= longest:
        lists = _Lists(groups, count, found.corners, found.label, found.rank, shared=groups > 1)
        return keep(op, lists, iou, dialect)

    # Where the result is in order of rank, nothing after a list's first `rows` survivors is in it.
    by_rank = (dialect.rank_by == "score" or dialect.score == "conf") and not dialect.one_per_cell
    most_earlier = rows if by_rank else count

    order = lowest(op, keys_by_counting(op, found.rank, count, count, groups), count)
    corners, _, label = op.split(found.table, [4, 1, 1], axis=1)
    ranked = _take(op, op.Concat(corners, label, found.rank, axis=1), order)
    kept: list[Value] = []
    earlier: list[Value] = []  # tables of the survivors so far, with zeros for any other box
    width = 0  # of those tables together
    for part, size in _cut(op, ranked, count, longest):
        corners, label, rank = op.split(part, [4, 1, 1], axis=1)
        for table, _ in _cut(op, op.Concat(*earlier, axis=3), width, longest):
            their_corners, their_label, _ = op.split(table, [4, 1, 1], axis=1)
            conflicts = _conflicts(op, (their_corners, corners), (their_label, label), iou, dialect)
            label = op.Where(op.Greater(op.ReduceMax(conflicts, [3], keepdims=0), 0.0), -1.0, label)
        staying = keep(op, _Lists(groups, size, corners, label, rank), iou, dialect)
        kept.append(op.Cast(staying, to=FLOAT))

        # The last row marks the survivors. A box of zeros overlaps no other.
        earlier.append(op.Where(staying, op.Concat(corners, label, kept[-1], axis=1), 0.0))
        width += size
        if width > most_earlier:
            earlier = [_first_marked(op, op.Concat(*earlier, axis=3), width, most_earlier)]
            width = most_earlier
    return _unsort(op, op.Concat(*kept, axis=3), order)


def _cut(op: Builder, table: Value, count: int, longest: int) -> list[tuple[Value, int]]:
    """The last axis in as few parts as `longest` allows, each with its size."""
    if not count:
        return []
    sizes = [len(part) for part in np.array_split(np.arange(count), math.ceil(count / longest))]
    return list(zip(op.split(table, sizes, axis=3), sizes, strict=True))


def _first_marked(op: Builder, table: Value, count: int, wanted: int) -> Value:
    """`wanted` of the `count` columns, starting with those that have 1 in the last row."""
    keys = op.Sub(positions(count), op.Mul(op.Slice(table, [5], [6], [1]), float(count)))
    return _take(op, table, lowest(op, keys, wanted))


def _take(op: Builder, table: Value, columns: Value) -> Value:
    """The columns `[N, 1, G, k]` of a table `[N, 6, G, n]`."""
    return op.GatherElements(table, op.Expand(columns, [6, 1, 1]), axis=3)


def _unsort(op: Builder, kept: Value, order: Value) -> Value:
    """From 1 and 0 in order of rank, to bool in the order before sorting."""
    return op.Greater(op.ScatterElements(kept, order, kept, axis=3), 0.0)


def _keep_by_tables(op: Builder, found: _Lists, iou: Value, dialect: Dialect) -> Value:
    """With fixed shapes and a fixed number of steps, for any runtime."""
    groups, count = found.groups, found.length
    padded = count + -count % BLOCK
    blocks, places = padded // BLOCK, np.arange(padded)

    order = lowest(op, keys_by_counting(op, found.rank, count, count), count)
    # The last block is filled up with copies of other boxes, which take no part.
    ranked = op.Gather(op.Cast(order, to=INT32), places % count, axis=3)
    label = op.GatherElements(found.label, ranked, axis=3)
    eligible = op.Cast(op.And(op.GreaterOrEqual(label, 0.0), places < count), to=FLOAT)

    if not found.shared:
        corners = op.GatherElements(found.corners, op.Expand(ranked, [4, 1, 1]), axis=3)
        conflicts = _conflicts(op, (corners, corners), (label, label), iou, dialect)
        rivals = rival_sets(op, conflicts, blocks, padded)
    else:  # all groups have the same boxes, so their conflicts are found once and then sorted
        conflicts = _conflicts(op, (found.corners,) * 2, (found.label,) * 2, iou, dialect)
        rows = op.Expand(op.Reshape(ranked, [-1, groups * padded, 1]), [count])
        conflicts = op.GatherElements(op.Reshape(conflicts, [-1, count, count]), rows, axis=1)
        columns = op.Expand(op.Reshape(ranked, [-1, 1, padded]), [blocks, 1])
        rivals = op.GatherElements(rival_sets(op, conflicts, blocks, count), columns, axis=2)

    segment = SEGMENT if groups == 1 else SEGMENT_IN_GROUPS
    kept = survivors(op, op.Reshape(eligible, [-1, padded]), rivals, blocks, segment)
    kept = op.Slice(op.Reshape(kept, [-1, 1, groups, padded]), [0], [count], [3])
    return _unsort(op, kept, order)


def _keep_by_loop(op: Builder, found: _Lists, iou: Value, dialect: Dialect) -> Value:
    """With a `Loop` that stops as soon as nothing changes, for a CPU."""
    count = found.length
    keys = keys_by_sorting(op, found.rank, count)
    first, second = _pairs(op, keys, keys)
    precedes = op.Relu(op.Sub(second, first))  # at least 1, or else 0
    conflicts = _conflicts(op, (found.corners,) * 2, (found.label,) * 2, iou, dialect)
    suppresses = op.Reshape(op.Mul(precedes, conflicts), [-1, count, count])
    eligible = op.Cast(op.GreaterOrEqual(found.label, 0.0), to=FLOAT)
    eligible = op.Reshape(eligible, [-1, 1, count])

    step = Builder(f"{op.scope}/step")
    inputs = [
        port("step", "int64", []),
        port("changing", "bool", []),
        before := port("kept_before", "float32", ["M", 1, count]),
    ]
    after = step.Relu(step.Sub(eligible, step.MatMul(before, suppresses)))
    changed = step.Greater(step.ReduceMax(step.Abs(step.Sub(after, before)), keepdims=0), 0.0)
    outputs = [
        port("changed", "bool", [], changed),
        port("kept_after", "float32", ["M", 1, count], after),
    ]
    kept = op.Loop(np.int64(count), True, eligible, body=step.graph(inputs, outputs))
    kept = op.Reshape(kept, [-1, 1, found.groups, count])
    return op.Greater(kept, 0.0)


def _conflicts(
    op: Builder, corners: Sequence[Value], labels: Sequence[Value], iou: Value, dialect: Dialect
) -> Value:
    """`[N, 1, G, m, n]` from two lists, of m and n boxes: 1 where two boxes cannot both stay."""
    if dialect.clip_before_nms:
        corners = [op.Clip(side, 0.0, 1.0) for side in corners]
    one, other = (op.split(side, [1, 1, 1, 1], axis=1) for side in _pairs(op, *corners))
    width = op.Sub(op.Min(one[2], other[2]), op.Max(one[0], other[0]))
    height = op.Sub(op.Min(one[3], other[3]), op.Max(one[1], other[1]))
    shared = op.Mul(op.Relu(width), height)  # not positive for boxes that lie apart
    areas = [op.Mul(op.Sub(x2, x1), op.Sub(y2, y1)) for x1, y1, x2, y2 in (one, other)]
    whole = op.Sub(op.Add(*areas), shared) if dialect.overlap == "iou" else op.Min(*areas)
    conflicts = op.Greater(op.Div(shared, whole), op.Unsqueeze(iou, [-1]))  # false for 0 / 0
    if dialect.nms_scope == "class" and dialect.candidates != "every-class":
        conflicts = op.And(conflicts, op.Equal(*_pairs(op, *labels)))
    return op.Cast(conflicts, to=FLOAT)


def _pairs(op: Builder, one: Value, other: Value) -> tuple[Value, Value]:
    """The last axes as a column and as a row, which broadcast to every pair."""
    return op.Unsqueeze(one, [-1]), op.Unsqueeze(other, [-2])
