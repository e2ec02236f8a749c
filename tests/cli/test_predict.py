import re
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.clips import film
from tests.helpers import DATA
from tests.swatches import NAMES, lit_cells, scene

MODEL = DATA / "format-1" / "swatches.onnx"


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
def test_folders_and_globs(cli, folder, source):
    lines = cli("predict", MODEL, source, "--json").lines
    assert [line["source"] for line in lines] == [
        "in [1]/a.png",
        "in [1]/b/a.png",
        "in [1]/été.PNG",
    ]
    assert [line["class_name"] for line in lines] == [names_in(seed) for seed in range(3)]


@pytest.mark.parametrize("flags", [[], ["--save", "out"]])
def test_bad_inputs_are_reported_and_the_rest_go_on(cli, folder, flags):
    for name in ("a0.jpg", "a1.mp4"):
        (folder / name).write_bytes(b"junk")
    sources = "lost.jpg", folder, "*.gif"
    result = cli("predict", MODEL, *sources, "--json", *flags, fails="4 of the inputs")
    assert [line["class_name"] for line in result.lines] == [names_in(seed) for seed in range(3)]
    assert all(name in result.err for name in ("lost.jpg", "a0.jpg", "a1.mp4", "*.gif"))


@pytest.mark.parametrize("flags", [[], ["--save", "out"]])
def test_max_pixels_holds_for_images_animations_and_videos(cli, folder, flags):
    large = [Image.new("RGB", (33, 32), colour) for colour in ("red", "blue")]
    large[0].save(folder / "c.png")
    large[0].save(folder / "d.gif", save_all=True, append_images=large[1:])
    film(folder / "e.mp4", range(0, 200, 40))
    flags = ["--json", "--max-pixels", 32 * 32, *flags]
    result = cli("predict", MODEL, folder, *flags, fails="3 of the inputs")
    assert len(result.lines) == 3
    assert len(re.findall(r"max.pixels\D+1,?024", result.err)) == 3


def test_copies_are_drawn_in_the_given_font(cli, folder):
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif-Bold.ttf")
    cli("predict", MODEL, folder, "--save", "plain")
    cli("predict", MODEL, folder, "--save", "serif", "--font", font)
    assert Path("plain/a.png").read_bytes() != Path("serif/a.png").read_bytes()
    cli("predict", MODEL, folder, "--font", font, fails="needs --save")
    cli("predict", MODEL, folder, "--save", "out", "--font", "lost.ttf", fails="the font lost.ttf")


@pytest.mark.parametrize("target", ["out", "in [1]", "in [1]/out"])
def test_saving_overwrites_nothing(cli, folder, target):
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    lines = cli("predict", MODEL, folder, "--save", target, "--json").lines
    assert len({line["saved"] for line in lines}) == 3
    for line in lines:
        assert Image.open(line["saved"]).tobytes() != Image.open(line["source"]).tobytes()
    assert all(path.read_bytes() == content for path, content in before.items())
    if target != "in [1]":
        assert len(cli("predict", MODEL, folder, "--save", target, "--json").lines) == 3


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
def test_saving_turns_an_image_once_and_changes_no_result(cli, folder, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(scene(2).repeat(2, axis=1)).save(file := f"turned.{suffix}", exif=exif)
    flags = "--json", "--conf", "0.1", "--classes", "red,blue"
    plain = cli("predict", MODEL, file, *flags).json
    saved = cli("predict", MODEL, file, *flags, "--save", "out").json
    assert plain["xyxy"]
    assert saved | {"saved": None} == plain
    assert ImageOps.exif_transpose(Image.open(saved["saved"])).size == (32, 64)


def test_files_in_the_folder_for_copies_are_counted_when_they_are_left_out(cli, folder):
    result = cli("predict", MODEL, folder, "--save", folder / "b", "--json")
    assert len(result.lines) == 2
    assert "skipped 1 file" in result.err


def test_classes_are_chosen_by_name_or_id(cli, folder):
    everything = [names_in(seed) for seed in range(3)]
    for flags, wanted in [(["red"], {"red"}), (["blue, 1"], {"blue", "green"})]:
        lines = cli("predict", MODEL, folder, "--json", "--classes", *flags).lines
        kept = [[name for name in names if name in wanted] for names in everything]
        assert [line["class_name"] for line in lines] == kept != everything
    cli("predict", MODEL, folder, "--classes", "rde", "--save-txt", "labels", fails="rde")
    assert not Path("labels").exists()


def test_labels_mirror_the_folders_and_hold_centres_and_sizes(cli, folder):
    Image.fromarray(scene(1).repeat(3, axis=1)).save(folder / "b" / "a.png")
    Image.new("RGB", (9, 9)).save(folder / "empty.jpg")
    lines = cli("predict", MODEL, folder, "--save-txt", "labels", "--json").lines
    assert [line["labels"] for line in lines] == [
        f"labels/{name}.txt" for name in ("a", "b/a", "empty", "été")
    ]
    cells = [[colour, (x + 0.5) / 4, (y + 0.5) / 4, 0.25, 0.25] for y, x, colour, _ in lit_cells(1)]
    np.testing.assert_allclose(np.loadtxt("labels/b/a.txt"), cells, atol=1e-5)
    assert Path("labels/empty.txt").read_text() == ""
    assert Path("labels/classes.txt").read_text().split() == NAMES


def test_a_label_file_is_never_replaced(cli, folder):
    (folder / "a.txt").write_text("0 0.5 0.5 1 1\n")
    result = cli("predict", MODEL, folder, "--save-txt", folder, "--json", fails="a.txt exists")
    assert len(result.lines) == 2
    assert (folder / "a.txt").read_text() == "0 0.5 0.5 1 1\n"


def test_a_list_that_max_det_cut_is_marked(cli, folder):
    model = onnx.load(MODEL)
    (entry,) = model.metadata_props
    entry.value = entry.value.replace('"max_det": 100', '"max_det": 3')
    onnx.save(model, "m.onnx")
    result = cli("predict", "m.onnx", folder, "--json")
    assert [line["truncated"] for line in result.lines] == [False, False, True]
    assert "1 of the lists reached the model's max_det of 3" in result.err
    assert "max_det" not in cli("predict", MODEL, folder).err


def test_what_a_folder_holds_is_read_or_named(cli, folder):
    (folder / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    first, second = (Image.fromarray(scene(seed)) for seed in (4, 5))
    first.save(folder / "z.gif", save_all=True, append_images=[second])
    result = cli("predict", MODEL, folder, "--json")
    assert "skipped 1 file" in result.err
    assert "IMG_1.HEIC" in result.err
    animation = [line for line in result.lines if line["source"].endswith("z.gif")]
    assert [line["class_name"] for line in animation] == [names_in(4), names_in(5)]
    cli("predict", MODEL, folder / "IMG_1.HEIC", fails="convert it to JPEG")


def test_a_url_in_place_of_the_model_shows_no_password(cli):
    result = cli("predict", "rtsp://admin:s3cret@127.0.0.1:9/a", MODEL, fails="127.0.0.1:9/a")
    assert "s3cret" not in result.err


def test_users_text_stays_text(cli, folder):
    name, model = '[/red]:smile: "猫"', onnx.load(MODEL)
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
