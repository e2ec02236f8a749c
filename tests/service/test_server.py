"""The real command, in a process of its own, on loopback."""

import asyncio
import base64
import hashlib
import http.client
import itertools
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn
import uvloop

from benchmarks.http_client import Server, request, running
from tests.browser import fits_its_window
from tests.runner.blocking_backend import MODEL, PATIENCE, HeldBackend
from tests.service.test_app import png, samples
from tests.swatches import NAMES, assert_scene, lit_cells
from yolo_deploy import Detections
from yolo_deploy.service import server as serving
from yolo_deploy.service.app import create_app
from yolo_deploy.service.model import ServedModel
from yolo_deploy.service.options import KEY_VARIABLE, ServeOptions

pytestmark = pytest.mark.slow


def start(model, *flags):
    return running("yolo_deploy", "serve", model, "--port", 0, *flags)


def client_of(server):
    return httpx.Client(
        base_url=f"http://127.0.0.1:{server.port}", timeout=PATIENCE, trust_env=False
    )


def test_reloads_fail_no_request_and_a_bad_file_leaves_the_old_model(swatch_onnx, tmp_path):
    served, done, seen = shutil.copy(MODEL, tmp_path / "m.onnx"), threading.Event(), set()

    def keep_asking():
        with client_of(server) as client:
            for seed in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                answer = client.post("/detect", content=png(seed)).raise_for_status().json()
                assert_scene(Detections.from_dict(answer), seed)
                seen.add(answer["sha256"])

    def reload(content):
        served.write_bytes(content)
        server.process.send_signal(signal.SIGHUP)
        return server.process.stderr.readline()

    files = [swatch_onnx.read_bytes(), MODEL.read_bytes()] * 3
    digests = [hashlib.sha256(file).hexdigest() for file in files]
    with start(served) as server, ThreadPoolExecutor(4) as pool, client_of(server) as client:
        askers = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for file, digest in zip(files, digests, strict=True):
                assert digest in reload(file)
                assert client.post("/detect", content=png(0)).json()["sha256"] == digest
            assert "the old model goes on" in reload(files[0][:999])
            assert client.post("/detect", content=png(0)).json()["sha256"] == digest
        finally:
            done.set()
        assert [asker.result() for asker in askers] == [None] * 4
    assert seen <= set(digests)


def test_idle_and_slow_clients_keep_nobody_out_and_sigterm_waits_for_them():
    sent = request("/detect", png(2))
    with start(MODEL, "--max-queue", 2) as server, ExitStack() as stack:
        address = "127.0.0.1", server.port
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(200)]
        slow = connections[:20]
        for connection in slow:
            connection.sendall(sent[:-10])
        with client_of(server) as client:
            assert client.post("/detect", content=png(0)).status_code == 200

        server.process.terminate()
        connections[-1].settimeout(PATIENCE)
        assert connections[-1].recv(1) == b""  # so the shutdown has begun
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        for connection in slow:
            connection.sendall(sent[-10:])
            assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")
        assert (server.process.wait(PATIENCE), server.process.stderr.read()) == (0, "")


def test_waiting_connections_are_accepted_several_in_a_turn():
    async def turns_to_accept(count):
        loop, turns, accepted = asyncio.get_running_loop(), 0, []

        class Closing(asyncio.Protocol):
            def connection_made(self, transport):
                accepted.append(transport)
                transport.close()

        with ExitStack() as stack:
            listener = socket.create_server(("127.0.0.1", 0))
            for each in serving._with_copies(listener):
                stack.callback((await loop.create_server(Closing, sock=each)).close)
            for _ in range(count):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            while len(accepted) < count:
                turns += 1
                await asyncio.sleep(0)
        return turns

    assert uvloop.run(turns_to_accept(64)) < 8


@contextmanager
def in_a_thread(app):
    """Serve an application that the test can reach into, and yield its address."""
    config = uvicorn.Config(app, http=serving._Protocol, lifespan="off", log_config=None)
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    try:
        yield address
    finally:
        server.should_exit = True
        thread.join()


