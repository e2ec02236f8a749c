"""What the benchmarks share: photos and interleaved timing."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import skimage
from PIL import Image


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
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(2 + rounds):
        for name, call in calls.items():
            time.sleep(0.05)  # the last runtime's threads spin for a while, and would slow this one
            start = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: values[2:] for name, values in times.items()}


def quartiles(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"
