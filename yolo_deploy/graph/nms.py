"""Exact greedy non-maximum suppression (NMS) from ordinary operators.

There are two forms, which keep the same boxes. The table form has fixed shapes and a fixed number
of steps, so it suits a GPU and runs anywhere. The loop form does less work on a CPU. Both compare
every pair of boxes, so a long list is cut into parts that are processed in turn.
docs/explanation/nms.md explains the methods.

In shapes, N counts the images, G the groups of an image, n the boxes of a group, and M is N * G.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from yolo_deploy.graph.builder import FLOAT, INT32, GraphBuilder, Value, port
from yolo_deploy.graph.decode import Candidates, positions
from yolo_deploy.spec.spec import Dialect, Spec

MOST_PAIRS = 2**20  # in any table of pairs for one image, which keeps the table to 4 MB
LONGEST_PART = 600  # boxes. Longer parts make more pairs, and shorter ones more nodes.

# TensorRT ends a kernel at a reduction of 7 values or more, and unrolls shorter ones. With smaller
# blocks it would compute the tables again at every look-up, and with fewer pivots it can take
# minutes to build a search.
BLOCK = 7
PIVOTS = 7

SETS = 2**BLOCK
MASKS = np.arange(SETS, dtype=np.int32)
BITS = MASKS[2 ** np.arange(BLOCK)]

# A segment is the number of blocks that one chain of look-ups decides. Every group has tables of
# its own, so the segment is shorter where there are several groups.
SEGMENT, SEGMENT_IN_GROUPS = 14, 5


class _Groups(NamedTuple):
    """What either form of NMS takes: all the candidates, or one part of a long list."""

    groups: int
    length: int  # n
    corners: Value  # [N, 4, G, n], or [N, 4, 1, n] if `shared`
    label: Value  # [N, 1, G, n], and -1 for a box that is not eligible
    rank: Value  # [N, 1, G, n]
    shared: bool = False  # whether several groups hold the same boxes in the same order


def nms(
    op: GraphBuilder, found: Candidates, iou: Value, spec: Spec, rows: int, *, for_cpu: bool
) -> Value:
    """Which candidates survive, as bool `[N, 1, G, n]`.

    A box is suppressed by a survivor of higher rank whose overlap with it exceeds `iou`,
    `[N, 1, 1, 1]`. Of two boxes of equal rank, the one with the lower index comes first. The
    answer is exact for the `rows` best survivors, and may be wrong for boxes that rank below them.
    """
    groups, count, dialect = found.groups, found.in_group, spec.dialect
    # An `iou` of 1 means no NMS. It becomes 2, since a GPU's division can give a little over 1.
    iou = op.Add(iou, op.Floor(iou))
    if dialect.overlap_padding:
        found = _padded(op, found, spec)
        dialect = structs.replace(dialect, clip_before_nms=False)  # it would undo the padding
    keep = _keep_by_loop if for_cpu else _keep_by_tables
    longest = min(max(math.isqrt(MOST_PAIRS // groups), BLOCK), LONGEST_PART)
    if count <= longest:
        boxes = _Groups(groups, count, found.corners, found.label, found.rank, shared=groups > 1)
        return keep(op, boxes, iou, dialect)

    # If the final rows are in order of rank, only a group's first `rows` survivors can be in them.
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
        staying = keep(op, _Groups(groups, size, corners, label, rank), iou, dialect)
        kept.append(op.Cast(staying, to=FLOAT))

        # The last row marks the survivors. A box of zeros overlaps no other.
        earlier.append(op.Where(staying, op.Concat(corners, label, kept[-1], axis=1), 0.0))
        width += size
        if width > most_earlier:
            earlier = [_first_marked(op, op.Concat(*earlier, axis=3), width, most_earlier)]
            width = most_earlier
    return _unsort(op, op.Concat(*kept, axis=3), order)


def _padded(op: GraphBuilder, found: Candidates, spec: Spec) -> Candidates:
    """The candidates, clipped if the dialect says so, and then grown by its `overlap_padding`."""
    margin = spec.dialect.overlap_padding / 2 / np.reshape(spec.size, (2, 1, 1))

    def grown(corners: Value) -> Value:
        if spec.dialect.clip_before_nms:
            corners = op.Clip(corners, 0.0, 1.0)
        return op.Add(corners, np.concatenate([-margin, margin]))

    corners, rest = op.split(found.table, [4, 2], axis=1)
    table = op.Concat(grown(corners), rest, axis=1)
    return found._replace(corners=grown(found.corners), table=table)


def _cut(op: GraphBuilder, table: Value, count: int, longest: int) -> list[tuple[Value, int]]:
    """Cut the last axis into as few parts as `longest` allows. Each part comes with its size."""
    if not count:
        return []
    sizes = [len(part) for part in np.array_split(np.arange(count), math.ceil(count / longest))]
    return list(zip(op.split(table, sizes, axis=3), sizes, strict=True))


def _first_marked(op: GraphBuilder, table: Value, count: int, wanted: int) -> Value:
    """Take `wanted` of the `count` columns, starting with those that have 1 in the last row."""
    keys = op.Sub(positions(count), op.Mul(op.Slice(table, [5], [6], [1]), float(count)))
    return _take(op, table, lowest(op, keys, wanted))


def _take(op: GraphBuilder, table: Value, columns: Value) -> Value:
    """The columns `[N, 1, G, k]` of a table `[N, 6, G, n]`."""
    return op.GatherElements(table, op.Expand(columns, [6, 1, 1]), axis=3)


def _unsort(op: GraphBuilder, kept: Value, order: Value) -> Value:
    """Turn flags of 1 and 0 in order of rank into bools in the boxes' original order."""
    return op.Greater(op.ScatterElements(kept, order, kept, axis=3), 0.0)


