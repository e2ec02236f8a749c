"""Finding which fields hold the boxes, and how they are encoded, from boxes that should be there.

There are thousands of layouts and hundreds of encodings. The quick search tries every encoding on
the common layouts, and then every layout with the best encoding. The thorough one tries every
pair, on the few cells around each box. Both only propose: the reference decoder judges.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from yolo_deploy.identification.search_space import CENTRES, SIZES, Change, changed
from yolo_deploy.images.preprocess import place
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Ints
from yolo_deploy.spec.spec import BOX_FIELDS, Dialect, Size, Spec

Layout = tuple[str, ...]
Columns = tuple[tuple[int, ...], ...]  # for each of x, y, w, h and conf, its column for each box

COMMON_LAYOUTS = [
    layout
    for groups in (["x y w h conf"], ["conf x y w h"], ["x y w h", "conf"])
    for layout in itertools.permutations([*groups, "classes"])
]
ENCODINGS = [centre | size for centre in CENTRES for size in SIZES]
# Within a cell, tanh is nearly a straight line. Against labels, its slight shrinking wins by luck.
LABEL_ENCODINGS = [each for each in ENCODINGS if each["centre_activation"] != "tanh"]

# Errors too small to mean anything, as fractions of the image.
FP32_NOISE = 3e-6
LABEL_NOISE = 0.05  # summed over a box's sides

# Differences in a proposal's cost.
TIE = 0.1  # layouts of one shape that are this close are all proposed
PRECISE_MARGIN, LABEL_MARGIN = 0.5, 0.05  # how far behind the best a proposal stays in the race
SELECTION_PENALTY = 2.0  # what the best of thousands of layouts gains by chance, over all targets

SHORTLIST = 16
LAYOUTS_KEPT = 8  # for each shape, since layouts that differ only in conf and classes tie
MOST_TIES = 48  # many more tie where only one of a cell's boxes is ever found
NEAR_CELLS = 9
MOST_BOXES = 3  # with more in a cell, trying every layout with every encoding takes too long
CHUNK = 256  # sets of columns at once, to stay in the processor's cache


class ImageTarget(NamedTuple):
    """A box that the network should give."""

    output: Floats  # the network's, for the image that it is in
    image_size: Size
    box: Floats  # xyxy, as clipped fractions of the image


class Proposal(NamedTuple):
    """A shape with a layout and encodings, whose scoring is still to be found."""

    cost: float  # the mean log of the distance from each target to the spec's nearest box
    spec: Spec


def propose(
    shapes: Sequence[Spec], targets: Sequence[ImageTarget], *, precise: bool, thorough: bool
) -> list[Proposal]:
    """The few shapes, layouts and encodings whose boxes come nearest to the targets, best first.

    Targets are `precise` if they are the network's own boxes, and not labels.
    """
    proposals = []
    for shape in shapes:
        proposals += _proposals(shape, targets, precise=precise, thorough=thorough)
    proposals.sort(key=lambda proposal: proposal.cost)
    margin = PRECISE_MARGIN if precise else LABEL_MARGIN
    return [
        proposal
        for rank, proposal in enumerate(proposals)
        if proposal.cost <= proposals[0].cost + (margin if rank < SHORTLIST else 0)
    ]


def _proposals(
    shape: Spec, targets: Sequence[ImageTarget], *, precise: bool, thorough: bool
) -> list[Proposal]:
    if thorough and shape.dialect.boxes > MOST_BOXES:
        return []
    common, everything = _layouts_of(shape)
    if precise:  # random weights can put a box far from its cell
        noise, reach, encodings = FP32_NOISE, shape.cells, ENCODINGS
    else:  # training gives an object to the cell that holds its centre
        noise, reach, encodings = LABEL_NOISE, 1, LABEL_ENCODINGS
    fitter = _BoxFitter(shape, targets, noise, reach)
    if thorough:
        in_cells = [each for each in encodings if each["centre_unit"] == "cell"]
        nearby = _BoxFitter(shape, targets, noise, min(reach, NEAR_CELLS))
        first = nearby.best_encoding(everything, in_cells)
    else:
        first = fitter.best_encoding(common, encodings)
    return fitter.alternate(first, encodings)


def nearest_cells(boxes: Floats, spec: Spec, count: int) -> Ints:
    """`[n, count]`: the cells nearest to the centres of xyxy boxes in fractions of the input."""
    # Not quite a half, so that a centre on a border goes to the later cell, as in training.
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 * [spec.columns, spec.rows] - 0.4999).T[..., None]
    row, column = np.divmod(np.arange(spec.cells), spec.columns)
    cells: Ints = np.hypot(column - x, row - y).argsort(axis=1)[:, :count]
    return cells


class _BoxFitter:
    """Measures layouts and encodings against targets, each from its `reach` nearest cells."""

    def __init__(
        self, spec: Spec, targets: Sequence[ImageTarget], noise: float, reach: int
    ) -> None:
        self.spec, self.noise = spec, noise
        placements = [place(each.image_size, spec.size, spec.dialect) for each in targets]
        scale = np.array([each.scale for each in placements])
        shift = np.array([each.shift for each in placements])
        boxes = (np.array([each.box for each in targets]) - shift) / scale
        # From here on, all is in fractions of the input, and the target is the last axis.
        self.boxes = boxes.T.astype(np.float32)
        self.image_edges = np.array([-shift / scale, (1 - shift) / scale], np.float32).T
        cells = nearest_cells(boxes, spec, reach)
        self.origins = np.array(np.divmod(cells.T, spec.columns)[::-1], np.float32)
        positions = _cell_positions(spec)
        values = np.array(
            [each.output[positions[row]] for each, row in zip(targets, cells, strict=True)]
        )
        by_column = np.ascontiguousarray(values.T)  # [column, cell, target]
        self.activated = cache(lambda activation: reference.activate(by_column, activation))

    def best_encoding(self, layouts: "_LayoutTable", encodings: Sequence[Change]) -> Change:
        """The encoding that comes nearest to the targets, with any of these layouts."""
        return min(encodings, key=lambda encoding: self._costs(layouts, encoding).min())

    def alternate(self, encoding: Change, encodings: Sequence[Change]) -> list[Proposal]:
        """Choose the layouts for the encoding, and the encoding for those, while that gains."""
        common, everything = _layouts_of(self.spec)
        penalty = np.full(len(everything.layouts), SELECTION_PENALTY / self.boxes.shape[1])
        penalty[: len(common.layouts)] = 0
        penalty += np.log(self.spec.dialect.boxes) / 4  # more boxes come nearer, in 4 dimensions
        least = np.inf
        proposals: list[Proposal] = []
        while (costs := self._costs(everything, encoding) + penalty).min() < least:
            least = costs.min()
            count = np.clip((costs == least).sum(), LAYOUTS_KEPT, MOST_TIES)
            best = costs.argsort(kind="stable")[:count]
            layouts = [everything.layouts[index] for index in best]
            proposals += [
                Proposal(float(cost), self._spec(layout, encoding))
                for cost, layout in zip(costs[best], layouts, strict=True)
                if cost < least + TIE
            ]
            winner = _LayoutTable(layouts[:1], everything.boxes, everything.classes)
            encoding = self.best_encoding(winner, encodings)
        return proposals

    def _spec(self, layout: Layout, encoding: Change) -> Spec:
        in_blocks = self.spec.dialect.layout == "blocks"
        return changed(self.spec, encoding if in_blocks else encoding | {"layout": layout})

    def _costs(self, layouts: "_LayoutTable", encoding: Change) -> Floats:
        """For each layout, the mean log of the error of the nearest box to each target."""
        (x_pairs, x_of_set), (y_pairs, y_of_set) = layouts.pairs
        x_errors, y_errors = self._errors(0, x_pairs, encoding), self._errors(1, y_pairs, encoding)
        chunks = (np.s_[start : start + CHUNK] for start in range(0, len(x_of_set), CHUNK))
        errors = (x_errors[x_of_set[chunk]] + y_errors[y_of_set[chunk]] for chunk in chunks)
        nearest = np.concatenate([each.min(axis=1) for each in errors])  # [set, target]
        costs: Floats = np.log(nearest + self.noise)[layouts.set_of_box].min(axis=0).mean(axis=1)
        return costs

    def _errors(self, axis: int, pairs: Ints, encoding: Change) -> Floats:
        """`[pair, cell, target]`: how far a box's two sides on an axis are from the target's."""
        # For speed, this restates `reference.decode` for one axis and many layouts at once.
        # A new encoding goes here too, and into `search_space.CENTRES` or `SIZES`.
        cells = (self.spec.columns, self.spec.rows)[axis]
        across = {"image": 1, "cell": cells, "pixel": self.spec.size[axis]}
        corner = self.origins[axis]
        origin = {"corner": corner, "centre": corner + 0.5, "image": 0}[encoding["centre_origin"]]
        offset = self.activated(encoding["centre_activation"])[pairs[:, 0]]
        centre = origin / cells + offset / across[encoding["centre_unit"]]
        size = self.activated(encoding["size_activation"])[pairs[:, 1]]
        if encoding["size_sqrt"]:
            size = size * size
        half = size / (2 * across[encoding["size_unit"]])
        errors: Floats = (half <= 0).astype(np.float32)
        low, high = self.image_edges[axis].T
        for side, edge in ((axis, centre - half), (axis + 2, centre + half)):
            errors += np.abs(np.minimum(np.maximum(edge, low), high) - self.boxes[side])
        return errors


def _cell_positions(shape: Spec) -> Ints:
    """`[cells, D]`: where each of a cell's values is in the flat output.

    A shape has the default layout, whose cells keep their own order here, or it is in blocks,
    whose cells are gathered into that order.
    """
    fields = reference.split_fields(np.arange(shape.output_width, dtype=float), shape)
    boxes = np.stack([fields[field] for field in BOX_FIELDS], axis=-1)
    return np.hstack([boxes.reshape(shape.cells, -1), fields["classes"]]).astype(int)


class _LayoutTable:
    """Layouts as columns of a cell. Columns that several layouts share are measured only once."""

    def __init__(self, layouts: Sequence[Layout], boxes: int, classes: int) -> None:
        distinct: dict[Columns, Layout] = {}
        for layout in layouts:
            distinct.setdefault(_columns(layout, boxes, classes), layout)
        self.layouts, self.boxes, self.classes = list(distinct.values()), boxes, classes
        xywh = np.array(list(distinct))[:, :4].transpose(0, 2, 1)  # [layouts, B, 4]
        # A set is the four columns of one box.
        sets, set_of_box = _distinct(xywh.reshape(-1, 4))
        self.set_of_box = set_of_box.reshape(-1, boxes).T
        # For x and then y: the distinct (centre, size) columns, and which of them each set has.
        self.pairs = [_distinct(sets[:, axis::2]) for axis in (0, 1)]


def _layouts_of(shape: Spec) -> tuple[_LayoutTable, _LayoutTable]:
    """The common layouts for a shape, and all layouts, of which the common ones come first."""
    return _tables(shape.dialect.boxes, len(shape.names), blocks=shape.dialect.layout == "blocks")


@cache
def _tables(boxes: int, classes: int, *, blocks: bool) -> tuple[_LayoutTable, _LayoutTable]:
    if blocks:
        gathered = _LayoutTable([("x y w h conf", "classes")], boxes, classes)
        return gathered, gathered
    everything = [*COMMON_LAYOUTS, *_all_layouts()]
    return _LayoutTable(COMMON_LAYOUTS, boxes, classes), _LayoutTable(everything, boxes, classes)


def _all_layouts() -> Iterator[Layout]:
    """Every order and grouping of the fields, with the fewest groups first."""
    for count in range(len(BOX_FIELDS)):
        for order in itertools.permutations(BOX_FIELDS):
            for cuts in itertools.combinations(range(1, len(order)), count):
                edges = itertools.pairwise([0, *cuts, len(order)])
                groups = [" ".join(order[start:end]) for start, end in edges]
                for position in range(len(groups), -1, -1):
                    yield (*groups[:position], "classes", *groups[position:])


def _columns(layout: Layout, boxes: int, classes: int) -> Columns:
    """Where a layout has the fields of its boxes."""
    # The thousands of layouts are a few dozen groupings, each with its fields in every order.
    groups = [group.split() for group in layout]
    order = [field for group in groups for field in group if field != "classes"]
    grouping = tuple(0 if group == ["classes"] else len(group) for group in groups)
    columns = _columns_in_order(grouping, boxes, classes)
    return tuple(columns[order.index(field)] for field in BOX_FIELDS)


@cache
def _columns_in_order(grouping: tuple[int, ...], boxes: int, classes: int) -> Columns:
    """The columns of x, y, w, h and conf, cut in that order into groups of these lengths.

    A length of 0 stands for the classes.
    """
    fields = iter(BOX_FIELDS)
    layout = tuple(" ".join(itertools.islice(fields, length)) or "classes" for length in grouping)
    dialect = Dialect(name="cell", boxes=boxes, layout=layout)
    cell = Spec(dialect=dialect, names=tuple(map(str, range(classes))), grid=1, size=Size(1, 1))
    columns = reference.split_fields(np.arange(cell.cell_width, dtype=float), cell)
    return tuple(tuple(map(int, columns[field][0])) for field in BOX_FIELDS)


def _distinct(rows: Ints) -> tuple[Ints, Ints]:
    """The distinct rows, and which of them each row is."""
    distinct, index = np.unique(rows, axis=0, return_inverse=True)
    return distinct, index.ravel()
