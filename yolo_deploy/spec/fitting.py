"""Reading the grid, the boxes and the classes from the shape of a network's output."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.spec.dialects import DialectFile
from yolo_deploy.spec.spec import Dialect, Size, Spec

PAPER_GRID = 7
BOX_COUNTS = (2, 1, 3, 4, 5)  # the likeliest first
USUAL_CLASS_COUNTS = (20, 80)  # of VOC and COCO


class GridShape(NamedTuple):
    """One way to cut a flat output into cells, boxes and classes."""

    grid: Size
    boxes: int
    classes: int

    @property
    def cells(self) -> int:
        """Cells in the grid."""
        return self.grid.width * self.grid.height

    def __str__(self) -> str:
        side = self.grid.width if self.grid.width == self.grid.height else self.grid
        return f"(S={side}, B={self.boxes}, C={self.classes})"


def fit(
    dialect: Dialect,
    names: Sequence[str],
    size: Size,
    shape: Sequence[int],
    grid: Size | None = None,
) -> Spec:
    """The spec of a network whose output for one image has this shape.

    Unless `grid` is given, it is square or has the proportions of the input.
    """
    _refuse_decoded(dialect)
    depth = 5 * dialect.boxes + len(names)
    grids = [grid] if grid else likely_grids(math.prod(shape) // depth, size)
    readings = [
        (found, first)
        for found in grids
        for first in (False, True)
        if tuple(shape) in _shapes(found, depth, channels_first=first)
    ]
    output = f"the network's output, [N, {', '.join(map(str, shape))}],"
    if not readings:
        raise InputError(
            f"{output} does not fit a {f'{grid} ' if grid else ''}grid of {depth} values a cell "
            f"(5 for each of {dialect.boxes} boxes, and {len(names)} classes). Give the right "
            f"classes with {option('names')}, or set `boxes` or `grid` in a dialect file."
        )
    stated = dialect.channels_first
    if stated is None and len(shape) == 1:
        stated = False
    readings = [(found, first) for found, first in readings if stated in (None, first)]
    if not readings:
        raise InputError(f"{output} contradicts the dialect's `channels_first`")
    if len({first for _, first in readings}) > 1:
        raise InputError(
            f"{output} could be channels-first or channels-last. "
            "Set `channels_first` to true or false in a dialect file."
        )
    if len(readings) > 1:
        choices = " or ".join(f'"{found}"' for found, _ in readings)
        raise InputError(f"{output} fits several grids. Set `grid` to {choices} in a dialect file.")
    (columns, rows), first = readings[0]
    return Spec(
        dialect=structs.replace(dialect, channels_first=first),
        names=tuple(names),
        grid=columns if columns == rows else (columns, rows),
        size=size,
    )


def decoded_spec(dialect: Dialect, names: Sequence[str], size: Size, count: int) -> Spec:
    """The spec of a network that ends in a decode function, which gives `count` boxes."""
    return Spec(dialect=dialect.for_decoder(), names=tuple(names), grid=(count, 1), size=size)


def infer_grid_shape(width: int, size: Size, known: DialectFile) -> GridShape:
    """S, B and C for a flat output of this width, from a network that may be a fork.

    Class names decide it. Without them, the dialect's own S and B are taken if they leave 20 or 80
    classes, or too few to hide another box or a finer grid. Raises `InputError` otherwise.
    """
    _refuse_decoded(known.dialect)

    def shape_of(grid: Size, boxes: int) -> GridShape:
        return GridShape(grid, boxes, width // math.prod(grid) - 5 * boxes)

    own = shape_of(known.grid or Size(PAPER_GRID, PAPER_GRID), known.dialect.boxes)
    grids = [own.grid]
    if not known.grid:
        cell_counts = [cells for cells in range(9, width + 1) if width % cells == 0]  # from 3x3 up
        grids += [grid for cells in cell_counts for grid in likely_grids(cells, size)]
    box_counts = [own.boxes] if known.states_boxes else [own.boxes, *BOX_COUNTS]
    shapes = dict.fromkeys(shape_of(grid, boxes) for grid in grids for boxes in box_counts)
    possible = [each for each in shapes if width % each.cells == 0 and each.classes > 0]

    if known.names:
        named = [each for each in possible if each.classes == len(known.names)]
        # If the names leave no shape, or several, `fit` gives the error.
        return named[0] if len(named) == 1 else own
    larger = [each for each in possible if each.boxes >= own.boxes and each.cells >= own.cells]
    if own in possible and (own.classes in USUAL_CLASS_COUNTS or larger == [own]):
        return own
    possible.sort(key=lambda each: each.classes not in USUAL_CLASS_COUNTS)
    such_as = f" They could be {listed([str(each) for each in possible], 4)}." if possible else ""
    raise InputError(
        f"the network's {width} outputs do not show its grid (S), its boxes in a cell (B) and its "
        f"number of classes (C).{such_as} Give the classes with {option('names', 'FILE')} or "
        f"{option('names', 'voc')}, or set `grid` and `boxes` in a dialect file."
    )


def likely_grids(cells: int, size: Size) -> list[Size]:
    """The grids of this many cells that are square, or that have the input's proportions."""

    def one_stride(columns: int, rows: int) -> bool:
        # Padding and rounding leave each side less than a cell from pixels / stride.
        mismatch = abs(columns * size.height - rows * size.width)
        alike = (columns - rows) * (size.width - size.height) > 0
        return alike and mismatch < size.width + size.height

    pairs = [Size(cells // rows, rows) for rows in range(1, cells + 1) if cells % rows == 0]
    return [grid for grid in pairs if grid.width == grid.height or one_stride(*grid)]


def _refuse_decoded(dialect: Dialect) -> None:
    if dialect.decoded:
        raise InputError(
            f'the dialect {dialect.name} has `layout = "decoded"`, so a function of yours decodes '
            f"the network's output. Name that function with {option('decode', 'FILE.py:NAME')}."
        )


def _shapes(grid: Size, depth: int, *, channels_first: bool) -> list[tuple[int, ...]]:
    """The shapes in which a network may return this grid for one image."""
    columns, rows = grid
    cells = columns * rows
    if channels_first:
        return [(cells * depth,), (depth, cells), (depth, rows, columns)]
    return [(cells * depth,), (cells, depth), (rows, columns, depth)]
