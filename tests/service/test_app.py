"""The application, on a Runner whose batches a test can hold up and break."""

import hashlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.runner.blocking_backend import MODEL, PATIENCE, HeldBackend
from tests.swatches import NAMES, assert_scene, lit_cells, scene
from yolo_deploy import Detections, RuntimeFailure
from yolo_deploy.service.app import create_app
from yolo_deploy.service.model import ServedModel
from yolo_deploy.service.options import KEY_VARIABLE, ServeOptions


def png(seed):
    Image.fromarray(scene(seed)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def backend():
    return HeldBackend()


@pytest.fixture
def serve(backend):
    def start(**settings):
        options = ServeOptions(**settings)
        model = ServedModel(MODEL, lambda path: backend.runner(max_pixels=options.max_pixels))
        stack.callback(model.current.runner.close)
        return stack.enter_context(TestClient(create_app(model, options)))

    with ExitStack() as stack:
        yield start
        backend.go.set()


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}


def test_bodies_and_forms_get_their_own_answers_and_are_counted(serve):
    client = serve()

    def ask(seed):
        how = {"files": {"image": png(seed)}} if seed % 2 else {"content": png(seed)}
        return client.post("/detect", **how).json()

    with ThreadPoolExecutor(8) as pool:
        for seed, answer in enumerate(pool.map(ask, range(32))):
            assert_scene(Detections.from_dict(answer), seed)
    schema = client.get("/openapi.json").json()
    assert set(answer) == set(schema["components"]["schemas"]["Answer"]["required"])
    assert len(schema["paths"]["/detect"]["post"]["requestBody"]["content"]) == 2
    digest = hashlib.sha256(MODEL.read_bytes()).hexdigest()
    assert answer["sha256"] == client.get("/model").json()["sha256"] == digest

    client.get("/some/other/path")
    client.post("/detect", content=b"junk")
    counted = samples(client)
    assert counted["yolo_deploy_requests_total", "/detect", "200"] == 32
    assert counted["yolo_deploy_requests_total", "/detect", "422"] == 1
    assert counted["yolo_deploy_requests_total", "other", "404"] == 1
    assert counted["yolo_deploy_stage_seconds_count", "prepare"] == 32
    assert counted[("yolo_deploy_batch_size_sum",)] == 32


def test_the_query_holds_the_options(serve):
    client, name = serve(), NAMES[lit_cells(2)[0][2]]
    others = ",".join(other for other in NAMES if other != name)
    assert client.post("/detect?conf=0.9", content=png(2)).json()["class_name"] == [name]
    assert client.post(f"/detect?conf=0.9&classes={others}", content=png(2)).json()["xyxy"] == []


@pytest.mark.parametrize(
    ("query", "sent", "status", "reason"),
    [
        ("?conf=7", {"content": png(0)}, 422, "conf must be"),
        ("?conf=nan", {"content": png(0)}, 422, "conf must be"),
        ("?conf=high", {"content": png(0)}, 422, "conf: "),
        ("?confidence=0.9", {"content": png(0)}, 422, "confidence: "),
        ("?conf=0.1&conf=0.9", {"content": png(0)}, 422, "only once"),
        ("", {"files": [("image", png(0))] * 3}, 422, "one file"),
        ("?classes=cat", {"content": png(0)}, 422, "no class 'cat'"),
        ("", {"content": str(MODEL)}, 422, "not an image"),
        ("", {"content": b""}, 422, "image"),
        ("", {"files": {"image": (None, str(MODEL))}}, 422, "one file"),
        ("", {"files": [("image", png(0)), ("image", png(1))]}, 422, "one file"),
        ("", {"files": {"image": png(0)}, "data": {"conf": "0.9"}}, 422, "in the URL"),
        ("", {"content": bytes(5001)}, 413, "at most 5,000 bytes"),
        ("", {"content": [bytes(3000)] * 2}, 413, "at most 5,000 bytes"),
        ("", {"files": {"image": bytes(5000)}}, 413, "at most 5,000 bytes"),
    ],
)
def test_a_bad_request_gets_the_reason(serve, query, sent, status, reason):
    answer = serve(max_bytes=5000).post(f"/detect{query}", **sent)
    assert answer.status_code == status
    assert reason in answer.json()["detail"]


def test_too_many_pixels(serve):
    answer = serve(max_pixels=1023).post("/detect", content=png(0))
    assert (answer.status_code, "32x32" in answer.text) == (422, True)


def test_a_full_queue_refuses_at_once_and_recovers(serve, backend):
    client = serve(max_queue=1)
    backend.go.clear()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, "/detect", content=png(0))
        backend.batches.get(timeout=PATIENCE)
        refused = client.post("/detect", content=png(1))
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert [client.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert samples(client)[("yolo_deploy_queue_depth",)] == 1
        backend.go.set()
        assert first.result().status_code == 200
    assert client.get("/ready").status_code == 200


def test_a_slow_call_times_out_and_a_failure_stays_in_the_log(serve, backend, caplog):
    client = serve(timeout=0.5, max_queue=1)
    backend.go.clear()
    assert client.post("/detect", content=png(0)).status_code == 504
    assert client.get("/ready").status_code == 200
    backend.failure = RuntimeFailure("an illegal memory access")
    backend.go.set()
    answer = client.post("/detect", content=png(0))
    assert (answer.status_code, "illegal" in answer.text) == (503, False)
    assert "illegal" in caplog.text


def test_the_key_guards_all_that_shows_or_runs_the_model(serve, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "s3cret\n")
    client = serve()
    guarded = [("POST", "/detect"), ("GET", "/model"), ("GET", "/metrics")]
    for key, status in {"": 401, "Bearer s3cre": 401, "Bearer s3cret": 200}.items():
        answers = [
            client.request(*x, content=png(0), headers={"Authorization": key}) for x in guarded
        ]
        assert [answer.status_code for answer in answers] == [status] * 3
    for path in ("/", "/health", "/ready", "/openapi.json"):
        answer = client.get(path)
        assert (answer.status_code, NAMES[1] in answer.text) == (200, False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.org", "192.0.2.1"])
def test_another_host_needs_a_key_or_no_auth(cli, host, monkeypatch):
    assert cli("serve", "missing.onnx", "--host", host, fails=KEY_VARIABLE).status == 2
    assert ServeOptions(host=host, no_auth=True).key == ""
    monkeypatch.setenv(KEY_VARIABLE, "key")
    assert ServeOptions(host=host).key == "key"


def test_a_file_that_changes_while_it_loads_is_not_served(tmp_path, caplog):
    (path := tmp_path / "m.onnx").write_bytes(b"first")
    changing = threading.Event()

    def load(path):
        if changing.is_set():
            path.write_bytes(b"second")
        return HeldBackend().runner()

    model = ServedModel(path, load)
    before = model.current
    changing.set()
    model.reload()
    assert model.current is before
    assert "changed while it was being loaded" in caplog.text
