"""Seeded synthetic images. A blank one would make a benchmark too fast and a check too easy."""

import itertools

import numpy as np
from PIL import Image

from yolo_deploy.images.read import Pixels
from yolo_deploy.spec.spec import Size

OCTAVES = {3: 150, 9: 90, 40: 50, 200: 30}  # cells across the image: amplitude in grey levels


def textured(size: Size, count: int) -> list[Pixels]:
    """Coloured clouds with detail at every scale, under a few sharp-edged patches."""
    rng, images = np.random.default_rng(0), []
    for _ in range(count):
        image = np.full((size.height, size.width, 3), 120, np.float32)
        for cells, amplitude in OCTAVES.items():
            noise = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
            smooth = np.asarray(noise.resize(size, Image.Resampling.BICUBIC), np.float32)
            image += (smooth / 255 - 0.5) * amplitude
        for _ in range(4):
            (left, right), (top, bottom) = (np.sort(rng.integers(0, side, 2)) for side in size)
            image[top:bottom, left:right] += rng.uniform(-80, 80, 3)
        images.append(image.clip(0, 255).astype(np.uint8))
    return images


def extreme_images(size: Size) -> list[Pixels]:
    """Images that drive a network's activations highest: pure colours and full contrast."""
    shape = size.height, size.width, 3
    flat = [np.full(shape, colour, np.uint8) for colour in itertools.product((0, 255), repeat=3)]
    rows, columns, _ = np.indices(shape)
    squares = [(rows // side + columns // side) % 2 for side in (1, 4, 16)]
    noise = np.random.default_rng(0).integers(0, 2, shape)
    return flat + [(255 * pattern).astype(np.uint8) for pattern in (*squares, noise)]
