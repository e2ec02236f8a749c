import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolo_deploy.datasets import Sample, read_labels
from yolo_deploy.measure.accuracy import PAIRS_AT_ONCE, accuracy_of
from yolo_deploy.spec.reference import Found

A, B, C, NOWHERE = ([x, 0, x + 10, 10] for x in (0, 20, 40, 60))


def sample(boxes, labels, difficult=False):
    flags = np.broadcast_to(difficult, len(boxes))
    return Sample(Path(), Path(), np.reshape(boxes, (-1, 4)), tuple(labels), flags)


@pytest.fixture(params=[7, PAIRS_AT_ONCE])
def _any_batches(request, monkeypatch):
    monkeypatch.setattr("yolo_deploy.measure.accuracy.PAIRS_AT_ONCE", request.param)


def test_worked_example():
    # Hit, repeat, difficult (ignored), miss, hit at an IoU of just 0.5.
    # Precision is 1 up to recall 0.5, and 2/4 at recall 1.
    boxes = np.array([A, A, C, NOWHERE, [20, 0, 30, 5]])
    found = Found(boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.5]), np.zeros(5, int))
    result = accuracy_of([sample([A, B, C], "xxx", [False, False, True])], "xy", [found])
    assert list(result.curves) == ["x"]
    assert result.map_11point == pytest.approx((6 * 1 + 5 * 0.5) / 11)
    assert result.map_area == pytest.approx(0.75)


def test_a_class_that_is_never_found_counts_as_zero():
    found = Found(np.array([A]), np.array([0.9]), np.array([0]))
    result = accuracy_of(
        [sample([A, B], "xy"), sample([], "")], "xy", [found, Found(*(f[:0] for f in found))]
    )
    assert (result.map_11point, result.map_area) == (0.5, 0.5)


def test_what_lies_in_a_crowd_counts_neither_way():
    crowd = replace(sample([A, [15, 0, 55, 10]], "xx", [False, True]), crowd_rows=(1,))
    found = Found(np.array([B, C, NOWHERE, A]), np.array([0.9, 0.8, 0.7, 0.6]), np.zeros(4, int))
    assert accuracy_of([crowd], "x", [found]).curves["x"].precision.tolist() == [0, 0.5]


def test_the_order_of_the_images_does_not_decide_between_equal_scores():
    samples = [replace(sample([A], "x"), image=Path(name)) for name in "ab"]
    found = [Found(np.array([box]), np.array([0.5]), np.array([0])) for box in (NOWHERE, A)]
    for step in (1, -1):
        assert accuracy_of(samples[::step], "x", found[::step]).map_area == 0.25


def test_a_model_that_finds_nothing_scores_zero():
    nothing = Found(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))
    result = accuracy_of([sample([A], "x")], "x", [nothing])
    assert (result.map_11point, result.map_area, result.map_50_95) == (0, 0, 0)


def test_a_box_that_is_not_finite_finds_nothing_in_any_image():
    boxes = np.array([[0, 0, np.nan, 10], [-np.inf, 0, np.inf, 10], [np.nan] * 4, A])
    found = Found(boxes, np.array([0.9, 0.8, 0.7, 0.6]), np.zeros(4, int))
    result = accuracy_of([sample([A], "x")] * 2, "x", [found, found.rows(np.s_[:0])])
    assert result.pooled.precision.tolist() == [0, 0, 0, 0.25]
    assert result.map_50_95 == pytest.approx(0.25 * 51 / 101)


def test_a_crowded_image_is_not_held_as_all_its_pairs():
    count = 1500
    found = Found(np.tile(np.float32(A), (count, 1)), np.ones(count), np.zeros(count, int))
    tracemalloc.start()
    result = accuracy_of([sample([A] * count, "x" * count)], "x", [found])
    coco = result.map_50_95
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.pooled.recall[-1] == 1 / count  # all are nearest to the first object
    assert coco == pytest.approx(7 / 101)  # 100 of them take an object each
    assert peak < count * count * 4 * 8 / 2  # half of what a box for each pair takes


