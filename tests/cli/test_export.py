"""What a successful export says at its end."""

import pytest

from tests import plain_detect

pytestmark = pytest.mark.slow


def not_checked(printed):
    return printed.partition("Not checked:")[2]


def test_the_bundled_model_needs_no_check_of_its_dialect(cli, bundled_onnx, photos, tmp_path):
    output = tmp_path / "a b.onnx"
    plain = cli("export", bundled_onnx, "-o", output).out
    assert plain.startswith(f"Wrote {output} ")
    assert "Real photos" in not_checked(plain)
    assert "Real photos" in not_checked(cli("inspect", output).out)
    assert "dialect" not in plain
    assert plain.endswith(f"yolo-deploy predict '{output}' PHOTO.jpg --save annotated\n")
    with_photo = cli("export", bundled_onnx, "-o", output, "--images", photos["cat"]).out
    assert "Real photos" not in with_photo


def test_a_dialect_that_was_only_named_is_listed_as_not_checked(cli, swatch_onnx, tmp_path):
    printed = cli("export", swatch_onnx, "-o", tmp_path / "a.onnx").out
    assert "the dialect aladdinpersson" in not_checked(printed)


def test_a_threshold_that_is_not_the_functions_is_named(cli, photos, tmp_path):
    source = "--detect", f"{plain_detect.__file__}:detect", "--images", photos["cat"]
    printed = cli("export", *source, "--fixed-thresholds", 0.3, 0.7, "-o", tmp_path / "a.onnx").out
    assert "IoU threshold is 0.7 and your function's is 0.45" in printed.partition("Be aware")[2]
    again = cli("export", tmp_path / "a.onnx", "-o", tmp_path / "b.onnx").out
    assert "An earlier command checked the dialect" in again
