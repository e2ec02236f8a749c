"""`ArgMax` and `TopK` with ties to the lower index, which runtimes do not promise."""

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.graph.builder import FLOAT, INT32, Builder, Value

# No table of pairs has more entries than this for one image, which keeps it to 4 MB.
MOST_PAIRS = 2**20
# A sum of 7 values ends a TensorRT kernel. With fewer, building a search can take minutes.
PIVOTS = 7


def positions(count: int, trailing_axes: int = 0) -> NDArray[np.float32]:
    """0, 1, 2, ... along an axis that has so many after it."""
    return np.arange(count, dtype=np.float32).reshape(-1, *[1] * trailing_axes)


def first_max(op: Builder, values: Value, count: int, axis: int) -> Value:
    """The first index of the largest of `count` values along a negative axis, as a float."""
    lesser = op.Less(values, op.ReduceMax(values, [axis]))
    indices = op.Where(lesser, float(count), positions(count, -axis - 1))
    return op.ReduceMin(indices, [axis])


def lowest(op: Builder, keys: Value, k: int) -> Value:
    """The indices of the k lowest keys along the last axis, rising."""
    return op.node("TopK", [keys, [k]], 2, largest=0)[1]


def keys_by_counting(op: Builder, values: Value, k: int, count: int, lists: int = 1) -> Value:
    """Keys that cannot tie, lowest for the largest of `count` values and then for the first.

    A key counts how many of the k best beat its value, so only the k lowest keys are in order.
    Each image has `lists` such lists of values.
    """
    falling, _ = op.node("TopK", [values, [k]], 2)
    if lists * count * k <= MOST_PAIRS:  # comparing every pair takes the fewest steps
        best = values if k == count else falling
        beaten = op.Greater(op.Unsqueeze(best, [-2]), op.Unsqueeze(values, [-1]))
        defeats = op.ReduceSum(op.Cast(beaten, to=FLOAT), [-1], keepdims=0)
    else:
        defeats = _count_larger(op, falling, values, k)
    return op.Add(op.Mul(defeats, float(count)), positions(count))


def _count_larger(op: Builder, falling: Value, values: Value, k: int) -> Value:
    """How many of k falling numbers are larger than each value, by a search that splits 8 ways."""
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


def keys_by_sorting(op: Builder, values: Value, count: int) -> Value:
    """The same order, with less work for a CPU: a key counts the larger values that differ."""
    falling, indices = op.node("TopK", [values, [count]], 2)
    previous = op.Gather(falling, np.arange(-1, count - 1).clip(0), axis=-1)
    larger = op.CumSum(op.Cast(op.Less(falling, previous), to=FLOAT), np.int64(-1))
    keys = op.Add(op.Mul(larger, float(count)), op.Cast(indices, to=FLOAT))
    return op.ScatterElements(keys, indices, keys, axis=-1)
