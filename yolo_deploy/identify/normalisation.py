"""Fitting a mean, a std and a pad value that are on no list, by Gauss-Newton steps."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from yolo_deploy.identify.evidence import EXACT, Evidence
from yolo_deploy.identify.variations import (
    changed,
    nearby_normalisations,
    normalisation,
    product,
    variants,
)
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.expected.decoded import Decoded

# For the mean, the log of the std and the pad value, all as fractions of 255. Wide probes see past
# a network's small bumps, and narrow ones find what it is nearly blind to.
WIDE, NARROW = (0.005, 0.02, 4 / 255), (0.0005, 0.002, 2 / 255)
LEAPS = ([0], [0, -0.08, 0.08], [0, -0.1, 0.1])
LONGEST_STEPS = (0.25, 0.7, 0.5)
PAD_SCAN = product(pad_value=[(level,) * 3 for level in range(16, 256, 32)])
FINE = 0.005  # an error below which even what a network barely minds shows
MOST_STEPS = 8
LEAST_GAIN = 0.2  # in cost
CLEARLY_LESS = 3  # times less error than a common value has, for a fitted one to stand
ROUNDING_LOSS = 1.5  # times more error that rounding may add


def fit_normalisation(evidence: Evidence, spec: Spec) -> Spec:
    """Move the mean, std and pad value for as long as that brings the detections nearer."""
    spec = _descend(evidence, spec, WIDE)
    if evidence.error(spec) > FINE:
        # A network barely minds the contrast and the pad value, so steps lose their way there.
        if spec.dialect.letterbox:
            spec = evidence.best([spec, *variants(spec, PAD_SCAN)])
        while (
            evidence.cost(leapt := evidence.best(_leaps(spec))) < evidence.cost(spec) - LEAST_GAIN
        ):
            spec = _descend(evidence, leapt, WIDE)
    return _descend(evidence, spec, NARROW)


def plainest(evidence: Evidence, fitted: Spec) -> Spec:
    """A common normalisation or, if the fitted one is clearly better, that in few digits."""
    dialect, error = fitted.dialect, evidence.error(fitted)
    for common in sorted(variants(fitted, nearby_normalisations(dialect)), key=evidence.cost):
        if evidence.error(common) < CLEARLY_LESS * error:
            return common
    mean, std = np.multiply([dialect.mean, dialect.std], dialect.divisor)
    rounded = (
        normalisation(divisor, (mean / divisor).round(places) + 0.0, (std / divisor).round(places))
        for digits in range(2, 8)
        for divisor, places in ((255.0, digits), (1.0, digits - 2))
    )
    good = (
        each for each in variants(fitted, rounded) if evidence.error(each) < ROUNDING_LOSS * error
    )
    return next(good, fitted)


def _leaps(spec: Spec) -> Iterator[Spec]:
    """Long moves of the contrast and of the pad value, alone and together."""
    values = _values(spec)
    for leap in itertools.product(*LEAPS[: len(values)]):
        if any(leap):
            yield _with_values(spec, values + np.array(leap)[:, None])


def _descend(evidence: Evidence, spec: Spec, widths: Sequence[float]) -> Spec:
    for _ in range(MOST_STEPS):
        if evidence.is_exact(spec):
            break
        values, before = _values(spec), evidence.cost(spec)
        step = _step(evidence, spec, values, widths)
        # Noise in the slopes makes a step too short more often than too long.
        moved = (_with_values(spec, values + step * length) for length in (1, 2, 0.4))
        spec = evidence.best([spec, *moved])
        if evidence.cost(spec) > before - LEAST_GAIN:
            break
    return spec


def _values(spec: Spec) -> Floats:
    """`[2 or 3, channels]`: the mean, the log of the std, and a letterbox's pad value."""
    dialect = spec.dialect
    mean, std = np.multiply([dialect.mean, dialect.std], dialect.divisor / 255)
    rows = [mean, np.log(std)]
    if dialect.letterbox:
        rows.append(np.divide(dialect.pad_value, 255))
    return np.array(rows)[:, : dialect.input_channels]


def _with_values(spec: Spec, values: Floats) -> Spec:
    change = normalisation(255.0, values[0].clip(-1, 1), np.exp(values[1]))
    if spec.dialect.letterbox:
        pad_value = np.resize(values[2].clip(0, 1) * 255, 3).round().astype(int)
        change["pad_value"] = tuple(pad_value.tolist())
    return changed(spec, change)


def _step(evidence: Evidence, spec: Spec, values: Floats, widths: Sequence[float]) -> Floats:
    """The change that would cancel the errors if they were linear in the values."""
    start = evidence.decode(spec)

    def errors(decoded: list[Decoded]) -> Floats:
        """`[n, 5]`, always for the cells and boxes that matched at the start."""
        rows = [
            np.column_stack([each.box_errors(first.theirs), each.score_errors(first.theirs)])
            for each, first in zip(decoded, start, strict=True)
        ]
        return np.concatenate(rows)

    # Each value moves alone, but the channels of the padding move as one until the fit is fine.
    directions = np.eye(values.size).reshape(-1, *values.shape)
    if spec.dialect.letterbox and evidence.error(spec) > FINE:
        alone, padding = np.split(directions, [2 * values.shape[1]])
        directions = np.concatenate([alone, padding.sum(axis=0, keepdims=True)])
    probes = (
        directions * np.where(values < 0.5, 1, -1)[:, :1] * np.array(widths)[: len(values), None]
    )
    now = errors(start)
    slopes = [errors(evidence.decode(_with_values(spec, values + probe))) - now for probe in probes]

    # Boxes and scores each count by their own noise, and a detection that was mistaken by less.
    sizes = np.column_stack([np.abs(now[:, :4]).max(axis=1)] * 4 + [np.abs(now[:, 4])])
    weights = 1 / (np.maximum(sizes, np.median(sizes, axis=0)) + EXACT)
    matrix = (np.array(slopes) * weights).reshape(len(probes), -1).T
    amounts = np.linalg.lstsq(matrix, -(now * weights).ravel(), rcond=1e-4)[0]
    step = np.tensordot(amounts, probes, 1)
    too_long = np.abs(step).max(axis=1) / LONGEST_STEPS[: len(step)]
    shortened: Floats = step / max(1, too_long.max())
    return shortened
