import shutil

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from tests.swatches import NAMES, lit_cells, scene


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["in [1]/a.png", "in [1]/b/a.png", "in [1]/été.PNG"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(scene(seed)).save(name)
    (tmp_path / "in [1]/notes.txt").write_text("not an image")
    return tmp_path / "in [1]"


def names_in(seed):
    return [NAMES[colour] for _, _, colour, _ in lit_cells(seed)]


@pytest.mark.parametrize("source", ["in [1]", "in*/**/*"])
def test_folders_and_globs(cli, swatch_onnx, folder, source):
    lines = cli("predict", swatch_onnx, source, "--json").lines
    assert [line["source"] for line in lines] == [
        "in [1]/a.png",
        "in [1]/b/a.png",
        "in [1]/été.PNG",
    ]
    assert [line["class_name"] for line in lines] == [names_in(seed) for seed in range(3)]


def test_bad_inputs_are_reported_and_the_rest_go_on(cli, swatch_onnx, folder):
    for name in ("a0.jpg", "a1.mp4"):
        (folder / name).write_bytes(b"junk")
    result = cli(
        "predict", swatch_onnx, "lost.jpg", folder, "*.gif", "--json", fails="4 of the inputs"
    )
    assert len(result.lines) == 3
    assert all(name in result.err for name in ("lost.jpg", "a0.jpg", "a1.mp4", "*.gif"))


@pytest.mark.parametrize("target", ["out", "in [1]", "in [1]/out"])
def test_saving_overwrites_nothing(cli, swatch_onnx, folder, target):
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    lines = cli("predict", swatch_onnx, folder, "--save", target, "--json").lines
    assert len({line["saved"] for line in lines}) == 3
    for line in lines:
        assert Image.open(line["saved"]).tobytes() != Image.open(line["source"]).tobytes()
    assert all(path.read_bytes() == content for path, content in before.items())
    if target != "in [1]":
        assert len(cli("predict", swatch_onnx, folder, "--save", target, "--json").lines) == 3


def test_video(cli, swatch_onnx, folder):
    writer = cv2.VideoWriter("vidéo.avi", cv2.VideoWriter.fourcc(*"MJPG"), 12, (256, 128))
    for seed in range(30):
        writer.write(scene(seed)[..., ::-1].repeat(4, 0).repeat(8, 1))
    writer.release()
    lines = cli("predict", swatch_onnx, "vidéo.avi", "--save", "out", "--json", "--conf", 0.4).lines
    assert [(line["frame"], line["class_name"]) for line in lines] == [
        (n, names_in(n)) for n in range(30)
    ]
    saved = cv2.VideoCapture("out/vidéo.mp4")
    assert (saved.get(cv2.CAP_PROP_FRAME_COUNT), saved.get(cv2.CAP_PROP_FPS)) == (30, 12)
    assert saved.read()[1].shape == (128, 256, 3)

    whole = folder.with_name("vidéo.avi").read_bytes()
    folder.with_name("cut.avi").write_bytes(whole[: len(whole) // 2])
    assert cli("predict", swatch_onnx, "cut.avi", "--json", fails="ends after").lines


def test_users_text_stays_text(cli, swatch_onnx, folder):
    name, model = '[/red]:smile: "猫"', onnx.load(swatch_onnx)
    entry = model.metadata_props[0]
    entry.value = entry.value.replace(f'"{names_in(0)[0]}"', '"[/red]:smile: \\"猫\\""')
    onnx.save(model, "m.onnx")
    shutil.copy(folder / "a.png", "\x1b[2J.png")
    printed = cli("predict", "m.onnx", "\x1b[2J.png").out
    assert name in printed
    assert "\x1b" not in printed
    assert cli("predict", "m.onnx", folder / "a.png", "--json").json["class_name"] == [name]
    assert name in cli("inspect", "m.onnx").out


def test_a_checkpoint_is_a_model_too(cli, swatch_checkpoint, folder):
    found = cli(
        "predict", *swatch_checkpoint, folder / "a.png", "--model-arg", "gain=2", "--json"
    ).json
    ((row, column, _, _),) = lit_cells(0)
    np.testing.assert_allclose(found["xyxy"], [np.multiply([column, row, column + 1, row + 1], 8)])
