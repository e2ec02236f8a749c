"""Decode and NMS of every dialect: in NumPy, and both forms of the graph in each runtime."""

import functools
import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from torch import nn
from torchvision.ops import batched_nms, nms

import yolo_deploy
from tests.helpers import DATA, assert_same_rows, table
from tests.random_dialects import random_spec
from yolo_deploy.backends.onnx_runtime import open_session
from yolo_deploy.backends.torch_detector import OPERATORS, Interpreter
from yolo_deploy.extras import require
from yolo_deploy.graph.detector import back
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import BUILT_IN, read_dialect
from yolo_deploy.spec.fitting import decoded_spec, fit
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Size, Spec
from yolo_deploy.spec.tensors import OUTPUTS

pytestmark = pytest.mark.slow

ALL_ROWS = 3000
SEEDS = st.integers(0, 2**32 - 1)


@functools.cache
def golden(dialect):
    vectors = dict(np.load(DATA / "golden" / f"{dialect}.npz"))
    vectors["output"] = vectors["output"].reshape(len(vectors["output"]), -1).astype(np.float32)
    return vectors


def spec_of(dialect):
    return fit(
        read_dialect(dialect).dialect, VOC_NAMES, Size(8, 8), golden(dialect)["output"].shape[1:]
    )


def unpack(counts, boxes, scores, classes):
    for (count,), *rows in zip(counts, boxes, scores, classes, strict=True):
        assert not any(row[max(count, 0) :].any() for row in rows)
        yield reference.Found(*(row[:count] for row in rows)) if count >= 0 else None


def in_numpy(spec, outputs, thresholds, max_det=ALL_ROWS):
    return [
        reference.detect(o, spec, *pair, max_det)
        for o, pair in zip(outputs, thresholds, strict=True)
    ]


def in_graph(runtime, form, spec, outputs, thresholds, max_det=ALL_ROWS):
    run = load_stage(runtime, form, spec, max_det)
    return list(unpack(*run(np.float32(outputs), np.float32(thresholds))))


