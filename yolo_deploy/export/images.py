"""The images of an export: those that calibrate INT8, and those that the check runs on."""

import logging
from collections.abc import Sequence

import numpy as np
from PIL import Image

from yolo_deploy.checks.baseline import digest
from yolo_deploy.errors import InputError, counted, option
from yolo_deploy.images.find import spread
from yolo_deploy.images.preprocess import to_network_input
from yolo_deploy.images.read import ImageLike, Pixels, read_image
from yolo_deploy.images.textures import textured
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tolerances import LEAST_IMAGES

log = logging.getLogger(__name__)

GENERATED_IMAGES = 6
MOST_IMAGES = 128  # for calibration, and again for the check
MOST_CALIBRATION_PIXELS = 8_000_000  # a layer's output is held for all the images at once
THUMBNAIL = 16  # pixels a side
LEAST_DIFFERENCE = 0.03  # of a thumbnail's range: two images differ if one pixel differs by more


def or_generated(images: Sequence[ImageLike], metadata: Metadata) -> Sequence[ImageLike]:
    """The images, or generated textures if there are none."""
    return images if len(images) else textured(metadata.input_size, GENERATED_IMAGES)


def sampled(images: Sequence[ImageLike], most: int = MOST_IMAGES) -> Sequence[ImageLike]:
    """At most `most` of the images, evenly spread."""
    if len(images) > most:
        log.info("Using %d of the %d images", most, len(images))
    return spread(images, most)


def at_network_size(image: ImageLike, spec: Spec) -> Pixels:
    """RGB `[H, W, 3]`, as the dialect resizes it."""
    return to_network_input(read_image(image), spec.size, spec.dialect)


def distinct(images: Sequence[ImageLike], spec: Spec) -> dict[str, ImageLike]:
    """The images by digest, leaving out any that looks like an earlier one, as a copy does."""
    kept: dict[str, ImageLike] = {}
    thumbnails = np.empty((len(images), 3 * THUMBNAIL**2), np.int16)
    for image in images:
        frame = at_network_size(image, spec)
        thumbnail = np.asarray(Image.fromarray(frame).resize((THUMBNAIL, THUMBNAIL))).ravel()
        differences = np.abs(thumbnails[: len(kept)] - thumbnail).max(axis=1)
        if (differences > LEAST_DIFFERENCE * np.ptp(thumbnail)).all():
            thumbnails[len(kept)] = thumbnail
            kept[digest(frame)] = image
    return kept


def split_for_int8(images: Sequence[ImageLike], spec: Spec) -> tuple[list[Pixels], list[ImageLike]]:
    """Return the calibration images, at the network's size, and the images for the check.

    Every other image calibrates, as far as memory allows. The two lists share no image.
    """
    different = list(distinct(sampled(images, 2 * MOST_IMAGES), spec).values())
    if len(different) < 2 * LEAST_IMAGES:
        raise InputError(
            "INT8 is calibrated on half of your images and judged on the other half. Give at "
            f"least {2 * LEAST_IMAGES} different ones with {option('images')}, not "
            f"{counted(len(different), 'image')}; 100 or more are better. Images that look the "
            "same count as one."
        )
    most = max(MOST_CALIBRATION_PIXELS // (spec.size.width * spec.size.height), LEAST_IMAGES)
    calibration = [at_network_size(image, spec) for image in spread(different[1::2], most)]
    return calibration, different[::2]
