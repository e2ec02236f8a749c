"""All that `eval` computes from detections, against faster-coco-eval's COCO AP alone.

    pip install faster-coco-eval
    python -m benchmarks.scoring [IMAGES] [ROUNDS]

Both sides start with their own form of the labels and detections in memory. faster-coco-eval is
asked for one range of areas and one limit on detections, which is all that `eval` reports.
"""

import sys
import tracemalloc
from pathlib import Path
from statistics import median

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from benchmarks.common import interleave, quartiles
from yolo_deploy.datasets import Sample
from yolo_deploy.measure.accuracy import accuracy_of
from yolo_deploy.measure.evaluation import best_conf, operating_point
from yolo_deploy.spec.reference import Found


def scenes(
    images: int, classes: int, objects: int, detections: int, largest: int
) -> tuple[list[Sample], list[Found]]:
    """Images with about so many objects. Half the detections lie near one, and score higher."""
    rng, samples, found = np.random.default_rng(0), [], []

    def random_boxes(count: int) -> np.ndarray:
        corners = rng.uniform(0, 500 - largest, (count, 2))
        return np.hstack([corners, corners + rng.uniform(largest / 4, largest, (count, 2))])

    for image in range(images):
        count = rng.integers(1, 2 * objects)
        boxes, labels = random_boxes(count), rng.integers(0, classes, count)
        crowds = rng.random(count) < 0.02
        crowd_rows, file = tuple(np.flatnonzero(crowds).tolist()), Path(f"{image:06}.jpg")
        samples.append(Sample(file, file, boxes, tuple(labels.tolist()), crowds, crowd_rows))

        aimed_at = rng.integers(0, count, detections)
        is_near = rng.random(detections) < np.linspace(1, 0, detections)
        near = boxes[aimed_at] + rng.uniform(-1, 1, (detections, 4)) * largest / 9
        guesses = np.where(is_near[:, None], near, random_boxes(detections))
        ids = np.where(is_near, labels[aimed_at], rng.integers(0, classes, detections))
        scores = np.sort(rng.random(detections, np.float32) ** 4)[::-1]
        found.append(Found(guesses.astype(np.float32), scores, ids.astype(np.int32)))
    return samples, found


def as_coco(samples: list[Sample], found: list[Found], classes: int) -> tuple[COCO, COCO]:
    def row(image: int, label: int, box: list[float]) -> dict:
        left, top, right, bottom = box
        bbox = [left, top, right - left, bottom - top]
        return {"image_id": image, "category_id": label, "bbox": bbox}

    objects = [
        row(image, label, box) | {"iscrowd": int(crowd), "area": 1}
        for image, each in enumerate(samples)
        for label, box, crowd in zip(each.labels, each.boxes.tolist(), each.difficult, strict=True)
    ]
    guesses = [
        row(image, label, box) | {"score": score}
        for image, each in enumerate(found)
        for box, score, label in zip(*(column.tolist() for column in each), strict=True)
    ]
    truth = COCO(
        {
            "images": [{"id": image} for image in range(len(samples))],
            "categories": [{"id": label} for label in range(classes)],
            "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
        }
    )
    return truth, truth.loadRes(guesses)


def ours(samples: list[Sample], found: list[Found], classes: int) -> list[float]:
    """Each class's COCO AP, after the two VOC forms and the thresholds."""
    accuracy = accuracy_of(samples, [str(label) for label in range(classes)], found)
    assert min(accuracy.map_11point, accuracy.map_area) > 0
    for conf in (0.25, best_conf(accuracy.pooled)):
        operating_point(accuracy, conf)
    return list(accuracy.ap_50_95.values())


def theirs(truth: COCO, guesses: COCO) -> list[float]:
    """Each class's COCO AP."""
    scorer = COCOeval_faster(truth, guesses, "bbox", print_function=lambda *_: None)
    params = scorer.params
    params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], ["all"], [100]
    scorer.evaluate()
    scorer.accumulate()
    by_class = scorer.eval["precision"].mean(axis=(0, 1, 3, 4))
    return by_class[by_class >= 0].tolist()  # -1 marks a class with no object


def compare(title: str, rounds: int, images: int, classes: int, **scene: int) -> None:
    samples, found = scenes(images, classes, **scene)
    coco = as_coco(samples, found, classes)
    calls = {
        "yolo-deploy": lambda: ours(samples, found, classes),
        "faster-coco-eval": lambda: theirs(*coco),
    }
    tracemalloc.start()
    precisions = ours(samples, found, classes)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(precisions, theirs(*coco), rtol=0, atol=1e-12)

    times = interleave(calls, rounds)
    ratio = median(other / own for own, other in zip(*times.values(), strict=True))
    print(f"{images:,} {title}, with {scene['detections']} detections each")
    for name, values in times.items():
        print(f"  {name}: {quartiles(values)} ms")
    print(f"  {ratio:.1f} times as fast, in {peak / 1e6:.0f} MB; each class's AP agrees")


def main(images: int = 5000, rounds: int = 5) -> None:
    compare("images of 20 classes", rounds, images, 20, objects=3, detections=100, largest=250)
    compare("crowded images", rounds, images // 10, 1, objects=300, detections=300, largest=40)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
