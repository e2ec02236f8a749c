import copy
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import yolo_deploy
from tests.swatches import OPTIONS, Swatches, assert_scene, scene
from yolo_deploy import YoloDeployError
from yolo_deploy.checks.parity import ParityError
from yolo_deploy.export import to_engine, to_onnx
from yolo_deploy.export.check import Checker
from yolo_deploy.passes import onnx_file
from yolo_deploy.runner.doctor import gpu_names
from yolo_deploy.spec.artifacts import read_metadata

pytestmark = pytest.mark.slow


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_module_in_training_mode_exports_as_in_eval_and_is_unchanged(tmp_path):
    module = Swatches().train().half()
    before = copy.deepcopy(module.state_dict())
    metadata = to_onnx(module, tmp_path / "new folder" / "m é.onnx", max_det=3, **OPTIONS)
    assert module.training
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert read_metadata(tmp_path / "new folder" / "m é.onnx") == metadata
    assert_scene(yolo_deploy.load(tmp_path / "new folder" / "m é.onnx").predict(scene(2)), 2)


class Branches(Swatches):
    def forward(self, images):
        return super().forward(images if images.sum() < 1e9 else -images)


class Disagrees(Swatches):
    def forward(self, images):
        return super().forward(images) + 0.01 * torch.onnx.is_in_onnx_export()


@pytest.mark.parametrize(("kind", "message"), [(Branches, "cannot"), (Disagrees, "parity failed")])
def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path, kind, message):
    (tmp_path / "m.onnx").write_bytes(b"the old export")
    with pytest.raises(YoloDeployError, match=message):
        to_onnx(kind(), tmp_path / "m.onnx", **OPTIONS)
    assert contents(tmp_path) == {"m.onnx": b"the old export"}