def _conflicts(
    op: GraphBuilder,
    corners: Sequence[Value],
    labels: Sequence[Value],
    iou: Value,
    dialect: Dialect,
) -> Value:
    """Compare m boxes with n boxes. `[N, 1, G, m, n]` is 1 where two boxes cannot both survive."""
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


def _pairs(op: GraphBuilder, one: Value, other: Value) -> tuple[Value, Value]:
    """The last axes as a column and as a row, which broadcast to every pair."""
    return op.Unsqueeze(one, [-1]), op.Unsqueeze(other, [-2])


# The loop form


def _keep_by_loop(op: GraphBuilder, found: _Groups, iou: Value, dialect: Dialect) -> Value:
    """Repeat `kept = relu(eligible - kept @ suppresses)` in a `Loop` until nothing changes."""
    count = found.length
    keys = keys_by_sorting(op, found.rank, count)
    first, second = _pairs(op, keys, keys)
    precedes = op.Relu(op.Sub(second, first))  # at least 1, or else 0
    conflicts = _conflicts(op, (found.corners,) * 2, (found.label,) * 2, iou, dialect)
    suppresses = op.Reshape(op.Mul(precedes, conflicts), [-1, count, count])
    eligible = op.Cast(op.GreaterOrEqual(found.label, 0.0), to=FLOAT)
    eligible = op.Reshape(eligible, [-1, 1, count])

    step = GraphBuilder(f"{op.scope}/step")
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


# The table form


def _keep_by_tables(op: GraphBuilder, found: _Groups, iou: Value, dialect: Dialect) -> Value:
    """NMS whose only sequential steps are table look-ups, which TensorRT fuses into one kernel.

    The boxes, in order of rank, are cut into blocks of 7. A set of one block's boxes is a 7-bit
    mask, with the best box as its lowest bit. The outcome for each of the 128 sets is computed for
    all blocks at once, so the step from one block to the next only has to look it up.
    """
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
        rivals = _rival_sets(op, conflicts, blocks, padded)
    else:  # all groups have the same boxes, so their conflicts are found once and then sorted
        conflicts = _conflicts(op, (found.corners,) * 2, (found.label,) * 2, iou, dialect)
        rows = op.Expand(op.Reshape(ranked, [-1, groups * padded, 1]), [count])
        conflicts = op.GatherElements(op.Reshape(conflicts, [-1, count, count]), rows, axis=1)
        columns = op.Expand(op.Reshape(ranked, [-1, 1, padded]), [blocks, 1])
        rivals = op.GatherElements(_rival_sets(op, conflicts, blocks, count), columns, axis=2)

    segment = SEGMENT if groups == 1 else SEGMENT_IN_GROUPS
    kept = _survivors(op, op.Reshape(eligible, [-1, padded]), rivals, blocks, segment)
    kept = op.Slice(op.Reshape(kept, [-1, 1, groups, padded]), [0], [count], [3])
    return _unsort(op, kept, order)


def _rival_sets(op: GraphBuilder, conflicts: Value, blocks: int, columns: int) -> Value:
    """`[M, blocks, columns]`: the set of each block's boxes that conflict with each box.

    `conflicts` has a row for each box, in order of rank, which is 1 in the columns of its rivals.
    """
    conflicts = op.Reshape(conflicts, [-1, blocks, BLOCK, columns])
    bits = op.Mul(conflicts, np.float32(BITS[:, None]))
    return op.Cast(op.ReduceSum(bits, [2], keepdims=0), to=INT32)


