import copy
import json
import pickle
import re
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image, ImageFont

import yolo_deploy
from tests.helpers import ROOT
from yolo_deploy import Detections, Frame, InputError, YoloDeployError
from yolo_deploy.images import draw as drawing
from yolo_deploy.images.draw import lay_out_labels
from yolo_deploy.spec.spec import Size

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")

found = Detections(
    np.float32([[40, 60, 120, 150], [0, 0, 30, 30], [150, 100, 200, 160]]),
    np.float32([0.75, 0.5, 0.25]),
    np.int32([1, 0, 1]),
    np.array(["猫", "dog", "猫"]),
    Size(200, 160),
)


def test_the_public_names():
    public = {
        "BUNDLED",
        "Detections",
        "Runner",
        "YoloDeployError",
        "__version__",
        "export",
        "load",
        "InputError",
        "RuntimeFailure",
        "find_files",
        "frames",
        "read_picture",
        "Frame",
        "identify",
        "Identified",
        *("bench", "Benchmark", "evaluate", "Evaluation"),
        *("verify", "CheckError", "compare", "ModelComparison"),
        *("Source", "Stats", "Streamed"),
    }
    assert set(yolo_deploy.__all__) == public
    assert all(hasattr(yolo_deploy, name) for name in public)


def test_repr_len_and_indexing():
    assert repr(found) == "<Detections: 2 猫, 1 dog in 200x160>"
    assert repr(found[found.confidence > 1]) == "<Detections: nothing in 200x160>"
    assert found[found.class_name == "猫"].confidence.tolist() == [0.75, 0.25]
    assert found[-1].xyxy.shape == found[:1].xyxy.shape == (1, 4)
    assert [len(one) for one in found] == [1, 1, 1]


def test_to_dict_is_json():
    assert json.loads(json.dumps(found[1].to_dict())) == {
        "xyxy": [[0, 0, 30, 30]],
        "confidence": [0.5],
        "class_id": [0],
        "class_name": ["dog"],
        "image_size": [200, 160],
    }


def test_drawing_marks_the_edges_of_a_copy():
    frame = np.full((160, 200, 3), (9, 0, 0), np.uint8)
    drawn = np.asarray(found.draw(frame, color="bgr"))
    assert drawn[100, 40].max() == drawn[150, 80].max() > 150
    assert drawn[100, 80].tolist() == [0, 0, 9]
    assert frame.max() == 9
    with pytest.raises(YoloDeployError, match="200x160"):
        found.draw(frame[:50])


class Tensor:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


@pytest.mark.parametrize("class_id", range(80))
def test_a_box_stands_out_on_a_white_photo(class_id):
    one = replace(found[0], class_id=np.int32([class_id]))
    edge = np.asarray(one.draw(np.full((160, 200, 3), 255, np.uint8)))[120, 36:46] / 255
    luminance = edge**2.2 @ [0.2126, 0.7152, 0.0722]
    assert 1.05 / (luminance.min() + 0.05) > 2.5  # the contrast ratio of WCAG


def test_every_kind_of_image_is_drawn_alike_and_left_unchanged():
    rgba = np.random.default_rng(0).integers(0, 256, (160, 200, 4), np.uint8)
    before, rgb, bgr = rgba.copy(), rgba[..., :3].copy(), rgba[..., 2::-1].copy()
    picture = Image.fromarray(rgb)
    expected = found.draw(picture, color="bgr")  # a picture says its own order
    assert picture.tobytes() == rgb.tobytes() != expected.tobytes()
    for color, arrays in {"rgb": [rgb, rgba, bgr[..., ::-1]], "bgr": [bgr]}.items():
        for array in arrays:
            assert found.draw(array, color=color) == expected
            assert found.draw(Tensor(array), color=color) == expected
    assert found.draw(rgb[..., 0]) == found.draw(picture.getchannel(0))
    assert rgba.tobytes() == before.tobytes()
    assert rgb.tobytes() == bgr[..., ::-1].tobytes() == before[..., :3].tobytes()


