"""Placing boxes on the upright image, which may not be the image that the labelling tool saw."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.datasets.annotation import RawAnnotation
from yolo_deploy.datasets.sample import Sample
from yolo_deploy.errors import InputError, counted
from yolo_deploy.images.read import EXIF_ORIENTATIONS, read_header
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

Boxes = NDArray[np.float64]

UNIT = Size(1, 1)
SLACK = 0.02  # of a side: tools let a box stick out a little


def upright_samples(annotations: Sequence[RawAnnotation]) -> list[Sample]:
    """Samples in pixels of the upright image. Raises `InputError` where that is not certain."""
    images = [_LabelledImage(*each, *read_header(each.sample.image)) for each in annotations]
    labelled = [image for image in images if image.sample.labels]
    _check_shrunk(labelled)
    ignores_exif = _tool_ignores_exif(labelled)
    return [image.placed(ignores_exif) if image.sample.labels else image.sample for image in images]


class _LabelledImage(NamedTuple):
    """What the labels say of an image, beside what its file says."""

    sample: Sample
    size: Size | None
    in_fractions: bool
    rotations: Sequence[float]
    # The fields above are a `RawAnnotation`, and those below come from the image's header.
    upright: Size
    orientation: int

    @property
    def stored(self) -> Size:
        swapped = EXIF_ORIENTATIONS[self.orientation].transpose
        return Size(self.upright.height, self.upright.width) if swapped else self.upright

    @property
    def labelled_as_stored(self) -> bool | None:
        """Whether the tool ignored this image's EXIF orientation, if the stated size shows it."""
        if not self.size:
            return None
        as_stored = _same_shape(self.size, self.stored)
        return None if as_stored == _same_shape(self.size, self.upright) else as_stored

    def placed(self, tool_ignores_exif: bool) -> Sample:
        as_stored = self.labelled_as_stored
        as_stored = tool_ignores_exif if as_stored is None else as_stored
        seen = self.stored if as_stored else self.upright
        if self.size and not _same_shape(self.size, seen):
            raise self.size_mismatch_error(
                "It was cropped, stretched or turned after it was labelled"
            )

        canvas = UNIT if self.in_fractions else self.size or seen
        self._check_inside(canvas)
        boxes = self.sample.boxes * (2 * [seen.width / canvas.width, seen.height / canvas.height])
        if any(self.rotations):
            boxes = _enclosing(boxes, self.rotations)
        if as_stored:
            boxes = _turned(boxes, self.orientation, self.upright)
        return replace(self.sample, boxes=boxes)

    def _check_inside(self, canvas: Size) -> None:
        """Raise `InputError` for a box outside the image, which is `canvas` in the boxes' units.

        If the image's size is certain, only a box's centre must lie inside, since people also box
        the part of an object that the edge cuts off.
        """
        boxes = self.sample.boxes
        if [0, 0] in boxes[:, 2:].tolist():
            raise InputError(
                f"{self.sample.annotation}: a box of {self.sample.image.name} is all zeros, which "
                "tools write where they have no box. Give the object its box, or remove it."
            )
        if self.in_fractions or self.size == self.upright:
            inside = _within((boxes[:, :2] + boxes[:, 2:]) / 2, canvas)
        else:
            inside = _within(boxes[:, 2:], canvas)
        if not inside:
            raise InputError(
                f"{self.sample.annotation}: a box lies outside the {self.size or self.upright} "
                f"image {self.sample.image}. Was it resized or turned after it was labelled?"
            )

    def size_mismatch_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.sample.annotation} is for a {self.size} image, and {self.sample.image} is "
            f"{self.upright}. {cause}, so the place of its boxes is not certain. "
            "Restore the image, or correct the size and the boxes."
        )


def _tool_ignores_exif(images: Sequence[_LabelledImage]) -> bool:
    """Whether the labelling tool showed images as stored, without their EXIF orientation.

    The stated size shows this for some turned images, and the others are taken to be alike.
    """
    turned = [image for image in images if image.orientation != 1]
    unknown = [image.sample for image in turned if image.labelled_as_stored is None]
    shown = {image.labelled_as_stored for image in turned} - {None}
    if unknown and len(shown) > 1:
        raise InputError(
            f"{unknown[0].annotation}: {unknown[0].image} has an EXIF orientation, which some of "
            "these labels follow and some ignore, so the place of its boxes is not certain"
        )
    if unknown and not shown:
        log.warning(
            "the boxes of %s with an EXIF orientation, such as %s, are taken to be those of the "
            "upright image. They are wrong if the labelling tool showed it unturned.",
            counted(len(unknown), "image"),
            unknown[0].image,
        )
    return shown == {True}


def _check_shrunk(images: Sequence[_LabelledImage]) -> None:
    """Raise `InputError` if images were shrunk, and their boxes may or may not have been too."""
    shrunk = [
        image
        for image in images
        if image.size and not image.in_fractions and max(image.upright) < 0.9 * max(image.size)
    ]
    if shrunk and all(_within(image.sample.boxes[:, 2:], image.upright) for image in shrunk):
        raise shrunk[0].size_mismatch_error("The labels fit both sizes")


def _within(points: Boxes, canvas: Size) -> bool:
    """Whether the points `[n, 2]` lie on a canvas of this size, give or take `SLACK`."""
    return all(
        abs(x / canvas.width - 0.5) <= 0.5 + SLACK and abs(y / canvas.height - 0.5) <= 0.5 + SLACK
        for x, y in points.tolist()  # for an image's few boxes, NumPy's calls take longer
    )


def _same_shape(first: Size, second: Size) -> bool:
    """Whether one is the other scaled, but for rounding to whole pixels."""
    small, large = sorted([first, second], key=max)
    scale = max(small) / max(large)
    return all(abs(side * scale - wanted) <= 1.5 for side, wanted in zip(large, small, strict=True))


def _enclosing(boxes: Boxes, degrees: Sequence[float]) -> Boxes:
    """The upright boxes around these, once each is rotated about its centre."""
    angles = np.radians(degrees)[:, None]
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    halves = halves * np.abs(np.cos(angles)) + halves[:, ::-1] * np.abs(np.sin(angles))
    return np.hstack([centres - halves, centres + halves])


def _turned(boxes: Boxes, orientation: int, upright: Size) -> Boxes:
    """Boxes on the stored image, moved to the upright image."""
    turn = EXIF_ORIENTATIONS[orientation]
    corners = boxes.reshape(-1, 2, 2)  # [n, corner, axis]
    if turn.transpose:
        corners = corners[..., ::-1]
    corners = np.where([turn.flip_columns, turn.flip_rows], np.array(upright) - corners, corners)
    return np.sort(corners, axis=1).reshape(-1, 4)
