"""Reading a request's image. It is always a file object, so it is never taken for a path."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from fastapi import HTTPException, Request
from starlette.exceptions import HTTPException as StarletteError
from starlette.types import Message

IN_MEMORY_BYTES = 2**18  # a larger body waits on disk, so that slow uploads hold little memory
ONE_FILE = "send one file with a file name in the form, and put conf, iou and classes in the URL"
BINARY = {"type": "string", "format": "binary"}
OPENAPI_BODY = {
    "required": True,
    "description": "An encoded image, such as a JPEG or PNG file.",
    "content": {
        "application/octet-stream": {"schema": BINARY},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"image": BINARY}, "required": ["image"]}
        },
    },
}


@asynccontextmanager
async def uploaded(request: Request, max_bytes: int) -> AsyncIterator[IO[bytes]]:
    """Yield the body, or the one file of a multipart form."""
    request = _limited(request, max_bytes)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        with SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
            async for chunk in request.stream():
                file.write(chunk)
            yield file
        return
    try:
        form = await request.form(max_files=2, max_fields=8, max_part_size=IN_MEMORY_BYTES // 8)
    except StarletteError as error:
        if error.status_code != 400:
            raise
        raise HTTPException(422, f"{ONE_FILE} ({error.detail})") from None
    try:
        files = [part for _, part in form.multi_items() if not isinstance(part, str)]
        if len(files) != 1 or form.keys() & {"conf", "iou", "classes"}:
            raise HTTPException(422, ONE_FILE)
        yield files[0].file
    finally:
        await form.close()


def _limited(request: Request, max_bytes: int) -> Request:
    """The same request, with a body that fails if it is broken off or too long."""
    size, stated = 0, int(request.headers.get("content-length", 0))

    async def receive() -> Message:
        nonlocal size
        if stated <= max_bytes:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "the upload was broken off")
            if (size := size + len(message.get("body", b""))) <= max_bytes:
                return message
        raise HTTPException(413, f"a request may have at most {max_bytes:,} bytes")

    return Request(request.scope, receive)
