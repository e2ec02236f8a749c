"""A photo's network output as one spec reads it, with the user's detections traced back into it."""

import numpy as np

from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Ints
from yolo_deploy.spec.spec import Dialect, Spec
from yolo_deploy.verify.expected.file import Photo
from yolo_deploy.verify.selection import Offered, Sources


class Decoded(Offered):
    """Every box and score that the network offers for a photo, and the nearest to the user's."""

    def __init__(self, photo: Photo, output: Floats, spec: Spec) -> None:
        super().__init__(output, spec, photo.size)
        self.photo = photo
        self.theirs = self.trace(photo.found)

    def box_errors(self, sources: Sources | None = None) -> Floats:
        """`[n, 4]`: our boxes less the user's."""
        cell, box, _ = sources or self.theirs
        errors: Floats = self.boxes[cell, box] - self.photo.found.boxes
        return errors

    def score_errors(self, sources: Sources | None = None) -> Floats:
        """`[n]`: our scores less the user's, relative to a raw score that is larger than 1."""
        wanted = self.photo.found.scores
        errors: Floats = self.scores[sources or self.theirs] - wanted
        return errors / np.maximum(np.abs(wanted), 1)

    def class_gaps(self) -> Floats:
        """`[n]`: how far each of the user's classes is from being its cell's top class."""
        cell, _, label = self.theirs
        gaps: Floats = self.grid.classes[cell].max(axis=1) - self.grid.classes[cell, label]
        return gaps

    def ranks(self) -> Ints:
        """`[n]`: each of the user's boxes' place by score among all of the photo's."""
        best = self.scores.max(axis=-1).ravel()
        ranks: Ints = 1 + (best > self.scores[self.theirs][:, None]).sum(axis=1)
        return ranks

    def overlaps(self, first: Sources, second: Sources, dialect: Dialect) -> Floats:
        """`[n, m]`: the overlaps that NMS sees, or -1 for a pair that it does not compare."""
        boxes = self.grid.boxes.clip(0, 1) if dialect.clip_before_nms else self.grid.boxes
        one, other = boxes[first.cell, first.box], boxes[second.cell, second.box]
        shared = reference.overlap(one[:, None], other, dialect.overlap)
        compared = (first.label[:, None] == second.label) | (dialect.nms_scope == "all")
        return np.where(compared, shared, -1)
