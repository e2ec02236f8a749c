"""How long a caller waits, from arrays in host memory to `Detections`."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec import Struct

from yolo_deploy.images.find import spread
from yolo_deploy.images.preprocess import to_network_input
from yolo_deploy.images.read import ImageLike, Pixels, read_picture
from yolo_deploy.images.textures import textured
from yolo_deploy.intervals import median_of, ratio_of
from yolo_deploy.measure.machine import watch_other_load
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Size
from yolo_deploy.timing import interleave, repeat

IMAGES = 8
MIN_ROUNDS = 10
DEVICE_EVERY = 5  # rounds
TURN_SECONDS = 0.02  # fast models make several calls a turn, as they do in an application
# After another runtime's turn, that runtime's threads spin for a while and the caches are cold. So
# a turn starts with calls that are not timed, unless one call is long enough to hide all that.
SETTLE_SECONDS, LONG_CALL_SECONDS = 0.01, 0.2
TIGHT = 1.04  # the ratio of an interval's ends, which is 2% each way
TAIL_SAMPLES = 5  # a percentile is given only with this many samples above it
BUSY = 0.1  # the share of our cores that others may take before the times are unreliable
# How far two loads of one file can differ in every round, by where their memory and threads lie
QUIET_BIAS, LEAST_BUSY_BIAS = 0.03, 0.5


class Conditions(Struct, frozen=True):
    """How a timing went."""

    rounds: int
    seconds: float
    other_load: float  # the share of the cores' time that other processes took
    busy: bool  # whether that makes the times unreliable
    tight: bool  # false if the time ran out before every interval was within 2% each way

    @property
    def bias(self) -> float:
        """The error that a ratio of two times may have in every round."""
        if not self.busy:
            return QUIET_BIAS
        # One model's threads may keep the cores to themselves, and the other's get what is left.
        return max(1 / max(1 - self.other_load, 0.01) - 1, LEAST_BUSY_BIAS)

    @property
    def warning(self) -> str | None:
        """Why the times cannot be trusted, if that is so."""
        if not self.busy:
            return None
        return (
            f"The times are unreliable, because other processes took {self.other_load:.0%} of the "
            "CPU while they were measured. Measure again when the machine is idle."
        )


@dataclass
class Case:
    """One runner at one batch size and number of callers, with what was measured of it."""

    runner: Runner
    images: Sequence[Pixels]
    batch: int = 1
    callers: int = 1
    latencies: list[float] = field(default_factory=list)  # the seconds of every call
    rounds: list[float] = field(default_factory=list)  # the median latency of each turn
    rates: list[float] = field(default_factory=list)  # images a second in each turn
    device_seconds: list[float] = field(default_factory=list)  # empty on the CPU

    @property
    def median_ms(self) -> float:
        """Of the turns' medians, so that each round counts alike."""
        return 1000 * statistics.median(self.rounds)

    def percentile_ms(self, percent: int) -> float | None:
        """A high percentile of all the calls, or None if there are too few to tell."""
        if len(self.latencies) * (100 - percent) < 100 * TAIL_SAMPLES:
            return None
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
        return max(self.median_ms - self.device_ms, 0)

    @property
    def images_per_second(self) -> float:
        """Of all callers together, in a median turn."""
        return statistics.median(self.rates)

    def take_turn(self, pool: ThreadPoolExecutor) -> None:
        """Let each caller make at least one timed call. Some turns time a GPU's part too."""
        if not self.rounds or self.rounds[-1] < LONG_CALL_SECONDS:
            repeat(partial(self.runner.predict_batch, self._batch()), SETTLE_SECONDS)
        start = time.perf_counter()
        latencies = self.call_for_a_turn(pool)
        self.rates.append(len(latencies) * self.batch / (time.perf_counter() - start))
        if self.runner.device != "cpu" and len(self.rounds) % DEVICE_EVERY == 0:
            self._time_device()
        self.latencies += latencies
        self.rounds.append(statistics.median(latencies))

    def call_for_a_turn(self, pool: ThreadPoolExecutor) -> list[float]:
        """Let all callers call at once for one turn, and return the seconds of every call."""
        call = partial(self.runner.predict_batch, self._batch())
        seconds = [TURN_SECONDS * self.callers] * self.callers
        turns = (map if self.callers == 1 else pool.map)(partial(repeat, call), seconds)
        return list(itertools.chain(*turns))

    def _time_device(self) -> None:
        runner, step = self.runner, self.runner.metadata.max_batch
        frames = [runner.prepare(image).pixels for image in self._batch()]
        batches = (frames[start : start + step] for start in range(0, len(frames), step))
        self.device_seconds.append(sum(runner.device_seconds(each) or 0 for each in batches))

    def _batch(self) -> list[Pixels]:
        """This round's images. Every case has the same, since a larger photo takes longer."""
        first = len(self.rounds)
        return [self.images[(first + offset) % len(self.images)] for offset in range(self.batch)]


def frames_to_time(
    images: Sequence[ImageLike], metadata: Metadata, frame_size: Size | None = None
) -> list[Pixels]:
    """Some of the images as arrays of their own size or, if there are none, textures."""
    if not len(images):
        return textured(frame_size or metadata.input_size, IMAGES)
    pictures = map(read_picture, spread(images, IMAGES))
    if size := metadata.source_size:  # the model takes no other size
        return [to_network_input(picture, size, metadata.spec.dialect) for picture in pictures]
    return [np.asarray(picture) for picture in pictures]


def measure(
    cases: Sequence[Case],
    seconds: float,
    max_seconds: float,
    on_round: Callable[[float], None] = lambda done: None,
) -> Conditions:
    """Time new cases in turns for `seconds`, and then until the intervals are tight.

    It stops at `max_seconds`, unless it has yet to make 10 rounds. `on_round` gets the share done.
    """
    with ThreadPoolExecutor(max(case.callers for case in cases)) as pool:
        for case in cases:
            case.call_for_a_turn(pool)  # a warm-up
        start, other_load = time.perf_counter(), watch_other_load()
        interleave(
            [partial(case.take_turn, pool) for case in cases],
            MIN_ROUNDS,
            max_seconds,
            enough=lambda elapsed: elapsed >= seconds and _are_tight(cases),
            on_round=on_round,
        )
        elapsed, load = time.perf_counter() - start, other_load()
    return Conditions(len(cases[0].rounds), elapsed, load, load > BUSY, _are_tight(cases))


def _are_tight(cases: Sequence[Case]) -> bool:
    """Whether each median is known closely, and each ratio to the first case of its kind."""
    firsts = {(case.batch, case.callers): case for case in reversed(cases)}
    medians = (median_of(case.rounds) for case in cases)
    ratios = (ratio_of(case.rounds, firsts[case.batch, case.callers].rounds) for case in cases)
    return all(each.high <= TIGHT * each.low for each in itertools.chain(medians, ratios))
