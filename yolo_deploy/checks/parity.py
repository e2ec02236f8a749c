"""The parity check: is the network right, and are decode and NMS right?

docs/explanation/parity.md explains it.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.matching import Agreement, agreement, judging_threshold, selection_fault
from yolo_deploy.errors import CheckError, InputError, counted, option
from yolo_deploy.images.find import image_name
from yolo_deploy.images.preprocess import resize_as_on_gpu, to_network_input
from yolo_deploy.images.read import ImageLike, Pixels, read_picture
from yolo_deploy.images.textures import extreme_images, textured
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec import reference
from yolo_deploy.spec.decoded import share_of_ties
from yolo_deploy.spec.metadata import DEFAULT_CONF, DEFAULT_MAX_DET, Parity
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.tolerances import (
    BATCH_DRIFT,
    DECODER_TIES,
    DECODER_TIES_IN_AN_IMAGE,
    LEAST_BOXES,
    LEAST_IMAGES,
    LIMITS,
    LOOSEST_LIMITS,
    LOW_CONF,
    MISSES,
    MOST_MISSES,
    RARE_TIES,
    Limits,
)

log = logging.getLogger(__name__)

EVERY_BATCH_UP_TO = 8
WORST_NAMED, WORST_KEPT = 3, 8  # photos: in a message, and for measuring the layers on


class ParityError(CheckError):
    """The artifact ran, and its results are wrong."""


class PrecisionError(ParityError):
    """A network in a lower precision is too far from its source."""

    worst_pixels: Sequence[Pixels] = ()  # the images with the largest errors, at the network's size
    precision = ""  # that the network ran in
    squared_error = 0.0  # its mean in the network's output, on those images

    def adding(self, lines: str) -> Self:
        """The same error, with more lines in its message."""
        self.args = (f"{self}\n{lines}",)
        return self


class _Probe(NamedTuple):
    frame: Pixels  # as the Runner's `infer` takes it
    expected: Floats  # the baseline's network output


def check_parity(
    runner: Runner,
    baseline: Baseline,
    images: Sequence[ImageLike],
    tolerance: float = 1.0,
    graph_resize: Callable[[Pixels], Pixels] | None = None,
    batch_sizes: Iterable[int] | None = None,
) -> Parity:
    """Return the record of a pass, or raise `ParityError`.

    Each image runs alone, and then in batches of several sizes unless `batch_sizes` says otherwise.
    `graph_resize` gives the pixels that a graph with a source size makes of one frame.
    Raises `InputError` if the images are too few for a verdict.
    """
    precision = max(runner.precision, baseline.precision, key=list(LIMITS).index)
    check = _Check(runner, baseline, _scaled(LIMITS[precision], tolerance), graph_resize)
    try:
        return _run_check(check, images, tolerance, batch_sizes)
    except PrecisionError as error:
        _find_worst_images(error, check, images)
        raise


def _run_check(
    check: "_Check",
    images: Sequence[ImageLike],
    tolerance: float,
    batch_sizes: Iterable[int] | None,
) -> Parity:
    runner, baseline, limits = check.runner, check.baseline, check.limits
    metadata = runner.metadata

    # Batches get neighbours that are unlike the images, however few or alike those are.
    texture, other = textured(metadata.input_size, 2)
    neighbours = [texture, other // 4]
    pool: list[tuple[_Probe, Floats]] = []
    theirs, ours, detections = [], [], 0
    for image in images:
        probe, exact = check.read(image)
        ((output, found),) = check.run([probe])
        theirs.append(check.detect(exact.expected))
        ours.append(check.detect(output))
        detections += len(found.scores)
        if len(pool) < metadata.max_batch:
            pool.append((probe, output))
    boxes_compared = check.settle_what_counts()
    faint_misses = check.faint_misses / (check.clear.count + check.faint.count)
    _hold_to_other_runtime(faint_misses, check)
    own_conf, _ = metadata.default_thresholds
    low_conf, high_conf = sorted([own_conf, DEFAULT_CONF])
    agreed = agreement(theirs, ours, judging_threshold(theirs, low_conf))
    if not limits:
        _require_enough(agreed, len(images), baseline.name)
        for each in (agreed, agreement(theirs, ours, high_conf)):
            _judge_detections(each, tolerance, check)

    for place, probe in enumerate(map(check.prepare, neighbours)):
        pool.insert(3 * place + 1, (probe, check.run([probe])[0][0]))
    members = itertools.cycle(pool)
    sizes = tuple(batch_sizes or _batch_sizes(metadata.max_batch))
    for size in sizes:
        check.run_batch(list(itertools.islice(members, size)))
    if runner.precision == "fp16":
        check.run_extremes()

    return Parity(
        against=baseline.name,
        runtime=runner.runtime,
        device=runner.device,
        precision=runner.precision,
        tolerance=tolerance,
        images=len(images),
        boxes_compared=boxes_compared,
        score_error=check.errors.scores,
        box_error=check.errors.boxes,
        nms_detections=detections,
        reference_detections=agreed.reference,
        matched_detections=agreed.reference_matched,
        resize_error=check.resize_error,
        runtimes=(check.where,),
        faint_misses=faint_misses,
        largest_batch=max(sizes, default=1),
        batch_sizes=tuple(sorted({1, *sizes})),
        conf=agreed.conf,
        own_detections=agreed.own,
        matched_own_detections=agreed.own_matched,
    )


@dataclass
class _Errors:
    """How many boxes were compared, and their largest errors."""

    count: int = 0
    scores: float = 0.0
    boxes: float = 0.0

    def add(self, scores: Floats, boxes: Floats) -> None:
        self.count += len(scores)
        self.scores = float(scores.max(initial=self.scores))
        self.boxes = float(boxes.max(initial=self.boxes))


@dataclass
class _Check:
    """Runs images, raises at the first wrong result, and keeps the largest errors."""

    runner: Runner
    baseline: Baseline
    limits: Limits | None
    graph_resize: Callable[[Pixels], Pixels] | None
    clear: _Errors = field(default_factory=_Errors)  # of the boxes that always count
    faint: _Errors = field(default_factory=_Errors)  # of boxes under `LOW_CONF` on both sides
    faint_misses: int = 0  # faint boxes that are past the limits
    only_faint: bool = False  # whether the images gave no other boxes to compare
    resize_error: int | None = None
    # For each run of a network with a decode function: the rows' scores, and which rows are ties
    ties: list[tuple[Floats, NDArray[np.bool_]]] = field(default_factory=list)
    overflowed: list[Pixels] = field(default_factory=list)  # frames of extreme colours
    sound: set[int] = field(default_factory=set)  # hashes of the results that the loop gave too

    @property
    def where(self) -> str:
        return f"{self.runner.runtime} on {self.runner.device}"

    @property
    def thresholds(self) -> tuple[float, float]:
        return self.runner.metadata.fixed_thresholds or (LOW_CONF, self.runner.spec.dialect.iou)

    @property
    def errors(self) -> _Errors:
        held = [self.clear, self.faint] if self.only_faint else [self.clear]
        return _Errors(
            sum(each.count for each in held),
            max(each.scores for each in held),
            max(each.boxes for each in held),
        )

    def settle_what_counts(self) -> int:
        """After the images have run alone, return how many boxes were held to the limits.

        A `forward` that picks each cell's better box may pick the other one in a tie between two
        confs of next to nothing. So faint boxes count only where there are no others.
        """
        self.only_faint = not self.clear.count
        self._hold_to_limits(batch=1)
        if self.limits:
            self._hold_ties_to(RARE_TIES + DECODER_TIES * self.limits.scores, self.ties, batch=1)
        if count := sum(int(tied[scores >= LOW_CONF].sum()) for scores, tied in self.ties):
            rows = counted(count, "row")
            log.info("Near ties in the decode function changed %s in %s", rows, self.where)
        return self.errors.count

    def read(self, image: ImageLike) -> tuple[_Probe, _Probe]:
        """An image as the Runner resizes it, and as the exact resize does.

        The network is compared on the first. The detections are compared with the baseline's on
        the second, so that what a fast resize changes is counted.
        """
        picture, metadata = read_picture(image), self.runner.metadata
        exact = self.prepare(to_network_input(picture, metadata.input_size, metadata.spec.dialect))
        if metadata.source_size or picture.size == metadata.input_size:
            return exact, exact
        frame = np.asarray(self.runner.prepare(picture).pixels)  # a GPU takes it at its own size
        dialect = metadata.spec.dialect
        if dialect.resize == "opencv-area" and frame.shape != exact.frame.shape:
            in_kernel = to_network_input(frame, metadata.input_size, dialect, resize_as_on_gpu)
            self._hold_to_one_grey_level("the GPU's resize", in_kernel, exact.frame)
            return self.prepare(in_kernel)._replace(frame=frame), exact
        if self.runner.device != "cpu" or not metadata.uses_fast_resize:
            return exact._replace(frame=frame), exact
        self._hold_to_one_grey_level("the fast resize", frame, exact.frame)
        return self.prepare(frame), exact

    def prepare(self, frame: Pixels) -> _Probe:
        spec, pixels = self.runner.spec, frame
        if self.graph_resize:
            pixels = self.graph_resize(frame)
            exact = to_network_input(frame, spec.size, spec.dialect)
            self._hold_to_one_grey_level("the graph's resize", pixels, exact)
        taken = pixels if self.baseline.size == spec.size else frame
        return _Probe(frame, self.baseline.finite_output(taken))

    def detect(self, output: Floats) -> Found:
        rows = max(self.runner.metadata.max_det, DEFAULT_MAX_DET)
        return reference.detect(output, self.runner.spec, LOW_CONF, self.thresholds[1], rows)

    def run(self, probes: Sequence[_Probe]) -> list[tuple[Floats, Found]]:
        """Each image's network output and detections, from one batch."""
        outputs = self.runner.infer([probe.frame for probe in probes], self.thresholds)
        if (outputs.counts < 0).any() or not np.isfinite(outputs.network_output).all():
            raise self.failure("the network's output is not finite", len(probes))
        results = []
        for probe, (count,), *rows, output in zip(probes, *outputs, strict=True):
            if any(row[count:].any() for row in rows):
                raise self.failure(
                    "rows past num_detections are not zero", len(probes), in_network=False
                )
            self._compare_networks(probe.expected, output)
            self._hold_to_limits(len(probes))
            self._hold_ties_to(DECODER_TIES_IN_AN_IMAGE, self.ties[-1:], len(probes))
            found = Found(*(row[:count] for row in rows))
            self._hold_to_plain_loop(output, found, len(probes))
            results.append((output, found))
        return results

    def run_batch(self, members: Sequence[tuple[_Probe, Floats]]) -> None:
        """Each member is an image with the output that it gave on its own."""
        results = self.run([probe for probe, _ in members])
        spec = self.runner.spec
        # Of a decode function's rows only the scores count, since a tie can change the rest.
        steady = np.s_[4 :: spec.cell_width] if spec.dialect.decoded else np.s_[:]
        for (probe, alone), (output, _) in zip(members, results, strict=True):
            expected = probe.expected[steady]
            allowed = BATCH_DRIFT * np.linalg.norm(alone[steady] - expected)
            allowed += 1e-3 * np.linalg.norm(expected)
            if not self.limits and np.linalg.norm(output[steady] - expected) > allowed:
                raise self.failure("an image's result is not what it is alone", len(members))

    def run_extremes(self) -> None:
        for frame in extreme_images(self.runner.metadata.input_size):
            if self.runner.infer([frame], self.thresholds).counts[0, 0] < 0:
                self.prepare(frame)  # which blames the baseline, if its own output is no better
                self.overflowed.append(frame)
                raise self.failure("the network overflows on a frame of extreme colours")

    def failure(self, reason: str, batch: int = 1, *, in_network: bool = True) -> ParityError:
        if batch > 1:
            reason = (
                f"in a batch of {batch}, {reason}. Each image was right on its own. If `forward` "
                f"mixes the images of a batch, export with {option('max_batch', 1)}"
            )
        is_lowered = in_network and batch == 1 and self.runner.precision != "fp32"
        return (PrecisionError if is_lowered else ParityError)(
            f"parity failed: in {self.where}, {reason}."
        )

    def _hold_to_one_grey_level(self, name: str, pixels: Pixels, exact: Pixels) -> None:
        error = int(np.abs(exact.astype(np.int16) - pixels).max())
        if error > 1:
            raise ParityError(f"parity failed: {name} is {error} grey levels from the exact resize")
        self.resize_error = max(self.resize_error or 0, error)

    def _hold_to_plain_loop(self, output: Floats, found: Found, batch: int) -> None:
        """The loop is slow on a large grid, and a batch often repeats a lone result bit for bit."""
        if (key := hash(tuple(array.tobytes() for array in (output, *found)))) in self.sound:
            return
        if fault := selection_fault(output, found, self.runner.metadata, self.thresholds):
            raise self.failure(fault, batch, in_network=False)
        self.sound.add(key)

    def _compare_networks(self, expected: Floats, output: Floats) -> None:
        spec = self.runner.spec
        if spec.dialect.decoded:
            self._require_named_classes(expected)
            output = self._with_ties_undone(expected, output)
        scores, boxes, clear = self.box_errors(expected, output)
        self.clear.add(scores[clear], boxes[clear])
        self.faint.add(scores[~clear], boxes[~clear])
        if self.limits:
            wrong = (scores > self.limits.scores) | (boxes > self.limits.boxes)
            self.faint_misses += int(wrong[~clear].sum())

    def box_errors(
        self, expected: Floats, output: Floats
    ) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """For each box of the grid: its error in score and in place, and whether it is clear."""
        spec = self.runner.spec
        theirs, ours = (reference.decode(each, spec) for each in (expected, output))
        products = [grid.conf[..., None] * grid.classes[:, None] for grid in (theirs, ours)]
        scores = np.maximum(_error(theirs.conf, ours.conf), _error(*products).max(axis=-1))
        boxes = _error(theirs.boxes, ours.boxes).max(axis=-1)
        tested = np.max(products, axis=(0, -1))
        if "conf" in (spec.dialect.score, spec.dialect.threshold_on):
            tested = np.maximum(theirs.conf, ours.conf)
        clear = tested >= LOW_CONF
        if self.limits:  # a tie between a cell's boxes does not change its class values
            clear |= _error(theirs.classes, ours.classes).max(axis=1)[:, None] > self.limits.scores
        return scores, boxes, clear

    def _require_named_classes(self, expected: Floats) -> None:
        spec = self.runner.spec
        *_, scores, ids = expected.reshape(spec.cells, -1).T
        if len(odd := np.setdiff1d(ids[scores > 0], np.arange(len(spec.names)))):
            raise InputError(
                f"the decode function gives the class id {odd[-1]:g} for an image, and there are "
                f"{len(spec.names)} class names. Give the names with {option('names')}."
            )

    def _with_ties_undone(self, expected: Floats, output: Floats) -> Floats:
        """A decode function's rows, with the baseline's choice in each that may be a tie.

        A tie leaves the score as it is, unless the function gives a box under its own threshold a
        score of 0. So other scores are always held to the limits.
        """
        if not self.limits:
            return output
        theirs, ours = (each.reshape(self.runner.spec.cells, -1) for each in (expected, output))
        moved = _error(theirs[:, :4], ours[:, :4]).max(axis=1) > self.limits.boxes
        zeroed = (theirs[:, 4] == 0) != (ours[:, 4] == 0)
        tied = moved | zeroed | (theirs[:, 5] != ours[:, 5])
        self.ties.append((np.maximum(theirs[:, 4], ours[:, 4]), tied))
        undone = np.where(tied[:, None], theirs, ours)
        undone[~zeroed, 4] = ours[~zeroed, 4]
        return undone

    def _hold_ties_to(
        self, most: float, ties: Sequence[tuple[Floats, NDArray[np.bool_]]], batch: int
    ) -> None:
        if ties and (share := share_of_ties(*map(np.concatenate, zip(*ties, strict=True)))) > most:
            raise self.failure(
                f"the decode function gives another box or class than in {self.baseline.name} for "
                f"rows that hold {share:.0%} of all the score, and near ties explain {most:.0%}",
                batch,
            )

    def _hold_to_limits(self, batch: int) -> None:
        scores, boxes = self.errors.scores, self.errors.boxes
        if (limits := self.limits) and (scores > limits.scores or boxes > limits.boxes):
            raise self.failure(
                f"the network differs from {self.baseline.name} by {scores:.2g} in scores (limit "
                f"{limits.scores:.2g}) and {boxes:.2g} in boxes (limit {limits.boxes:.2g})",
                batch,
            )


