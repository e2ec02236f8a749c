"""Running the application: the socket, the signals, and connections that send nothing."""

import asyncio
import logging
import queue
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from yolo_deploy.errors import InputError
from yolo_deploy.runner.runner import Runner
from yolo_deploy.service.app import create_app
from yolo_deploy.service.memory import keep_heaps_small
from yolo_deploy.service.model import ServedModel
from yolo_deploy.service.options import ServeOptions

log = logging.getLogger(__name__)

IDLE_SECONDS = 75  # longer than proxies keep a connection, which they would otherwise find closed
MOST_FILES = 65536
ACCEPTS_AT_ONCE = 32
HTTP2_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


def serve(path: Path, load: Callable[[Path], Runner], options: ServeOptions) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have been accepted."""
    keep_heaps_small()
    _allow_many_connections()
    reloads: queue.SimpleQueue[bool] = queue.SimpleQueue()
    with _handling("SIGHUP", lambda: reloads.put(True)), closing(_bind(options)) as listener:
        model = ServedModel(path, load)
        config = uvicorn.Config(
            create_app(model, options),
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=round(options.timeout) + 5,  # for a client that never reads
        )
        server = uvicorn.Server(config)

        def reload_when_asked() -> None:
            while reloads.get():
                model.reload()

        def stop() -> None:  # uvicorn also passes a signal on to this, once it has finished
            server.should_exit = True

        (reloader := threading.Thread(target=reload_when_asked, name="yolo-deploy-reload")).start()
        try:
            with _handling("SIGTERM", stop), _handling("SIGINT", stop):
                listener.listen(config.backlog)
                log.info("Serving %s at %s with %r", path, _url(listener), model.current.runner)
                server.run(_with_copies(listener))
        finally:
            reloads.put(False)
            reloader.join()
            model.current.runner.close()


class _Protocol(HttpToolsProtocol):
    """uvicorn's fast protocol, with two gaps closed."""

    def data_received(self, data: bytes) -> None:
        """httptools loses the body of a request that offers HTTP/2, as Java's client does."""
        if not self.cycle or self.cycle.response_complete:
            head, end, body = data.partition(b"\r\n\r\n")
            data = HTTP2_OFFER.sub(b"", head + end) + body
        super().data_received(data)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """uvicorn would keep a connection on which no request starts for ever."""
        super().connection_made(transport)
        self._watch = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self, earlier_request: object) -> None:
        if self.cycle is earlier_request and (not self.cycle or self.cycle.response_complete):
            self.transport.close()
        else:
            self._watch = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, self.cycle)


def _bind(options: ServeOptions) -> socket.socket:
    """Before the model is loaded, so that a port which is taken fails at once."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    with InputError.explaining(f"cannot listen on {options.host}, port {options.port}", OSError):
        return socket.create_server((options.host, options.port), family=family)


def _with_copies(listener: socket.socket) -> list[socket.socket]:
    """uvloop accepts one connection from each socket in a turn, and under load a turn is long."""
    copies = 0 if sys.platform == "win32" else ACCEPTS_AT_ONCE - 1  # Windows has no uvloop
    return [listener, *(listener.dup() for _ in range(copies))]


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


@contextmanager
def _handling(name: str, handler: Callable[[], None]) -> Iterator[None]:
    if not (number := getattr(signal, name, None)):  # Windows has no SIGHUP
        yield
        return
    before = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, before)


def _allow_many_connections() -> None:
    """With the usual limit of 1,024 open files, that many idle clients would keep others out."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_FILES)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
