"""The Python backend, on a stand-in for Triton's module. tests/scale has the real server."""

import io
import runpy
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import yolo_deploy
from tests.helpers import DATA
from tests.runner.blocking_backend import MODEL, HeldBackend
from tests.swatches import CELL, NAMES, lit_cells, scene
from yolo_deploy.export.triton import write_repository


class TritonError(SimpleNamespace):
    INVALID_ARG, INTERNAL = "invalid", "internal"

    def __init__(self, message, code):
        super().__init__(message=message, code=code)


def get_input(request, name):
    return SimpleNamespace(as_numpy=lambda: request[name]) if name in request else None


@pytest.fixture
def start(tmp_path, monkeypatch):
    module = SimpleNamespace(
        TritonError=TritonError,
        Tensor=lambda name, array: (name, array),
        InferenceResponse=lambda tensors=(), error=None: error or dict(tensors),
        get_input_tensor_by_name=get_input,
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", module)

    def start(released=False):
        folder = write_repository(MODEL, tmp_path, "python")
        if released:
            shutil.copyfile(DATA / "format-1" / "triton_model.py", folder / "1" / "model.py")
        model = runpy.run_path(folder / "1" / "model.py")["TritonPythonModel"]()
        place = {"model_repository": str(folder), "model_version": "1"}
        model.initialize(place | {"model_instance_kind": "CPU"})
        return model

    return start


def request(images, thresholds=None):
    inputs = {"image": np.array([[image] for image in images], object)}
    return inputs | {"thresholds": np.float32(thresholds)} if thresholds else inputs


def png(seed):
    Image.fromarray(scene(seed)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("released", [False, True], ids=["current", "format-1"])
def test_each_request_gets_its_own_answer(start, released):
    model = start(released)
    plain, junk, several, bad_conf = model.execute(
        [
            request([png(0)]),
            request([png(1), b"junk"]),
            request([png(2)] * 3, [(0.9, 0.5), (0.1, 0.5), (0.7, 0.5)]),
            request([png(0)], [(7, 0.5)]),
        ]
    )
    model.finalize()
    ((row, column, colour, _),) = lit_cells(0)
    corners = np.multiply([column, row, column + 1, row + 1], CELL)
    np.testing.assert_allclose(plain["detection_boxes"][0, 0], corners, atol=0.05)
    assert plain["detection_names"][0, :2].tolist() == [NAMES[colour].encode(), b""]
    assert several["num_detections"].tolist() == [[1], [3], [2]]
    assert (junk.code, bad_conf.code) == ("invalid", "invalid")
    assert "not an image" in junk.message
    assert "conf must be" in bad_conf.message


def test_a_failure_of_the_runtime_is_not_blamed_on_the_request(start):
    model, backend = start(), HeldBackend()
    model.runner = backend.runner()
    backend.failure = yolo_deploy.RuntimeFailure("out of memory")
    assert model.execute([request([png(0)])]) == [TritonError("out of memory", "internal")]
    backend.failure = MemoryError()
    assert model.execute([request([png(0)])]) == [TritonError("MemoryError()", "internal")]
