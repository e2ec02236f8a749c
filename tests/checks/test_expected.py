"""`--expect`, against a detect script in plain loops that shares nothing with the package."""

import copy
import json
import math

import numpy as np
import onnx
import pytest
import torch
from msgspec import structs
from PIL import Image
from torch import nn

import yolo_deploy
from tests.graphs import edited, tamper
from tests.helpers import assert_same_rows
from tests.random_dialects import write_expected, write_photos
from yolo_deploy import InputError
from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.comparison import read_expected
from yolo_deploy.checks.expected import check_expected
from yolo_deploy.cli.reports import describe_checks
from yolo_deploy.spec.artifacts import read_metadata, update_metadata
from yolo_deploy.spec.metadata import Metadata

pytestmark = pytest.mark.slow

WIDTH, HEIGHT, COLUMNS, ROWS = 48, 32, 6, 4
DIALECT = f"""
imgsz = "{WIDTH}x{HEIGHT}"
names = ["a", "b", "c"]
letterbox = true
pad_value = 100
channels = "grey"
mean = 0.4
std = 0.3
layout = ["conf", "classes", "x y w h"]
conf_activation = "sigmoid"
class_activation = "softmax"
centre_activation = "tanh"
centre_origin = "centre"
size_activation = "exp"
size_unit = "pixel"
one_per_cell = true
iou = 0.3
"""


def network():
    torch.manual_seed(0)
    module = nn.Conv2d(1, 2 + 3 + 8, 8, 8)
    nn.init.normal_(module.weight, std=0.1)
    with torch.no_grad():
        module.bias[[7, 8, 11, 12]] = 2.5
    return module


def iou(one, other):
    def area(left, top, right, bottom):
        return max(right - left, 0) * max(bottom - top, 0)

    shared = area(*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:]))
    return shared / (area(*one) + area(*other) - shared)


def script(path, conf=0.2, limit=0.3, noise=0.0, by_class=True):
    """Boxes in pixels and not clipped, scores and classes."""
    photo = Image.open(path)
    ratio = min(WIDTH / photo.width, HEIGHT / photo.height)
    size = round(photo.width * ratio), round(photo.height * ratio)
    left, top = (WIDTH - size[0]) // 2, (HEIGHT - size[1]) // 2
    frame = Image.new("L", (WIDTH, HEIGHT), 100)
    frame.paste(photo.resize(size, Image.BILINEAR).convert("L"), (left, top))
    pixels = np.asarray(frame) + np.random.default_rng(0).uniform(-noise, noise, (HEIGHT, WIDTH))
    cells = network()((torch.tensor(pixels).float()[None] / 255 - 0.4) / 0.3).detach()

    offered = []
    for row, column, box in np.ndindex(ROWS, COLUMNS, 2):
        cell = cells[:, row, column]
        value, label = cell[2:5].softmax(0).max(0)
        x, y, w, h = cell[5 + 4 * box : 9 + 4 * box].tolist()
        x, y = 8 * (column + 0.5 + math.tanh(x)) - left, 8 * (row + 0.5 + math.tanh(y)) - top
        w, h = math.exp(w) / 2, math.exp(h) / 2
        corners = [side / ratio for side in (x - w, y - h, x + w, y + h)]
        offered.append((float(cell[box].sigmoid() * value), int(label), corners, (row, column)))
    kept, by_cell = [], {}
    for score, label, corners, cell in sorted(offered, reverse=True):
        rivals = [at for at, other in kept if label == other or not by_class]
        if score > conf and all(iou(corners, at) <= limit for at in rivals):
            kept.append((corners, label))
            by_cell.setdefault(cell, (corners, score, label))
    boxes, scores, classes = ([found[column] for found in by_cell.values()] for column in range(3))
    return np.reshape(boxes, (-1, 4)), np.array(scores), np.array(classes, int)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), np.random.default_rng(0), 8)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "my.toml").write_text(DIALECT)

    def load(**options):
        path = folder / f"{len(list(folder.iterdir()))}.onnx"
        yolo_deploy.export.to_onnx(network(), path, dialect=folder / "my.toml", **options)
        return yolo_deploy.load(path, runtime="onnxruntime")

    return load


@pytest.fixture(scope="module")
def runner(load):
    with load() as runner:
        yield runner


@pytest.fixture
def check(runner, photos, tmp_path):
    def check(
        edit=lambda *columns: columns, runner=runner, photos=photos, dialect=None, **settings
    ):
        lists = [edit(*script(photo, **settings)) for photo in photos]
        path = write_expected(tmp_path / "mine.jsonl", photos, lists)
        metadata = runner.metadata
        changed = structs.replace(runner.spec.dialect, **dialect or {})
        metadata = structs.replace(metadata, spec=structs.replace(runner.spec, dialect=changed))
        expected = read_expected(path, metadata.max_det)
        return check_expected(Baseline.of("m.onnx", runner), metadata, expected)

    return check


