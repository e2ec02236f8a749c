"""Refusing requests quickly when the queue is full, and so that the client hears the refusal."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

RETRY = {"Retry-After": "1"}
LINGER_SECONDS = 5


class Queue:
    """Counts the images that are with the Runner. Only the event loop's thread uses it."""

    def __init__(self, most: int, when_full: Callable[[], None]) -> None:
        self._most, self._depth, self._when_full = most, 0, when_full
        self.reason = f"the queue is full, with {most} images"

    @property
    def is_full(self) -> bool:
        """Whether another image would be refused."""
        return self._depth >= self._most

    def require_room(self) -> None:
        """Raise the 503 of a full queue."""
        if self.is_full:
            raise HTTPException(503, self.reason, RETRY)

    def __enter__(self) -> None:
        self.require_room()
        self._depth += 1
        if self.is_full:
            self._when_full()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1


class Admission:
    """Middleware that answers for a full queue, at a fraction of the cost of FastAPI's routing."""

    def __init__(self, app: ASGIApp, queue: Queue) -> None:
        self._app, self._queue = app, queue
        self._refusal = JSONResponse({"detail": queue.reason}, 503, RETRY)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if _closes_after_answer(scope):
            receive, send = _lingering(receive, send)
        is_refused = self._queue.is_full and scope["path"] == "/detect"
        return await (self._refusal if is_refused else self._app)(scope, receive, send)


def _closes_after_answer(scope: Scope) -> bool:
    connection = dict(scope["headers"]).get(b"connection", b"")
    return b"close" in connection.lower() or scope.get("http_version") == "1.0"


def _lingering(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Read the rest of the body before an answer. Closing on it would reset the connection."""
    unread = True

    async def receive_and_note() -> Message:
        nonlocal unread
        message = await receive()
        unread = message.get("more_body", False)
        return message

    async def send_after_body(message: Message) -> None:
        if message["type"] == "http.response.start":
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while unread:
                        await receive_and_note()
        await send(message)

    return receive_and_note, send_after_body
