"""A network whose dialect is not known yet: the shapes that its output may have, and running it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from yolo_deploy.errors import InputError, option
from yolo_deploy.identification.search_space import PREPROCESSING_KEYS, RESIZE_KEYS, Change, only
from yolo_deploy.images.preprocess import project_pixels, to_network_input
from yolo_deploy.images.read import pixels_of, read_picture
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import DialectFile
from yolo_deploy.spec.fitting import BOX_COUNTS, fit, likely_grids
from yolo_deploy.spec.names import default_names
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Dialect, Size, Spec

FEWEST_CELLS = 9
BATCH = 8
LARGEST_OUTPUT = 1e6  # a wrong normalisation can blow a network up


class RawNetwork(Protocol):
    """A network without its preprocessing and decoding. `networks.network.Network` is one."""

    @property
    def size(self) -> Size:
        """The size of its input."""

    @property
    def channels(self) -> int:
        """The channels of its input."""

    @property
    def shape(self) -> Sequence[int]:
        """The shape of its output for one image."""

    @property
    def known(self) -> DialectFile | None:
        """What the user or the checkpoint says, which is tried first."""

    def run(self, planes: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[N, channels, H, W]` to `[N, width]`."""


class OutputCache:
    """Runs the network once for each image and preprocessing, however often it is decoded."""

    def __init__(self, network: RawNetwork) -> None:
        self.network = network
        self._outputs: dict[tuple[Dialect, Path], Floats] = {}
        self._resized = lru_cache(maxsize=200)(self._resize)

    def get(self, images: Sequence[Path], dialect: Dialect) -> list[Floats]:
        """The flat output for each image, when it is preprocessed as the dialect says."""
        preprocessing, resizing = only(dialect, PREPROCESSING_KEYS), only(dialect, RESIZE_KEYS)
        new = [each for each in dict.fromkeys(images) if (preprocessing, each) not in self._outputs]
        for start in range(0, len(new), BATCH):
            batch = new[start : start + BATCH]
            pixels = np.stack([self._resized(image, resizing) for image in batch])
            outputs = self.network.run(reference.normalise(pixels, preprocessing))
            outputs = np.nan_to_num(outputs).clip(-LARGEST_OUTPUT, LARGEST_OUTPUT)
            for image, output in zip(batch, outputs, strict=True):
                self._outputs[preprocessing, image] = output
        return [self._outputs[preprocessing, image] for image in images]

    def _resize(self, image: Path, dialect: Dialect) -> NDArray[Any]:
        """A resize in floats stays unrounded, so that the right dialect fits exactly."""
        resize = project_pixels if dialect.float_resize else to_network_input
        return resize(pixels_of(read_picture(image)), self.network.size, dialect)


def shapes(network: RawNetwork, names: Sequence[str] | None, least_classes: int = 1) -> list[Spec]:
    """A spec for each way to cut the output into cells, boxes and classes, and to order it."""
    known = network.known or DialectFile(Dialect(name="identified"))
    width = math.prod(network.shape)
    counts = [cells for cells in range(1, width // 6 + 1) if width % cells == 0]
    grids = [grid for cells in counts for grid in likely_grids(cells, network.size)]
    plain = Dialect(name="identified", channels="grey" if network.channels == 1 else "rgb")
    orders: list[Change] = [{"channels_first": False}, {"channels_first": True}]
    if len(network.shape) == 1:
        orders.append({"channels_first": False, "layout": "blocks"})

    found = []
    for boxes in dict.fromkeys((known.dialect.boxes, *BOX_COUNTS)):
        for grid in [known.grid] if known.grid else grids:
            classes = width // math.prod(grid) - 5 * boxes
            if classes < least_classes or (names and classes != len(names)):
                continue
            for order in orders:
                dialect = structs.replace(plain, boxes=boxes, **order)
                with suppress(InputError):
                    called = names or default_names(classes, known.names)
                    found.append(fit(dialect, called, network.size, network.shape, grid))
    if not found:
        classes_wanted = len(names) if names else f"at least {least_classes}"
        raise InputError(
            f"the network's output, {list(network.shape)} for each {network.size} image, is no "
            f"grid of boxes and {classes_wanted} classes. "
            f"Check {option('names')} and {option('imgsz')}."
        )
    return [spec for spec in found if spec.cells >= FEWEST_CELLS] or found
