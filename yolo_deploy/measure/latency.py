"""How long a caller waits, from arrays in host memory to `Detections`."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from yolo_deploy.images.find import spread
from yolo_deploy.images.preprocess import to_network_input
from yolo_deploy.images.read import ImageLike, Pixels, read_picture
from yolo_deploy.images.textures import textured
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.timing import interleave, repeat

STAGES = ("prepare", "infer", "finish")
IMAGES = 8
WARM_UP_ROUNDS = 2
MIN_ROUNDS = 10
STAGE_EVERY = 5  # rounds
TURN_SECONDS = 0.02  # fast models make several calls a turn, as they do in an application


@dataclass
class Case:
    """One runner at one batch size and number of callers, with what was measured of it."""

    runner: Runner
    images: Sequence[Pixels]
    batch: int = 1
    callers: int = 1
    latencies: list[float] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)  # the median latency of each turn
    elapsed: float = 0.0
    stage_seconds: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))
    device_seconds: list[float] = field(default_factory=list)  # empty on the CPU

    def percentile_ms(self, percent: float) -> float:
        """A percentile of the time that a call took."""
        return 1000 * float(np.percentile(self.latencies, percent))

    @property
    def device_ms(self) -> float | None:
        """The median time that a GPU works on a call after the upload, by its own clock."""
        return 1000 * float(np.median(self.device_seconds)) if self.device_seconds else None

    @property
    def host_ms(self) -> float | None:
        """The rest of a median call. Several callers also wait for each other, so have none."""
        if self.device_ms is None or self.callers > 1:
            return None
        return max(self.percentile_ms(50) - self.device_ms, 0)

    @property
    def images_per_second(self) -> float:
        """Of all callers together."""
        return len(self.latencies) * self.batch / self.elapsed

    @property
    def stage_shares(self) -> dict[str, float]:
        """Each stage's fraction of a call."""
        total = sum(self.stage_seconds)
        return {name: part / total for name, part in zip(STAGES, self.stage_seconds, strict=True)}

    def take_turn(self, pool: ThreadPoolExecutor) -> None:
        """Let each caller make at least one timed call. Some turns time the stages too."""
        start = time.perf_counter()
        latencies = self.call_for_a_turn(pool)
        self.elapsed += time.perf_counter() - start
        self.latencies += latencies
        if len(self.rounds) % STAGE_EVERY == 0:
            self.time_stages()
            self.time_device()
        self.rounds.append(statistics.median(latencies))

    def time_stages(self) -> None:
        """Apart from the timed calls, so that those stay exactly what an application makes."""
        runner, images = self.runner, self._batch(0)[: self.runner.metadata.max_batch]
        marks = [time.perf_counter()]
        prepared = [runner.prepare(image) for image in images]
        marks.append(time.perf_counter())
        outputs = runner.infer([image.pixels for image in prepared], runner.thresholds())
        marks.append(time.perf_counter())
        for index, image in enumerate(prepared):
            runner.finish(outputs, index, image.original)
        marks.append(time.perf_counter())
        self.stage_seconds = (self.stage_seconds + np.diff(marks)).tolist()

    def time_device(self) -> None:
        """On a GPU, measure its part of one call."""
        runner, step = self.runner, self.runner.metadata.max_batch
        if runner.device != "cpu":
            frames = [runner.prepare(image).pixels for image in self._batch(0)]
            batches = (frames[start : start + step] for start in range(0, len(frames), step))
            self.device_seconds.append(sum(runner.device_seconds(each) or 0 for each in batches))

    def call_for_a_turn(self, pool: ThreadPoolExecutor) -> list[float]:
        """Let all callers call at once for one turn, and return the seconds of every call."""

        def call(caller: int) -> list[float]:
            batches = map(self._batch, itertools.count(len(self.latencies)))
            seconds = TURN_SECONDS * self.callers
            return repeat(lambda: self.runner.predict_batch(next(batches)), seconds)

        turns = (map if self.callers == 1 else pool.map)(call, range(self.callers))
        return list(itertools.chain(*turns))

    def _batch(self, first: int) -> list[Pixels]:
        return [self.images[(first + offset) % len(self.images)] for offset in range(self.batch)]


def frames_to_time(images: Sequence[ImageLike], metadata: Metadata) -> list[Pixels]:
    """Some of the images as arrays of their own size or, if there are none, textures."""
    if not len(images):
        return textured(metadata.input_size, IMAGES)
    pictures = map(read_picture, spread(images, IMAGES))
    if size := metadata.source_size:  # the model takes no other size
        return [to_network_input(picture, size, metadata.spec.dialect) for picture in pictures]
    return [np.asarray(picture) for picture in pictures]


def measure(cases: Sequence[Case], seconds: float, on_round: Callable[[float], None]) -> None:
    """Time the cases in turns for at least `seconds`. `on_round` gets the share that is done."""
    with ThreadPoolExecutor(max(case.callers for case in cases)) as pool:
        for case in cases:
            case.latencies, case.rounds, case.elapsed = [], [], 0.0
            for _ in range(WARM_UP_ROUNDS):
                case.call_for_a_turn(pool)
        turns = [partial(case.take_turn, pool) for case in cases]
        interleave(turns, MIN_ROUNDS, seconds, on_round=on_round)
