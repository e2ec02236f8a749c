import pytest

from tests.helpers import ROOT

STORED = [x for kind in ("onnx", "engine") for x in ROOT.glob(f"tests/fixtures/format-*/*.{kind}")]


def test_inspect(cli, swatch_onnx, swatch_checkpoint):
    assert "detection_boxes: float32 [N, 16, 4]" in cli("inspect", swatch_onnx).out
    assert cli("inspect", swatch_onnx, "--layers").out.startswith("body.0/Conv\n")
    toml = 'base = "aladdinpersson"\nimgsz = 32\nnames = ["red", "green", "blue"]\n'
    assert (
        cli("inspect", swatch_onnx, "--toml").out
        == cli("inspect", *swatch_checkpoint, "--toml").out
        == toml
    )


@pytest.mark.parametrize("path", sorted(STORED), ids=lambda path: "/".join(path.parts[-2:]))
def test_a_file_of_every_format_is_described(cli, path):
    printed = cli("inspect", path).out
    assert f"format {path.parent.name[-1]}" in printed
    assert "The file ran in" in printed
