import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.swatches import CELL, NAMES, lit_cells, scene
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.runner.load import open_model
from yolo_deploy.spec.metadata import Metadata

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "fixtures"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def assert_same_rows(actual, expected, atol=1e-5):
    """Two tables hold the same rows, in any order."""
    assert len(actual) == len(expected)
    if len(actual):
        distance = np.abs(np.asarray(actual)[:, None] - np.asarray(expected)).max(axis=-1)
        assert distance.min(axis=0).max() <= atol
        assert distance.min(axis=1).max() <= atol


def table(found):
    """Rows of class, score and box."""
    return np.column_stack([found.classes, found.scores, found.boxes])


def annotation(objects, size=None):
    """VOC XML for (name, xmin, ymin, xmax, ymax), each perhaps followed by more XML."""
    things = (
        f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{xmin}</xmin><ymin>{ymin}</ymin>"
        f"<xmax>{xmax}</xmax><ymax>{ymax}</ymax></bndbox></object>"
        for name, xmin, ymin, xmax, ymax, *more in objects
    )
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size) if size else ""
    return f"<annotation>{stated}{''.join(things)}</annotation>"


def write_voc(root, examples):
    """`examples` maps an image's file name to its pixels and objects."""
    for folder in ("Annotations", "JPEGImages"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, (pixels, objects) in examples.items():
        Image.fromarray(pixels).save(root / "JPEGImages" / name)
        (root / "Annotations" / f"{Path(name).stem}.xml").write_text(annotation(objects), "utf-8")
    return root


def write_scenes(root, count):
    def objects(seed):
        return [
            (NAMES[colour], x * CELL + 1, y * CELL + 1, (x + 1) * CELL, (y + 1) * CELL)
            for y, x, colour, _ in lit_cells(seed)
        ]

    return write_voc(
        root, {f"{seed:03}.png": (scene(seed), objects(seed)) for seed in range(count)}
    )


def run_checkpoint(checkpoint, device=None, precision=None):
    """A Runner for a checkpoint that is already open."""
    way = RunOptions(device=device, precision=precision)
    return open_model(checkpoint, Metadata(spec=checkpoint.spec), way)
