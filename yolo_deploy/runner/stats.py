"""What a Runner has done so far: counts, batch sizes and the time of each stage."""

import bisect
import operator
import threading
import time
from collections import Counter

from msgspec import Struct, field

# `wait` is the time for which a queued call waits for a thread and for its batch to start.
STAGES = ("wait", "prepare", "infer", "finish")
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # seconds


class StageTimes(Struct):
    """How long one stage took. `infer` counts once a batch, and the others once an image."""

    seconds: float = 0.0  # in all
    # How often it took up to each of `BOUNDS` but more than the one before, and then longer
    histogram: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))

    @property
    def count(self) -> int:
        """How often the stage has run."""
        return sum(self.histogram)

    def __add__(self, other: "StageTimes") -> "StageTimes":
        histogram = list(map(operator.add, self.histogram, other.histogram))
        return StageTimes(self.seconds + other.seconds, histogram)


class Stats(Struct, kw_only=True):
    """What `Runner.stats` returns. Adding two gives their totals."""

    images: int = 0  # that got their detections
    failures: int = 0  # images that could not be read, or on which the runtime failed
    queue_depth: int = 0  # calls of `predict_async`, `submit` or a stream that are unfinished
    batch_sizes: dict[int, int] = {}  # how many batches of each size have run
    stages: dict[str, StageTimes] = field(default_factory=lambda: {x: StageTimes() for x in STAGES})

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(
            images=self.images + other.images,
            failures=self.failures + other.failures,
            queue_depth=self.queue_depth + other.queue_depth,
            batch_sizes=dict(Counter(self.batch_sizes) + Counter(other.batch_sizes)),
            stages={name: self.stages[name] + other.stages[name] for name in STAGES},
        )


class Recorder:
    """Collects a Runner's `Stats` from all its threads."""

    def __init__(self) -> None:
        self._stats = Stats()
        self._lock = threading.RLock()  # reentrant, since a signal handler may ask for the stats

    def stage(self, name: str, start: float, *, images: int = 0, batch: int = 0) -> None:
        """Record a stage that began at this `time.perf_counter`, and what it got done."""
        seconds = time.perf_counter() - start
        with self._lock:
            stats = self._stats
            stats.stages[name].seconds += seconds
            stats.stages[name].histogram[bisect.bisect_left(BOUNDS, seconds)] += 1
            stats.images += images
            if batch:
                stats.batch_sizes[batch] = stats.batch_sizes.get(batch, 0) + 1

    def failed(self, images: int = 1) -> None:
        """Count images that got an error."""
        with self._lock:
            self._stats.failures += images

    def snapshot(self, queue_depth: int) -> Stats:
        """A copy that later calls do not change."""
        with self._lock:
            return self._stats + Stats(queue_depth=queue_depth)