def _survivors(
    op: GraphBuilder, eligible: Value, rivals: Value, blocks: int, segment: int
) -> Value:
    """Run greedy NMS on M lists of boxes, which are in order of rank and fill whole blocks.

    Args:
        op: The builder that the nodes are added to.
        eligible: `[M, boxes]`, 1 for a box that takes part and otherwise 0.
        rivals: `[M, blocks, boxes]`, from `_rival_sets`.
        blocks: The number of blocks in a list.
        segment: How many blocks one chain of look-ups decides. Its tables and its kernel grow
            with the square of this number.

    Returns:
        `[M, blocks, 7]`, 1 for a box that stays and otherwise 0.
    """
    # TensorRT has no bitwise operators, so AND is a table. The other constant tables are derived
    # from it by nodes, which a runtime works out as it loads. That keeps 0.9 MB out of the file.
    intersection = op.constant(MASKS[:, None] & MASKS)
    disjoint = op.Cast(op.Equal(intersection, np.int32(0)), to=FLOAT)
    intersection = op.Reshape(intersection, [-1])

    starts = range(0, blocks, segment)
    sizes = [min(segment, blocks - start) for start in starts]
    by_pair = op.Reshape(rivals, [-1, blocks * blocks, BLOCK])
    winners = op.split(_winners(op, by_pair, disjoint, blocks), sizes, axis=1)
    spared, offsets = _spared(op, by_pair, disjoint, blocks, segment)

    kept, waiting = [], eligible
    for start, size, table in zip(starts, sizes, winners, strict=True):
        end = start + size
        flags = op.Reshape(op.Slice(waiting, [0], [size * BLOCK], [1]), [-1, size, BLOCK])
        alive = op.Cast(op.ReduceSum(op.Mul(flags, np.float32(BITS)), [2]), to=INT32)
        staying = op.GatherElements(table, alive, axis=2)  # [M, size, 1], final for the first block

        # Each step lets one block suppress the later ones, which makes the next block final.
        for step in range(size - 1):
            own = op.Slice(staying, [step], [step + 1], [1])
            entries = op.Add(own, offsets[start + step, start:end, None])
            left = op.GatherElements(spared, entries, axis=1)
            alive = op.Gather(intersection, op.Add(left, alive))
            staying = op.GatherElements(table, alive, axis=2)
        staying = op.Squeeze(staying, [2])

        if end < blocks:  # a box of a later segment goes on waiting if none of its rivals stayed
            staying = _stored(op, staying)
            later = op.Slice(rivals, [start], [end], [1])
            later = op.Slice(later, [end * BLOCK], [blocks * BLOCK], [2])
            clear = op.GatherElements(op.Gather(disjoint, staying), later, axis=2)
            waiting = op.Slice(waiting, [size * BLOCK], [(blocks - start) * BLOCK], [1])
            waiting = op.Mul(waiting, op.ReduceMin(clear, [1], keepdims=0))
        kept.append(staying)
    members = (MASKS[:, None] & BITS > 0).astype(np.float32)
    return op.Gather(members, op.Concat(*kept, axis=1))


def _winners(op: GraphBuilder, by_pair: Value, disjoint: Value, blocks: int) -> Value:
    """`[M, blocks, sets]`: for each set of a block's boxes, the subset that survives NMS."""
    better_rivals = MASKS & (BITS[:, None] - 1)  # [box, its rivals]
    unbeaten = op.Greater(op.Gather(disjoint, better_rivals), 0.0)  # [box, its rivals, set]
    after_turn = op.Where(unbeaten, MASKS, MASKS & ~BITS[:, None, None])
    within = op.Gather(by_pair, np.arange(blocks) * (blocks + 1), axis=1)
    turns = _look_up(op, after_turn, within)

    # In its turn, a box leaves the set if a better rival is still in it. The best box never does.
    _, winners, *later_turns = op.split(turns, [1] * BLOCK, axis=2)
    for turn in later_turns:
        winners = op.GatherElements(turn, winners, axis=3)
    return _stored(op, op.Squeeze(winners, [2]))