@pytest.mark.parametrize(("count", "labelled"), [(3, 3), (30, 30), (300, 100)])
def test_labels_in_a_crowd_touch_their_box_and_hide_no_other_label(count, labelled):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, (400, 275), (count, 2))
    boxes = np.hstack([starts, starts + rng.integers(20, 100, (count, 2))]).tolist()
    _, labels = lay_out_labels((500, 375), boxes, ["person"] * count, [0.5] * count)
    cover = np.zeros((375, 500), int)
    for box, label in zip(boxes, labels, strict=True):
        if label:
            left, top, right, bottom = map(int, label.area)
            assert cover[top:bottom, left:right].shape == (bottom - top, right - left)
            cover[top:bottom, left:right] += 1
            assert max(left, box[0]) <= min(right, box[2])
            assert max(top, box[1]) <= min(bottom, box[3])
    assert cover.max() == 1
    assert sum(map(bool, labels)) >= labelled
    assert labels[0].text == "person 0.50"


@pytest.mark.parametrize("size", [(1, 4_000_000), (4_000_000, 1), (20, 200_000)])
def test_a_long_thin_image_gets_small_labels(size):
    _, (label,) = lay_out_labels(size, [[0, 0, *size]], ["cat"], [0.5])
    assert np.prod(np.subtract(label.area[2:], label.area[:2])) < 2000
    whole = replace(found[1], xyxy=np.float32([[0, 0, *size]]), image_size=size)
    assert whole.draw(Image.new("L", size)).getbbox() == (0, 0, *size)


def labelled(name, **how):
    return replace(found[0], class_name=np.array([name])).draw(Image.new("L", (200, 160)), **how)


@pytest.mark.parametrize("font", [None, FONTS / "DejaVuSans.ttf"], ids=["default", "given"])
def test_a_name_that_the_font_lacks_is_drawn_as_its_id_with_one_warning(monkeypatch, caplog, font):
    monkeypatch.setattr(drawing, "_fonts_warned_of", set())
    assert labelled("a cat", font=font) != labelled("1", font=font)
    assert not caplog.records
    for name in ("猫", "개", "นก", "घर", "cat 猫") if font else ("\U00016f00", "a\U00016f01"):
        assert labelled(name, font=font) == labelled("1", font=font)
    assert len(caplog.records) == 1
    assert "`font='FILE'`" in caplog.text


def test_a_font_is_a_path_or_a_pil_font():
    serif, sans = FONTS / "DejaVuSerif.ttf", FONTS / "DejaVuSans.ttf"
    expected = labelled("кот", font=serif)
    assert expected not in (labelled("кот", font=sans), labelled("1", font=serif))
    for font in (str(serif), ImageFont.truetype(serif, 99)):
        assert labelled("кот", font=font) == expected
    for font in ("missing.ttf", __file__, [12]):
        with pytest.raises(InputError, match="font"):
            found[:0].draw(Image.new("L", (200, 160)), font=font)


COPIES = [copy.copy, copy.deepcopy] + [
    lambda value, protocol=protocol: pickle.loads(pickle.dumps(value, protocol))
    for protocol in (2, pickle.HIGHEST_PROTOCOL)
]


@pytest.mark.parametrize("duplicate", COPIES)
def test_detections_and_frames_survive_copying_and_pickling(duplicate):
    cut = replace(found, truncated=True)
    for original in (cut, cut[1], cut[:0]):
        twin = duplicate(original)
        assert (twin.to_dict(), twin.truncated) == (original.to_dict(), True)
        assert twin.image_size.width == 200
    frame = Frame.of(np.arange(24, dtype=np.uint8).reshape(2, 4, 3), 7, 0.28, 0.04, live=True)
    for original in (frame, frame[:, ::-2]):
        twin = duplicate(original)
        assert (twin.number, twin.time, twin.duration, twin.live) == (7, 0.28, 0.04, True)
        assert twin.tolist() == original.tolist()
        assert not np.shares_memory(twin, frame)


def test_the_documented_snippet_gives_supervision_the_names():
    page = (ROOT / "docs/how-to/runner.md").read_text("utf-8")
    (snippet,) = re.findall(r"```python\n(import supervision.*?)```", page, re.DOTALL)
    exec(snippet, scope := {"found": found})
    assert scope["detections"].area.tolist() == [7200, 900, 3000]
    assert scope["detections"][1:]["class_name"].tolist() == ["dog", "猫"]
