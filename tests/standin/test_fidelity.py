"""The stand-ins hold only what the product uses, so this checks each of those names and
signatures against the real modules."""

import inspect
import re

import pytest
import tensorrt_lean
import tensorrt_rtx
import torch
from cuda.bindings import driver, runtime

from tests.standin import cuda, onnxruntime, tensorrt, torch_cuda
from tests.standin.driver import Library
from yolo_deploy.backends import driver as our_driver
from yolo_deploy.extras import require

RUNNING = ["Runtime", "ICudaEngine", "IExecutionContext", "IProfiler"]
BUILDING = ["Builder", "IBuilderConfig", "IOptimizationProfile", "ITimingCache", "OnnxParser"]
RTX_ONLY = {"is_stream_capturable", "create_runtime_config"}


def members(owner):
    return {name: value for name, value in vars(owner).items() if not name.startswith("_")}


@pytest.mark.parametrize(
    ("library", "name"),
    [(tensorrt_lean, name) for name in RUNNING]
    + [(tensorrt_rtx, name) for name in [*RUNNING, *BUILDING, "IRuntimeConfig"]],
)
def test_tensorrt_classes(library, name):
    for member, value in members(getattr(tensorrt, name)).items():
        if library is tensorrt_lean and member in RTX_ONLY:
            continue
        real = getattr(getattr(library, name), member)
        if inspect.isfunction(value):
            overloads = re.findall(rf"{member}\((self.*)\) ->", real.__doc__)
            signatures = [re.findall(r"(?:^|, )(\w+): ", overload) for overload in overloads]
            assert list(inspect.signature(value).parameters) in signatures


@pytest.mark.parametrize("name", ["InferenceSession", "IOBinding"])
def test_onnxruntime_classes(name):
    for member, ours in members(getattr(onnxruntime, name)).items():
        real = getattr(getattr(require("onnxruntime"), name), member)
        parameters = list(inspect.signature(ours).parameters)
        assert parameters == list(inspect.signature(real).parameters)[: len(parameters)]


@pytest.mark.parametrize("name", members(torch_cuda.Module))
def test_pytorch_functions(name):
    ours, real = getattr(torch_cuda.Module(None), name), getattr(torch.cuda, name)
    parameters = list(inspect.signature(ours).parameters)
    assert parameters == list(inspect.signature(real).parameters)[: len(parameters)]


def test_tensorrt_enums():
    ours = tensorrt.module(None, rtx=True)
    for name in (
        "BuilderFlag",
        "NetworkDefinitionCreationFlag",
        "DynamicShapesKernelSpecializationStrategy",
        "ExecutionContextAllocationStrategy",
        "ComputeCapability",
    ):
        assert set(getattr(ours, name).__members__) <= set(getattr(tensorrt_rtx, name).__members__)
    for library in (tensorrt_lean, tensorrt_rtx):
        levels = [getattr(library.ILogger.Severity, level.name) for level in ours.ILogger.Severity]
        assert levels == sorted(levels, key=int)


@pytest.mark.parametrize("name", [name for name in vars(cuda.Runtime) if name.startswith("cu")])
def test_cuda_names(name):
    ours, real = getattr(cuda.Runtime(), name), getattr(runtime if "cuda" in name else driver, name)
    if inspect.ismethod(ours):
        assert list(inspect.signature(ours).parameters) == list(inspect.signature(real).parameters)
    elif inspect.isclass(ours):
        assert all(hasattr(real, member) for member in ours.__members__)
    else:
        assert ours == real


@pytest.mark.parametrize("name", [name for name in vars(Library) if name.startswith("cu")])
def test_driver_names(name):
    assert hasattr(driver, name)


def test_driver_numbers():
    results, attributes = driver.CUresult, driver.CUdevice_attribute
    assert results.CUDA_ERROR_STUB_LIBRARY == our_driver.STUB_LIBRARY
    assert results.CUDA_ERROR_NOT_INITIALIZED == our_driver.NOT_INITIALIZED
    assert results.CUDA_ERROR_NO_DEVICE == our_driver.NO_DEVICE
    assert attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == our_driver.CAPABILITY_MAJOR
    assert attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR == our_driver.CAPABILITY_MINOR
    assert int(driver.CUcontext()) == int(runtime.cudaStream_t()) == 0