@functools.lru_cache(maxsize=8)
def load_stage(runtime, form, spec, max_det):
    graph = back(Metadata(spec=spec, max_det=max_det), for_cpu=form == "loop")
    if runtime == "torch":
        module = Interpreter(graph)
        return lambda *arrays: [result.numpy() for result in module(*map(torch.tensor, arrays))]
    model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    if runtime == "onnxruntime":
        session = open_session(model, threads=1)
        return lambda output, pairs: session.run(
            None, {"network_output": output, "thresholds": pairs}
        )
    core = require("openvino").Core()
    compiled = core.compile_model(
        core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda *arrays: compiled(list(arrays)).to_tuple()


RUNTIMES_BY_FORM = {
    "tables": ["torch", "onnxruntime", "openvino"],
    "loop": ["onnxruntime", "openvino"],
}
GRAPHS = {
    f"{runtime}-{form}": functools.partial(in_graph, runtime, form)
    for form, runtimes in RUNTIMES_BY_FORM.items()
    for runtime in runtimes
}
in_each_graph = pytest.mark.parametrize("run", GRAPHS.values(), ids=GRAPHS)
in_numpy_and_each_graph = pytest.mark.parametrize(
    "run", [in_numpy, *GRAPHS.values()], ids=["numpy", *GRAPHS]
)
in_each_dialect = pytest.mark.parametrize("dialect", BUILT_IN)


def assert_equal_lists(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(table(ours), table(theirs), atol=1e-5)


@in_numpy_and_each_graph
@in_each_dialect
def test_golden_vectors(dialect, run):
    vectors = golden(dialect)
    results = run(
        spec_of(dialect), vectors["output"], np.column_stack([vectors["conf"], vectors["iou"]])
    )
    for case, found in enumerate(results):
        assert_same_rows(
            table(found), vectors["detections"][vectors["detections"][:, 0] == case, 1:]
        )
        assert (np.diff(found.scores) <= 0).all()


@in_each_graph
@in_each_dialect
def test_ties_and_negative_sizes_go_as_in_the_plain_loop(dialect, run):
    """Values from a short list tie everywhere. No overlap of theirs lies at the odd threshold."""
    spec = spec_of(dialect)
    values = [-0.25, 0, 0.25, 0.5, 0.5, 1] if spec.dialect.box_activation == "none" else [0, 0, 1.0]
    outputs = np.random.default_rng(0).choice(values, (2, spec.output_width))
    if spec.dialect.class_activation == "softmax":  # equal sums in another order are no tie
        cells = outputs.reshape(2, spec.grid**2, -1)
        classes = np.s_[:20] if spec.dialect.layout == "classes-first" else np.s_[-20:]
        cells[..., classes] = cells[:, :1, classes]
    thresholds = [(0.01, 0.31337), (0.0, 0.10007)]
    assert_equal_lists(run(spec, outputs, thresholds), in_numpy(spec, outputs, thresholds))


@in_each_dialect
def test_the_graph_keeps_the_contract_and_compiles(dialect, tmp_path):
    torch.manual_seed(0)
    linear = nn.Linear(3 * 8 * 8, spec_of(dialect).output_width)
    nn.init.normal_(linear.weight, std=1e-4 if dialect == "abeardear" else 1e-2)
    nn.init.uniform_(linear.bias, 0.1, 0.7)
    network, path = nn.Sequential(nn.Flatten(), linear), tmp_path / "m.onnx"
    options = {"dialect": dialect, "imgsz": 8, "max_det": ALL_ROWS, "max_batch": 2}
    assert yolo_deploy.export.to_onnx(network, path, **options).parity.nms_detections > 0

    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert [port.name for port in model.graph.input] == ["images", "thresholds"]
    assert [port.name for port in model.graph.output] == list(OUTPUTS)
    rows = model.graph.output[1].type.tensor_type.shape.dim[1].dim_value
    assert rows == spec_of(dialect).candidate_count
    stages = {node.name.partition("/")[0] for node in model.graph.node}
    assert stages == {"normalise", "network", "postprocess"}
    operators = {node.op_type for node in model.graph.node if node.name.startswith("post")}
    assert not {"NonMaxSuppression", "NonZero", "Loop", "If", "Scan", "MatMul", "Gemm"} & operators
    assert b"site-packages" not in path.read_bytes()
    built = yolo_deploy.export.to_engine(path, tmp_path / "m.engine", builder="tensorrt-rtx")
    assert built.engine.builder == "tensorrt-rtx"


@in_each_graph
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_output_that_is_not_finite_marks_only_its_image(bad, run):
    outputs = golden("motokimura")["output"][:2].copy()
    outputs[0, 77] = bad
    first, second = run(spec_of("motokimura"), outputs, [(0.01, 0.5)] * 2)
    assert first is None
    assert len(second.scores) > 0


@given(SEEDS, st.floats(0.02, 0.9), st.floats(0, 0.7))
def test_crowds_of_any_density_go_as_in_torchvision(seed, spread, iou):
    rng = np.random.default_rng(seed)
    corners = rng.random((98, 2)) * spread
    boxes, scores = np.hstack([corners, corners + 0.1]), rng.uniform(0.3, 1, 98)
    kept = nms(torch.tensor(boxes), torch.tensor(scores), iou).numpy()
    for name in ("onnxruntime-tables", "onnxruntime-loop"):
        (found,) = GRAPHS[name](*planted(boxes, scores, [0] * 98), [(0.25, iou)])
        np.testing.assert_allclose(found.boxes, boxes[kept], atol=1e-6)


@given(SEEDS, st.integers(1, 6), st.integers(1, 6), st.integers(1, 30))
def test_any_dialect_and_shape_equals_the_plain_loop(seed, columns, rows, max_det):
    spec = structs.replace(random_spec(np.random.default_rng(seed)), grid=(columns, rows))
    outputs = np.float32(np.random.default_rng(seed).uniform(-0.1, 1, (2, spec.output_width)))
    arguments = spec, outputs, [(0.05, 0.4), (0.2, 0.1)], max_det
    for name in ("torch-tables", "onnxruntime-tables", "onnxruntime-loop"):
        assert_equal_lists(GRAPHS[name](*arguments), in_numpy(*arguments))


@in_each_graph
@pytest.mark.parametrize(
    ("candidates", "count"),
    [("every-box", count) for count in (1, 7, 8, 97, 99, 106, 197, 300)]
    + [("every-class", count) for count in (6, 35, 36, 71, 150)],
)
def test_lists_that_end_around_a_block_or_a_segment_equal_the_plain_loop(run, candidates, count):
    """The tables take blocks of 7 boxes, in segments of 98, or of 35 for every class."""
    dialect = Dialect(name="row", boxes=1, centre_unit="image", candidates=candidates)
    spec = Spec(dialect=dialect, names=("a", "b", "c"), grid=(count, 1), size=Size(8, 8))
    outputs = np.float32(np.random.default_rng(count).uniform(0.05, 0.5, (3, spec.output_width)))
    arguments = spec, outputs, [(0.0, 0.05), (0.0, 0.5), (0.08, 0.25)]
    assert_equal_lists(run(*arguments), in_numpy(*arguments))


def in_short_parts(monkeypatch, pairs):
    """A cache of its own keeps these graphs from the other tests."""
    monkeypatch.setattr("yolo_deploy.graph.nms.MOST_PAIRS", pairs)
    monkeypatch.setitem(globals(), "load_stage", load_stage.__wrapped__)


@pytest.mark.parametrize("seed", range(24))
def test_any_dialect_in_parts_equals_the_plain_loop(seed, monkeypatch):
    in_short_parts(monkeypatch, 150)
    rng = np.random.default_rng(seed)
    spec = structs.replace(random_spec(rng), grid=(5, 3))
    outputs = np.float32(rng.uniform(-0.1, 1, (3, spec.output_width)))
    arguments = spec, outputs, [(0.05, 0.4), (0.2, 0.1), (0, 0)], int(rng.choice([1, 3, 9, 99]))
    for name in ("torch-tables", "onnxruntime-tables", "onnxruntime-loop"):
        assert_equal_lists(GRAPHS[name](*arguments), in_numpy(*arguments))


@in_each_graph
@pytest.mark.parametrize("max_det", [5, 16, ALL_ROWS])
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"candidates": "every-class"},
        {"candidates": "every-class", "rank_by": "conf", "overlap": "smaller"},
        {"one_per_cell": True, "nms_scope": "all", "clip_before_nms": True},
    ],
)
def test_ties_across_parts_go_as_in_the_plain_loop(run, rules, max_det, monkeypatch):
    in_short_parts(monkeypatch, 400)
    dialect = Dialect(name="ties", **rules)
    spec = Spec(dialect=dialect, names=("a", "b"), grid=(6, 4), size=Size(8, 8))
    outputs = np.random.default_rng(0).choice([0, 0.25, 0.5, 0.5, 1], (3, spec.output_width))
    arguments = spec, outputs, [(0.01, 0.31337), (0, 0.10007), (0.2, 0.61337)], max_det
    assert_equal_lists(run(*arguments), in_numpy(*arguments))


