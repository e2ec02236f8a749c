"""An HTTP service whose requests share one Runner, and are batched when they wait together.

pip install fastapi python-multipart uvicorn
MODEL=model.onnx uvicorn --app-dir runtimes fastapi_service:app --limit-concurrency 64
curl -F image=@photo.jpg 'http://127.0.0.1:8000/detect?conf=0.3&classes=cat&classes=dog'
curl --data-binary @photo.jpg http://127.0.0.1:8000/detect
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from starlette.types import Message

import yolo_deploy

MAX_BYTES = 50_000_000
MAX_PIXELS = 52_000_000  # a small file can hold a huge image; this fits a 50-megapixel photo


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, yolo_deploy.Runner]]:
    # Loaded here, not on import, so that each worker process has its own.
    with yolo_deploy.load(os.environ["MODEL"], max_pixels=MAX_PIXELS) as runner:
        yield {"runner": runner}


app = FastAPI(lifespan=lifespan)


@app.post("/detect")
async def detect(
    request: Request,
    conf: float | None = None,
    iou: float | None = None,
    classes: Annotated[list[str] | None, Query()] = None,
) -> dict[str, Any]:
    """Find the objects in an image, sent as the body or as the one file of a multipart form."""
    image = await read_upload(limited(request))
    runner: yolo_deploy.Runner = request.state.runner
    try:
        found = await runner.predict_async(image, conf, iou, classes=classes)
    except yolo_deploy.InputError as error:
        raise HTTPException(422, str(error)) from error
    except yolo_deploy.RuntimeFailure as error:  # not the client's fault, nor its business
        logging.exception("detection failed")
        raise HTTPException(503, "the detector failed; the server's log has the cause") from error
    return found.to_dict()


async def read_upload(request: Request) -> bytes:
    """Always bytes: a Runner would take a client's text for the path of a file on the server."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await request.body()
    async with request.form() as form:
        files = [part for _, part in form.multi_items() if not isinstance(part, str)]
        if len(files) != 1 or form.keys() & {"conf", "iou", "classes"}:
            raise HTTPException(422, "send one file, and put conf, iou and classes in the URL")
        return await files[0].read()


def limited(request: Request) -> Request:
    """The same request, with a body that fails if it is broken off or passes `MAX_BYTES`."""
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        if message["type"] == "http.disconnect":  # or each would put a traceback in the log
            raise HTTPException(400, "the upload was broken off")
        size += len(message.get("body", b""))
        if size > MAX_BYTES:
            raise HTTPException(413, f"a request may have at most {MAX_BYTES:,} bytes")
        return message

    return Request(request.scope, receive)
