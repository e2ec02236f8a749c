"""Made-up outputs of a network, to plant in place of its own.

Before anything is known of the decoding, an output can only be random numbers. Once there is a spec
to encode with, it can be a crowd of boxes that overlap, compete and cross the image's edges.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from yolo_deploy.identification.watching.function import DetectFunction, Floats32
from yolo_deploy.spec import reference
from yolo_deploy.spec.reference import Floats, Ints
from yolo_deploy.spec.spec import Spec

# Most of an output's values, and its spikes. Between them they make boxes under any activation.
LEVELS = [(0.35, 0.95), (-1.0, 5.0), (0.6, 1.0), (0.5, 6.0), (0.2, 0.9), (-2.0, 7.0), (2.0, 8.0)]
SPIKES = 0.15  # their share of the values
CROWDS = (14, 3, 24, 8, 2, 18)  # cells that hold boxes. Much NMS code is slow on long lists.
MOST_CELLS = 120  # more boxes than an export keeps by default
ENOUGH_MARGINAL, MARGIN = 40, 0.04  # the margin is a share of the threshold
UNSURE = 3.0  # a conf of this many times the threshold passes it even with a weak class
LARGE = np.array([[0.99, 0.99], [0.99, 0.04], [0.04, 0.99]])  # widths and heights
SPECK = 0.01  # of the image's side, which is still a few pixels
TRIES, USUAL_CONF = 8, 0.2  # for picking a crowd from random outputs
FAINT = 2e-4  # the conf of a box that no threshold lets by
STRAY = 0.08  # the share of values that leave their usual range, which shows any clamp


class Outputs:
    """Generates flat outputs for one network, within the range that the network can give."""

    def __init__(self, function: DetectFunction, planes: Floats32, seed: int) -> None:
        """`planes` is an input that the function really gave to the network."""
        self.function, self.rng = function, np.random.default_rng(seed)
        inputs = planes[None].copy(), -100 * planes[None]
        self.real, extreme = (np.nan_to_num(function.network.run(each)[0]) for each in inputs)
        # After a final sigmoid, it cannot matter what the function would do with other values.
        self.bounded = all(each.min() >= 0 and each.max() <= 1 for each in (self.real, extreme))
        self._random = self.blind()

    def blind(self) -> Iterator[Floats32]:
        """Endless random outputs, for a decoding that is unknown."""
        rng, width = self.rng, len(self.real)
        for level, spike in itertools.cycle(LEVELS):
            # Where most values are equal, the encoding shows even under the wrong layout.
            spikes = spike * rng.uniform(0.6, 1, width)
            yield self.possible(np.where(rng.random(width) < SPIKES, spikes, level))
            spread = abs(spike - level) * rng.uniform(0.2, 0.5)
            yield self.possible(rng.normal(level, spread, width))
            if level > 1:  # sizes in pixels are far larger than any of these
                yield self.possible(rng.permutation(self.real) * rng.uniform(0.5, 2, width))

    def crowds(self, spec: Spec) -> Iterator[Floats32]:
        """Endless outputs with boxes that overlap, at every size, conf and class value."""
        for count in itertools.cycle(CROWDS):
            if spec.dialect.decoded:
                yield self._busy(spec, count)
            else:
                yield self._encode(spec, *self._boxes(spec), *self._scores(spec, count))

    def _busy(self, spec: Spec, count: int) -> Floats32:
        """A crowd that is picked from random outputs, since a decode function has no inverse."""

        def distance(output: Floats32) -> float:
            grid = reference.decode(self.function.output(output), spec)
            inside = ((grid.boxes > -0.1) & (grid.boxes < 1.1)).all(axis=-1) & grid.sized
            strong = grid.conf > USUAL_CONF
            return float(abs(np.sum(strong & inside) - 2 * count) + np.sum(strong & ~inside) / 2)

        # No two values may be equal, or NMS would meet ties.
        return min((self.near(next(self._random), 0.2) for _ in range(TRIES)), key=distance)

    def _boxes(self, spec: Spec) -> tuple[Floats, Floats]:
        """The offsets and sizes of a crowd. A cell's boxes range from near copies to strangers."""
        rng, cells, reach = self.rng, spec.cells, _reach(spec)
        difference = 10 ** rng.uniform(-2.5, 0, (cells, 1, 1))
        shared, own = rng.random((cells, 1, 4)), rng.random((cells, spec.dialect.boxes, 4))
        # Some neighbours have nearly the same box too, at the border between them.
        (left,) = np.nonzero(
            (np.arange(cells - 1) % spec.columns % 2 == 0) & (rng.random(cells - 1) < 0.5)
        )
        shared[left + 1] = shared[left]
        shared[left, :, 0], shared[left + 1, :, 0] = 0.99, 0.01
        offsets, sizes = np.split(shared * (1 - difference) + own * difference, 2, axis=-1)
        largest = np.minimum(max(spec.columns, spec.rows) ** -rng.uniform(0.05, 1), reach)
        sizes = (0.35 + 0.65 * sizes) * largest

        moved, negative, oversize = rng.random((3, cells, 1, 1)) < STRAY
        offsets += moved * rng.choice([-0.6, 0.6], (cells, 1, 2))
        # A box wholly outside the image would be in no list, and yet could suppress others.
        corners, across = _corners(spec)[:, None], _across(spec)["cell"]
        offsets = (corners + offsets).clip(-sizes / 3 * across, (1 + sizes / 3) * across) - corners
        sizes[..., :1] *= np.where(negative, -1, 1)
        sizes[..., 1:] += oversize * reach[1] * 0.8
        return offsets, sizes

    def _scores(self, spec: Spec, count: int) -> tuple[Floats, Floats]:
        """The confs and class values of a crowd, whose boxes lie in `count` cells."""
        rng, cells = self.rng, spec.cells
        # The cells are near each other, so that even boxes no larger than a cell meet.
        places = _corners(spec)
        distance = np.hypot(*(places - rng.choice(places)).T) + rng.uniform(0, 3, cells)
        unused = distance.argsort().argsort() >= count
        conf = rng.random((cells, spec.dialect.boxes)) ** rng.choice([0.3, 0.6, 1, 3], (cells, 1))
        conf[unused] *= FAINT

        labels = rng.integers(len(spec.names), size=cells)
        labels = np.where(rng.random(cells) < 0.8, rng.choice(labels[:2], cells), labels)
        classes = self._classes(spec, labels, 1 - rng.random(cells) ** 2.5)

        high_class, negative = rng.random((2, cells)) < STRAY
        conf.flat[conf.argmax()] *= 1.4  # only one, since a clamp would make a tie of two
        classes[high_class] *= 1.4
        if spec.dialect.score == "conf":  # then a clamp shows only where two classes are past it
            classes[high_class] += 1
        # Two negative values make a positive score. They go only as low as the network's own do.
        real = reference.decode(self.real, spec)
        if real.conf.min() < 0 and real.classes.min() < 0:
            conf[negative] = real.conf.min() * rng.uniform(0.5, 1, conf[negative].shape)
            classes[negative] = real.classes.min() * rng.uniform(0.5, 1, classes[negative].shape)
        return conf, classes

    def throng(self, spec: Spec) -> Floats32:
        """A crowd of sure boxes in every cell, which shows any limit on the boxes before NMS."""
        if spec.dialect.decoded:
            return self._busy(spec, MOST_CELLS)
        conf, classes = self._scores(spec, MOST_CELLS)
        labels, top = classes.argmax(axis=1), self.rng.uniform(0.9, 1, spec.cells)
        conf = np.where(np.abs(conf) > 2 * FAINT, self.rng.uniform(0.7, 1, conf.shape), conf)
        return self._encode(spec, *self._boxes(spec), conf, self._classes(spec, labels, top))

    def separate(self, spec: Spec) -> Floats32:
        """Sure boxes that do not touch, which show any limit on the length of the list."""
        if spec.dialect.decoded:
            return self._busy(spec, MOST_CELLS)
        rng, shape = self.rng, (spec.cells, spec.dialect.boxes)
        turn = rng.permutation(spec.cells)
        conf = rng.uniform(0.9, 1, shape) * np.where(turn < MOST_CELLS, 1, FAINT)[:, None]
        return self._side_by_side(spec, rng.uniform(0.5, 0.8, (*shape, 2)), conf, labels=turn)

    def marginal(self, spec: Spec, threshold: float) -> Iterator[Floats32]:
        """Outputs that show a filter on the size, or a threshold that depends on the class.

        Each class has a box just over the threshold and one just under it. They go down to specks.
        """
        if spec.dialect.decoded:
            return
        rng, shape = self.rng, (spec.cells, spec.dialect.boxes)
        count, least_side = min(spec.cells, MOST_CELLS), SPECK * _across(spec)["cell"]
        for start in range(0, max(2 * len(spec.names), ENOUGH_MARGINAL), count):
            turn = rng.permutation(spec.cells)
            labels, is_under = np.divmod(turn + start, 2)
            shares = np.where(is_under, 1 - MARGIN, 1 + MARGIN) * np.where(turn < count, 1, FAINT)
            in_use = np.arange(shape[1]) == rng.integers(shape[1], size=(spec.cells, 1))
            conf = max(threshold, 0.01) * shares[:, None] * np.where(in_use, 1, FAINT)
            sizes = least_side ** rng.uniform(0.1, 1, (*shape, 2)) * [shape[1], 1]
            yield self._side_by_side(spec, sizes, conf * rng.uniform(0.99, 1, shape), labels)

    def unsure(self, spec: Spec, threshold: float) -> Floats32:
        """Boxes around the threshold, with weak classes, which show what the threshold tests."""
        if spec.dialect.decoded:
            return self._busy(spec, 2)
        rng, shape = self.rng, (spec.cells, spec.dialect.boxes)
        turn, top = rng.permutation(spec.cells), rng.uniform(0.3, 1, spec.cells)
        confs = max(threshold, 2 * FAINT) * UNSURE ** rng.uniform(-0.3, 1, shape)
        conf = reflected(confs) * np.where(turn < MOST_CELLS, 1, FAINT)[:, None]
        conf[turn == 0, 0] = 0.99  # much code fails on an empty list
        return self._side_by_side(spec, np.full((*shape, 2), 0.8), conf, turn, top)

    def faint(self, spec: Spec, threshold: float) -> Floats32:
        """Boxes that are all under the threshold, which show what is done about an empty list."""
        if spec.dialect.decoded:
            return self._busy(spec, 0)
        rng, shape = self.rng, (spec.cells, spec.dialect.boxes)
        conf = threshold * rng.uniform(0.1, 1 - MARGIN, shape)
        return self._side_by_side(spec, np.full((*shape, 2), 0.8), conf, rng.permutation(shape[0]))

    def large(self, spec: Spec) -> Floats32:
        """A box that nearly fills the image, and a strip each way, which show a filter on those."""
        if spec.dialect.decoded:
            return self._busy(spec, 1)
        rng, shape = self.rng, (spec.cells, spec.dialect.boxes)
        middle = spec.rows // 2 * spec.columns + spec.columns // 2
        cells = (middle + np.array([0, -spec.columns, -1])) % spec.cells
        sizes, conf = np.full((*shape, 2), 0.1), np.full(shape, FAINT)
        sizes[cells, 0], conf[cells, 0] = LARGE * _reach(spec), [0.97, 0.96, 0.95]
        offsets = np.full(sizes.shape, 0.5)
        offsets[middle] = _across(spec)["cell"] % 2 / 2 + 0.01
        labels = np.arange(spec.cells) % len(spec.names)
        classes = self._classes(spec, labels, rng.uniform(0.99, 1, spec.cells))
        return self._encode(spec, offsets, sizes, conf, classes)

    def near(self, output: Floats32, scale: float) -> Floats32:
        """The output with every value moved a little, by about this share of its size."""
        return self.possible(output * np.exp(scale * self.rng.normal(size=len(output))))

    def possible(self, values: Floats) -> Floats32:
        """The values as an output that the network could give."""
        return reflected(values) if self.bounded else values.astype(np.float32)

    def _side_by_side(
        self, spec: Spec, sizes: Floats, conf: Floats, labels: Ints, top: Floats | None = None
    ) -> Floats32:
        """An output in which each box has a strip of its cell. Sizes are in fractions of that."""
        boxes = spec.dialect.boxes
        offsets = self.rng.uniform(0.45, 0.55, sizes.shape)
        offsets[..., 0] = (offsets[..., 0] + np.arange(boxes)) / boxes
        sizes = sizes / [boxes * spec.columns, spec.rows]
        top = self.rng.uniform(0.99, 1, spec.cells) if top is None else top
        classes = self._classes(spec, labels % len(spec.names), top)
        return self._encode(spec, offsets, sizes, conf, classes)

    def _classes(self, spec: Spec, labels: Ints, top: Floats) -> Floats:
        """`[cells, C]`: each label has the value `top`, and a runner-up has most of the rest."""
        rng, cells, count = self.rng, np.arange(spec.cells), len(spec.names)
        values = rng.uniform(0, FAINT, (spec.cells, count))
        values *= top[:, None]
        runner_up = (labels + rng.integers(1, 3, spec.cells)) % count
        values[cells, runner_up] = np.minimum(1 - top, top) * rng.uniform(0.3, 0.98, spec.cells)
        values[cells, labels] = top
        return values

    def _encode(
        self, spec: Spec, offsets: Floats, sizes: Floats, conf: Floats, classes: Floats
    ) -> Floats32:
        """The output that decodes to these values, as far as the spec's activations can give them.

        Offsets are in cells, from the cell's corner. Sizes are in fractions of the input.
        """
        dialect, activations = spec.dialect, spec.dialect.activations
        across = _across(spec)
        if dialect.centre_origin == "image":
            offsets = offsets + _corners(spec)[:, None]
        elif dialect.centre_origin == "centre" and activations["centre"] in ("none", "tanh"):
            offsets = offsets - 0.5
        centres = _inverse(
            offsets * across[dialect.centre_unit] / across["cell"], activations["centre"]
        )
        sizes = sizes * across[dialect.size_unit]
        if dialect.size_sqrt:
            sizes = np.sign(sizes) * np.sqrt(np.abs(sizes))
        sizes = _inverse(sizes, activations["size"])
        values = {
            "x": centres[..., 0],
            "y": centres[..., 1],
            "w": sizes[..., 0],
            "h": sizes[..., 1],
            "conf": _inverse(conf, activations["conf"]),
            "classes": _inverse(classes, activations["classes"]),
        }
        output = np.zeros(spec.output_width)
        places = reference.split_fields(np.arange(spec.output_width, dtype=float), spec)
        for field, place in places.items():
            output[place.astype(int)] = values[field]
        return self.possible(output)


