"""`--detect` in `export`, `identify` and `verify`."""

import numpy as np
import pytest
import torch

import yolo_deploy
from tests import plain_detect
from tests.helpers import assert_same_rows
from tests.plain_detect import CONF, IOU, Network, plain_function, rows_of
from tests.random_dialects import write_photos
from yolo_deploy import InputError
from yolo_deploy.spec.dialects import read_dialect

pytestmark = pytest.mark.slow

DETECT = f"{plain_detect.__file__}:detect"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), np.random.default_rng(0), 4)[0].parent


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("others"), np.random.default_rng(1), 6)


@pytest.fixture(scope="module")
def model(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    yolo_deploy.export.from_detect(plain_detect.detect, folder, path, names=list("abcd"))
    return path


def assert_gives(detect, photos, model, **options):
    with yolo_deploy.load(model, **options) as runner:
        for photo in photos:
            found = runner.predict(photo)
            ours = np.column_stack([found.class_id, found.confidence, found.xyxy])
            assert len(ours)
            assert_same_rows(ours, rows_of(detect, photo), atol=1e-3)


def test_a_plain_predict_gives_the_functions_list_on_other_photos(model, others):
    assert_gives(plain_detect.detect, others, model)
    metadata = yolo_deploy.load(model).metadata
    assert (metadata.conf, metadata.spec.dialect.iou) == (CONF, IOU)
    assert metadata.spec.names == tuple("abcd")


def test_the_report_says_what_was_found_and_compared(cli, folder, others, tmp_path):
    result = cli("export", "--detect", DETECT, "--images", folder, "-o", tmp_path / "m.onnx")
    report = " ".join((result.out + result.err).split())
    count = sum(len(rows_of(plain_detect.detect, photo)) for photo in folder.iterdir())
    assert "40x40 px, S=5, B=2, 4 classes" in report
    assert "over 0.3, NMS by class at IoU 0.45" in report
    assert f"4 photos, {count} detections over conf 0.3 match" in report
    assert "these are a guess" in report


def test_identify_writes_the_dialect(cli, folder, tmp_path):
    cli("identify", "--detect", DETECT, "--images", folder, "-o", tmp_path / "my.toml")
    dialect = read_dialect(tmp_path / "my.toml").dialect
    assert (dialect.iou, dialect.candidates, dialect.score) == (IOU, "every-box", "conf*class")


def test_verify_holds_a_file_to_the_function(cli, model, folder, tmp_path):
    cli("verify", model, "--detect", DETECT, "--images", folder)
    (other := tmp_path / "other.py").write_text(
        "from tests.plain_detect import *\n"
        "retrained = plain_function(Network(seed=1))\n"
        "mirrored = plain_function(Network(), edit=lambda image: image.transpose(0))\n"
    )
    cli("verify", model, "--detect", f"{other}:retrained", "--images", folder, fails="arity")
    cli("verify", model, "--detect", f"{other}:mirrored", "--images", folder, fails="preprocessing")


def cubed_sizes(output):
    output = output.clone()
    output[..., [2, 3, 7, 8]] **= 3
    return plain_detect.decode(output)


def test_another_decoding_fails_and_leaves_only_the_closest_dialect(folder, tmp_path):
    (edited := tmp_path / "m-closest.toml").write_text("# my edits")
    detect = plain_function(Network(), decode=cubed_sizes)
    with pytest.raises(InputError, match=r"(?s)decoding differs.*box.*box.*`decode`.*closest-2"):
        yolo_deploy.export.from_detect(detect, folder, tmp_path / "m.onnx")
    assert edited.read_text() == "# my edits"
    assert {path.name for path in tmp_path.iterdir()} == {edited.name, "m-closest-2.toml"}
    assert read_dialect(tmp_path / "m-closest-2.toml").dialect.resize == "pillow"


def test_a_decode_function_covers_another_decoding(folder, others, tmp_path):
    detect = plain_function(Network(), decode=cubed_sizes)
    path = tmp_path / "m.onnx"
    yolo_deploy.export.from_detect(detect, folder, path, decode=cubed_sizes, names=list("abcd"))
    assert_gives(detect, others, path)


def test_a_given_dialect_is_held_to_the_function(folder, tmp_path):
    dialect = {"layout": "boxes-first", "candidates": "every-box", "iou": 0.6, "names": [*"abcd"]}
    with pytest.raises(InputError, match=r"(?s)dialect is not that of.*iou = 0\.45"):
        yolo_deploy.export.from_detect(
            plain_detect.detect, folder, tmp_path / "m.onnx", dialect=dialect
        )


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda b, s, c: torch.column_stack([b, s, c]), "must return boxes.*not a Tensor"),
        (lambda b, s, c: (b, c, s), "third value holds no class ids"),
        (lambda b, s, c: (b[:, :3], s, c), "their shapes are"),
    ],
)
def test_a_result_of_another_shape(result, message, folder, tmp_path):
    with pytest.raises(InputError, match=message):
        yolo_deploy.export.from_detect(
            lambda path: result(*plain_detect.detect(path)), folder, tmp_path / "m.onnx"
        )


def test_flags_that_do_not_go_with_a_function(cli, folder, tmp_path):
    start = "export", "--detect", DETECT, "-o", tmp_path / "m.onnx"
    cli(*start, fails="--detect needs --images")
    cli(*start, "--images", folder, "--imgsz", 64, fails="--detect takes no --imgsz")
