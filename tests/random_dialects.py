"""Random conventions, a network with random weights, and the detections that they make."""

import json

import numpy as np
from msgspec import structs
from PIL import Image

from yolo_deploy.images.preprocess import from_network_input, project_pixels, to_network_input
from yolo_deploy.spec import reference
from yolo_deploy.spec.spec import BOX_FIELDS, Dialect, Size, Spec

CELL = 8  # pixels


def pick(rng, *values):
    return values[rng.integers(len(values))]


def random_layout(rng):
    """Any order and grouping of the fields."""
    fields = rng.permutation(BOX_FIELDS) if rng.random() < 0.6 else np.array(BOX_FIELDS)
    groups = [" ".join(part) for part in np.split(fields, np.flatnonzero(rng.random(4) < 0.3) + 1)]
    groups.insert(rng.integers(len(groups) + 1), "classes")
    return tuple(groups)


def random_spec(rng, rare_keys=False):
    """With `rare_keys`, it may also have what no built-in dialect has, such as `pad_first`."""
    channels = pick(rng, "rgb", "rgb", "bgr", "grey")
    mean, std = (
        np.resize(rng.uniform(*span, 1 if channels == "grey" else 3).round(3), 3).tolist()
        for span in [(0.3, 0.6), (0.2, 0.4)]
    )
    divisor, mean, std = pick(
        rng, (255, [0] * 3, [1] * 3), (255, mean, std), (1, [round(255 * m) for m in mean], [1] * 3)
    )
    layout = pick(rng, "boxes-first", "classes-first", "blocks", *[random_layout(rng)] * 3)
    size_activation = pick(rng, "none", "sigmoid", "exp")
    candidates = pick(rng, "best-box", "every-box", "every-box", "every-class")
    every_class = candidates == "every-class"
    dialect = Dialect(
        name="random",
        resize=pick(rng, "pillow", "opencv", "darknet"),
        letterbox=pick(rng, False, True),
        letterbox_align=pick(rng, "centre", "centre", "top-left"),
        letterbox_rounding=pick(rng, "nearest", "down"),
        pad_value=(pick(rng, 0, 114, int(rng.integers(256))),) * 3,
        channels=channels,
        divisor=divisor,
        mean=tuple(mean),
        std=tuple(std),
        boxes=pick(rng, 1, 2, 2, 3),
        layout=layout,
        box_order=pick(rng, "conf-last", "conf-first"),
        channels_first=layout != "blocks" and pick(rng, False, True),
        centre_activation=pick(rng, "none", "sigmoid", "sigmoid", "tanh", "clamp"),
        size_activation=size_activation,
        conf_activation=pick(rng, "none", "sigmoid", "clamp"),
        class_activation=pick(rng, "none", "clamp", "sigmoid", "softmax"),
        centre_origin=pick(rng, "corner", "corner", "centre"),
        centre_unit=pick(rng, "cell", "cell", "cell", "image"),
        size_unit=pick(rng, "cell", "pixel" if size_activation == "exp" else "image"),
        size_sqrt=size_activation != "exp" and pick(rng, False, True),
        candidates=candidates,
        min_box_conf=pick(rng, None, None, None, 0.4),
        score="conf*class" if every_class else pick(rng, "conf", "conf*class", "conf*class"),
        threshold_on=pick(rng, "score", "score", "conf"),
        rank_by=pick(rng, "score", "score", "conf"),
        nms_scope="class" if every_class else pick(rng, "class", "all"),
        overlap=pick(rng, "iou", "iou", "smaller"),
        clip_before_nms=pick(rng, False, True),
        one_per_cell=pick(rng, False, False, True),
        iou=round(rng.uniform(0.1, 0.7), 2),
    )
    columns, rows = pick(rng, (4, 4), (5, 5), (6, 3))
    names = tuple("abcdefg"[: pick(rng, 1, 3, 4, 7)])
    return Spec(
        dialect=with_rare_keys(dialect, rng) if rare_keys else dialect,
        names=names,
        grid=columns if columns == rows else (columns, rows),
        size=Size(CELL * columns, CELL * rows),
    )


