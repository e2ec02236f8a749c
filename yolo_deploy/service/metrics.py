"""The service's figures, in Prometheus's form."""

import itertools
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from yolo_deploy.runner.stats import BOUNDS
from yolo_deploy.service.admission import Queue
from yolo_deploy.service.model import ServedModel

PATHS = {"/detect", "/model", "/metrics", "/health", "/ready", "/"}
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64)


def registry_for(model: ServedModel, queue: Queue) -> CollectorRegistry:
    """A registry with the Runner's stats, and the memory and CPU time of the process."""
    registry = CollectorRegistry()
    registry.register(_RunnerStats(model, queue))
    ProcessCollector(registry=registry)
    return registry


class CountRequests:
    """Middleware that counts the requests by path and status, and times them."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "yolo_deploy_requests", "Requests.", ["path", "status"], registry=registry
        )
        self._seconds = Histogram(
            "yolo_deploy_request_seconds",
            "From a request's headers to its answer.",
            ["path"],
            buckets=BOUNDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            # Only our own paths become labels, or a client could fill the memory with others.
            path = scope["path"] if scope.get("path") in PATHS else "other"
            self._requests.labels(path, status).inc()
            self._seconds.labels(path).observe(time.perf_counter() - start)


class _RunnerStats(Collector):
    def __init__(self, model: ServedModel, queue: Queue) -> None:
        self._model, self._queue = model, queue

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats()
        stages = HistogramMetricFamily(
            "yolo_deploy_stage_seconds", "Of an image or, for infer, a batch.", labels=["stage"]
        )
        for name, times in stats.stages.items():
            bounds, counts = [*map(str, BOUNDS), "+Inf"], itertools.accumulate(times.histogram)
            stages.add_metric([name], list(zip(bounds, counts, strict=True)), times.seconds)
        yield stages

        sizes = stats.batch_sizes
        buckets = [(str(x), sum(sizes[size] for size in sizes if size <= x)) for x in BATCH_BOUNDS]
        yield HistogramMetricFamily(
            "yolo_deploy_batch_size",
            "The images in a batch.",
            [*buckets, ("+Inf", sum(sizes.values()))],
            sum(size * count for size, count in sizes.items()),
        )
        yield GaugeMetricFamily(
            "yolo_deploy_queue_depth", "Images that wait or are being run.", self._queue.depth
        )
        yield CounterMetricFamily("yolo_deploy_images", "Images that were run.", stats.images)
        reloads = CounterMetricFamily("yolo_deploy_reloads", "Of the model.", labels=["outcome"])
        for outcome, count in self._model.reloads.items():
            reloads.add_metric([outcome], count)
        yield reloads
