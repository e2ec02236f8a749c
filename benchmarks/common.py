"""What the benchmarks share: photos and interleaved timing."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

import skimage
from PIL import Image

from yolo_deploy import timing


def photos(count: int) -> list[Image.Image]:
    """Different 500x375 crops of the photos that ship with scikit-image."""
    sources = [
        skimage.data.astronaut(),
        skimage.data.chelsea(),
        skimage.data.stereo_motorcycle()[0],
    ]
    crops = (sources[index % 3][index % 29 :, index % 31 :] for index in range(count))
    return [Image.fromarray(crop).resize((500, 375)) for crop in crops]


def write_photos(folder: Path, count: int) -> list[Path]:
    folder.mkdir()
    for index, photo in enumerate(photos(count)):
        photo.save(folder / f"{index:05}.jpg", quality=90)
    return sorted(folder.iterdir())


def interleave(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Milliseconds of each call in each round, after two rounds of warm-up."""
    seconds = timing.interleave(list(calls.values()), 2 + rounds, pause_seconds=0.05)
    return {name: [1000 * x for x in own[2:]] for name, own in zip(calls, seconds, strict=True)}


def quartiles(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"
