"""The HTTP application: its paths, its API key, and the answer to each kind of failure."""

import asyncio
import hmac
import logging
from importlib.resources import files
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from yolo_deploy import __version__
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.service.admission import RETRY, Admission, Queue, while_connected
from yolo_deploy.service.metrics import CountRequests, registry_for
from yolo_deploy.service.model import ServedModel
from yolo_deploy.service.options import ServeOptions
from yolo_deploy.service.query import OPENAPI_QUERY, settings_of
from yolo_deploy.service.upload import OPENAPI_BODY, uploaded

log = logging.getLogger(__name__)

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'"
)


class Answer(BaseModel):
    """The objects in an image, by falling score. `Detections.from_dict` reads it."""

    xyxy: list[list[float]] = Field(description="x1, y1, x2, y2 in pixels of the upright image.")
    confidence: list[float]
    class_id: list[int]
    class_name: list[str]
    image_size: list[int] = Field(description="The width and the height.")
    truncated: bool = Field(description="Whether the list reached the model's max_det.")
    sha256: str = Field(description="Of the file of the model that gave this answer.")


class ModelInfo(BaseModel):
    """The model that is being served."""

    sha256: str
    runtime: str
    device: str
    precision: str
    metadata: dict[str, Any]


class Problem(BaseModel):
    """Why a request got no answer."""

    detail: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        413: "The request has too many bytes.",
        422: "The image or the query is bad, or the image has too many pixels.",
        503: "The queue is full or the detector has failed. Try again after Retry-After.",
        504: "The request took too long.",
    }.items()
}


def create_app(model: ServedModel, options: ServeOptions) -> FastAPI:
    """The application for a model that is loaded. FastAPI's own pages would fetch scripts."""
    app = FastAPI(title="yolo-deploy", version=__version__, docs_url=None, redoc_url=None)
    guarded = _guarded_by(options.key)
    queue = Queue(options.max_queue)
    registry = registry_for(model, queue)
    app.add_middleware(Admission, queue=queue, timeout=options.timeout)
    app.add_middleware(CountRequests, registry=registry)
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    @guarded.post(
        "/detect",
        operation_id="detect",
        response_model=Answer,
        responses=PROBLEMS,
        openapi_extra={"parameters": OPENAPI_QUERY, "requestBody": OPENAPI_BODY},
    )
    async def detect(request: Request) -> Response:
        """Find the objects in an image, sent as the body or as the one file of a form."""
        settings = settings_of(request)
        try:
            async with (
                asyncio.timeout(options.timeout),
                uploaded(request, options.max_bytes) as file,
                while_connected(request),
                queue.place(),  # only now, so that a slow upload keeps nobody out
            ):
                found, digest = await model.detect(
                    file, settings.conf, settings.iou, settings.classes
                )
        except TimeoutError:
            raise HTTPException(504, f"the request took over {options.timeout:g} s") from None
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        except (RuntimeFailure, MemoryError, OSError) as error:  # none is the client's business
            log.error("a request failed: %r", error)
            raise HTTPException(503, "the detector failed; its log says why", RETRY) from None
        answer = found.to_dict() | {"truncated": found.truncated, "sha256": digest}
        return Response(msgspec.json.encode(answer), media_type="application/json")

    @guarded.get("/model", operation_id="model")
    async def describe() -> ModelInfo:
        """The model's metadata, where it runs, and the SHA-256 of its file."""
        runner, digest = model.current
        return ModelInfo(
            sha256=digest,
            runtime=runner.runtime,
            device=runner.device,
            precision=runner.precision,
            metadata=msgspec.to_builtins(runner.metadata),
        )

    @guarded.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health", operation_id="health")
    async def health() -> dict[str, str]:
        """The process is alive."""
        return {"status": "alive"}

    @app.get("/ready", operation_id="ready", responses={503: PROBLEMS[503]})
    async def ready() -> dict[str, str]:
        """The model is loaded, and the queue has room."""
        queue.require_room()
        return {"status": "ready"}

    @app.get("/", include_in_schema=False)
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})

    app.include_router(guarded)
    return app


def _guarded_by(key: str) -> APIRouter:
    """A router whose paths need the key, if there is one."""

    async def check(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        # HTTP's headers are read as Latin-1, so this gives back the bytes that the client sent.
        if not given or not hmac.compare_digest(given.credentials.encode("latin-1"), key.encode()):
            reason = "send the API key in the header `Authorization: Bearer KEY`"
            raise HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})

    if not key:
        return APIRouter()
    refusal = {"model": Problem, "description": "The API key is missing or wrong."}
    return APIRouter(dependencies=[Depends(check)], responses={401: refusal})