@pytest.mark.parametrize("trouble", ["full disk", signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_export_leaves_the_folder_as_it_was(bundled_onnx, tmp_path, trouble):
    (folder := tmp_path / "out").mkdir()
    old = {"m.engine": b"the old plan", "m.engine.json": b"the old sidecar"}
    for name, content in old.items():
        (folder / name).write_bytes(content)
    command = [
        sys.executable,
        "-m",
        "yolo_deploy",
        "export",
        bundled_onnx,
        "-o",
        folder / "m.engine",
    ]

    def limit():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if trouble == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=limit, env=environment
    ) as process:
        said = ""
        for line in process.stderr:
            said += line
            if line.startswith("Building"):
                process.send_signal(trouble)
    statuses = {"full disk": 1, signal.SIGKILL: -9, signal.SIGTERM: 143, signal.SIGINT: 130}
    assert process.returncode == statuses[trouble], said
    assert ("File too large" if trouble == "full disk" else "Building") in said
    assert "Traceback" not in said
    assert contents(folder) == old


@pytest.mark.skipif(bool(gpu_names()), reason="needs a machine without a GPU")
def test_an_engine_builds_without_pytorch_and_is_marked_unverified(swatch_onnx, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from yolo_deploy.cli.app import main; main()"
    )
    command = [sys.executable, "-c", program, "export", swatch_onnx, "-o", tmp_path / "m.engine"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "with tensorrt-rtx" in said
    assert "yolo-deploy verify m.engine --against swatches.onnx" in said
    assert read_metadata(tmp_path / "m.engine").parity is None
    assert (tmp_path / "m.engine").read_bytes()[1:4] == b"trt"  # nothing before its magic
    with pytest.raises(YoloDeployError, match="no usable CUDA GPU"):
        yolo_deploy.load(tmp_path / "m.engine")


@pytest.mark.parametrize("shape", [{"source_size": (160, 96)}, {"fixed_thresholds": (0.7, 0.5)}])
def test_other_inputs_compile(export_swatches, tmp_path, shape):
    graph = export_swatches(**shape)
    assert len(onnx.load(graph).graph.input) == (1 if "fixed_thresholds" in shape else 2)
    metadata = to_engine(graph, tmp_path / "m.engine", builder="tensorrt-rtx", max_batch=2)
    assert all(getattr(metadata, name) == value for name, value in shape.items())


def test_weights_go_beside_the_graph_only_when_they_must(cli, swatch_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "ONE_FILE_BYTES", 1000)
    cli("export", swatch_onnx, "-o", tmp_path / "m.onnx", "--precision", "fp16")
    assert set(contents(tmp_path)) == {"m.onnx", "m.onnx.data"}
    assert_scene(yolo_deploy.load(tmp_path / "m.onnx").predict(scene(2)), 2)


def test_large_twin_boxes_are_one_in_fp16(tmp_path):
    linear = nn.Linear(3, 11)
    linear.weight.data.zero_()
    linear.bias.data = torch.tensor([0.5, 0.5, 0.9, 0.9, 0.9, 0.5, 0.5, 0.9, 0.89, 0.8, 1])
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
    to_onnx(
        module,
        tmp_path / "m.onnx",
        dialect="motokimura",
        names=["box"],
        imgsz=448,
        precision="fp16",
    )
    found = yolo_deploy.load(tmp_path / "m.onnx").predict(np.zeros((448, 448), np.uint8))
    np.testing.assert_allclose(found.xyxy, [[22.4, 22.4, 425.6, 425.6]], atol=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "m.trt"], "end in .onnx or .engine"),
        ([], "-o OUT.onnx"),
        (["-o", "m.onnx", "--precision", "int8"], "--images"),
        (["-o", "m.onnx", "--max-det", 3], "--max-det is built into"),
        (["-o", "m.onnx", "--source-size", "1080p"], "WIDTHxHEIGHT"),
        (["-o", "m.onnx", "--dialect", "darknet"], "its own spec"),
        (["-o", "m.onnx", "--images", "nowhere"], "nowhere"),
        (["-o", "m.onnx", "--max-batch", 10**6], "at most 1024"),
        (["-o", "m.onnx", "--conf", 2], "conf must be"),
        (["-o", "m.onnx", "--throughput"], "goes with an .engine"),
        (["-o", "m.onnx", "--tolerance", "nan"], "tolerance"),
        (["-o", "m.onnx", "--keep-fp32", "head"], "--keep-fp32 applies"),
        (["-o", "m.onnx", "--precision", "fp16", "--keep-fp32", "neck"], "matches none"),
    ],
)
def test_bad_flags_write_nothing(cli, swatch_onnx, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    cli("export", swatch_onnx, *arguments, fails=message)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("outcomes", "kept"),
    [
        (["partly", "fails", "passes"], 2),
        (["fails", "partly", "partly"], 1),
        (["partly", "fails", "fails"], 0),
        (["passes"], 0),
    ],
)
def test_a_fallback_that_passes_in_every_runtime_is_preferred(
    cli, convolutional, scenes, tmp_path, monkeypatch, outcomes, kept
):
    in_runner, files = Checker.in_runner, {}  # each fallback's file, by its layers in float

    def scripted(checker, runner, path, images):
        files.setdefault(runner.metadata.float_layers, path.read_bytes())
        outcome = outcomes[list(files).index(runner.metadata.float_layers)]
        if outcome == "fails" or (outcome == "partly" and runner.runtime == "openvino"):
            raise ParityError("parity failed")
        return in_runner(checker, runner, path, images)

    monkeypatch.setattr(Checker, "in_runner", scripted)
    path = tmp_path / "m.onnx"
    cli("export", convolutional, "-o", path, "--precision", "int8", "--images", scenes)
    float_layers, graph = list(files.items())[kept]
    assert len(files) == len(outcomes)
    assert path.read_bytes().startswith(graph)
    assert read_metadata(path).float_layers == float_layers
    assert bool(read_metadata(path).failed_in) == (outcomes[kept] == "partly")


def test_conf_is_stored_as_a_default_that_a_call_can_change(cli, swatch_onnx, tmp_path):
    cli("export", swatch_onnx, "-o", tmp_path / "m.onnx", "--conf", 0.7)
    cli("export", tmp_path / "m.onnx", "-o", tmp_path / "half.onnx", "--precision", "fp16")
    with yolo_deploy.load(tmp_path / "half.onnx") as runner:
        assert (len(runner.predict(scene(2))), len(runner.predict(scene(2), conf=0.25))) == (2, 3)


def test_too_large_a_grid_is_refused_before_tracing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yolo_deploy.export.trace", None)
    with pytest.raises(YoloDeployError, match=r"46x46 grid has 4232 boxes.*at most 4096"):
        to_onnx(nn.Conv2d(3, 30, 1), tmp_path / "m.onnx", dialect="motokimura", imgsz=46)


def test_the_source_is_never_the_output(cli, swatch_onnx):
    cli("export", swatch_onnx, "-o", swatch_onnx, "--precision", "fp16", fails="would overwrite")
