"""How far two models find the same things, counted in both directions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolo_deploy.spec.reference import Found, overlap
from yolo_deploy.verify.selection import Noise, same_rows

PARTNER_IOU = 0.7
SCORE_SLACK = 0.05  # how far under the threshold a partner's score may lie
SLACK_SHARE = 0.2  # of a low threshold, which the whole slack would swallow
LOWEST_THRESHOLD = 0.005


class Agreement(NamedTuple):
    """Each side's detections over `conf`, and how many of them have a partner on the other."""

    conf: float
    reference: int
    reference_matched: int
    own: int
    own_matched: int


def judging_threshold(reference: Sequence[Found], conf: float) -> float:
    """`conf`, unless the reference seldom reaches it: then what leaves it a box an image."""
    scores = np.sort(np.concatenate([found.scores for found in reference]))[::-1]
    if len(scores) and 2 * (scores > conf).sum() < len(reference):
        weakest = float(scores[: len(reference)][-1])
        conf = min(conf, float(f"{0.95 * weakest:.2g}"))
    return max(conf, LOWEST_THRESHOLD)


def agreement(reference: Sequence[Found], own: Sequence[Found], conf: float) -> Agreement:
    """Compare each image's two lists, which must reach well below `conf`."""
    counts = [
        (*_count_partners(theirs, ours, conf), *_count_partners(ours, theirs, conf))
        for theirs, ours in zip(reference, own, strict=True)
    ]
    return Agreement(conf, *np.sum(counts, axis=0).tolist())


def _count_partners(side: Found, other: Found, conf: float) -> tuple[int, int]:
    close = overlap(side.boxes[:, None], other.boxes) >= PARTNER_IOU
    alike = (close & (side.classes[:, None] == other.classes)) | same_rows(side, other, Noise())
    strong_enough = other.scores >= conf - min(SCORE_SLACK, SLACK_SHARE * conf)
    has_partner = (alike & strong_enough).any(axis=1)
    counted = side.scores > conf
    return int(counted.sum()), int(has_partner[counted].sum())
