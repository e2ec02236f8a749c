import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from msgspec import structs

import yolo_deploy
from tests import swatches
from tests.swatches import assert_scene, scene
from yolo_deploy import RuntimeFailure, YoloDeployError
from yolo_deploy.backends import open_vino, table
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.onnx_runtime import OnnxRuntimeBackend
from yolo_deploy.backends.open_vino import has_bf16
from yolo_deploy.measure.footprint import memory_mb
from yolo_deploy.networks.checkpoint import from_module
from yolo_deploy.runner.doctor import gpu_names
from yolo_deploy.runner.load import open_model, resolve
from yolo_deploy.spec.artifacts import read_metadata
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata, Tuning

pytestmark = pytest.mark.slow

no_gpu = pytest.mark.skipif(bool(gpu_names()), reason="needs a machine without a GPU")


@no_gpu
def test_the_default_is_what_works(swatch_onnx):
    with yolo_deploy.load(swatch_onnx) as runner:
        assert (runner.runtime, runner.device, runner.precision) == ("onnxruntime", "cpu", "fp32")


@no_gpu
def test_cuda_never_becomes_the_cpu(swatch_onnx):
    for model in (swatch_onnx, yolo_deploy.BUNDLED):
        with pytest.raises(YoloDeployError, match="CUDA"):
            yolo_deploy.load(model, device="cuda")


def test_bf16_is_real_or_refused(swatch_onnx):
    if has_bf16():
        assert yolo_deploy.load(swatch_onnx, precision="bf16").runtime == "openvino"
    else:
        with pytest.raises(YoloDeployError, match="bf16 needs a CPU"):
            yolo_deploy.load(swatch_onnx, precision="bf16")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"runtime": "tensorrt"}, "tensorrt runs an .engine"),
        ({"runtime": "torch"}, "torch runs a checkpoint"),
        ({"runtime": "tflite"}, "runtime must be"),
        ({"runtime": "openvino", "device": "cuda"}, "openvino runs an .onnx file on cpu"),
        ({"device": "gpu"}, "device must be"),
        ({"precision": "fp16"}, "not fp16"),
        ({"threads": 0}, "threads"),
        ({"concurrency": 0}, "concurrency"),
        ({"dialect": "darknet"}, "its own spec"),
    ],
)
def test_what_cannot_be_had_is_an_error(swatch_onnx, asked, message):
    with pytest.raises(YoloDeployError, match=message):
        yolo_deploy.load(swatch_onnx, **asked)


@pytest.mark.parametrize("value", [float("nan"), -0.1, 1.5, float("inf"), "0.5"])
@pytest.mark.parametrize("name", ["conf", "iou"])
def test_bad_thresholds_are_refused(swatch_onnx, name, value):
    with yolo_deploy.load(swatch_onnx) as runner, pytest.raises(YoloDeployError, match=name):
        runner.predict(scene(0), **{name: value})


@pytest.fixture
def chosen(swatch_onnx, monkeypatch):
    """How a file that was tuned so runs on a CPU with BF16."""
    monkeypatch.setattr(open_vino, "has_bf16", lambda: True)

    def chosen(tuned, runtime=None, device=None, precision=None):
        way = dict(zip(("runtime", "device", "precision"), tuned.split(), strict=True))
        tuning = Tuning(**way, source="", machine="another", batch=1, threads=None, passes=())
        metadata = structs.replace(read_metadata(swatch_onnx), tuning=tuning)
        asked = RunOptions(runtime=runtime, device=device, precision=precision)
        _, options = resolve("m.onnx", FileKind.ONNX, metadata, asked)
        return f"{options.runtime} {options.device} {options.precision}"

    return chosen


def test_the_tuning_is_followed_and_arguments_win(chosen, standin_onnxruntime):
    tuned = "openvino cpu bf16"
    assert chosen(tuned) == tuned
    assert chosen(tuned, precision="fp32") == "openvino cpu fp32"
    assert chosen(tuned, runtime="onnxruntime") == "onnxruntime cpu fp32"
    assert chosen(tuned, device="cuda") == "onnxruntime cuda fp32"
    assert chosen("onnxruntime cuda:1 fp32") == "onnxruntime cuda:1 fp32"
    assert chosen("onnxruntime cuda:5 fp32") == "onnxruntime cuda fp32"