def _find_worst_images(error: PrecisionError, check: _Check, images: Sequence[ImageLike]) -> None:
    """The check stopped at its first fault, so run every image, and tell the error of the worst."""
    runner, spec, limits = check.runner, check.runner.spec, check.limits

    def errors(image: ImageLike) -> tuple[float, str, float]:
        """A key to sort by, the error in words, and the output's mean squared error."""
        probe, _ = check.read(image)
        (output,) = runner.infer([probe.frame], check.thresholds).network_output
        if not np.isfinite(output).all():
            return math.inf, "the output is not finite", math.inf
        scores, boxes, clear = check.box_errors(probe.expected, output)
        score, box = scores.max(), boxes[clear].max(initial=0)
        squared = float(np.mean(np.square(output - probe.expected, dtype=float)))
        if not limits:  # boxes that nobody sees are far out in any INT8 network
            return score, f"{score:.2g} in scores", squared
        key = max(score / limits.scores, box / limits.boxes)
        return key, f"{score:.2g} in scores and {box:.2g} in boxes", squared

    named: list[tuple[str, ImageLike]]
    named = [("a frame of extreme colours", frame) for frame in check.overflowed]
    named += [(image_name(image, number), image) for number, image in enumerate(images, 1)]
    rows = sorted(((*errors(image), name, image) for name, image in named), key=lambda x: -x[0])
    _, words, squares, names, worst = zip(*rows[:WORST_KEPT], strict=True)

    error.worst_images = list(names[:WORST_NAMED])
    error.worst_pixels = [to_network_input(read_picture(x), spec.size, spec.dialect) for x in worst]
    error.precision = runner.precision
    error.squared_error = float(np.mean(squares))
    lines = (f"\n  {name}: {said}" for name, said in zip(error.worst_images, words, strict=False))
    error.adding(f"The largest errors are in these images:{''.join(lines)}")


