"""Every order that the fields of a cell can have, as columns to gather."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Ints
from yolo_deploy.spec.spec import BOX_FIELDS, Spec

Layout = tuple[str, ...]

COMMON_LAYOUTS = [
    layout
    for groups in (["x y w h conf"], ["conf x y w h"], ["x y w h", "conf"])
    for layout in itertools.permutations([*groups, "classes"])
]


class Layouts:
    """Some layouts as columns of a cell, with what they have in common worked out once."""

    def __init__(self, layouts: Sequence[Layout], boxes: int, classes: int) -> None:
        distinct: dict[tuple[tuple[int, ...], ...], Layout] = {}
        for layout in layouts:
            distinct.setdefault(_columns(layout, boxes, classes), layout)
        self.layouts, self.boxes, self.classes = list(distinct.values()), boxes, classes
        xywh = np.array(list(distinct))[:, :4].transpose(0, 2, 1)  # [layouts, B, 4]
        sets, set_of_box = _distinct(xywh.reshape(-1, 4))
        self.set_of_box = set_of_box.reshape(-1, boxes).T
        # For x and then y: the distinct (centre, size) columns, and which of them each set has.
        self.pairs = [_distinct(sets[:, axis::2]) for axis in (0, 1)]


def _distinct(rows: Ints) -> tuple[Ints, Ints]:
    distinct, index = np.unique(rows, axis=0, return_inverse=True)
    return distinct, index.ravel()


def _columns(layout: Layout, boxes: int, classes: int) -> tuple[tuple[int, ...], ...]:
    """For each of x, y, w, h and conf, its column for each box."""
    start, columns = 0, {}
    for group in map(str.split, layout):
        end = start + (classes if group == ["classes"] else boxes * len(group))
        for position, field in enumerate(group):
            columns[field] = tuple(range(start + position, end, len(group)))
        start = end
    return tuple(columns[field] for field in BOX_FIELDS)


def _all_layouts() -> Iterator[Layout]:
    """Every order and grouping of the fields, with the fewest groups first."""
    for count in range(len(BOX_FIELDS)):
        for order in itertools.permutations(BOX_FIELDS):
            for cuts in itertools.combinations(range(1, len(order)), count):
                edges = itertools.pairwise([0, *cuts, len(order)])
                groups = [" ".join(order[start:end]) for start, end in edges]
                for position in range(len(groups), -1, -1):
                    yield (*groups[:position], "classes", *groups[position:])


@cache
def _layouts(boxes: int, classes: int, *, blocks: bool) -> tuple[Layouts, Layouts]:
    if blocks:  # which `cell_positions` has put in this order
        return (Layouts([("x y w h conf", "classes")], boxes, classes),) * 2
    everything = [*COMMON_LAYOUTS, *_all_layouts()]
    return Layouts(COMMON_LAYOUTS, boxes, classes), Layouts(everything, boxes, classes)


def common_and_all(spec: Spec) -> tuple[Layouts, Layouts]:
    """The common layouts for a spec's shape, and all of them."""
    return _layouts(spec.dialect.boxes, len(spec.names), blocks=spec.dialect.layout == "blocks")


def cell_positions(spec: Spec) -> Ints:
    """`[cells, D]`: where each value of a cell is in the flat output."""
    flat = np.arange(spec.output_width)
    if spec.dialect.layout == "blocks":
        fields = reference.split_fields(flat.astype(float), spec)
        boxes = np.stack([fields[field] for field in BOX_FIELDS], axis=-1)
        return boxes.reshape(spec.cells, -1).astype(int)
    if spec.dialect.channels_first:
        return flat.reshape(-1, spec.cells).T
    return flat.reshape(spec.cells, -1)
