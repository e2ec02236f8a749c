"""The service that a user would write: FastAPI around Pillow, stock ONNX Runtime and NumPy.

python -m benchmarks.plain_service MODEL.onnx
"""

import io
import socket
import sys
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from benchmarks.alternatives import nms
from benchmarks.frames import Bare
from yolo_deploy.spec import reference
from yolo_deploy.spec.artifacts import read_metadata


def main(model: Path) -> None:
    spec = read_metadata(model).spec
    network, app = Bare(model, spec), FastAPI()

    def find(body: bytes) -> dict:
        picture = Image.open(io.BytesIO(body)).convert("RGB")
        rows = reference.candidates(reference.decode(network.output(picture), spec), spec.dialect)
        kept = nms(rows.boxes, rows.scores, rows.classes)
        boxes = rows.boxes[kept].clip(0, 1) * np.tile(picture.size, 2)
        return {"xyxy": boxes.tolist(), "confidence": rows.scores[kept].tolist()}

    @app.post("/detect")
    async def detect(request: Request) -> dict:
        return await run_in_threadpool(find, await request.body())

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