def assert_as_the_script(runner, photo):
    boxes, scores, classes = script(photo)
    found = runner.predict(photo, conf=0.2)
    assert_same_rows(
        np.column_stack([found.xyxy, found.confidence, found.class_id]),
        np.column_stack([boxes.clip(0, Image.open(photo).size * 2), scores, classes]),
        atol=1e-3,
    )


def test_the_conventions_of_the_script_give_its_boxes(runner, photos):
    for photo in photos:
        assert_as_the_script(runner, photo)


def test_a_graph_for_one_source_size_gives_boxes_in_that_size(load, photos, check, tmp_path):
    Image.open(photos[0]).resize((21, 32)).save(narrow := tmp_path / "narrow.png")
    with load(source_size=(21, 32)) as runner:
        assert_as_the_script(runner, narrow)
        record = check(runner=runner, photos=[narrow], conf=0.05)
        assert record.images == 1
        assert {"resize", "letterbox"} <= set(record.untested)
        with pytest.raises(InputError, match=r"0\.png is .* takes only 21x32"):
            check(runner=runner)


@pytest.mark.parametrize("conf", [0.05, 0.2])
def test_the_threshold_is_inferred_and_the_pass_is_recorded(check, conf):
    record = check(conf=conf)
    assert (record.file, record.images) == ("mine.jsonl", 8)
    assert record.boxes > 20
    assert conf <= record.conf < conf + 0.08
    assert max(record.score_error, record.box_error) < 1e-5


def test_noise_in_the_pixels_and_rounded_numbers_pass(check):
    assert 1e-3 < check(conf=0.05, noise=0.5).score_error < 0.03
    assert check(
        lambda boxes, scores, classes: (boxes.round(), scores.round(2), classes * 1.0)
    ).boxes


@pytest.mark.parametrize(
    ("edit", "settings", "message"),
    [
        (lambda b, s, c: (b + 1.5, s, c), {}, "the boxes differ"),
        (lambda b, s, c: (b, s + 0.04, c), {}, "the scores differ"),
        (lambda b, s, c: (b, s, (c + 1) % 3), {}, "the classes differ"),
        (lambda b, s, c: (b, s, c * 0 + 3), {}, "the classes differ: it has class_id 3"),
        (lambda b, s, c: (b[1:], s[1:], c[1:]), {}, "which are kept.* 0 of yours are missing"),
        (
            lambda *all: [np.concatenate([x[:1], x]) for x in all],
            {},
            "which are kept.* 0 are extra",
        ),
        (lambda *all: all, {"limit": 0.4, "conf": 0.1}, "which are kept"),
        (lambda *all: all, {"limit": 0.25}, "which are kept"),
        (lambda *all: all, {"limit": 0.5, "noise": 0.5}, "which are kept"),
    ],
)
def test_a_failure_says_what_differs_and_names_identify(check, edit, settings, message):
    with pytest.raises(InputError, match=f"(?s){message}.*yolo-deploy identify"):
        check(edit, **settings)


@pytest.mark.parametrize(
    ("edit", "form"),
    [
        (lambda b, s, c: (b, s, c + 1), "the class ids count from 1"),
        (lambda b, s, c: (b[:, [1, 0, 3, 2]], s, c), "y1, x1, y2, x2"),
        (lambda b, s, c: (b - np.pad(b[:, :2], [(0, 0), (2, 0)]), s, c), "a corner and a size"),
    ],
)
def test_detections_in_another_form_are_named(check, edit, form):
    with pytest.raises(InputError, match=f"{form}. It must hold x1, y1, x2, y2"):
        check(edit)


def test_all_the_files_boxes_are_compared_whatever_the_model_returns(load, check, photos):
    with load(max_det=3, fixed_thresholds=(0.5, 0.3)) as runner:
        record = check(runner=runner, conf=0.05)
        assert record.boxes == check(conf=0.05).boxes
        assert check(lambda *all: [x[:3] for x in all], runner=runner, conf=0.05).boxes < 25
        with pytest.raises(InputError, match="the scores differ"):
            check(lambda b, s, c: (b, np.where(s < 0.15, s + 0.1, s), c), runner=runner, conf=0.05)


def test_a_box_just_over_the_threshold_is_not_excused_without_noise(check, photos):
    scores = np.sort(np.concatenate([script(photo)[1] for photo in photos]))
    assert scores[2] - scores[0] < 0.01
    with pytest.raises(InputError, match="1 are extra"):
        check(lambda b, s, c: [x[s != scores[2]] for x in (b, s, c)])