def large_spec(candidates, grid, classes, **rules):
    dialect = Dialect(name="large", candidates=candidates, **rules)
    return Spec(dialect=dialect, names=tuple(map(str, range(classes))), grid=grid, size=Size(8, 8))


@in_each_graph
def test_the_most_boxes_that_are_allowed_equal_the_plain_loop(run):
    """Large boxes leave under 300 survivors, so every part counts."""
    spec = large_spec("every-box", (64, 32), 2)
    outputs = np.float32(np.random.default_rng(0).uniform(0.2, 0.6, (2, spec.output_width)))
    arguments = spec, outputs, [(0, 0.3), (0.1, 0.7)], 300
    assert_equal_lists(run(*arguments), in_numpy(*arguments))


@pytest.mark.parametrize("for_cpu", [False, True])
@pytest.mark.parametrize(
    ("spec", "max_det"),
    [
        (large_spec("every-box", 40, 20), 100),
        (large_spec("every-box", 40, 20, one_per_cell=True), 3200),
        (large_spec("every-class", 28, 20), 500),
        (large_spec("every-class", 14, 80, rank_by="conf"), 100),
    ],
)
def test_no_tensor_grows_with_the_square_of_the_boxes(spec, max_det, for_cpu):
    graph = back(Metadata(spec=spec, max_det=max_det), for_cpu=for_cpu)
    for value in graph.inputs:
        value.shape = ir.Shape([1, value.shape[1]])
    model = onnx.shape_inference.infer_shapes(ir.to_proto(ir.Model(graph, ir_version=10)))
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.value_info]
    assert 100_000 < max(math.prod(axis.dim_value for axis in shape) for shape in shapes) < 5e6


def planted(boxes, scores, labels, classes=1, grid=7):
    """A spec and an output whose candidates, in order, are these xyxy boxes."""
    dialect = Dialect(name="planted", centre_unit="image", channels_first=False)
    spec = Spec(dialect=dialect, names=tuple(map(str, range(classes))), grid=grid, size=Size(8, 8))
    cells = np.zeros((grid * grid, 10 + classes), np.float32)
    for index, (box, score, label) in enumerate(zip(np.array(boxes), scores, labels, strict=True)):
        cell, slot = divmod(index, 2)
        centre = (box[:2] + box[2:]) / 2 - np.array(divmod(cell, grid)[::-1]) / grid
        cells[cell, 5 * slot : 5 * slot + 5] = *centre, *(box[2:] - box[:2]), score
        cells[cell, 10 + label] = 1
    return spec, cells.reshape(1, -1)