def test_a_connection_that_never_finishes_its_headers_is_closed(monkeypatch):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.1)
    with (
        in_a_thread(lambda *_: None) as address,
        socket.create_connection(address, PATIENCE) as connection,
    ):
        connection.sendall(b"POST /detect HT")
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "how", [{"content": png(0)}, {"files": {"image": png(0)}}], ids=["body", "form"]
)
def test_an_image_whose_client_has_left_is_not_run(how):
    def wait_until(*sample, equals):
        deadline = time.monotonic() + PATIENCE
        while samples(client).get(sample) != equals:
            assert time.monotonic() < deadline

    backend = HeldBackend()
    with (
        backend.runner() as runner,
        in_a_thread(create_app(ServedModel(MODEL, lambda _: runner), ServeOptions())) as address,
        client_of(Server(None, address[1])) as client,
    ):
        backend.occupy(runner, png(1))
        try:
            sent = client.build_request("POST", "/detect", **how)
            leaving = http.client.HTTPConnection(*address)
            leaving.request("POST", "/detect", sent.read(), dict(sent.headers))
            wait_until("yolo_deploy_queue_depth", equals=1)
            leaving.close()
            wait_until("yolo_deploy_requests_total", "/detect", "499", equals=1)
        finally:
            backend.go.set()
        assert samples(client)[("yolo_deploy_queue_depth",)] == 0
    assert backend.sizes() == []


@pytest.mark.parametrize("mode", ["keep-alive", "close"])
def test_a_client_that_asks_before_it_uploads_is_refused_without_uploading(mode):
    head = f"Content-Length: 2000\r\nExpect: 100-continue\r\nConnection: {mode}"
    with (
        start(MODEL, "--max-bytes", 1000) as server,
        socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection,
    ):
        connection.sendall(f"POST /detect HTTP/1.1\r\nHost: a\r\n{head}\r\n\r\n".encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


def test_a_client_that_sends_all_before_it_reads_hears_the_refusal():
    with start(MODEL, "--max-bytes", 1000) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        for mode in ("keep-alive", "close"):
            connection.request("POST", "/detect", bytes(20_000_000), {"Connection": mode})
            answer = connection.getresponse()
            assert (answer.status, b"1,000 bytes" in answer.read()) == (413, True)


def test_an_offer_of_http_2_is_ignored():
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with start(MODEL) as server, client_of(server) as client:
        for seed in range(2):
            answer = client.post("/detect", content=png(seed), headers=offer).json()
            assert_scene(Detections.from_dict(answer), seed)


def test_a_port_that_is_taken(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", MODEL, "--port", taken.getsockname()[1], fails="cannot listen on 127.0.0.1")


DROP = """async (encoded) => {
    const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([bytes], "photo.png", {type: "image/png"}));
    document.dispatchEvent(new DragEvent("drop", {dataTransfer, cancelable: true}));
}"""


def test_the_page_asks_for_the_key_and_draws_a_dropped_photos_boxes(page, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "s3cret")
    page.set_viewport_size({"width": 375, "height": 700})
    with start(MODEL) as server:
        page.goto(url := f"http://127.0.0.1:{server.port}/")
        for key, shown in (("wrong", "That key is wrong."), ("s3cret", "3 classes")):
            page.fill("#key", key)
            page.click("button")
            page.get_by_text(shown).wait_for()
        page.evaluate(DROP, base64.b64encode(png(2)).decode())
        page.get_by_text("3 found").wait_for()
        page.locator("#conf").fill("0.9")
        page.get_by_text("1 found").wait_for()

    row, column, colour, _ = lit_cells(2)[0]
    box, photo = (page.locator(each).bounding_box() for each in (".box", "#photo"))
    place = box["x"] - photo["x"], box["y"] - photo["y"], box["width"]
    assert place == pytest.approx((8 * column, 8 * row, 8), abs=0.5)
    assert page.locator(".box").inner_text() == f"{NAMES[colour]} 0.98"
    assert all(each.removeprefix("blob:").startswith(url) for each in page.requested)
    assert fits_its_window(page)
