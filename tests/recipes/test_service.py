"""The HTTP service in runtimes/."""

import io
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from PIL import Image

import yolo_deploy
from tests.helpers import ROOT
from tests.runner.blocking_backend import HeldBackend
from tests.swatches import NAMES, lit_cells, scene


@pytest.fixture
def backend():
    return HeldBackend()


@pytest.fixture
def client(backend, monkeypatch):
    monkeypatch.setenv("MODEL", "swatches.onnx")
    monkeypatch.setattr(yolo_deploy, "load", lambda _, **how: backend.runner(**how), raising=False)
    with TestClient(runpy.run_path(ROOT / "runtimes" / "fastapi_service.py")["app"]) as client:
        yield client


def png(seed):
    Image.fromarray(scene(seed)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_bodies_and_forms_get_their_own_answers(client):
    def ask(seed):
        if seed % 2:
            return client.post("/detect", files={"image": png(seed)})
        return client.post("/detect", content=png(seed))

    with ThreadPoolExecutor(8) as pool:
        for seed, answer in enumerate(pool.map(ask, range(32))):
            assert answer.json()["class_id"] == [cell[2] for cell in lit_cells(seed)]


def test_a_small_file_with_a_huge_image_is_refused(client):
    Image.new("1", (8000, 8000)).save(file := io.BytesIO(), "PNG")
    answer = client.post("/detect", content=file.getvalue())
    assert answer.status_code == 422
    assert "8000x8000" in answer.text


def test_the_url_holds_the_options(client):
    name = NAMES[lit_cells(2)[0][2]]
    others = "&".join(f"classes={other}" for other in NAMES if other != name)
    assert client.post("/detect?conf=0.9", content=png(2)).json()["class_name"] == [name]
    assert client.post(f"/detect?conf=0.9&{others}", content=png(2)).json()["class_name"] == []


@pytest.mark.parametrize(
    ("query", "request_", "message"),
    [
        ("?conf=7", {"content": png(0)}, "conf must be"),
        ("?classes=cat", {"content": png(0)}, "no class 'cat'"),
        ("", {"content": b"junk"}, "not an image"),
        ("", {"files": [("image", png(0)), ("image", png(1))]}, "one file"),
        ("", {"files": {"image": (None, "photo.jpg")}}, "one file"),
        ("", {"files": {"image": png(0)}, "data": {"conf": "0.9"}}, "in the URL"),
    ],
)
def test_bad_input_is_the_clients_error(client, query, request_, message):
    answer = client.post(f"/detect{query}", **request_)
    assert answer.status_code == 422
    assert message in answer.json()["detail"]


def test_a_large_upload_is_refused(client):
    large = bytes(50_000_001)
    assert client.post("/detect", content=large).status_code == 413
    assert client.post("/detect", files={"image": large}).status_code == 413


def test_a_failure_of_the_runtime_is_the_servers_error(client, backend, caplog):
    backend.failure = yolo_deploy.RuntimeFailure("an illegal memory access")
    answer = client.post("/detect", content=png(0))
    assert answer.status_code == 503
    assert "illegal" not in answer.text
    assert "illegal" in caplog.text


def test_an_upload_that_is_broken_off_is_the_clients_fault(client):
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/detect",
        "query_string": b"",
        "headers": [],
    }
    sent = []

    async def hang_up():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    client.portal.call(client.app, scope, hang_up, send)
    assert sent[0]["status"] == 400