@in_numpy_and_each_graph
class TestPlanted:
    @pytest.mark.parametrize("grid", [7, 14])
    @pytest.mark.parametrize("fall", [0, 1e-3])
    def test_a_chain_through_every_candidate_keeps_every_other(self, run, grid, fall):
        count = 2 * grid * grid
        lefts = np.arange(count) / (count + 4)
        boxes = [(left, 0, left + 4 / (count + 4), 1) for left in lefts]
        (found,) = run(
            *planted(boxes, 0.9 - fall * np.arange(count), [0] * count, grid=grid), [(0.1, 0.5)]
        )
        np.testing.assert_allclose(found.boxes[:, 0], lefts[::2], atol=1e-6)

    def test_at_a_threshold_a_box_is_dropped_by_conf_and_spared_by_iou(self, run):
        spec, output = planted([(0, 0, 1, 1), (0, 0, 0.5, 1)], [0.75, 0.5], [0, 0])
        results = run(spec, output.repeat(3, 0), [(0.25, 0.5), (0.25, 0.4999), (0.5, 0.5)])
        assert [len(found.scores) for found in results] == [2, 1, 1]

    @pytest.mark.parametrize("candidates", ["every-box", "every-class"])
    def test_one_box_a_cell_is_chosen_after_nms_and_before_the_limit(self, run, candidates):
        lefts = [0.0, 0.2, 0.2, 0.4, 0.6, 0.8]  # the third box falls to the second
        boxes = [(left, 0, left + 0.1, 1) for left in lefts]
        spec, output = planted(boxes, [0.9, 0.8, 0.7, 0.6, 0.5, 0.5], [1] * 6, classes=2)
        dialect = structs.replace(spec.dialect, one_per_cell=True, candidates=candidates)
        (found,) = run(structs.replace(spec, dialect=dialect), output, [(0.25, 0.5)], 3)
        np.testing.assert_allclose(found.boxes[:, 0], [0.0, 0.4, 0.6], atol=1e-6)

    def test_small_boxes_of_the_last_of_many_classes_go_as_in_torchvision(self, run):
        rng = np.random.default_rng(0)
        corners = 0.9 + rng.random((98, 2)) / 200
        boxes, scores = np.hstack([corners, corners + 0.004]), rng.uniform(0.3, 1, 98)
        labels = rng.integers(198, 200, 49).repeat(2)
        spec, output = planted(boxes, scores, labels, classes=200)
        *_, found = run(spec, np.vstack([0 * output] * 7 + [output]), [(0.25, 0.5)] * 8)
        kept = batched_nms(*map(torch.tensor, (boxes, scores, labels)), 0.5)
        np.testing.assert_allclose(found.boxes, boxes[kept], atol=1e-6)


# Centres in the image, decoded rows, no NMS, and padded overlaps


@in_numpy_and_each_graph
def test_centres_in_fractions_of_the_image_ignore_their_cell(run):
    dialect = Dialect(name="whole", boxes=1, centre_origin="image", centre_unit="image")
    spec = Spec(dialect=dialect, names=("a",), grid=(3, 2), size=Size(8, 8))
    cells = np.zeros((6, 6))
    cells[1], cells[5] = (0.75, 0.5, 0.25, 0.5, 0.5, 1), (0.25, 0.125, 0.5, 0.25, 0.75, 1)
    (found,) = run(spec, cells.reshape(1, -1), [(0.25, 0.5)])
    np.testing.assert_allclose(found.boxes, [(0, 0, 0.5, 0.25), (0.625, 0.25, 0.875, 0.75)])


@pytest.mark.parametrize("seed", range(6))
def test_any_dialect_with_centres_in_the_image_and_padding_equals_the_plain_loop(seed, monkeypatch):
    in_short_parts(monkeypatch, [150, 2**20][seed % 2])
    rng = np.random.default_rng(seed)
    spec = random_spec(rng)
    changes = {"centre_origin": "image", "centre_unit": "image", "overlap_padding": seed}
    spec = structs.replace(spec, dialect=structs.replace(spec.dialect, **changes))
    arguments = spec, np.float32(rng.uniform(-0.1, 1, (2, spec.output_width))), [(0.05, 0.4)] * 2
    for name in ("torch-tables", "onnxruntime-tables", "onnxruntime-loop"):
        assert_equal_lists(GRAPHS[name](*arguments), in_numpy(*arguments))


