"""How far two models find the same boxes in the same photos."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.checks.matching import Noise, has_partner, least_partner_score, same_rows
from yolo_deploy.errors import InputError
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.find import image_name
from yolo_deploy.images.read import ImageLike
from yolo_deploy.intervals import Array, Interval, bootstrap, share_of
from yolo_deploy.measure.accuracy import Flags
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.tolerances import PARTNER_SLACK
from yolo_deploy.timing import OnStep


class Runs:
    """One model's detections in some photos at any threshold, from as few runs as it needs."""

    def __init__(
        self, name: str, runner: Runner, images: Sequence[ImageLike], on_step: OnStep
    ) -> None:
        self.name, self.runner, self.images, self._on_step = name, runner, images, on_step
        self._made: dict[float, list[Detections]] = {}

    def at(self, conf: float) -> list[Detections]:
        """What `predict` gives with this `conf` or, if the model's is fixed, with that."""
        if fixed := self.runner.metadata.fixed_thresholds:
            conf = fixed[0]
        lowest = min(self._made, default=conf)
        if lowest < conf and self.runner.spec.dialect.threshold_only_cuts:
            return [each[each.confidence > np.float32(conf)] for each in self._made[lowest]]
        if conf not in self._made:
            self._made[conf] = list(self._run(conf))
        return self._made[conf]

    def _run(self, conf: float) -> Iterator[Detections]:
        with closing(self.runner.stream(self.images, conf, errors="yield")) as stream:
            for done, (image, found) in enumerate(zip(self.images, stream, strict=True), 1):
                if isinstance(found, InputError):
                    photo = image_name(image, done)
                    raise InputError(f"{self.name} cannot run on {photo}: {found}") from found
                self._on_step(self.name, done / len(self.images))
                yield found


class Side(NamedTuple):
    """One model's detections in a photo, and which of them the other model finds too."""

    found: Detections
    shared: Flags
    narrowly: int  # how many of the rest the other model finds just under its threshold

    @property
    def alone(self) -> Detections:
        """The detections that the other model lacks."""
        return self.found[~self.shared]


class Photo(NamedTuple):
    """Both models' detections in one photo."""

    number: int  # its index among the images
    old: Side
    new: Side

    @property
    def difference(self) -> float:
        """The summed scores of the boxes that only one model finds."""
        return float(self.old.alone.confidence.sum() + self.new.alone.confidence.sum())


@dataclass(frozen=True)
class BoxAgreement:
    """The boxes that two models give at their thresholds, matched by class name and overlap."""

    photos: Sequence[Photo]
    old_conf: float
    new_conf: float

    @classmethod
    def of(cls, old: Runs, new: Runs, conf: float | None = None) -> Self:
        """Match the lists that each model gives with `conf`, which defaults to its own."""
        confs = [runs.runner.thresholds(conf)[0] for runs in (old, new)]
        names = np.unique([*old.runner.spec.names, *new.runner.spec.names])
        # A box may score just over one model's threshold and just under the other's.
        near = [x.at(least_partner_score(at)) for x, at in zip((old, new), confs, strict=True)]
        lists = zip(old.at(confs[0]), new.at(confs[1]), *near, strict=True)

        def side(own: Detections, *others: Detections) -> Side:
            ours, shown, weaker = (_found(each, names) for each in (own, *others))
            weaker = weaker.rows(same_rows(weaker, shown, Noise()).sum(axis=1) == 0)
            shared = has_partner(ours, shown)
            narrowly = has_partner(ours.rows(~shared), weaker, PARTNER_SLACK)
            return Side(own, shared, int(narrowly.sum()))

        photos = [
            Photo(index, side(one, other, near_other), side(other, one, near_one))
            for index, (one, other, near_one, near_other) in enumerate(lists)
        ]
        return cls(photos, *confs)

    @cached_property
    def counts(self) -> Array:
        """`[photos, 2, 3]`: each model's boxes that are shared, narrowly missed, and in all."""
        sides = [[(x.shared.sum(), x.narrowly, len(x.shared)) for x in y[1:]] for y in self.photos]
        return np.array(sides, np.float64)

    @cached_property
    def share(self) -> Interval | None:
        """The lesser share of either model's boxes that the other finds. None without boxes."""
        agreeing, boxes = _agreeing(self.counts.sum(axis=0))
        totals = [(int(x), int(y)) for x, y in zip(agreeing, boxes, strict=True) if y]
        if not totals:
            return None

        def lesser(draws: Array) -> Array:
            parts, wholes = _agreeing(np.tensordot(draws, self.counts, 1))
            shares: Array = np.where(wholes > 0, parts / wholes.clip(min=1), np.nan)
            return np.fmin(shares[:, :1], shares[:, 1:])

        # A bootstrap sees no doubt where all photos are alike, however few boxes they hold.
        (by_photo,) = bootstrap(lesser, len(self.photos))
        by_box = min((share_of(*total) for total in totals), key=lambda each: each.value)
        low, high = min(by_photo.low, by_box.low), max(by_photo.high, by_box.high)
        return Interval(by_box.value, low, high)

    def most_different(self, count: int) -> list[Photo]:
        """Up to `count` photos in which the models differ, from the one that differs most."""
        differing = (x for x in self.photos if not (x.old.shared.all() and x.new.shared.all()))
        return sorted(differing, key=lambda photo: -photo.difference)[:count]


def _agreeing(counts: Array) -> tuple[Array, Array]:
    """From `[..., 2, 3]`, each model's boxes that count as agreeing, and all its boxes.

    Noise tips boxes over a threshold in both directions, so narrow misses agree as far as they
    balance. Any more show that the scores or the threshold have moved.
    """
    shared, narrowly, boxes = np.moveaxis(counts, -1, 0)
    return shared + narrowly.min(axis=-1, keepdims=True), boxes


def _found(found: Detections, names: NDArray[np.str_]) -> Found:
    """With boxes in fractions of the image, and classes as places among the sorted `names`."""
    boxes = found.xyxy / np.tile(found.image_size, 2)
    return Found(boxes, found.confidence, np.searchsorted(names, found.class_name))
