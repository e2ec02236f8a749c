"""Labelled objects beside what the network says in the cells that own them.

Average precision only ranks, and forgives a box that is half wrong. This shows what it cannot:
which activations give probabilities, the order of the classes, and boxes that are always off.
"""

import itertools

import numpy as np

from yolo_deploy.identify.geometry import Target, nearest_cells
from yolo_deploy.identify.label_scores import LabelScores
from yolo_deploy.images.letterbox import place
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Ints
from yolo_deploy.spec.spec import Spec

CLEAR_VOTES = 2  # by which an order must beat the one with two classes swapped
CLEAR_GAIN = 0.03  # in mean IoU; regression to the mean leaves a right decoding far less
LEAST_IOU = 0.1  # a box with less has missed its object, and says nothing of an encoding
FEWEST_TO_CORRECT = 10
SMALLEST_SIDE = 1e-3


def targets(scores: LabelScores, spec: Spec, count: int) -> list[Target]:
    """The objects in the first images, less the difficult ones."""
    samples = scores.samples[:count]
    outputs = scores.outputs.of([sample.image for sample in samples], spec.dialect)
    return [
        Target(output, size, (box / np.tile(size, 2)).clip(0, 1))
        for sample, output in zip(samples, outputs, strict=True)
        for size in [scores.size_of(sample.image)]
        for box in sample.boxes[~sample.difficult]
    ]


class Objects:
    """For each object, its label and the most confident box and the classes of its cell."""

    def __init__(self, scores: LabelScores, spec: Spec, count: int) -> None:
        self.spec = spec
        samples = scores.samples[:count]
        outputs = scores.outputs.of([sample.image for sample in samples], spec.dialect)
        rows, conf_errors = [], []
        for sample, output in zip(samples, outputs, strict=True):
            grid, size = reference.decode(output, spec), scores.size_of(sample.image)
            _, _, _, scale, shift = place(size, spec.size, spec.dialect)
            wanted = (sample.boxes[~sample.difficult] / np.tile(size, 2) - shift) / scale
            cell = nearest_cells(wanted, spec, 1)[:, 0]
            box = grid.conf[cell].argmax(axis=1)
            labels = sample.class_ids(spec.names)[~sample.difficult]
            rows.append((wanted, labels, cell, box, grid.boxes[cell, box], grid.classes[cell]))
            conf_errors.append(grid.conf.max(axis=1) - np.isin(np.arange(spec.cells), cell))
        columns = map(np.concatenate, zip(*rows, strict=True))
        self.wanted, self.labels, self.cell, self.box, self.boxes, self.classes = columns
        self.conf_error = float(np.square(conf_errors).mean())

    def class_error(self) -> float:
        """How far the class values are from probabilities, in whatever order they come."""
        wanted = np.eye(len(self.spec.names))[self._outputs_of_classes()[self.labels]]
        return float(np.square(self.classes - wanted).mean())

    def class_order(self) -> tuple[str, ...]:
        """The spec's names, each moved to the output that answers to it."""
        return tuple(self.spec.names[label] for label in self._outputs_of_classes().argsort())

    def unsettled_classes(self) -> list[str]:
        """The classes that could swap places with another and fit about as well."""
        gains = _swap_gains(self._votes(), np.arange(len(self.spec.names)))
        np.fill_diagonal(gains, -CLEAR_VOTES)
        return [
            self.spec.names[label] for label in np.flatnonzero(gains.max(axis=1) > -CLEAR_VOTES)
        ]

    def bias(self) -> float:
        """The mean IoU that rescaling and shifting the boxes gains, if that is clear, or else 0."""
        ours, wanted = self._in_cell(self.boxes.clip(0, 1)), self._in_cell(self.wanted)
        before, corrected = reference.overlap(_corners(ours), _corners(wanted)), ours.copy()
        on_object = before > LEAST_IOU
        for box, field in itertools.product(range(self.spec.dialect.boxes), range(4)):
            if (rows := on_object & (self.box == box)).sum() >= FEWEST_TO_CORRECT:
                line = np.column_stack([ours[rows, field], np.ones(rows.sum())])
                corrected[rows, field] = (
                    line @ np.linalg.lstsq(line, wanted[rows, field], rcond=None)[0]
                )
        gains = reference.overlap(_corners(corrected), _corners(wanted)) - before
        chance = 3 * gains.std() / np.sqrt(len(gains))
        return float(gains.mean()) if gains.mean() > max(CLEAR_GAIN, chance) else 0.0

    def _in_cell(self, boxes: Floats) -> Floats:
        """Each box's centre from its cell's corner, and the log of its size."""
        row, column = np.divmod(self.cell, self.spec.columns)
        corner = np.column_stack([column / self.spec.columns, row / self.spec.rows])
        low, high = boxes[:, :2], boxes[:, 2:]
        return np.hstack([(low + high) / 2 - corner, np.log(np.maximum(high - low, SMALLEST_SIDE))])

    def _votes(self) -> Floats:
        """`[label, output]`: how often each output is the top one for each class."""
        votes = np.zeros((len(self.spec.names),) * 2)
        np.add.at(votes, (self.labels, self.classes.argmax(axis=1)), 1)
        return votes

    def _outputs_of_classes(self) -> Ints:
        """The order with the most votes that swapping two classes at a time arrives at."""
        votes, order = self._votes(), np.arange(len(self.spec.names))
        while (gains := _swap_gains(votes, order)).max() > 0:
            one, other = np.unravel_index(gains.argmax(), gains.shape)
            order[[one, other]] = order[[other, one]]
        return order


def _swap_gains(votes: Floats, order: Ints) -> Floats:
    moved = votes[:, order] - votes[np.arange(len(order)), order][:, None]
    gains: Floats = moved + moved.T
    return gains


def _corners(in_cell: Floats) -> Floats:
    centre, half = in_cell[:, :2], np.exp(in_cell[:, 2:]) / 2
    return np.hstack([centre - half, centre + half])