def _hold_to_other_runtime(faint_misses: float, check: _Check) -> None:
    """Ties move faint boxes about as often in every runtime. A fault moves them in only one."""
    other = check.runner.metadata.parity
    if not other or other.runtime == check.runner.runtime:
        return
    if faint_misses > 2 * other.faint_misses + RARE_TIES:
        raise check.failure(
            f"the network differs from {check.baseline.name} in {faint_misses:.0%} of its boxes. "
            f"Their scores are faint here, but in {other.runtime} {other.faint_misses:.0%} differ"
        )


def _require_enough(agreed: Agreement, images: int, name: str) -> None:
    if not agreed.reference:
        raise InputError(
            f"{name} finds nothing in {counted(images, 'image')}, so INT8 cannot be judged. "
            f"Give at least {2 * LEAST_IMAGES} images that show its classes."
        )
    wanted = max(LEAST_IMAGES, math.ceil(images * LEAST_BOXES / agreed.reference))
    if images < wanted:
        raise InputError(
            f"too few images for a verdict on INT8: it takes {LEAST_IMAGES} that calibration did "
            f"not see and {LEAST_BOXES} boxes, and {name} finds {agreed.reference} in {images}. "
            f"Give at least {2 * wanted} such images to an export, or {wanted} new ones to verify."
        )


