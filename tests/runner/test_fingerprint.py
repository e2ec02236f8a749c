"""A file in a runtime that it failed in, or was never checked in."""

import hashlib
import json
import shutil
import sys

import numpy as np
import onnx
import pytest

import yolo_deploy
from tests.helpers import DATA
from tests.swatches import assert_scene, scene
from yolo_deploy import RuntimeFailure
from yolo_deploy.backends.onnx_runtime import OnnxRuntimeBackend
from yolo_deploy.backends.open_vino import OpenVinoBackend
from yolo_deploy.export.source import open_source
from yolo_deploy.runner import fingerprint
from yolo_deploy.spec.artifacts import read_metadata, update_metadata
from yolo_deploy.spec.spec import Size

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*verified")]


def spoil(patch, backend):
    """Make a runtime wrong in the last row of cells alone, as a wrong pooling does."""
    run = backend.run

    def dimmed(image):
        return np.concatenate([image[:-8], image[-8:] // 2])

    patch.setattr(backend, "run", lambda self, x, *rest: run(self, list(map(dimmed, x)), *rest))


@pytest.fixture
def export_without(cli, swatch_onnx, tmp_path, monkeypatch):
    def export(package, *flags):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, package, None)
            cli("export", swatch_onnx, "-o", tmp_path / "m.onnx", *flags)
        return tmp_path / "m.onnx"

    return export


def test_a_runtime_that_disagrees_is_recorded_and_never_used(
    cli, swatch_onnx, tmp_path, monkeypatch
):
    path = tmp_path / "m.onnx"
    with monkeypatch.context() as patch:
        spoil(patch, OpenVinoBackend)
        assert "failed in openvino on cpu" in cli("export", swatch_onnx, "-o", path).out
        cli("verify", path, "--against", swatch_onnx, "--record")
        tuned = cli("optimize", path, "-o", tmp_path / "tuned.onnx", "--json").json["metadata"]
        assert tuned["tuning"]["runtime"] == "onnxruntime"
    assert_scene(yolo_deploy.load(path).predict(scene(2)), 2)
    with pytest.raises(RuntimeFailure, match="parity check failed there"):
        yolo_deploy.load(path, runtime="openvino")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        with pytest.raises(RuntimeFailure, match=r"(?s)\[cpu\].*parity check failed there"):
            yolo_deploy.load(path)

    # With the runtime mended, a new check lifts the ban.
    cli("verify", path, "--against", swatch_onnx, "--runtime", "openvino", "--record")
    assert set(read_metadata(path).parity.passed_in) >= {"onnxruntime on cpu", "openvino on cpu"}
    assert_scene(yolo_deploy.load(path, runtime="openvino").predict(scene(2)), 2)


def test_a_file_that_is_wrong_in_the_default_runtime_is_not_written(
    cli, swatch_checkpoint, tmp_path, monkeypatch
):
    spoil(monkeypatch, OnnxRuntimeBackend)
    cli(
        "export", *swatch_checkpoint, "-o", tmp_path / "m.onnx", fails="onnxruntime on cpu, the net"
    )
    assert not list(tmp_path.iterdir())


def test_verify_fails_in_any_runtime_and_can_record_that(cli, swatch_onnx, tmp_path, monkeypatch):
    path = shutil.copyfile(swatch_onnx, tmp_path / "m.onnx")
    spoil(monkeypatch, OpenVinoBackend)
    for flags, failed_in in [((), ()), (("--record",), ("openvino on cpu",))]:
        cli("verify", path, "--against", swatch_onnx, *flags, fails="wrong results in openvino")
        assert read_metadata(path).failed_in == failed_in


def test_load_prefers_a_runtime_that_passed(export_without):
    with yolo_deploy.load(export_without("onnxruntime")) as runner:
        assert runner.runtime == "openvino"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_another_runtime_must_give_the_fingerprint(export_without, scenes, monkeypatch, precision):
    path = export_without("openvino", "--precision", precision, "--images", scenes)
    assert_scene(yolo_deploy.load(path, runtime="openvino").predict(scene(2)), 2)
    spoil(monkeypatch, OpenVinoBackend)
    with pytest.raises(RuntimeFailure, match=r"openvino on cpu gives wrong.*passed in onnxruntime"):
        yolo_deploy.load(path, runtime="openvino")


def test_a_runtime_that_cannot_load_it_is_marked_unverified(
    cli, swatch_onnx, tmp_path, monkeypatch
):
    def refuse(*arguments):
        raise RuntimeFailure("no such operator")

    path = tmp_path / "m.onnx"
    with monkeypatch.context() as patch:
        patch.setattr(OpenVinoBackend, "__init__", refuse)
        assert "no such operator" in cli("export", swatch_onnx, "-o", path).err
    assert "unverified in openvino on cpu" in cli("inspect", path).out
    cli("verify", path, "--against", swatch_onnx, "--record")
    assert "unverified" not in cli("inspect", path).out


def test_an_older_file_warns_until_a_check_is_recorded(cli, swatch_onnx, tmp_path):
    path = shutil.copyfile(DATA / "format-1" / "swatches.onnx", tmp_path / "m.onnx")
    yolo_deploy.load(path, runtime="onnxruntime", device="cpu").close()
    with pytest.warns(UserWarning, match="never been verified in openvino.*--record"):
        yolo_deploy.load(path, runtime="openvino").close()

    before = json.loads(onnx.load(path).metadata_props[0].value)
    cli("verify", path, "--against", path, "--runtime", "openvino", "--record")
    yolo_deploy.load(path, runtime="openvino").close()
    after = json.loads(onnx.load(path).metadata_props[0].value)
    assert {key for key in after if after[key] != before.get(key)} == {"parity", "fingerprint"}


def test_an_unchecked_runtime_is_no_reference(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    old = DATA / "format-1" / "swatches.onnx"
    with (
        pytest.warns(UserWarning, match="never been verified"),
        pytest.raises(RuntimeFailure, match="cannot be the reference"),
    ):
        open_source(old, {}).baseline()


def test_faint_boxes_that_only_one_runtime_moves_fail_it(cli, swatch_onnx, tmp_path, monkeypatch):
    run = OpenVinoBackend.run

    def move_second_boxes(self, *arguments):
        outputs = run(self, *arguments)
        outputs.network_output.reshape(-1, 16, 13)[:, 12:, 9] += 0.1  # their conf is always 0
        return outputs

    monkeypatch.setattr(OpenVinoBackend, "run", move_second_boxes)
    path = tmp_path / "m.onnx"
    assert "in 12% of its boxes" in cli("export", swatch_onnx, "-o", path).err
    assert read_metadata(path).failed_in == ("openvino on cpu",)
    cli("verify", path, "--against", swatch_onnx, "--runtime", "openvino", fails="12% of its boxes")


def test_a_record_goes_through_a_link(cli, swatch_onnx, tmp_path):
    real = shutil.copyfile(swatch_onnx, tmp_path / "real.onnx")
    (link := tmp_path / "link.onnx").symlink_to(real)
    cli("verify", link, "--against", swatch_onnx, "--tolerance", 2, "--record")
    assert link.is_symlink()
    assert read_metadata(real).parity.tolerance == 2


def test_a_damaged_fingerprint_matches_nothing(export_without):
    update_metadata(path := export_without("openvino"), {"fingerprint": b"abc"})
    with pytest.raises(RuntimeFailure, match="gives wrong results"):
        yolo_deploy.load(path, runtime="openvino")


def test_the_image_and_the_form_of_a_fingerprint_never_change(swatch_onnx):
    digest = hashlib.sha256(fingerprint.image(Size(448, 320)).tobytes()).hexdigest()
    assert digest.startswith("44a32a805f627e68")

    colours = fingerprint.image(Size(32, 32)).reshape(4, 8, 4, 8, 3).mean(axis=(1, 3)) / 255
    rows = []
    for row, column in np.ndindex(4, 4):
        conf, corners = colours[row, column].sum(), np.array([column, row, column + 1, row + 1]) / 4
        rows += [[conf, conf * colours[row, column].max(), *corners], [0, 0, *corners]]
    stored = np.frombuffer(read_metadata(swatch_onnx).fingerprint, "<f4")
    np.testing.assert_allclose(stored, np.ravel(rows), atol=1e-4)
