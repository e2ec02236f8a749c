import functools
import gc
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.standin import cuda, onnxruntime, tensorrt, torch_cuda
from yolo_deploy.backends import driver
from yolo_deploy.backends.tensor_rt import library
from yolo_deploy.extras import require


@pytest.fixture
def standin(monkeypatch, tmp_path):
    """Stand-ins for two GPUs and both TensorRTs. No rule may break, and nothing may leak."""
    from yolo_deploy.backends import cuda_api, gpu_resize  # they need the CUDA packages

    device = cuda.Runtime()
    monkeypatch.setattr(gpu_resize, "compile_kernel", lambda sm: (f"SM {sm}".encode(), b"resize"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(driver, "open_library", lambda: device.library)
    monkeypatch.setattr(torch.version, "cuda", None)  # PyTorch cannot use these GPUs
    for name in ("runtime", "driver"):
        monkeypatch.setattr(cuda_api, name, device)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, tensorrt.module(device, rtx="rtx" in name))
    library.cache_clear()
    yield device
    library.cache_clear()
    device.drain(device.default_stream)  # its work holds the frames that were refused
    if device.live:
        gc.collect()
    assert device.violations == []
    assert device.live == {}


@pytest.fixture
def standin_onnxruntime(standin, monkeypatch):
    """ONNX Runtime gains a CUDA provider for the stand-in GPUs."""
    ort = require("onnxruntime")
    real = ort.InferenceSession
    state = SimpleNamespace(cuda=standin, capturable=True, has_cudnn=True, options=[], runs=[])

    def open_session(model, settings, providers, **more):
        ((provider, options),) = providers
        session = real(model, settings, ["CPUExecutionProvider"], **more)
        on_gpu = provider == onnxruntime.CUDA
        return onnxruntime.InferenceSession(state, session, options) if on_gpu else session

    providers = [onnxruntime.CUDA, *ort.get_available_providers()]
    monkeypatch.setattr(ort, "InferenceSession", open_session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    return state


@pytest.fixture
def standin_torch(standin, monkeypatch):
    """PyTorch's CUDA backend runs on the stand-in GPUs, with CPU tensors over their memory."""
    module = torch_cuda.Module(standin)
    for name in (name for name in vars(torch_cuda.Module) if not name.startswith("_")):
        monkeypatch.setattr(torch.cuda, name, getattr(module, name))
    as_tensor = functools.partial(torch_cuda.as_tensor, standin, torch.as_tensor)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    on_cpu = "yolo_deploy.backends.torch_cuda.torch_device"
    monkeypatch.setattr(on_cpu, lambda settings: torch.device("cpu"))
    return standin
