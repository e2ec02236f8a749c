"""Staying quick under overload: the queue, its refusals, and clients that do not wait."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from yolo_deploy.cores import usable_cores

RETRY = {"Retry-After": "1"}
HOLD_SECONDS = 1  # at most, or clients that retry without a pause would all but stop detection


class Queue:
    """Counts the images that are waiting or running. Only the event loop's thread uses it."""

    def __init__(self, most: int) -> None:
        self._most, self.depth = most, 0
        self._this_turn = asyncio.Semaphore(usable_cores())
        self.reason = f"the queue is full, with {most} images"

    @property
    def is_full(self) -> bool:
        """Whether another image would be refused."""
        return self.depth >= self._most

    def require_room(self) -> None:
        """Raise the 503 of a full queue."""
        if self.is_full:
            raise HTTPException(503, self.reason, RETRY)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Keep a place for an image, and enter when the image may go to the Runner."""
        self.require_room()
        self.depth += 1
        try:
            await self._wait_for_turn()
            yield
        finally:
            self.depth -= 1

    async def _wait_for_turn(self) -> None:
        """Let one image for each core go on in a turn of the event loop.

        That delays nothing while the loop keeps up. When it falls behind, its turns grow long, so
        the Runner's threads get less to do and leave it the CPU time to catch up.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS), self._this_turn:
                await asyncio.sleep(0)


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Cancel the block if the client hangs up. The request's body must have been read."""

    async def watch() -> None:
        if (await request.receive())["type"] == "http.disconnect":
            deadline.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError:
        raise HTTPException(499, "the client did not wait for the answer") from None
    finally:
        watcher.cancel()


class Admission:
    """Middleware that answers for a full queue, at a fraction of the cost of FastAPI's routing."""

    def __init__(self, app: ASGIApp, queue: Queue, timeout: float) -> None:
        self._app, self._queue, self._timeout = app, queue, timeout
        self._refusal = JSONResponse({"detail": queue.reason}, 503, RETRY)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if _closes_after_answer(scope):
            receive, send = _lingering(scope, receive, send, self._timeout)
        is_refused = self._queue.is_full and scope["path"] == "/detect"
        return await (self._refusal if is_refused else self._app)(scope, receive, send)


def _closes_after_answer(scope: Scope) -> bool:
    connection = dict(scope["headers"]).get(b"connection", b"")
    return b"close" in connection.lower() or scope.get("http_version") == "1.0"


def _lingering(scope: Scope, receive: Receive, send: Send, seconds: float) -> tuple[Receive, Send]:
    """Read the rest of the body before an answer. Closing on it would reset the connection."""
    # With this header, a client sends its body only after the first `receive` has asked for it.
    unread = dict(scope["headers"]).get(b"expect", b"").lower() != b"100-continue"

    async def receive_and_note() -> Message:
        nonlocal unread
        message = await receive()
        unread = message.get("more_body", False)
        return message

    async def send_after_body(message: Message) -> None:
        if message["type"] == "http.response.start":
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while unread:
                        await receive_and_note()
        await send(message)

    return receive_and_note, send_after_body