def _judge_detections(agreed: Agreement, tolerance: float, check: _Check) -> None:
    if max(agreed.reference, agreed.own) < LEAST_BOXES:
        return
    name, needed = check.baseline.name, 1 - min(MISSES * tolerance, MOST_MISSES)
    kept = agreed.reference_matched / agreed.reference if agreed.reference else 1.0
    genuine = agreed.own_matched / agreed.own if agreed.own else 1.0
    if min(kept, genuine) < needed:
        raise check.failure(
            f"INT8 keeps {kept:.0%} of the boxes of {name} over conf {agreed.conf:g}, and "
            f"{1 - genuine:.0%} of its own are new; {needed:.0%} must agree each way"
        )


def _scaled(limits: Limits | None, tolerance: float) -> Limits | None:
    """No tolerance goes past the loosest precision's limits."""
    return limits and Limits(*np.minimum(np.multiply(limits, tolerance), LOOSEST_LIMITS).tolist())


def _error(expected: Floats, actual: Floats) -> Floats:
    """Absolute up to 1 and relative above, since a raw output can be of any size."""
    errors: Floats = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
    return errors


def _batch_sizes(largest: int) -> list[int]:
    """Every small size, then each power of two, and the largest: the time grows in step with it."""
    powers = (2**power for power in range(1, largest.bit_length()))
    return sorted({*range(2, min(largest, EVERY_BATCH_UP_TO) + 1), *powers, largest} - {1})