def devkit_outcomes(labelled, found):
    """The score and hit of each detection that counts, one by one, on sets of pixels."""

    def pixels(box):
        return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}

    objects, taken = [pixels(box) for box in labelled.boxes], set()
    for box, score, label in zip(map(pixels, found.boxes), *found[1:], strict=True):
        rows = [row for row, other in enumerate(labelled.labels) if other == label]
        crowds = [objects[row] for row in rows if row in labelled.crowd_rows]
        ious = {row: len(box & objects[row]) / len(box | objects[row]) for row in rows}
        close = [row for row in rows if ious[row] >= 0.5 and row not in labelled.crowd_rows]
        nearest = max(close, key=ious.get, default=None)
        if close and labelled.difficult[nearest]:
            continue
        if close and nearest not in taken:
            taken.add(nearest)
            yield score, label, True
        elif not any(2 * len(box & crowd) >= len(box) for crowd in crowds):
            yield score, label, False


@pytest.mark.usefixtures("_any_batches")
@pytest.mark.parametrize("seed", range(3))
def test_the_curves_agree_with_a_plain_loop(seed):
    """Boxes of a few pixels and ten scores, so that IoUs and scores tie."""
    rng, samples, results, expected = np.random.default_rng(seed), [], [], []

    def boxes(count):
        corners = rng.integers(0, 4, (count, 2))
        return np.hstack([corners, corners + rng.integers(2, 5, (count, 2))])

    for image in range(40):
        objects, count = rng.integers(0, 12), rng.integers(0, 25)
        kinds = rng.choice(["plain", "difficult", "crowd"], objects, p=[0.7, 0.15, 0.15])
        labelled = sample(boxes(objects), rng.integers(0, 2, objects).tolist(), kinds != "plain")
        crowd_rows = tuple(np.flatnonzero(kinds == "crowd"))
        samples.append(replace(labelled, image=Path(f"{image:02}"), crowd_rows=crowd_rows))
        scores = -np.sort(-rng.random(count).round(1))
        results.append(Found(boxes(count), scores, rng.integers(0, 3, count)))
        expected += devkit_outcomes(samples[-1], results[-1])
    expected.sort(key=lambda outcome: (-outcome[0], outcome[1]))

    order = rng.permutation(40)
    result = accuracy_of([samples[at] for at in order], "xyz", [results[at] for at in order])
    curves = {(0,): result.curves["x"], (1,): result.curves["y"], (0, 1, 2): result.pooled}
    for labels, curve in curves.items():
        scores, _, hits = zip(*(each for each in expected if each[1] in labels), strict=True)
        assert curve.scores.tolist() == list(scores)
        assert curve.recall.tolist() == (np.cumsum(hits) / curve.objects).tolist()


@pytest.mark.usefixtures("_any_batches")
@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_pycocotools(seed, tmp_path):
    """On a coarse grid, so scores and IoUs tie. Some images have more than 100 boxes of a class."""
    rng = np.random.default_rng(seed)
    names, category_ids = ["a", "b", "c", "absent"], [9, 2, 5, 7]
    images, truths, guesses, found = [], [], [], {}
    for image in rng.permutation(40).tolist():
        count, repeats = rng.integers(0, 7), 90 if image % 10 == 0 else 3
        labels = rng.integers(0, 3, count)
        boxes = np.hstack([rng.integers(0, 12, (count, 2)), rng.integers(4, 20, (count, 2))]) * 2
        images.append({"id": image, "file_name": f"{99 - image}.png"})
        Image.new("1", (70, 70)).save(tmp_path / images[-1]["file_name"])
        for label, box in zip(labels, boxes.tolist(), strict=True):
            crowd = int(rng.random() < 0.2)
            row = {"image_id": image, "category_id": category_ids[label], "bbox": box}
            truths.append(row | {"id": len(truths) + 1, "area": 1, "iscrowd": crowd})

        near = np.repeat(boxes, repeats, axis=0) + rng.integers(-3, 4, (count * repeats, 4))
        classes = np.repeat(labels, repeats)
        classes[rng.random(len(classes)) < 0.1] = rng.integers(4)
        order, scores = rng.permutation(len(near)), -np.sort(-rng.random(len(near)).round(1))
        near, classes = near[order], classes[order]
        for box, label, score in zip(near.tolist(), classes, scores, strict=True):
            row = {"image_id": image, "category_id": category_ids[label], "bbox": box}
            guesses.append(row | {"score": score})
        corners = np.hstack([near[:, :2], near[:, :2] + near[:, 2:]]).astype(np.float32)
        found[images[-1]["file_name"]] = Found(corners, scores, classes)

    categories = [{"id": n, "name": name} for n, name in zip(category_ids, names, strict=True)]
    document = {"info": {}, "images": images, "categories": categories, "annotations": truths}
    (path := tmp_path / "labels.json").write_text(json.dumps(document))
    truth = COCO(path)
    theirs = COCOeval(truth, truth.loadRes(guesses), "bbox")
    for step in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        step()

    samples = read_labels(path)
    ours = accuracy_of(samples, names, [found[each.image.name] for each in samples])
    assert 0.01 < theirs.stats[0] < 0.9
    assert ours.map_50_95 == pytest.approx(theirs.stats[0], abs=1e-12)
    by_category = theirs.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    assert ours.ap_50_95 == pytest.approx(dict(zip("bca", by_category[[0, 1, 3]], strict=True)))