@pytest.mark.parametrize("noise", [0, 0.5])
def test_an_iou_of_zero_excuses_no_box_that_lies_apart(check, noise):
    def best_of_each_class(boxes, scores, classes):
        rows = np.sort(np.unique(classes, return_index=True)[1])
        return boxes[rows], scores[rows], classes[rows]

    assert check(dialect={"iou": 0.0}, limit=0, noise=noise).boxes > 20
    with pytest.raises(InputError, match=r"[1-9]\d* are extra"):
        check(best_of_each_class, dialect={"iou": 0.0}, limit=0, noise=noise)


def test_near_ties_are_counted_and_reported(check, swatch_onnx):
    exact, noisy = check(conf=0.05), check(conf=0.05, noise=1.5)
    assert exact.near_ties == 0 < noisy.near_ties
    assert ("mean" in exact.untested, "mean" in noisy.untested) == (False, True)
    spec = read_metadata(swatch_onnx).spec
    said = [describe_checks(Metadata(spec=spec, expected=each)) for each in (exact, noisy)]
    assert "differ" not in said[0]
    assert f"differ in {noisy.near_ties} detection" in said[1]


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((WIDTH, HEIGHT), "resize filter, and wider or taller"),
        ((3 * WIDTH, 3 * HEIGHT), "are wider or taller"),
        ((20, 30), r"resize filter\. "),
    ],
)
def test_photos_that_cannot_test_the_resize_are_refused(check, photos, tmp_path, size, message):
    for photo in photos:
        Image.open(photo).resize(size).save(tmp_path / photo.name)
    with pytest.raises(InputError, match=f"cannot test how your code resizes.*{message}"):
        check(photos=[tmp_path / photo.name for photo in photos])


def test_a_wrong_filter_fails_even_within_the_limits(check, photos, tmp_path):
    smooth = [tmp_path / photo.name for photo in photos]
    for photo, path in zip(photos, smooth, strict=True):
        Image.open(photo).resize((4, 4)).resize(Image.open(photo).size, Image.BICUBIC).save(path)
    assert "resize" not in check(photos=smooth).untested
    with pytest.raises(InputError, match='`resize = "pillow"` comes much nearer'):
        check(photos=smooth, dialect={"resize": "opencv"})


def test_a_few_boxes_are_refused(check, photos):
    with pytest.raises(InputError, match=r"holds 4 detections.*at least 5"):
        check(lambda *all: [x[:1] for x in all], photos=photos[:4])


def test_rules_that_the_lists_leave_open_are_named(check, photos):
    """Each rule is open exactly where the script gives the same lists with another value."""
    seen = set()
    scores = np.sort(np.concatenate([script(photo)[1] for photo in photos]))
    for conf in (0.05, scores[-6]):
        untested = check(conf=conf).untested
        others = {"nms_scope": [{"by_class": False}], "iou": [{"limit": 0.25}, {"limit": 0.35}]}
        for key, changes in others.items():
            same = any(
                all(
                    np.array_equal(script(x, conf)[1], script(x, conf, **change)[1]) for x in photos
                )
                for change in changes
            )
            assert (key in untested) == same
            seen.add(same)
    assert seen == {False, True}


def test_class_names_must_be_the_models(runner, photos, tmp_path):
    path = write_expected(tmp_path / "mine.jsonl", photos, map(script, photos))
    lines = [json.loads(line) for line in path.read_text().splitlines()]

    def check(names):
        named = (line | {"class_name": [names[x] for x in line["class_id"]]} for line in lines)
        path.write_text("\n".join(map(json.dumps, named)))
        return check_expected(Baseline.of("m", runner), runner.metadata, read_expected(path))

    assert check("abc").boxes
    for wrong in ("bac", "xyz"):
        with pytest.raises(InputError, match=r"the classes differ.*`names`"):
            check(wrong)


@pytest.fixture
def files(photos, tmp_path):
    """The network exported without `--expect`, and the script's right and wrong detections."""
    (tmp_path / "my.toml").write_text(DIALECT)
    first = nn.Conv2d(1, 1, 1, bias=False)  # a layer for INT8, which leaves the last in float
    nn.init.ones_(first.weight)
    module = nn.Sequential(first, copy.deepcopy(first), network())
    yolo_deploy.export.to_onnx(module, tmp_path / "m.onnx", dialect=tmp_path / "my.toml")
    lists = [script(photo) for photo in photos]
    right = write_expected(tmp_path / "right.jsonl", photos, lists)
    wrong = write_expected(tmp_path / "wrong.jsonl", photos, [(b, s + 0.1, c) for b, s, c in lists])
    return tmp_path / "m.onnx", right, wrong


