"""What needs Triton's own schema or server is in tests/scale."""

import json
import re
import shlex
import shutil

import onnx
import pytest

from tests.helpers import DATA
from yolo_deploy.export import to_engine


def test_the_repository_holds_the_model_and_its_labels(cli, swatch_onnx, tmp_path):
    model = shutil.copy(swatch_onnx, tmp_path / 'my "best" é.onnx')
    cli("triton", model, "-o", tmp_path / "repository")
    (folder,) = (tmp_path / "repository").iterdir()
    assert (folder / "config.pbtxt").read_text().startswith('name: "my_best_"\n')
    assert (folder / "labels.txt").read_text() == "red\ngreen\nblue\n"
    assert (folder / "1" / "model.onnx").read_bytes() == swatch_onnx.read_bytes()
    cli("triton", model, "-o", tmp_path / "repository", fails="already exists")
    cli("triton", model, "-o", tmp_path / "repository", "--name", "../up", fails="--name")


def test_an_rtx_plan_is_only_for_the_python_backend(cli, swatch_onnx, tmp_path):
    to_engine(swatch_onnx, tmp_path / "m.engine", builder="tensorrt-rtx")
    command = "triton", tmp_path / "m.engine", "-o", tmp_path / "repository"
    cli(*command, fails="which tensorrt-rtx built")
    cli(*command, "--backend", "python")
    files = {file.name for file in (tmp_path / "repository/m/1").iterdir()}
    assert files == {"model.py", "model.engine", "model.engine.json"}


def test_the_backend_must_suit_the_file(cli, tmp_path):
    flags = "-o", tmp_path, "--backend", "tensorrt"
    cli("triton", DATA / "format-1" / "swatches.onnx", *flags, fails="needs the onnxruntime")


def test_the_command_that_it_prints_serves_only_loopback(cli, tmp_path):
    repository = tmp_path / "my models"
    err = cli("triton", DATA / "format-1" / "swatches.onnx", "-o", repository).err
    words = shlex.split(re.search(r"tritonserver .*", err)[0])
    assert f"--model-repository={repository}" in words
    for service in ("http", "grpc", "metrics"):
        assert f"--{service}-address=127.0.0.1" in words
    assert "no login" in err
    assert "unverified" not in err


def with_metadata(folder, **changes):
    """The format-1 swatch file, with other values in its JSON."""
    model = onnx.load(DATA / "format-1" / "swatches.onnx")
    (entry,) = (entry for entry in model.metadata_props if entry.key == "yolo_deploy")
    entry.value = json.dumps(json.loads(entry.value) | changes)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def test_it_says_that_a_model_is_unverified(cli, tmp_path):
    err = cli("triton", with_metadata(tmp_path, parity=None), "-o", tmp_path / "repository").err
    assert "is unverified" in err
    assert "yolo-deploy verify m.onnx" in err


def test_int8_of_format_1_is_only_for_the_python_backend(cli, tmp_path):
    repository = tmp_path / "repository"
    command = "triton", with_metadata(tmp_path, precision="int8"), "-o", repository
    cli(*command, fails="or use --backend python")
    assert not repository.exists()
    cli(*command, "--backend", "python")

    with_metadata(tmp_path, precision="int8", format_version=2)
    cli(*command, "--name", "new")
    assert "KIND_CPU" in (repository / "new" / "config.pbtxt").read_text()


def test_an_engine_is_served_without_cuda_graphs(cli, tmp_path):
    cli("triton", DATA / "format-1" / "standin.engine", "-o", tmp_path)
    config = (tmp_path / "standin" / "config.pbtxt").read_text()
    assert 'backend: "tensorrt"' in config
    assert "graph" not in config


@pytest.mark.parametrize(
    ("precision", "tuned_on", "kinds", "forbids_tf32"),
    [
        ("fp32", None, [], True),
        ("fp32", "cuda", [], True),
        ("fp32", "cpu", ["KIND_CPU"], False),
        ("fp16", None, [], False),
    ],
)
def test_an_onnx_file_gets_its_device_and_precision(
    cli, tmp_path, precision, tuned_on, kinds, forbids_tf32
):
    way = {"runtime": "onnxruntime", "device": tuned_on, "precision": precision}
    run = {"source": "a.onnx", "machine": "any", "batch": 1, "threads": None, "passes": []}
    tuning = way | run if tuned_on else None
    model = with_metadata(tmp_path, format_version=2, precision=precision, tuning=tuning)
    cli("triton", model, "-o", tmp_path / "repository")
    config = (tmp_path / "repository" / "m" / "config.pbtxt").read_text()
    assert re.findall(r"KIND_\w+", config) == kinds
    assert ('key: "use_tf32", value: "0"' in config) == forbids_tf32
