"""What is known about the GPUs where no CUDA package is installed."""

import subprocess
import sys

import pytest

import yolo_deploy
from yolo_deploy import RuntimeFailure
from yolo_deploy.backends import driver


def test_a_gpu_without_cuda_bindings_is_found_and_never_becomes_the_cpu(
    swatch_onnx, standin_onnxruntime, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    assert list(map(str, driver.gpus())) == ["Stand-in (SM 8.6)"] * 2
    with pytest.raises(RuntimeFailure, match=r"cannot import cuda\.bindings.*pip install"):
        yolo_deploy.load(swatch_onnx)


def test_the_gpu_backends_can_be_imported_without_any_cuda_package():
    script = (
        "import sys; sys.modules.update(cuda=None, numba=None, tensorrt=None, tensorrt_rtx=None)\n"
        "from yolo_deploy.backends import onnx_cuda, tensor_rt"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