def test_int8_gets_no_more_slack_than_fp32(cli, files, tmp_path):
    model, right, wrong = files
    (folder := tmp_path / "images").mkdir()
    write_photos(folder, np.random.default_rng(1), 40)
    int8 = tmp_path / "int8.onnx"
    command = "export", model, "-o", int8, "--precision", "int8", "--images", folder
    cli(*command, "--expect", wrong, fails="the scores differ")
    assert not int8.exists()
    cli(*command, "--expect", right, "--tolerance", 2)
    record = read_metadata(int8)
    assert record.expected.score_error < 1e-5
    assert record.parity.images == 20 + 8
    cli("verify", int8, "--expect", right, fails="Add --against")
    flags = "--against", model, "--images", folder, "--tolerance", 2
    cli("verify", int8, "--expect", wrong, *flags, fails="the scores differ")
    cli("verify", int8, "--expect", right, *flags)


def test_verify_with_expect_alone_refuses_a_runtime_that_failed(cli, files):
    model, right, _ = files
    parity = structs.replace(read_metadata(model).parity, failed_in=("openvino on cpu",))
    update_metadata(model, {"parity": parity})
    cli("verify", model, "--expect", right, "--runtime", "openvino", fails="check failed there")


def test_verify_changes_the_file_only_with_record(cli, files):
    model, right, wrong = files
    content, before = model.read_bytes(), read_metadata(model)
    cli("verify", model, fails="--against")
    cli("verify", model, "--expect", wrong, "--record", fails="identify")
    assert "checked against right.jsonl" in cli("verify", model, "--expect", right).out
    cli("verify", model, "--against", model, "--expect", right)
    assert model.read_bytes() == content

    cli("verify", model, "--expect", right, "--record")
    after = read_metadata(model)
    assert after.expected.file == "right.jsonl"
    assert structs.replace(after, expected=None) == before
    onnx.checker.check_model(model)


def test_verify_with_expect_alone_runs_the_files_own_nms(cli, files, tmp_path):
    model, right, _ = files
    wrong = edited(
        model, tmp_path / "x.onnx", lambda x: tamper(x, "detection_boxes", "Mul", np.float32([0.9]))
    )
    cli("verify", wrong, "--expect", right, fails="decode or NMS is wrong")


def test_the_record_follows_the_network_into_other_files(cli, files, tmp_path):
    model, right, _ = files
    assert "Whether your own code" in cli("export", model, "-o", tmp_path / "a.onnx").out
    checked = tmp_path / "checked.onnx"
    assert "Whether your own code" not in cli("export", model, "-o", checked, "--expect", right).out
    record = read_metadata(checked).expected
    cli("export", checked, "-o", tmp_path / "half.onnx", "--precision", "fp16")
    cli("optimize", checked, "-o", tmp_path / "tuned.onnx")
    for name in ("half.onnx", "tuned.onnx"):
        assert read_metadata(tmp_path / name).expected == record


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xyxy": [], "confidence": [], "class_id": []}, "holds no detection"),
        ({"xyxy": [[0.1, 0.1, 0.5, 0.5]]}, "fractions"),
        ({"xyxy": [[1, 2, 3]]}, "line 2.*xyxy"),
        ({"confidence": [0.5, 0.5]}, "line 2.*differ in length"),
        ({"confidence": [math.nan]}, "line 2"),
        ({"class_id": ["cat"]}, "line 2.*class_id"),
        ({"class_id": [-1]}, "line 2.*class_id"),
        ({"class_name": ["a", "b"]}, "line 2.*class_name"),
        ({"image_size": [40, 30]}, "line 2.*says 40x30"),
        ({"source": "gone.png"}, "line 2.*gone.png"),
    ],
)
def test_a_bad_file_names_the_cause(photos, change, message):
    line = {"source": "0.png", "xyxy": [[1, 2, 30, 40]], "confidence": [0.5], "class_id": [0]}
    path = photos[0].with_name("mine.jsonl")
    path.write_text(f"\ufeff\r\n{json.dumps(line)}\r\n", "utf-8")
    assert [photo.path for photo in read_expected(path).photos] == photos[:1]
    path.write_text(f"\n{json.dumps(line | change)}")
    with pytest.raises(InputError, match=message):
        read_expected(path)


def test_identify_writes_a_file_that_gives_the_scripts_boxes(cli, photos, tmp_path):
    torch.save(network().state_dict(), weights := tmp_path / "net.pt")
    mine = write_expected(tmp_path / "mine.jsonl", photos[:6], map(script, photos[:6]))
    model = "tests.checks.test_expected:network"
    flags = "--model", model, "--imgsz", f"{WIDTH}x{HEIGHT}", "--expect", mine
    (found := tmp_path / "my.toml").write_text("# mine")
    cli("identify", weights, *flags, "-o", found, fails="--overwrite")
    assert found.read_text() == "# mine"
    cli("identify", weights, *flags, "-o", found, "--overwrite")
    with yolo_deploy.load(weights, model=model, dialect=found) as runner:
        for unseen in photos[6:]:
            assert_as_the_script(runner, unseen)