def _spared(
    op: GraphBuilder, by_pair: Value, disjoint: Value, blocks: int, segment: int
) -> tuple[Value, NDArray[np.int32]]:
    """For each set of a block's boxes, which boxes of later blocks it does not suppress.

    Only the blocks of one segment are paired.

    Returns:
        A table `[M, entries, 1]`, and its offsets `[blocks, blocks]`. Entry `offsets[i, j] + s` is
        the set that set s of block i spares of block j. It is multiplied by 128, so that adding
        another set to it gives the index of their intersection.
    """
    first, second = np.indices((blocks, blocks))
    needed = (first < second) & (first // segment == second // segment)
    # All other pairs share number 0, which is given no rivals and so spares every box.
    pairs, rows = np.unique(np.where(needed, first * blocks + second, 0), return_inverse=True)
    rivals = op.Mul(op.Gather(by_pair, pairs, axis=1), (pairs[:, None] > 0).astype(np.int32))

    bit_if_clear = op.Mul(disjoint, np.float32(BITS[:, None, None] * SETS))
    bits = _look_up(op, bit_if_clear, rivals)
    spared = op.Cast(op.ReduceSum(bits, [2], keepdims=0), to=INT32)
    offsets = rows.reshape(blocks, blocks) * SETS
    return op.Reshape(spared, [-1, len(pairs) * SETS, 1]), offsets.astype(np.int32)


def _look_up(op: GraphBuilder, table: Value, rivals: Value) -> Value:
    """`[M, pairs, box, set]`, from a table `[box, its rivals, set]` and `[M, pairs, box]`."""
    rows = op.Add(rivals, np.arange(BLOCK, dtype=np.int32) * SETS)
    return op.Gather(op.Reshape(table, [-1, SETS]), rows)


def _stored(op: GraphBuilder, masks: Value) -> Value:
    """The same masks, which TensorRT then writes to memory instead of recomputing at each use.

    They are the maximum of 7 copies, because such a reduction ends a kernel.
    """
    copies = op.Expand(op.Unsqueeze(op.Cast(masks, to=FLOAT), [-2]), [BLOCK, 1])
    return op.Cast(op.ReduceMax(copies, [-2], keepdims=0), to=INT32)


# Ranking. Runtimes promise no order among ties in `TopK`, so it is given keys that cannot tie.


def lowest(op: GraphBuilder, keys: Value, k: int) -> Value:
    """The indices of the k lowest keys along the last axis, lowest first."""
    return op.node("TopK", [keys, [k]], 2, largest=0)[1]


def keys_by_counting(op: GraphBuilder, values: Value, k: int, count: int, lists: int = 1) -> Value:
    """Unique keys that sort `count` values from the largest down, with ties to the lower index.

    A key counts how many of the k largest values exceed its own, so only the k lowest keys are in
    order. Each image has `lists` such lists of values.
    """
    falling, _ = op.node("TopK", [values, [k]], 2)
    if lists * count * k <= MOST_PAIRS:  # comparing every pair takes the fewest steps
        best = values if k == count else falling
        beaten = op.Greater(op.Unsqueeze(best, [-2]), op.Unsqueeze(values, [-1]))
        defeats = op.ReduceSum(op.Cast(beaten, to=FLOAT), [-1], keepdims=0)
    else:
        defeats = _count_larger(op, falling, values, k)
    return op.Add(op.Mul(defeats, float(count)), positions(count))


def _count_larger(op: GraphBuilder, falling: Value, values: Value, k: int) -> Value:
    """Count how many of k falling numbers exceed each value, by an 8-way search."""
    falling = op.Expand(op.Unsqueeze(falling, [-2]), [PIVOTS, 1])
    values = op.Unsqueeze(values, [-2])
    strides = [(PIVOTS + 1) ** level for level in range(k.bit_length())]
    larger = op.Cast(op.Less(values, values), to=FLOAT)  # zeros
    for stride in reversed([stride for stride in strides if stride <= k]):
        places = op.Min(op.Add(larger, (positions(PIVOTS, 1) + 1) * stride - 1), float(k - 1))
        pivots = op.GatherElements(falling, op.Cast(places, to=INT32), axis=-1)
        passed = op.ReduceSum(op.Cast(op.Greater(pivots, values), to=FLOAT), [-2])
        larger = op.Add(larger, op.Mul(passed, float(stride)))
    return op.Min(op.Squeeze(larger, [-2]), float(k))


def keys_by_sorting(op: GraphBuilder, values: Value, count: int) -> Value:
    """Keys in the same order as those of `keys_by_counting`, with less work for a CPU.

    A key counts the distinct values that are larger than its own.
    """
    falling, indices = op.node("TopK", [values, [count]], 2)
    previous = op.Gather(falling, np.arange(-1, count - 1).clip(0), axis=-1)
    larger = op.CumSum(op.Cast(op.Less(falling, previous), to=FLOAT), np.int64(-1))
    keys = op.Add(op.Mul(larger, float(count)), op.Cast(indices, to=FLOAT))
    return op.ScatterElements(keys, indices, keys, axis=-1)
