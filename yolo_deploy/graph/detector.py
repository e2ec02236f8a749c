"""The whole detector as one graph: uint8 pixels in, final detections out.

The front resizes and normalises the pixels. The back decodes the network's output, runs NMS and
picks the best rows. Both compute in FP32, whatever the network's precision.
"""

import numpy as np
import onnx_ir as ir

from yolo_deploy.graph.builder import FLOAT, INT32, GraphBuilder, Value, port
from yolo_deploy.graph.decode import Candidates, decode, first_max
from yolo_deploy.graph.limits import check_limits
from yolo_deploy.graph.nms import keys_by_counting, keys_by_sorting, lowest, nms
from yolo_deploy.graph.preprocess import normalise, resize_for_network
from yolo_deploy.images.preprocess import place
from yolo_deploy.spec import tensors
from yolo_deploy.spec.metadata import Metadata

FP32_MAX = float(np.finfo(np.float32).max)


def detector(network: ir.Graph, metadata: Metadata, *, for_cpu: bool = False) -> ir.Graph:
    """Put the front and the back around a network. docs/reference/formats.md lists the tensors.

    `for_cpu` gives the same rows with less work for a CPU, through a `Loop` that suits no GPU.
    """
    op, inputs = GraphBuilder("yolov1"), _inputs(metadata)
    output = op.embed(network, _front(op, inputs[tensors.IMAGES], metadata))
    results = _back(op, output, inputs, metadata, for_cpu)
    outputs = _outputs([*results, output], metadata)
    return op.graph(list(inputs.values()), outputs, network.opset_imports[""])


def front(metadata: Metadata) -> ir.Graph:
    """The front as a graph of its own, from `images` to `network_input`."""
    op, images = GraphBuilder("front"), _inputs(metadata)[tensors.IMAGES]
    return op.graph([images], [_front(op, images, metadata)])


def back(metadata: Metadata, *, for_cpu: bool = False) -> ir.Graph:
    """The back as a graph of its own, from `network_output` and any `thresholds` to detections."""
    op, inputs = GraphBuilder("back"), _inputs(metadata)
    del inputs[tensors.IMAGES]
    output = port(tensors.NETWORK_OUTPUT, "float32", ["N", metadata.spec.output_width])
    results = _back(op, output, inputs, metadata, for_cpu)
    return op.graph([output, *inputs.values()], _outputs(results, metadata))


def _front(op: GraphBuilder, images: Value, metadata: Metadata) -> Value:
    spec, source = metadata.spec, metadata.source_size
    width, height = spec.size
    op.scope = "resize" if source else "normalise"
    pixels = op.Cast(images, to=FLOAT)  # first, since TensorRT can do nothing else with uint8
    if source:
        pixels = resize_for_network(op, pixels, source, spec.size, spec.dialect)
        port(tensors.RESIZED, "float32", ["N", height, width, 3], pixels)
    op.scope = "normalise"
    planes = normalise(op, pixels, spec.dialect)
    return port(
        tensors.NETWORK_INPUT, "float32", ["N", spec.dialect.input_channels, height, width], planes
    )


def _back(
    op: GraphBuilder, output: Value, inputs: dict[str, Value], metadata: Metadata, for_cpu: bool
) -> list[Value]:
    """The counts, boxes, scores and classes for the network's `output`, `[N, width]`."""
    check_limits(metadata)
    op.scope = "postprocess/decode"
    spec, fixed = metadata.spec, metadata.fixed_thresholds
    thresholds = op.constant([list(map(float, fixed))]) if fixed else inputs[tensors.THRESHOLDS]
    conf, iou = op.split(op.Reshape(thresholds, [-1, 2, 1, 1]), [1, 1], axis=1)

    finite = op.LessOrEqual(op.Abs(output), FP32_MAX)
    found = decode(op, op.Where(finite, output, 0.0), conf, spec)
    op.scope = "postprocess/nms"
    kept = nms(op, found, iou, spec, metadata.rows, for_cpu=for_cpu)
    if spec.dialect.one_per_cell and spec.candidate_count > spec.cells:
        kept = op.And(kept, _best_in_cell(op, kept, found, spec.cells))

    # An image whose output is not all finite keeps no box, and gets a count of -1.
    healthy = op.ReduceMin(op.Cast(finite, to=FLOAT), [1])  # [N, 1]
    kept = op.And(kept, op.Greater(op.Reshape(healthy, [-1, 1, 1, 1]), 0.0))

    corners, score, label, used = _best_rows(op, kept, found, metadata.rows, for_cpu)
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


def _best_rows(
    op: GraphBuilder, kept: Value, found: Candidates, rows: int, for_cpu: bool
) -> list[Value]:
    """The corners `[N, 4, rows]`, scores, labels and in-use flags of the best kept candidates.

    The rows are in order of falling score, and those after the last kept candidate are zeros.
    """
    total = found.groups * found.in_group
    flagged = op.Pad(found.table, [0, 0, 0, 0, 0, 1, 0, 0], 1.0)
    table = op.Where(kept, flagged, 0.0)
    scores = op.Reshape(op.Where(kept, found.score, -FP32_MAX), [-1, 1, total])
    if for_cpu:
        keys = keys_by_sorting(op, scores, total)
    else:
        keys = keys_by_counting(op, scores, rows, total)
    best = lowest(op, keys, rows)
    table = op.Reshape(table, [-1, 7, total])
    table = op.GatherElements(table, op.Expand(best, [1, 7, 1]), axis=2)
    return op.split(table, [4, 1, 1, 1], axis=1)


def _best_in_cell(op: GraphBuilder, kept: Value, found: Candidates, cells: int) -> Value:
    """Bool `[N, 1, G, n]`: each cell's kept candidate of highest score, or the first of a tie."""
    groups, boxes = found.groups, found.in_group // cells
    scores = op.Where(kept, found.score, -FP32_MAX)
    by_cell = np.arange(groups * found.in_group).reshape(groups, cells, boxes).swapaxes(0, 1)
    # Each box sees all of its cell's candidates, and wins if it is the first of the best.
    in_cell = by_cell.reshape(cells, -1).repeat(boxes, axis=0).T  # [G * B, n]
    scores = op.Gather(op.Reshape(scores, [-1, groups * found.in_group]), in_cell[None], axis=1)
    own_place = np.arange(groups)[:, None] * boxes + np.arange(found.in_group) % boxes
    return op.Equal(first_max(op, scores, groups * boxes, axis=-2), own_place.astype(np.float32))


def _inputs(metadata: Metadata) -> dict[str, Value]:
    types = tensors.input_types(metadata)
    return {name: port(name, dtype, ["N", *shape]) for name, (dtype, shape) in types.items()}


def _outputs(values: list[Value], metadata: Metadata) -> list[Value]:
    types = tensors.output_types(metadata).items()
    return [
        port(name, dtype, ["N", *shape], value)
        for value, (name, (dtype, shape)) in zip(values, types, strict=False)
    ]
