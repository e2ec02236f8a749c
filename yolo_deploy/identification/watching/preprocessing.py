"""Solving the preprocessing from what the function gives its network.

No resize or padding changes an image of the network's own size, so that image shows the order of
the channels, the mean and the std. With those undone, the inputs for images of odd shapes are
pixels again, and can be compared with those of each resize and letterbox.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from yolo_deploy.errors import InputError
from yolo_deploy.identification.detections import round_normalisations
from yolo_deploy.identification.search_space import (
    Change,
    changed,
    normalisation,
    product,
    variants,
)
from yolo_deploy.identification.watching.function import DetectFunction, ImageWriter
from yolo_deploy.images.preprocess import place, project_pixels, to_network_input
from yolo_deploy.images.read import Pixels, read_picture
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import choices
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Dialect, Size, Spec

# A wide image and a tall one that must shrink, and one that must grow, in sides of the input.
ODD_SHAPES = [(2.3, 1.3), (1.2, 1.9), (0.7, 0.45)]
PLACEMENTS: list[Change] = [
    {"letterbox": False, "pad_first": False},
    *product(
        letterbox=[True],
        pad_first=[False, True],
        letterbox_align=choices("letterbox_align"),
        letterbox_rounding=choices("letterbox_rounding"),
    ),
]
# Darknet's filter is in floats by itself.
FILTERS = [
    each
    for each in product(float_resize=[False, True], resize=choices("resize"))
    if each != {"float_resize": True, "resize": "darknet"}
]
FP32_LEVELS = 1e-3  # what FP32 arithmetic can do to a pixel, in grey levels


def solve_preprocessing(function: DetectFunction, images: ImageWriter) -> Dialect:
    """The preprocessing that comes nearest to the function's. `input_error` says how near."""
    size = function.network.size
    spec = Spec(dialect=Dialect(name="identified"), names=("0",), grid=1, size=size)
    plain = images.noise(size)
    spec = _with_normalisation(spec, _pixels(plain), function.input_for(plain))

    paths = [images.noise(each) for each in _odd_sizes(spec)]
    seen = [(_pixels(path), function.input_for(path)) for path in paths]
    # Wherever a wide image is placed, it leaves the last corner to the padding.
    corner = _levels(seen[0][1], spec.dialect)[:, -1, -1].round().clip(0, 255).astype(int)
    pad_value = np.resize(corner[::-1] if spec.dialect.channels == "bgr" else corner, 3)
    placements = [each | {"pad_value": tuple(pad_value.tolist())} for each in PLACEMENTS]

    def error(each: Spec) -> float:
        return sum(float(input_error(*pair, each).mean()) for pair in seen)

    # Even with the wrong filter the right placement comes near, and a second round settles both.
    for changes in (placements, FILTERS) * 2:
        spec = min(variants(spec, changes), key=error)
        if changes is FILTERS and error(spec) < len(seen) * FP32_LEVELS:
            break
    return spec.dialect


def input_error(pixels: Pixels, planes: Floats, spec: Spec, *, rounded: bool = False) -> Floats:
    """How far the function's input to its network is from the dialect's, in grey levels.

    With `rounded`, the dialect's pixels are the whole grey levels that a Runner makes.
    """
    resize = to_network_input if rounded else project_pixels
    ours = _channels(resize(pixels, spec.size, spec.dialect), spec.dialect)
    errors: Floats = np.abs(_levels(planes, spec.dialect) - ours)
    return errors


def _with_normalisation(spec: Spec, pixels: Pixels, planes: Floats) -> Spec:
    """The order of the channels, and the roundest mean and std, that give the planes."""

    def error(each: Spec) -> float:
        return float(input_error(pixels, planes, each).mean())

    orders = ["grey"] if len(planes) == 1 else ["rgb", "bgr"]
    fits = (fit for order in orders for fit in _line_fit(spec, order, pixels, planes))
    fitted = min(fits, key=error, default=changed(spec, {"channels": orders[0]}))
    limit = 1.1 * error(fitted) + FP32_LEVELS
    return next((each for each in round_normalisations(fitted) if error(each) < limit), fitted)


def _line_fit(spec: Spec, channels: str, pixels: Pixels, planes: Floats) -> Iterator[Spec]:
    """The mean and std of the least-squares line from pixels to planes, if a dialect allows it."""
    spec = changed(spec, {"channels": channels})
    pairs = zip(_channels(pixels, spec.dialect), planes, strict=True)
    slope, offset = np.transpose(
        [np.polyfit(x.ravel(), y.ravel().astype(float), 1) for x, y in pairs]
    )
    with suppress(InputError), np.errstate(all="ignore"):
        yield changed(spec, normalisation(255.0, -offset / slope / 255, 1 / slope / 255))


def _odd_sizes(spec: Spec) -> Iterator[Size]:
    """A size near each odd shape at which the most letterboxes differ."""
    dialects = [each.dialect for each in variants(spec, PLACEMENTS)]
    for shape in ODD_SHAPES:
        width, height = np.ceil(np.multiply(spec.size, shape)).astype(int).tolist()
        near = (Size(width + x, height + y) for x, y in itertools.product(range(6), repeat=2))
        yield max(near, key=lambda size: len({place(size, spec.size, each) for each in dialects}))


def _pixels(path: Path) -> Pixels:
    return np.asarray(read_picture(path))


def _channels(pixels: Floats | Pixels, dialect: Dialect) -> Floats:
    """`[C, H, W]`: the grey levels of the channels that the network takes."""
    unscaled = Dialect(name="levels", channels=dialect.channels, divisor=1)
    planes: Floats = reference.normalise(pixels[None], unscaled)[0]  # type: ignore[arg-type]
    return planes.astype(float)


def _levels(planes: Floats, dialect: Dialect) -> Floats:
    """`[C, H, W]`: the grey levels that the dialect's normalisation turns into these planes."""
    mean, std = np.array([dialect.mean, dialect.std])[:, : len(planes), None, None]
    levels: Floats = (planes * std + mean) * dialect.divisor
    return levels
