"""Finding which fields hold the boxes, and how they are encoded, from boxes that should be there.

There are thousands of layouts and hundreds of encodings. The quick search tries every encoding on
the common layouts, and then every layout with the best encoding. The thorough one tries every
pair, on the few cells around each box. Both only propose: the reference decoder judges.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from yolo_deploy.identify.layouts import Layout, Layouts, cell_positions, common_and_all
from yolo_deploy.identify.variations import CENTRES, SIZES, Change, changed
from yolo_deploy.images.letterbox import place
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Ints
from yolo_deploy.spec.spec import Size, Spec

ENCODINGS = [centre | size for centre in CENTRES for size in SIZES]
PROPOSALS = 8  # for each shape, since layouts that differ only in conf and classes tie
TIE = 0.1  # in cost
NEAR_CELLS = 9
LUCK = 2.0  # what the best of thousands of layouts gains by chance, in cost summed over targets
MOST_TIES = 48  # many more tie where only one of a cell's boxes is ever found
CHUNK = 256  # sets of columns at once, to stay in the processor's cache
MOST_BOXES = 3  # with more in a cell, trying every layout with every encoding takes too long


class Proposal(NamedTuple):
    """A spec, and the mean log of the error of its nearest box to each target."""

    cost: float
    spec: Spec


class Target(NamedTuple):
    """A box that the network should give."""

    output: Floats  # the network's, for the image that it is in
    image_size: Size
    box: Floats  # xyxy, as clipped fractions of the image


def propose(
    spec: Spec, targets: Sequence[Target], noise: float, *, thorough: bool = False
) -> list[Proposal]:
    """The best few specs of this shape. `noise` is an error too small to mean anything."""
    anywhere = _Search(spec, targets, noise, spec.cells)  # random weights put boxes far away
    common, everything = common_and_all(spec)
    if not thorough:
        return anywhere.improve(anywhere.best_encoding(common, ENCODINGS))
    if spec.dialect.boxes > MOST_BOXES:
        return []
    in_cells = [each for each in ENCODINGS if each["centre_unit"] == "cell"]
    near = _Search(spec, targets, noise, NEAR_CELLS)
    return anywhere.improve(near.best_encoding(everything, in_cells))


def propose_for_labels(spec: Spec, targets: Sequence[Target], noise: float) -> list[Proposal]:
    """The same for labelled boxes, each of which belongs to the cell that holds its centre."""
    # Within a cell, tanh is all but a straight line, and its slight shrinking would win by luck.
    encodings = [each for each in ENCODINGS if each["centre_activation"] != "tanh"]
    search = _Search(spec, targets, noise, 1)
    return search.improve(search.best_encoding(common_and_all(spec)[0], encodings), encodings)


def nearest_cells(boxes: Floats, spec: Spec, count: int) -> Ints:
    """`[n, count]`: the cells nearest to the centres of xyxy boxes in fractions of the input."""
    # Not quite a half, so that a centre on a border goes to the later cell, as in training.
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 * [spec.columns, spec.rows] - 0.4999).T[..., None]
    row, column = np.divmod(np.arange(spec.cells), spec.columns)
    cells: Ints = np.hypot(column - x, row - y).argsort(axis=1)[:, :count]
    return cells


class _Search:
    """Layouts and encodings against the targets, each of which may come from `reach` cells."""

    def __init__(self, spec: Spec, targets: Sequence[Target], noise: float, reach: int) -> None:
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
        positions = cell_positions(spec)
        values = np.array(
            [each.output[positions[row]] for each, row in zip(targets, cells, strict=True)]
        )
        by_column = np.ascontiguousarray(values.T)  # [column, cell, target]
        self.activated = cache(lambda activation: reference.activate(by_column, activation))

    def best_encoding(self, layouts: Layouts, encodings: Sequence[Change]) -> Change:
        return min(encodings, key=lambda encoding: self._costs(layouts, encoding).min())

    def improve(self, encoding: Change, encodings: Sequence[Change] = ENCODINGS) -> list[Proposal]:
        """Choose the layouts for the encoding, and the encoding for those, while that gains."""
        common, everything = common_and_all(self.spec)
        luck = np.full(len(everything.layouts), LUCK / self.boxes.shape[1])
        luck[: len(common.layouts)] = 0
        luck += np.log(self.spec.dialect.boxes) / 4  # more boxes come nearer, in 4 dimensions
        least = np.inf
        proposals: list[Proposal] = []
        while (costs := self._costs(everything, encoding) + luck).min() < least:
            least = costs.min()
            count = np.clip((costs == least).sum(), PROPOSALS, MOST_TIES)
            best = costs.argsort(kind="stable")[:count]
            layouts = [everything.layouts[index] for index in best]
            proposals += [
                Proposal(float(cost), self._spec(layout, encoding))
                for cost, layout in zip(costs[best], layouts, strict=True)
                if cost < least + TIE
            ]
            few = Layouts(layouts[:1], everything.boxes, everything.classes)
            encoding = self.best_encoding(few, encodings)
        return proposals

    def _spec(self, layout: Layout, encoding: Change) -> Spec:
        in_blocks = self.spec.dialect.layout == "blocks"
        return changed(self.spec, encoding if in_blocks else encoding | {"layout": layout})

    def _costs(self, layouts: Layouts, encoding: Change) -> Floats:
        """For each layout, the mean log of the error of the nearest box to each target."""
        (x_pairs, x_of_set), (y_pairs, y_of_set) = layouts.pairs
        x_errors, y_errors = self._errors(0, x_pairs, encoding), self._errors(1, y_pairs, encoding)
        nearest = np.concatenate(
            [
                (
                    x_errors[x_of_set[start : start + CHUNK]]
                    + y_errors[y_of_set[start : start + CHUNK]]
                ).min(axis=1)
                for start in range(0, len(x_of_set), CHUNK)
            ]
        )
        costs: Floats = np.log(nearest + self.noise)[layouts.set_of_box].min(axis=0).mean(axis=1)
        return costs

    def _errors(self, axis: int, pairs: Ints, encoding: Change) -> Floats:
        """`[pair, cell, target]`: how far a box's two sides on an axis are from the target's."""
        cells = (self.spec.columns, self.spec.rows)[axis]
        across = {"image": 1, "cell": cells, "pixel": self.spec.size[axis]}
        origin = self.origins[axis] + (0.5 if encoding["centre_origin"] == "centre" else 0)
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
