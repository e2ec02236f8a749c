"""Where the time of a call goes: by stage, and by layer as the runtime's own profiler sees it."""

import itertools
import logging
import re
import statistics
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.images.read import ImageLike, Pixels, read_image
from yolo_deploy.runner.runner import Runner
from yolo_deploy.timing import interleave

log = logging.getLogger(__name__)

SLOWEST = 10  # layers
SECONDS, FEWEST_RUNS, MOST_RUNS = 0.5, 7, 40

# How a node's name starts, and its stage. Files of formats 1 and 2 do not part decode from NMS.
STAGE_OF = {
    "resize": "resize",
    "normalise": "normalise",
    "network": "network",
    "decode": "decode",
    "postprocess/decode": "decode",
    "postprocess/nms": "NMS",
    "postprocess": "decode and NMS",
}
# A runtime may put words of its own around the name of a node that it has rewritten.
SCOPE = re.compile(rf"(?<![a-z])({'|'.join(STAGE_OF)})[/:]")
DECORATION = re.compile(r"^network[/:]|_nchwc$|_token_\d+$|/WithoutBiases$")
READING, REST, RESULTS = "reading", "rest of the runtime's call", "making Detections"
ORDER = (READING, *dict.fromkeys(STAGE_OF.values()), REST, RESULTS)


class Profile(Struct, frozen=True):
    """The median milliseconds of each part of one call."""

    batch: int
    stages_ms: dict[str, float]  # in the order of a call
    layers_ms: dict[str, float]  # the ten slowest, from the slowest


def profile(
    runner: Runner, frames: Sequence[Pixels], photos: Sequence[ImageLike], batch: int
) -> Profile:
    """Profile calls on the `frames`. Reading is timed on the `photos` that they came from."""
    batch = min(batch, runner.metadata.max_batch)
    to_read, to_prepare = itertools.cycle(photos or frames), itertools.cycle(frames)
    pixels, sizes = zip(*map(runner.prepare, itertools.islice(to_prepare, batch)), strict=True)
    outputs = runner.infer(pixels, runner.thresholds())
    steps: list[Callable[[], object]] = [
        lambda: [read_image(next(to_read)) for _ in range(batch)],
        lambda: [runner.prepare(next(to_prepare)) for _ in range(batch)],
        lambda: runner.infer(pixels, runner.thresholds()),
        lambda: [runner.finish(outputs, index, size) for index, size in enumerate(sizes)],
    ]
    reading, resize, infer, finish = map(statistics.median, interleave(steps, FEWEST_RUNS, SECONDS))

    layers = _layer_seconds(runner, batch, min(max(round(SECONDS / infer), FEWEST_RUNS), MOST_RUNS))
    layers = _without_overhead(layers, infer)
    stages = dict.fromkeys(ORDER, 0.0) | {READING: reading, "resize": resize, RESULTS: finish}
    for seconds, stage in zip(layers.values(), stages_of(list(layers)), strict=True):
        stages[stage] += seconds
    stages[REST] = max(round(infer - sum(layers.values()), 9), 0)

    slowest = sorted(layers, key=lambda name: -layers[name])[:SLOWEST]
    named = {DECORATION.sub("", name): layers[name] for name in slowest}
    stages = {stage: seconds for stage, seconds in stages.items() if seconds}
    return Profile(batch, _in_ms(stages), _in_ms(named))


def _layer_seconds(runner: Runner, batch: int, runs: int) -> dict[str, float]:
    """Each layer's median time, in running order. It is empty if the runtime reports none."""
    try:
        reports = runner.layer_seconds(batch, runs)
    except RuntimeFailure as error:
        log.warning("The profile has no layers: %s", error)
        return {}
    if not reports:
        log.warning("The profile has no layers, since this %s reports none.", runner.runtime)
        return {}
    return {name: statistics.median(x.get(name, 0) for x in reports) for name in reports[-1]}


def _without_overhead(layers: Mapping[str, float], call: float) -> dict[str, float]:
    """Make the layers fit in a call that was not profiled.

    A profiler adds about the same to each layer, which is at most what the fastest layer took.
    """
    excess = sum(layers.values()) - call
    if excess <= 0:
        return dict(layers)
    overhead = min(excess / len(layers), *layers.values())
    scale = call / (call + excess - overhead * len(layers))
    return {name: scale * (seconds - overhead) for name, seconds in layers.items()}


def stages_of(layers: Sequence[str]) -> list[str]:
    """The stage of each layer, given in running order.

    A layer that the runtime made up, or fused under a name of its own, is placed by its neighbours.
    """
    found = [scope and STAGE_OF[scope[1]] for scope in map(SCOPE.search, layers)]
    network = [index for index, stage in enumerate(found) if stage == "network"] or [0, len(found)]

    def by_place(index: int) -> str:
        if index < network[0]:
            return "normalise"
        if index < network[-1]:
            return "network"
        later_then_earlier = [*found[index:], *found[index : network[-1] : -1]]
        return next(filter(None, later_then_earlier), STAGE_OF["postprocess"])

    return [stage or by_place(index) for index, stage in enumerate(found)]


def _in_ms(seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: 1000 * each for name, each in seconds.items()}
