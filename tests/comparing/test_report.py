import base64
import io
import shutil
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from tests.browser import fits_its_window
from tests.helpers import write_voc
from tests.swatches import OPTIONS, Swatches, scene
from yolo_deploy.export import to_onnx

pytestmark = pytest.mark.slow

NAMES = ["<img src=x onerror=a()>", "a|b `c` @d $e$", "[x](http://y) &amp;"]
FILE = "<script>__x__"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model, one that finds nothing, and labelled photos, with names that look like markup."""
    folder = tmp_path_factory.mktemp("report")
    to_onnx(Swatches(), old := folder / f"{FILE}.onnx", **OPTIONS | {"names": NAMES})
    to_onnx(old, new := folder / "new.onnx", conf=0.999)
    objects = [(name.replace("&", "&amp;").replace("<", "&lt;"), 1, 1, 8, 8) for name in NAMES]
    photos = {f"{FILE}{seed}.png": (scene(seed), objects) for seed in range(20)}
    return old, new, write_voc(folder / "voc", photos)


def test_the_page_has_every_part_in_order_and_needs_nothing_else(machine, cli, files, tmp_path):
    old, new, data = files
    cli("compare", old, new, "--data", data, "--report", tmp_path / "r.html", fails="agreement")
    text = (tmp_path / "r.html").read_text("utf-8")
    page = Page(text)
    parts = ["Failed: the new model breaks the limit on agreement.", "Latency"]
    parts += ["Where the time of a call goes", "AP by class", "F1 against the threshold"]
    parts += ["The photos that differ most", "Hardware and versions"]
    assert [each for each in page.texts if each in parts] == parts

    assert all(source.startswith("data:") for source in page.sources)
    assert "url(" not in text
    assert "script" not in page.tags
    assert set(NAMES) <= set(page.texts)
    assert any(each.startswith(FILE) and each.endswith(".png") for each in page.texts)
    photos = [base64.b64decode(x.partition(",")[2]) for x in page.sources if "jpeg" in x[:20]]
    assert len(photos) == 12
    assert photos[0] != photos[1]  # only the old model has boxes
    assert Image.open(io.BytesIO(photos[0])).size == (32, 32)


def test_markdown_keeps_names_as_text(machine, cli, files, tmp_path):
    old, new, data = files
    cli("compare", old, new, "--data", data, "--report", tmp_path / "r.md", fails="agreement")
    page = Page(MarkdownIt().enable("table").render((tmp_path / "r.md").read_text("utf-8")))
    assert set(NAMES) <= set(page.texts)
    assert not {"script", "img", "a", "em"} & set(page.tags)
    assert page.tags.count("table") == 4


def test_a_report_without_labels_or_differences_says_so(
    machine, cli, swatch_onnx, scenes, tmp_path
):
    copy = shutil.copy(swatch_onnx, tmp_path)
    printed = cli("compare", swatch_onnx, copy, "--images", scenes, "--report", tmp_path / "r.html")
    assert printed.out.endswith("Passed: the new model keeps the limits on speed and agreement.\n")
    text = (tmp_path / "r.html").read_text("utf-8")
    assert "The photos have no labels" in text
    assert "In no photo" in text


@pytest.mark.parametrize("width", [375, 1200])
def test_the_page_fits_a_phone_and_a_desktop(machine, cli, files, tmp_path, page, width):
    old, new, data = files
    cli("compare", old, new, "--data", data, "--report", tmp_path / "r.html", fails="agreement")
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(url := (tmp_path / "r.html").as_uri())
    assert fits_its_window(page)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert [each for each in page.requested if not each.startswith("data:")] == [url]
