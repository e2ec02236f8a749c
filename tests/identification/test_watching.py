"""Random dialects behind a detect function are recovered, and no other function passes."""

import itertools
import os

import numpy as np
import pytest
import torch
from msgspec import structs

from tests.detect_functions import CellNetwork, candidates, detect_function, preprocess, select
from tests.helpers import assert_same_rows, table
from tests.plain_detect import Network, decode, plain_function, rows_of
from tests.random_dialects import pick, random_spec, write_photos
from yolo_deploy import InputError
from yolo_deploy.export.detect import watch_function
from yolo_deploy.identification.watching.function import DetectFunction
from yolo_deploy.identification.watching.outputs import Outputs

pytestmark = pytest.mark.slow

HARD_SEEDS = [
    183,  # one box and one class, with a floor on the conf
    235,  # a padded overlap, which a round IoU nearly makes up for
    240,  # a threshold of 0.001 on the conf, and not on the score
]
SEEDS = sorted({*range(int(os.environ.get("WATCHED_DIALECTS", "6"))), *HARD_SEEDS})


class Unbounded:
    """A network whose outputs may have any value."""

    def __init__(self, spec):
        self.width = spec.output_width

    def run(self, planes):
        return np.full((1, self.width), 2.0)


def other_crowds(spec):
    function = DetectFunction("", Unbounded(spec), None, None)
    return itertools.islice(Outputs(function, np.zeros(1), seed=99).crowds(spec), 60)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_dialect_is_recovered(seed, tmp_path):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    spec = random_spec(rng, rare_keys=True)
    iou, padding = pick(rng, *[spec.dialect.iou] * 5, 1.0, 0.437), pick(rng, *[0.0] * 5, 1.0)
    dialect = structs.replace(spec.dialect, iou=iou, overlap_padding=padding)
    spec = structs.replace(spec, dialect=dialect)
    conf = pick(rng, 0.001, 0.05, 0.1, 0.2, 0.25, 0.4, 0.5, 0.123)
    most = pick(rng, None, None, None, 10)
    detect = detect_function(CellNetwork(spec, pick(rng, True, False)), spec, conf, most)
    *photos, other = write_photos(tmp_path, rng, 4)

    rules = watch_function(detect, photos, {}).proof.rules

    for ours, theirs in zip(preprocess(other, rules.spec), preprocess(other, spec), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01 / dialect.divisor / min(dialect.std))
    for output in other_crowds(spec):
        kept = select(candidates(torch.tensor(output), spec), spec, conf)[:most]
        rows = [[row["label"], row["score"], *np.clip(row["box"], 0, 1)] for row in kept]
        visible = [row for row in rows if row[2] < row[4] and row[3] < row[5]]
        assert_same_rows(table(rules.detect(output)), visible, atol=1e-4)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), np.random.default_rng(0), 2)


def sides(boxes):
    return boxes[:, 2:] - boxes[:, :2]


def fills_photo(boxes):
    return ((boxes[:, :2].abs() < 0.03 * boxes[:, 2:]).all(1)) & (sides(boxes).amin(1) > 250)


def within_class_limit(classes, most):
    return (classes[:, None] == classes).tril().sum(1) <= most


FILTERS = {
    "small boxes": {"after": lambda b, s, c: sides(b).amin(1) > 8},
    "thin boxes": {"after": lambda b, s, c: sides(b).amax(1) < 6 * sides(b).amin(1)},
    "boxes that fill the photo": {"after": lambda b, s, c: ~fills_photo(b)},
    "one class": {"after": lambda b, s, c: c != 2},
    "a higher threshold for one class": {"before": lambda b, s, c: (s > 0.34) | (c != 1)},
    "a limit before NMS": {"before": lambda b, s, c: s.argsort(descending=True)[:40]},
    "a limit for each class": {"after": lambda b, s, c: within_class_limit(c, 12)},
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_that_no_photo_shows_is_refused(name, noise):
    detect = plain_function(Network(conf_bias=-20), **FILTERS[name])
    assert not any(len(rows_of(detect, photo)) for photo in noise)
    with pytest.raises(InputError, match=r"(?s)the rules for the list differ.*No dialect has"):
        watch_function(detect, noise, {})


def test_a_function_that_always_keeps_its_best_box_is_refused(noise):
    def lifted(output):  # past the threshold, and `detect` then gives it its own score again
        boxes, scores, classes = decode(output)
        return boxes, scores + 2 * (scores == scores.max()), classes

    plain = plain_function(Network(), decode=lifted)

    def detect(path):
        boxes, scores, classes = plain(path)
        return boxes, scores % 2, classes

    with pytest.raises(InputError, match="a fallback for an empty list"):
        watch_function(detect, noise, {})


FORMS = {
    "fractions of the image": lambda b, size: b / size,
    "pixels of the network's 40x40 input": lambda b, size: b / size * 40,
    "xywh, a corner and a size": lambda b, size: torch.cat([b[:, :2], sides(b)], 1),
    "xywh, a centre and a size": lambda b, size: torch.cat([b[:, :2] + sides(b) / 2, sides(b)], 1),
}


@pytest.mark.parametrize("words", FORMS)
def test_boxes_in_another_form_are_named(words, noise):
    with pytest.raises(InputError, match=f"{words}. The function must return x1, y1, x2, y2"):
        watch_function(plain_function(Network(), form=FORMS[words]), noise, {})


def test_a_crop_is_a_difference_in_the_preprocessing(noise):
    detect = plain_function(Network(), edit=lambda image: image.crop((4, 4, *image.size)))
    with pytest.raises(InputError, match=r"(?s)preprocessing differs.*yours?.*box.*ours?.*box"):
        watch_function(detect, noise, {})