def with_rare_keys(dialect, rng):
    in_image = {"centre_origin": "image", "centre_unit": "image"}
    return structs.replace(
        dialect,
        resize=pick(rng, *[dialect.resize] * 3, "pillow-bicubic"),
        float_resize=pick(rng, False, False, True),
        pad_first=pick(rng, False, dialect.letterbox),
        **pick(rng, {}, {}, {}, in_image),
    )


class RandomNetwork:
    """Two layers over each cell's pixels. `gain` is how much of the output the pixels decide."""

    known = None

    def __init__(self, spec, rng, gain=1.0, flat=True):
        dialect, self.spec = spec.dialect, spec
        self.size, self.channels = spec.size, dialect.input_channels
        self.shape = (spec.output_width,)
        if not flat and dialect.layout != "blocks":
            cells = (spec.rows, spec.columns)
            depth = (spec.cell_width,)
            self.shape = depth + cells if dialect.channels_first else cells + depth
        inputs = self.channels * CELL**2
        typical = 60 / dialect.divisor / dialect.std[0]
        self.first = rng.normal(0, 1 / inputs**0.5 / typical, (inputs, 32)).astype(np.float32)
        self.last = rng.normal(0, 0.06 * gain, (32, spec.cell_width)).astype(np.float32)
        self.bias = rng.normal(0.3, 0.2, spec.output_width).astype(np.float32)
        self.runs = 0

    def run(self, planes):
        self.runs += len(planes)
        spec = self.spec
        tiles = planes.reshape(len(planes), -1, spec.rows, CELL, spec.columns, CELL)
        tiles = tiles.transpose(0, 2, 4, 1, 3, 5).reshape(len(planes), spec.cells, -1)
        values = np.maximum(tiles @ self.first, 0) @ self.last
        return values.reshape(len(planes), -1) + self.bias


def write_photos(folder, rng, count):
    """Smooth colours with some grain, in many shapes."""
    paths = [folder / f"{index}.png" for index in range(count)]
    for path in paths:
        size = rng.integers(50, 130, 2).tolist()
        smooth = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size)
        grain = rng.integers(-20, 21, (size[1], size[0], 3))
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(path)
    return paths


def outputs_of(network, spec, photos):
    resize = project_pixels if spec.dialect.float_resize else to_network_input
    frames = [resize(np.asarray(Image.open(path)), spec.size, spec.dialect) for path in photos]
    return network.run(reference.normalise(np.stack(frames), spec.dialect))


def detections(network, spec, photos, conf):
    """What a script with these conventions finds in each photo, in pixels."""
    lists = []
    for path, output in zip(photos, outputs_of(network, spec, photos), strict=True):
        found = reference.detect(output, spec, conf, spec.dialect.iou, max_det=10_000)
        size = Size(*Image.open(path).size)
        boxes = from_network_input(found.boxes, size, spec.size, spec.dialect)
        lists.append(found._replace(boxes=boxes).in_pixels(size))
    return lists


def threshold_for(network, spec, photos, boxes=8):
    """A conf that about this many boxes of a photo pass, not counting those in the padding."""
    tested = []
    for path, output in zip(photos, outputs_of(network, spec, photos), strict=True):
        rows = reference.candidates(reference.decode(output, spec), spec.dialect)
        seen = from_network_input(
            rows.boxes.clip(0, 1), Size(*Image.open(path).size), spec.size, spec.dialect
        )
        tested += rows.tested[(seen[:, 2:] > seen[:, :2]).all(axis=1)].tolist()
    return max(sorted(tested)[-boxes * len(photos) :][0] - 1e-4, 0.0)


def write_expected(path, photos, lists):
    lines = (
        {
            "source": str(photo),
            "xyxy": np.asarray(boxes).tolist(),
            "confidence": np.asarray(scores).tolist(),
            "class_id": np.asarray(classes).tolist(),
        }
        for photo, (boxes, scores, classes) in zip(photos, lists, strict=True)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