def test_the_area_form_agrees_with_pycocotools():
    rng, samples, results, truths, guesses = np.random.default_rng(0), [], [], [], []

    def coco(image, label, box):
        return {
            "image_id": image,
            "category_id": int(label),
            "bbox": [*box[:2], *(box[2:] - box[:2])],
        }

    for image in range(150):
        corners, labels = rng.uniform(0, 300, (3, 2)), rng.integers(0, 3, 3)
        boxes = np.hstack([corners, corners + rng.uniform(40, 90, (3, 2))])
        found = Found(
            np.tile(boxes, (2, 1)) + rng.normal(0, 8, (6, 4)),
            -np.sort(-rng.random(6)),
            np.tile(labels, 2),
        )
        samples.append(sample(boxes, ["abc"[label] for label in labels]))
        results.append(found)
        truths += [coco(image, *pair) for pair in zip(labels, boxes, strict=True)]
        guesses += [coco(image, c, b) | {"score": s} for b, s, c in zip(*found, strict=True)]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(150)],
        "categories": [{"id": label} for label in range(3)],
        "annotations": [
            row | {"id": n, "area": 1, "iscrowd": 0} for n, row in enumerate(truths, 1)
        ],
    }
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(guesses), "bbox")
    for step in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        step()
    assert 0.3 < theirs.stats[1] < 0.9
    assert accuracy_of(samples, "abc", results).map_area == pytest.approx(theirs.stats[1], abs=0.01)


def random_results(seed, images=12):
    """Many of these boxes hit, some objects are found twice, and some are difficult."""
    rng, places = np.random.default_rng(seed), np.array([A, B, C], float)
    samples, found = [], []
    for _ in range(images):
        count = rng.integers(4)
        labels = rng.choice(list("xyz"), count, p=[0.6, 0.35, 0.05]).tolist()
        samples.append(sample(places[:count], labels, rng.random(count) < 0.1))
        scores = np.sort(rng.random(5))[::-1]
        found.append(Found(places[rng.integers(3, size=5)], scores, rng.integers(3, size=5)))
    return samples, found


@pytest.mark.parametrize("seed", range(10))
def test_a_resampled_map_is_that_of_the_repeated_images(seed):
    samples, found = random_results(seed)
    accuracy = accuracy_of(samples, "xyz", found)
    picks = np.random.default_rng(seed).integers(len(samples), size=(5, len(samples)))
    draws = np.array([np.bincount(each, minlength=len(samples)) for each in picks], float)
    for picked, row in zip(picks, accuracy.resampled(draws), strict=True):
        again = accuracy_of([samples[n] for n in picked], "xyz", [found[n] for n in picked])
        aps = [again.curves[x].ap_11point if x in again.curves else np.nan for x in accuracy.curves]
        np.testing.assert_allclose(row, [*aps, again.map_11point])
