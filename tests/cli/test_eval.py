import shlex
import shutil

import pytest
from PIL import Image

import yolo_deploy
from tests.helpers import annotation

pytestmark = pytest.mark.slow


def test_eval_compares_models_and_fails_below_min_map(
    cli, swatch_checkpoint, export_swatches, scenes, tmp_path
):
    strict = export_swatches(fixed_thresholds=(0.7, 0.5))  # it misses the dimmest cells
    command = "eval", *swatch_checkpoint, export_swatches(), strict, "--data", scenes
    report = cli(*command, "--json", "--plot", tmp_path / "pr.png", "--min-map", 0.5).json
    assert (report["map_11point"], report["map_area"], report["images"]) == (
        1,
        pytest.approx(1),
        48,
    )
    _, same, worse = (result["difference_11point"] for result in report["results"])
    assert worse < same == 0
    assert Image.open(tmp_path / "pr.png").width > 300
    assert f"({worse:+.4f})" in cli(*command, "--min-map", 0.99, fails="below --min-map").out


@pytest.mark.parametrize(
    ("file", "content"),
    [("Annotations/007.xml", annotation([("mauve", 1, 1, 2, 2)])), ("JPEGImages/007.png", "junk")],
)
def test_eval_names_a_bad_file(cli, swatch_onnx, scenes, tmp_path, file, content):
    (shutil.copytree(scenes, tmp_path / "voc") / file).write_text(content)
    cli("eval", swatch_onnx, "--data", tmp_path / "voc", fails=file)


@pytest.fixture
def dim_scenes(scenes, tmp_path):
    """The swatch network's score is a cell's brightness, so here all are below 0.2."""
    for path in shutil.copytree(scenes, tmp_path / "dim").glob("JPEGImages/*"):
        Image.open(path).point(lambda level: level // 5).save(path)
    return tmp_path / "dim"


@pytest.mark.parametrize("source", ["artifact", "checkpoint"])
def test_the_command_that_eval_prints_stores_a_threshold_that_works(
    cli, source, swatch_onnx, swatch_checkpoint, dim_scenes, tmp_path
):
    original, *options = [swatch_onnx] if source == "artifact" else swatch_checkpoint
    model = shutil.copy(original, tmp_path / f"my model{original.suffix}")
    printed = cli("eval", model, *options, "--data", dim_scenes).out
    assert "at the default conf 0.25 it finds something in 0 of 48 images" in printed
    cli(*shlex.split(printed.splitlines()[-1])[1:])

    command = "eval", tmp_path / "my model-conf.onnx", "--data", dim_scenes
    assert cli(*command, "--json").json["thresholds"]["default"]["f1"] == 1
    assert "Ship the default threshold" in cli(*command).out


def test_a_converted_file_gets_no_command_that_export_would_refuse(
    cli, swatch_onnx, dim_scenes, tmp_path
):
    cli("export", swatch_onnx, "-o", tmp_path / "half.onnx", "--precision", "fp16")
    printed = cli("eval", tmp_path / "half.onnx", "--data", dim_scenes).out
    assert printed.rstrip().endswith("to the export command that wrote half.onnx.")


def test_conf_limits_the_map_and_not_the_search(cli, swatch_onnx, scenes):
    report = cli("eval", swatch_onnx, "--data", scenes, "--conf", 0.9, "--json").json
    assert report["map_area"] < 0.7
    given, best = report["thresholds"]["given"], report["thresholds"]["best"]
    assert (given["precision"], given["recall"], best["f1"]) == (1, 48 / 96, 1)


def test_each_runtime_is_scored(cli, swatch_onnx, scenes):
    pytest.importorskip("openvino")
    runtimes = "--runtime", "onnxruntime", "--runtime", "openvino"
    results = cli("eval", swatch_onnx, "--data", scenes, *runtimes, "--json").json["results"]
    assert [(each["runtime"], each["map_50_95"]) for each in results] == [
        ("onnxruntime", 1),
        ("openvino", 1),
    ]


def test_models_of_one_name_are_told_apart_in_80_columns(cli, swatch_onnx, scenes, tmp_path):
    models = [tmp_path / str(run) / "m.onnx" for run in range(5)]
    for model in models:
        model.parent.mkdir()
        model.symlink_to(swatch_onnx)
    flags = "--data", scenes, "--threads", 1, "--plot", tmp_path / "p.svg"
    printed = cli("eval", *models, *flags).out.splitlines()
    assert [line.split()[1] for line in printed[:5]] == [f"{run}/m.onnx" for run in range(5)]
    assert max(map(len, printed[5:])) <= 80
    chart = (tmp_path / "p.svg").read_text()
    assert all(words in chart for words in ("4/m.onnx", "95% interval", "on 48 images", "core"))


def test_evaluate_in_python(swatch_onnx, scenes):
    result = yolo_deploy.evaluate(str(swatch_onnx), str(scenes), threads=1)
    assert (result.map_11point, result.map_area, result.default.f1) == (1, 1, 1)
