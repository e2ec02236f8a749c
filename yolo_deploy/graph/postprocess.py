"""The back of the graph: from the network's flat output to final detections, in FP32."""

import numpy as np

from yolo_deploy.graph.builder import FLOAT, INT32, Builder, Value
from yolo_deploy.graph.decode import Candidates, decode
from yolo_deploy.graph.limits import check_limits
from yolo_deploy.graph.nms import nms
from yolo_deploy.graph.ranking import first_max, keys_by_counting, keys_by_sorting, lowest
from yolo_deploy.images.letterbox import place
from yolo_deploy.spec.metadata import Metadata

LARGEST = float(np.finfo(np.float32).max)


def postprocess(
    op: Builder, output: Value, thresholds: Value, metadata: Metadata, *, for_cpu: bool = False
) -> list[Value]:
    """The graph's first four outputs, from `[N, width]` and each image's conf and IoU, `[N, 2]`.

    `for_cpu` gives the same rows with less work for a CPU, but its `Loop` is no use to a GPU.
    """
    check_limits(metadata)
    spec, rows, total = metadata.spec, metadata.rows, metadata.spec.candidate_count
    conf, iou = op.split(op.Reshape(thresholds, [-1, 2, 1, 1]), [1, 1], axis=1)
    finite = op.LessOrEqual(op.Abs(output), LARGEST)
    found = decode(op, op.Where(finite, output, 0.0), conf, spec)
    kept = nms(op, found, iou, spec.dialect, rows, for_cpu=for_cpu)
    if spec.dialect.one_per_cell and total > spec.cells:
        kept = op.And(kept, _best_in_cell(op, kept, found, spec.cells))

    # One more column marks the survivors, so that the rows after them come out as zeros.
    healthy = op.ReduceMin(op.Cast(finite, to=FLOAT), [1])  # [N, 1]
    kept = op.And(kept, op.Greater(op.Reshape(healthy, [-1, 1, 1, 1]), 0.0))
    table = op.Where(kept, op.Pad(found.table, [0, 0, 0, 0, 0, 1, 0, 0], 1.0), 0.0)
    scores = op.Reshape(op.Where(kept, found.score, -LARGEST), [-1, 1, total])
    keys = (
        keys_by_sorting(op, scores, total) if for_cpu else keys_by_counting(op, scores, rows, total)
    )
    best = lowest(op, keys, rows)
    table = op.Reshape(table, [-1, 7, total])
    table = op.GatherElements(table, op.Expand(best, [1, 7, 1]), axis=2)
    corners, score, label, used = op.split(table, [4, 1, 1, 1], axis=1)
    if metadata.source_size and spec.dialect.letterbox:
        # The shift is never positive, so the clip leaves an unused row at zero.
        _, _, _, scale, shift = place(metadata.source_size, spec.size, spec.dialect)
        corners = op.Add(op.Mul(corners, np.reshape(scale, (4, 1))), np.reshape(shift, (4, 1)))

    count = op.Add(op.ReduceSum(used, [2], keepdims=0), op.Sub(healthy, 1.0))
    return [
        op.Cast(count, to=INT32),
        op.Transpose(op.Clip(corners, 0.0, 1.0), perm=[0, 2, 1]),
        op.Squeeze(score, [1]),
        op.Cast(op.Squeeze(label, [1]), to=INT32),
    ]


def _best_in_cell(op: Builder, kept: Value, found: Candidates, cells: int) -> Value:
    """`[N, 1, G, n]`: the first kept candidate with the highest score in each cell."""
    groups, boxes = found.groups, found.in_group // cells
    scores = op.Where(kept, found.score, -LARGEST)
    by_cell = np.arange(groups * found.in_group).reshape(groups, cells, boxes).swapaxes(0, 1)
    # Each box sees all of its cell's candidates, and wins if it is the first of the best.
    in_cell = by_cell.reshape(cells, -1).repeat(boxes, axis=0).T  # [G * B, n]
    scores = op.Gather(op.Reshape(scores, [-1, groups * found.in_group]), in_cell[None], axis=1)
    own_place = np.arange(groups)[:, None] * boxes + np.arange(found.in_group) % boxes
    return op.Equal(first_max(op, scores, groups * boxes, axis=-2), own_place.astype(np.float32))
