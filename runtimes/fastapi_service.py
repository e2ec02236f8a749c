"""An HTTP service whose threads share one Runner.

pip install fastapi uvicorn
MODEL=model.onnx uvicorn --app-dir runtimes fastapi_service:app
curl --data-binary @photo.jpg 'http://127.0.0.1:8000/detect?conf=0.3'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

import yolo_deploy

MAX_BYTES = 50_000_000


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, yolo_deploy.Runner]]:
    # Loaded here, not on import, so that each worker process has its own.
    with yolo_deploy.load(os.environ["MODEL"]) as runner:
        yield {"runner": runner}


app = FastAPI(lifespan=lifespan)


@app.post("/detect")
async def detect(
    request: Request, conf: float | None = None, iou: float | None = None
) -> dict[str, Any]:
    image = bytearray()
    async for chunk in request.stream():
        image += chunk
        if len(image) > MAX_BYTES:
            raise HTTPException(413, f"an image may have at most {MAX_BYTES:,} bytes")
    runner: yolo_deploy.Runner = request.state.runner
    try:
        found = await run_in_threadpool(runner.predict, image, conf, iou)
    except yolo_deploy.YoloDeployError as error:
        raise HTTPException(422, str(error)) from error
    return found.to_dict()
