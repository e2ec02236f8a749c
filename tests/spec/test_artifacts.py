import json
import shutil

import numpy as np
import onnx
import pytest

import yolo_deploy
from tests.helpers import DATA
from tests.swatches import assert_scene, scene
from yolo_deploy import YoloDeployError
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.dialects import read_dialect
from yolo_deploy.spec.fitting import fit
from yolo_deploy.spec.metadata import to_json

FORMAT_1, FORMAT_2, FORMAT_3 = (DATA / f"format-{version}" for version in (1, 2, 3))


def holds(whole, stored):
    """Whether a record has all that was stored. Later formats add keys."""
    if isinstance(stored, dict):
        return all(key in whole and holds(whole[key], stored[key]) for key in stored)
    return whole == stored


def test_files_of_format_1_open_whole(cli):
    with yolo_deploy.load(FORMAT_1 / "swatches.onnx") as runner:
        assert_scene(runner.predict(scene(2)), 2)
    (entry,) = onnx.load(FORMAT_1 / "swatches.onnx").metadata_props
    assert holds(json.loads(to_json(runner.metadata)), json.loads(entry.value))
    sidecar = json.loads((FORMAT_1 / "standin.engine.json").read_text())
    assert holds(cli("inspect", FORMAT_1 / "standin.engine", "--json").json, sidecar)
    known = read_dialect(FORMAT_1 / "every-key.toml")
    assert fit(known.dialect, known.names, known.imgsz, [4, 4, 13]) == runner.spec


def test_int8_of_format_1_gives_the_boxes_that_it_gave():
    """Without VNNI its sums overflow in ONNX Runtime's stock kernels, which halves these scores."""
    stored = json.loads((FORMAT_1 / "int8-detections.json").read_text())
    found = yolo_deploy.load(FORMAT_1 / "int8.onnx").predict(scene(2).max(axis=-1))
    assert found.xyxy.tolist() == stored["xyxy"]
    np.testing.assert_allclose(found.confidence, stored["confidence"], atol=1e-5)


def test_a_file_of_format_1_can_be_exported_again(cli, tmp_path):
    cli("export", FORMAT_1 / "swatches.onnx", "-o", tmp_path / "m.onnx", "--precision", "fp16")
    assert_scene(yolo_deploy.load(tmp_path / "m.onnx").predict(scene(2)), 2)


@pytest.mark.parametrize("name", ["swatches.onnx", "tuned-int8.onnx"])
def test_graphs_of_format_2_open_whole(name):
    with yolo_deploy.load(FORMAT_2 / name) as runner:
        assert_scene(runner.predict(scene(2)), 2)
    (entry,) = onnx.load(FORMAT_2 / name).metadata_props
    assert holds(json.loads(to_json(runner.metadata)), json.loads(entry.value))


def test_other_files_of_format_2_open_whole(cli):
    sidecar = json.loads((FORMAT_2 / "standin.engine.json").read_text())
    assert holds(cli("inspect", FORMAT_2 / "standin.engine", "--json").json, sidecar)
    known = read_dialect(FORMAT_2 / "every-key.toml")
    spec = fit(known.dialect, known.names, known.imgsz, [4, 4, 13], known.grid)
    assert spec == read_metadata(FORMAT_2 / "swatches.onnx").spec
    checkpoint = cli("inspect", FORMAT_2 / "trained.safetensors", "--json").json
    assert checkpoint["spec"]["names"] == ["blue", "green", "red"]


def test_files_of_format_3_open_whole(cli):
    for name in ("decoded.onnx", "swatches.onnx"):
        (entry,) = onnx.load(FORMAT_3 / name).metadata_props
        assert holds(cli("inspect", FORMAT_3 / name, "--json").json, json.loads(entry.value))
    sidecar = json.loads((FORMAT_3 / "standin.engine.json").read_text())
    assert holds(cli("inspect", FORMAT_3 / "standin.engine", "--json").json, sidecar)
    known = read_dialect(FORMAT_3 / "every-key.toml")
    with yolo_deploy.load(FORMAT_3 / "swatches.onnx") as runner:
        assert_scene(runner.predict(scene(2)), 2)
        assert runner.spec == fit(known.dialect, known.names, known.imgsz, [4, 4, 13], known.grid)


def test_a_decode_function_of_format_3_gives_the_boxes_that_its_source_gave():
    stored = json.loads((FORMAT_3 / "decoded-detections.json").read_text())
    found = yolo_deploy.load(FORMAT_3 / "decoded.onnx").predict(scene(2))
    np.testing.assert_allclose(
        np.column_stack([found.class_id, found.confidence, found.xyxy]), stored, atol=1e-3
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (None, "not written by yolo-deploy"),
        (lambda record: {"format_version": 4, "spec": "new"}, "format version 4.*Upgrade"),
        (lambda record: record | {"spec": record["spec"] | {"anchors": []}}, "anchors.*upgrade"),
        (lambda record: record | {"spec": 3}, "metadata.*damaged"),
    ],
)
def test_foreign_and_newer_onnx_files(swatch_onnx, tmp_path, edit, message):
    model = onnx.load(swatch_onnx)
    entry = model.metadata_props.pop()
    if edit:
        model.metadata_props.add(key=entry.key, value=json.dumps(edit(json.loads(entry.value))))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(YoloDeployError, match=message):
        yolo_deploy.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("suffix", [".onnx", ".pth", ".safetensors"])
def test_missing_empty_cut_and_wrong_kinds_of_file(
    swatch_onnx, swatch_checkpoint, photos, tmp_path, suffix
):
    whole = {
        ".onnx": swatch_onnx,
        ".pth": swatch_checkpoint[0],
        ".safetensors": yolo_deploy.BUNDLED,
    }
    path = tmp_path / f"model{suffix}"
    with pytest.raises(YoloDeployError, match="No such file"):
        yolo_deploy.load(path)
    contents = [
        b"",
        whole[suffix].read_bytes()[:3000],
        photos["cat"].read_bytes(),
        b"version https",
    ]
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(
            YoloDeployError, match=f"{path.name} is " + ("truncated or not" if content else "empty")
        ):
            yolo_deploy.load(path)


def test_an_engine_needs_its_sidecar(tmp_path):
    shutil.copy(FORMAT_1 / "standin.engine", tmp_path)
    with pytest.raises(YoloDeployError, match=r"no sidecar. Copy standin\.engine\.json"):
        read_metadata(tmp_path / "standin.engine")