def decoded(rows, **rules):
    """A spec and an output that hold these rows of x1, y1, x2, y2, score and class."""
    spec = decoded_spec(Dialect(name="rows", **rules), ("a", "b"), Size(40, 20), len(rows))
    return spec, np.float32(rows).reshape(1, -1)


@in_numpy_and_each_graph
def test_a_decoded_row_needs_a_size_a_score_and_the_id_of_a_class(run):
    box = [0.25, 0.25, 0.5, 1.5]
    rows = [[*box, 0.9, label] for label in (2, -1, 0.5, 1e9, -0.5)]
    rows += [[0.5, 0, 0.25, 1, 0.9, 0], [0, 0.5, 1, 0.5, 0.9, 0], [0, 0, 1, 1, 0.25, 0]]
    rows += [[*box, 0.5, 1], [*box, 0.75, 1], [*box, 0.375, 0]]
    (found,) = run(*decoded(rows), [(0.25, 0.5)])
    assert table(found).tolist() == [[1, 0.75, *box[:3], 1], [0, 0.375, *box[:3], 1]]


@in_numpy_and_each_graph
@pytest.mark.parametrize("overlap", ["iou", "smaller"])
def test_an_iou_of_one_keeps_identical_and_nested_boxes(run, overlap):
    low = np.random.default_rng(0).uniform(0, 0.4, (10, 2))
    boxes = np.hstack([low, low + 0.3 + low[::-1] / 3]).repeat(3, axis=0)
    boxes[2::3] += [0.01, 0.01, -0.01, -0.01]
    spec, output = decoded([[*box, 0.5, 0] for box in boxes], overlap=overlap)
    everything, fewer = run(spec, output.repeat(2, 0), [(0.25, 1), (0.25, 0.9999)])
    np.testing.assert_allclose(everything.boxes, boxes, atol=1e-6)
    assert len(fewer.boxes) <= 20


def test_an_iou_of_one_keeps_every_box_where_division_rounds_up(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Div", lambda a, b: a / b * (1 + 2**-22))
    (found,) = GRAPHS["torch-tables"](*decoded([[0, 0, 1, 1, 0.5, 0]] * 2), [(0.25, 1)])
    assert len(found.scores) == 2


def kept_with_padding(rows, padding, iou, clip):
    """NMS in pixels, as code that computes `x2 - x1 + 1` has it."""
    boxes = (rows[:, :4].clip(0, 1) if clip else rows[:, :4]) * [40, 20, 40, 20]

    def area(x1, y1, x2, y2):
        return max(x2 - x1 + padding, 0) * max(y2 - y1 + padding, 0)

    def overlap(one, other):
        shared = area(*np.maximum(one, other)[:2], *np.minimum(one, other)[2:])
        return shared / (area(*one) + area(*other) - shared)

    kept = []
    for new in np.argsort(-rows[:, 4]):
        rivals = [old for old in kept if rows[old, 5] == rows[new, 5]]
        if all(overlap(boxes[old], boxes[new]) <= iou for old in rivals):
            kept.append(new)
    return rows[kept]


@in_numpy_and_each_graph
@pytest.mark.parametrize(
    ("padding", "clip", "pairs"), [(1, False, 2**20), (40, True, 2**20), (3, True, 400)]
)
def test_padding_changes_the_overlaps_and_not_the_boxes(run, padding, clip, pairs, monkeypatch):
    in_short_parts(monkeypatch, pairs)
    rng = np.random.default_rng(0)
    low = rng.uniform(-0.1, 0.3, (60, 2))
    rows = np.column_stack([low, low + rng.uniform(0.1, 0.2, (60, 2)), rng.random((60, 2))])
    rows[:, 5] = rows[:, 5].round()
    iou = 0.8 if padding == 40 else 0.3
    kept = kept_with_padding(rows, padding, iou, clip)
    assert 2 < len(kept) < len(kept_with_padding(rows, 0, iou, clip))
    (found,) = run(*decoded(rows, overlap_padding=padding, clip_before_nms=clip), [(0, iou)])
    np.testing.assert_allclose(found.boxes, kept[:, :4].clip(0, 1), atol=1e-6)