def test_what_this_machine_lacks_is_left_out(chosen, standin, monkeypatch):
    standin.library.status = 100
    assert chosen("onnxruntime cuda fp32") == "onnxruntime cpu fp32"
    assert chosen("a-later-runtime npu fp4") == "onnxruntime cpu fp32"
    monkeypatch.setattr(open_vino, "has_bf16", lambda: False)
    assert chosen("openvino cpu bf16") == "openvino cpu fp32"
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert chosen("openvino cpu bf16") == "onnxruntime cpu fp32"
    with pytest.raises(RuntimeFailure, match=r"\.\[openvino\]"):
        chosen("openvino cpu bf16", runtime="openvino")


def test_a_package_that_fails_to_import_is_not_passed_over(chosen, standin, monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('libcudart.so.13 is missing')")
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeFailure, match=r"(?s)libcudart.*device='cpu'"):
        chosen("onnxruntime cuda fp32")


def test_usable_rows_come_with_the_default_first(swatch_onnx, standin_onnxruntime):
    rows = table.usable(FileKind.ONNX, read_metadata(swatch_onnx))
    assert [f"{row.runtime} {row.device}" for row in rows] == [
        "onnxruntime cuda",
        "onnxruntime cpu",
        "openvino cpu",
    ]


def test_an_onnx_file_that_was_never_checked_warns(swatch_onnx, monkeypatch):
    unchecked = structs.replace(read_metadata(swatch_onnx), parity=None)
    monkeypatch.setattr("yolo_deploy.runner.load.read_metadata", lambda path: unchecked)
    with pytest.warns(UserWarning, match="never been verified.*yolo-deploy verify"):
        yolo_deploy.load(swatch_onnx).close()


@pytest.mark.parametrize(("version", "exact_kernels"), [(1, True), (2, False)])
def test_only_int8_of_format_1_leaves_stock_settings(swatch_onnx, version, exact_kernels):
    metadata = structs.replace(read_metadata(swatch_onnx), precision="int8", format_version=version)
    backend = OnnxRuntimeBackend(swatch_onnx, metadata, RunOptions("cpu", "int8"))
    read = backend.session.get_session_options().get_session_config_entry
    with nullcontext() if exact_kernels else pytest.raises(RuntimeError):
        assert read("session.x64quantprecision") == "1"


def test_the_slow_first_run_happens_in_load():
    checkpoint, runs = from_module(swatches.Swatches(), swatches.OPTIONS), []
    checkpoint.network.register_forward_hook(lambda *_: runs.append(1))
    open_model(checkpoint, Metadata(spec=checkpoint.spec), RunOptions())
    assert runs == [1]


def test_an_output_that_is_not_finite_is_an_error():
    module = swatches.Swatches()
    with torch.no_grad():
        module.head.bias[0] = torch.inf
    checkpoint = from_module(module, swatches.OPTIONS)
    runner = open_model(checkpoint, Metadata(spec=checkpoint.spec), RunOptions())
    with pytest.raises(YoloDeployError, match="not finite"):
        runner.predict(scene(0))


def test_closing_under_load_gives_each_caller_a_result_or_the_error(swatch_onnx):
    runner = yolo_deploy.load(swatch_onnx)

    def work(seed):
        if seed == 100:
            runner.close()
        try:
            return assert_scene(runner.predict(scene(seed)), seed)
        except YoloDeployError as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(200))) == {None, "this Runner is closed"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_returned(bundled_onnx, swatch_onnx):
    closed = []
    for count in range(55):
        with yolo_deploy.load(bundled_onnx) as runner:
            closed.append(runner)
        if count == 5:
            before = memory_mb()
    assert memory_mb() - before < 40  # a leak would be 50 times the model's 7 MB
    with yolo_deploy.load(swatch_onnx) as runner:
        before, image = memory_mb(), scene(2)
        for _ in range(10_000):
            runner.predict(image)
        assert memory_mb() - before < 3


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_running_an_artifact_does_not_import_pytorch(swatch_onnx, runtime):
    program = f"""
import sys, yolo_deploy, yolo_deploy.cli.app
assert not {{"numpy", "torch", "onnx", "onnxruntime", "openvino", "cv2"}} & set(sys.modules)
import numpy
yolo_deploy.load(sys.argv[1], runtime="{runtime}").predict(numpy.zeros((9, 9), "uint8"))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, swatch_onnx], check=True)
