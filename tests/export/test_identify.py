"""Python objects in place of files, `identify` in Python, and exports that identify."""

import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import yolo_deploy
from tests.swatches import IMGSZ, NAMES, OPTIONS, Swatches, assert_scene, scene
from yolo_deploy import InputError
from yolo_deploy.checks.expected_file import read_expected

pytestmark = pytest.mark.slow

FORK = {"base": "aladdinpersson", "channels": "bgr", "imgsz": (32, 32), "names": ("a", "b", "c")}


def network():
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 13, 8, 8)
    with torch.no_grad():
        layer.weight.mul_(0.3)
        layer.bias.copy_(torch.tensor([0.5, 0.5, 0.5] + [0.4, 0.2, 0.7, 1.1, 1.5] * 2))
    return nn.Sequential(layer).eval()


@pytest.fixture(scope="module")
def expect(tmp_path_factory):
    """The fork's detections in some photos, as arrays, tensors and paths."""
    folder, rng, lines = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), []
    with yolo_deploy.load(network(), dialect=FORK) as runner:
        for index in range(8):
            blocks = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
            blocks.resize((90 + 7 * index, 60)).save(source := folder / f"{index}.png")
            found = runner.predict(source, conf=0.3)
            lines.append(
                {
                    "source": source,
                    "xyxy": list(found.xyxy),
                    "confidence": torch.tensor(found.confidence, requires_grad=True),
                    "class_id": found.class_id.astype(float),
                }
            )
    return lines


def assert_gives(expect, model, **options):
    with yolo_deploy.load(model, **options) as runner:
        for line in expect:
            found = runner.predict(line["source"], conf=0.3)
            np.testing.assert_allclose(found.xyxy, np.reshape(line["xyxy"], (-1, 4)), atol=1e-2)


def test_identify_gives_a_dialect_that_load_takes(expect, tmp_path):
    found = yolo_deploy.identify(network(), expect=expect, imgsz=32)
    assert_gives(expect, network(), dialect=found.dialect)
    (tmp_path / "my.toml").write_text(found.toml)
    assert_gives(expect, network(), dialect=tmp_path / "my.toml")
    assert found.summary in found.toml
    assert any("class names" in note for note in found.notes)


@pytest.mark.filterwarnings("ignore")
def test_export_identifies_by_itself(expect, tmp_path, cli):
    bare, file, out = tmp_path / "bare.onnx", tmp_path / "mine.jsonl", tmp_path / "m.onnx"
    torch.onnx.export(network(), (torch.rand(1, 3, 32, 32),), bare, dynamo=False)
    plain = lambda value: value.tolist() if hasattr(value, "tolist") else str(value)  # noqa: E731
    file.write_text("\n".join(json.dumps(line, default=plain) for line in expect))
    result = cli("export", bare, "-o", out, "--expect", file)
    assert "Found this dialect" in result.err
    assert "these are a guess" in result.err
    assert "mine.jsonl" in result.out
    assert_gives(expect, out)


def test_to_onnx_identifies_from_a_list(expect, tmp_path, caplog):
    options = {"expect": expect, "imgsz": 32, "names": NAMES, "max_batch": 1}
    metadata = yolo_deploy.export.to_onnx(network(), tmp_path / "m.onnx", **options)
    assert metadata.spec.names == tuple(NAMES)
    assert metadata.expected.boxes == sum(len(line["xyxy"]) for line in expect)
    assert "guess" not in caplog.text
    assert_gives(expect, tmp_path / "m.onnx")


def test_decoded_rows_lead_to_the_last_layers(expect):
    module = nn.Sequential(network(), nn.Flatten(2), nn.AdaptiveAvgPool2d((7, 1)))
    with pytest.raises(InputError, match=r"no grid.*`output_layer`.*\[1, 13, 4, 4\]"):
        yolo_deploy.identify(module, expect=expect, imgsz=32)


def test_a_relative_source_in_a_list_counts_from_the_current_folder(expect):
    source = expect[0]["source"]
    with chdir(source.parent):
        (photo,) = read_expected([expect[0] | {"source": Path(source.name)}]).photos
        assert photo.path.samefile(source)


@pytest.mark.parametrize("kind", ["class", "function", "module"])
def test_model_may_be_a_callable(swatch_checkpoint, kind):
    own = Swatches(gain=2)
    model = {"class": Swatches, "function": lambda: own, "module": own}[kind]
    with yolo_deploy.load(swatch_checkpoint[0], model=model, **OPTIONS) as runner:
        assert_scene(runner.predict(scene(2)), 2)
    assert own.training
    torch.testing.assert_close(own.state_dict(), Swatches(gain=2).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": 3}, "`dialect` takes"),
        ({"dialect": {"iuo": 0.5}}, "`dialect`: unknown key `iuo`; did you mean `iou`"),
        ({"dialect": {"base": ["x"]}}, "`base` must be"),
        ({"dialect": None}, "needs `dialect`"),
        ({"names": 3}, "class names must be"),
        ({"output_layer": [nn.ReLU()]}, "`output_layer` takes"),
        ({"model": 3}, "`model` takes"),
        ({"model": Swatches}, "takes no `model`"),
        ({"model_args": [1]}, "`model_args` takes"),
        ({"expect": []}, "`expect` takes"),
        ({"expect": {"source": "a.png"}}, "`expect` takes"),
        ({"expect": [{"source": "a.png"}]}, "item 0.*xyxy"),
        ({"expect": [object()]}, "item 0"),
    ],
)
def test_a_wrong_type_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        yolo_deploy.export.to_onnx(Swatches(), tmp_path / "m.onnx", **OPTIONS | options)


@pytest.mark.parametrize("model", [None, 3, Swatches, Swatches().state_dict()])
def test_a_model_of_a_wrong_type_is_named(model):
    with pytest.raises(InputError, match=r"a path or a torch\.nn\.Module"):
        yolo_deploy.load(model, imgsz=IMGSZ)
