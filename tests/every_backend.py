"""Fixtures that run a test once on each backend."""

import pytest

import yolo_deploy
from yolo_deploy.backends.table import TABLE

CPU = [
    "torch",
    "onnxruntime",
    "standin-onnxruntime",
    "openvino",
    "openvino-staged",
    "standin",
    "standin-rtx",
    "standin-torch",
    "standin-torch-fp16",
]
GPU = ["torch-cuda", "torch-cuda-fp16", "onnxruntime-cuda", "tensorrt", "tensorrt-rtx"]


@pytest.fixture(params=CPU + [pytest.param(name, marks=pytest.mark.gpu) for name in GPU])
def backend(request):
    request.node.user_properties.append(("backend", request.param))  # for `make gpu-check`
    if request.param in GPU:
        runtime = request.param.partition("-cuda")[0]
        row = next(row for row in TABLE if (row.package, row.device) == (runtime, "cuda"))
        if reason := row.missing():
            pytest.skip(reason)
    return request.param


@pytest.fixture(scope="session")
def built_engines():
    return {}


@pytest.fixture
def open_runner(backend, request, monkeypatch, tmp_path, built_engines):
    """Open a model on the backend, from its checkpoint's options or the ONNX file of a function."""
    if backend.startswith("standin"):
        request.getfixturevalue("standin")

    def opener(checkpoint, options, exported):
        if "torch" in backend:
            if backend.startswith("standin"):
                request.getfixturevalue("standin_torch")
            device = "cpu" if backend == "torch" else "cuda"
            precision = "fp16" if "fp16" in backend else None
            return yolo_deploy.load(checkpoint, device=device, precision=precision, **options)
        if backend == "standin-onnxruntime":
            graph = exported()
            request.getfixturevalue("standin_onnxruntime")
            return yolo_deploy.load(graph, device="cuda")
        if "standin" in backend or "tensorrt" in backend:
            return yolo_deploy.load(engine(exported))
        graph = exported()
        if backend == "openvino-staged":
            # Without BF16 instructions OpenVINO stays in FP32, which still tests the stages.
            monkeypatch.setattr("yolo_deploy.backends.open_vino.has_bf16", lambda: True)
            return yolo_deploy.load(graph, runtime="openvino", precision="bf16")
        if backend == "onnxruntime-cuda":
            return yolo_deploy.load(graph, runtime="onnxruntime", device="cuda")
        return yolo_deploy.load(graph, runtime=backend, device="cpu")

    def engine(exported):
        builder = "tensorrt-rtx" if backend.endswith("rtx") else "tensorrt"
        if (key := (backend, exported())) not in built_engines:
            path = tmp_path / f"{len(built_engines)}.engine"
            built_engines[key] = (
                path,
                yolo_deploy.export.to_engine(exported(), path, builder=builder),
            )
        path, metadata = built_engines[key]
        if not metadata.parity:
            pytest.skip(f"{builder} does not run on this GPU")
        return path

    return opener
