"""The programs in runtimes/ that read cameras and images."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import yolo_deploy
from tests.clips import film, picture
from tests.helpers import DATA, ROOT, assert_same_rows
from tests.swatches import NAMES, lit_cells

MODEL = DATA / "format-1" / "swatches.onnx"
TILED = ROOT / "runtimes" / "tiled_image.py"


def test_camera_loop(tmp_path, capsys):
    film(video := tmp_path / "v.mp4", [0])
    runpy.run_path(ROOT / "runtimes" / "camera_loop.py")["main"](MODEL, str(video))
    name = NAMES[lit_cells(0)[0][2]]
    assert capsys.readouterr().out == f"frame 0 at 0.00 s: <Detections: 1 {name} in 128x64>\n"


def large_scene():
    """Lit cells of 8 pixels in an image of 13x7 cells, and their rows of class and box."""
    image, rows = np.zeros((56, 104, 3), np.uint8), []
    for x, y, colour in [(0, 0, 0), (3, 3, 1), (4, 3, 1), (6, 1, 2), (9, 3, 0), (12, 6, 2)]:
        image[8 * y : 8 * y + 8, 8 * x : 8 * x + 8, colour] = 250 - 10 * x
        rows.append([colour, 8 * x, 8 * y, 8 * x + 8, 8 * y + 8])
    return Image.fromarray(image), rows


def test_tiling_finds_each_object_once_in_pixels_of_the_whole():
    picture, expected = large_scene()
    detect_tiled = runpy.run_path(TILED)["detect_tiled"]
    with yolo_deploy.load(MODEL) as runner:
        found = detect_tiled(runner, picture, 32, 0.25)
        assert len(detect_tiled(runner, Image.new("RGB", (20, 90)), 32)) == 0
    assert_same_rows(np.column_stack([found.class_id, found.xyxy]), expected, atol=0.01)
    assert found.confidence.tolist() == sorted(found.confidence, reverse=True)


def test_tiling_prefers_a_whole_box_to_a_surer_piece_of_it():
    found = yolo_deploy.Detections(
        np.float32([[90, 0, 100, 30], [90, 0, 130, 30]]),
        np.float32([0.9, 0.6]),
        np.int32([0, 0]),
        np.array(["red", "red"]),
        (160, 100),
    )
    tiles, cut = np.array([[0, 0, 100, 100], [60, 0, 160, 100]]), np.array([True, False])
    assert runpy.run_path(TILED)["each_object_once"](found, tiles, cut).tolist() == [1]


def test_tiling_as_a_program(tmp_path, monkeypatch, capsys):
    large_scene()[0].save(image := tmp_path / "large.png")
    arguments = [TILED, MODEL, image, tmp_path / "out.png", "--tile=32", "--overlap=0.25"]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    runpy.run_path(TILED)["main"]()
    assert capsys.readouterr().out == "<Detections: 2 red, 2 green, 2 blue in 104x56>\n"
    with pytest.raises(SystemExit):  # out.png exists now
        runpy.run_path(TILED)["main"]()


def test_crossings_are_counted_once_in_each_direction():
    pytest.importorskip("trackers")
    crossings = runpy.run_path(ROOT / "runtimes" / "count_crossings.py")["crossings"]

    class Walkers:
        """In place of a Runner: one box walks down, one up, and one stays above the line."""

        spec, metadata = SimpleNamespace(names=NAMES), SimpleNamespace(fixed_thresholds=None)

        def thresholds(self):
            return 0.25, 0.5

        def stream_many(self, sources, conf, classes):
            for step in range(40):
                corners = np.float32([[10, 4 * step], [100, 160 - 4 * step], [200, 10]])
                scores = np.float32([0.15 if step % 5 == 4 else 0.3, 0.4, 0.5])
                rows = np.hstack([corners, corners + 40]), scores, np.arange(3), np.array(NAMES)
                yield 0, SimpleNamespace(time=step / 25), yolo_deploy.Detections(*rows, (300, 300))

    found = sorted(each[1:] for each in crossings(Walkers(), "", (0, 100, 300, 100)))
    assert found == [("green", "in"), ("red", "out")]


def test_count_crossings_reads_a_video(tmp_path, capsys):
    pytest.importorskip("trackers")
    video = film(tmp_path / "v.mp4", range(0, 400, 40), draw=lambda _: picture(0))
    main = runpy.run_path(ROOT / "runtimes" / "count_crossings.py")["main"]
    main(MODEL, str(video), "0", "32", "128", "32")
    assert capsys.readouterr().out == "0 in, 0 out\n"