def _corners(spec: Spec) -> Ints:
    """`[cells, 2]`: each cell's column and row."""
    return np.column_stack(np.divmod(np.arange(spec.cells), spec.columns)[::-1])


def _across(spec: Spec) -> dict[str, Floats]:
    """How many of each unit span the input, across and down."""
    counts = {"image": (1, 1), "cell": (spec.columns, spec.rows), "pixel": spec.size}
    return {unit: np.array(count, float) for unit, count in counts.items()}


def _reach(spec: Spec) -> Floats:
    """The largest width and height that the spec can give, up to the whole input."""
    limited = spec.dialect.activations["size"] in ("sigmoid", "clamp")
    return 1 / _across(spec)[spec.dialect.size_unit] if limited else np.ones(2)


def reflected(values: Floats) -> Floats32:
    """The values brought into 0..1 without the ties that clipping would make."""
    return np.minimum(np.abs(values), 1 / np.maximum(np.abs(values), 1)).astype(np.float32)


def _inverse(values: Floats, activation: str) -> Floats:
    """What an activation turns into these values, or into the nearest that it can give."""
    if activation == "sigmoid":
        values = reflected(values).clip(1e-9, 1 - 1e-4)
        values = np.log(values / (1 - values))
    elif activation == "tanh":
        values = np.arctanh(values.clip(-0.99, 0.99))
    elif activation in ("exp", "softmax"):
        values = np.log(np.abs(values) + 1e-9)
    return values
