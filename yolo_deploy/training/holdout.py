"""Which images are trained on, and which are kept apart to choose the best epoch."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from yolo_deploy.datasets import Sample, open_labels
from yolo_deploy.datasets.sample import without
from yolo_deploy.errors import InputError, option
from yolo_deploy.training.options import DEFAULT_HOLD_OUT


class TrainingData(NamedTuple):
    """The images to train on and to validate on. No image is in both lists."""

    training: list[Sample]
    validation: list[Sample]  # empty only if the caller holds nothing out
    validation_name: str


def split_data(
    path: Path, split: str | None, val_split: str | None, hold_out: float | None
) -> TrainingData:
    """Validate on `val_split`, or else on the data's val split, or else on a share of `split`.

    `hold_out` is that share. Giving it leaves the data's own val split aside.
    """
    data = open_labels(path)
    split = data.split_to_train(split)
    samples = data.read(split)
    if not any(map(_has_objects, samples)):
        raise InputError(f"{data.describe(split)} holds no object to learn")

    if val_split:
        chosen: str | None = data.split_named(val_split)
    else:
        chosen = data.split_of_kind("val") if hold_out is None else None
    if chosen:
        validation = data.read(chosen)
        if not any(map(_has_objects, validation)):
            raise InputError(f"{data.describe(chosen)} holds no object to find")
        if training := without(samples, validation):
            return TrainingData(training, validation, chosen)
        if val_split:
            raise InputError(f"every training image is also in {data.describe(chosen)}")
    return _hold_out(samples, DEFAULT_HOLD_OUT if hold_out is None else hold_out)


def _hold_out(samples: Sequence[Sample], share: float) -> TrainingData:
    """Hold out the same images in every run, but never the last training image of a class."""
    wanted = max(1, round(share * len(samples))) if share else 0
    shuffled = sorted(samples, key=lambda sample: hashlib.sha256(_name(sample)).digest())
    classes_seen: set[str | int] = set()
    spare = []
    for sample in shuffled:
        if _classes(sample) <= classes_seen:
            spare.append(sample)
        classes_seen |= _classes(sample)
    # An image with objects comes first, so that there is something to score.
    first = next(filter(_has_objects, spare), None)
    if wanted and not first:
        raise InputError(
            "there are too few labelled images to hold any out; "
            f"{option('hold_out', 0)} trains on them all"
        )
    validation = sorted(spare, key=lambda sample: sample is not first)[:wanted]
    return TrainingData(without(samples, validation), validation, "held-out")


def _name(sample: Sample) -> bytes:
    return sample.image.name.encode(errors="surrogateescape")


def _classes(sample: Sample) -> set[str | int]:
    return {label for label, hard in zip(sample.labels, sample.difficult, strict=True) if not hard}


def _has_objects(sample: Sample) -> bool:
    return not sample.difficult.all()
