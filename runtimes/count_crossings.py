"""Track the objects in a video or a camera, and count those that cross a line.

pip install ".[cpu,video]" trackers
python runtimes/count_crossings.py MODEL SOURCE X1 Y1 X2 Y2 [CLASS...]

The line is in pixels. Looking along it from its first point, "in" is from the right to the left.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import supervision as sv
from trackers import ByteTrackTracker

import yolo_deploy

FAINT = 0.4  # of the model's threshold. A faint box starts no track, but keeps one alive.


def crossings(
    runner: yolo_deploy.Runner,
    source: str | Iterable[yolo_deploy.Frame],
    line: Sequence[float],
    classes: Sequence[str] | None = None,
) -> Iterator[tuple[float, str, str]]:
    """Yield the time, the class name and "in" or "out", whenever a box's centre crosses."""
    conf, _ = runner.thresholds()
    # The tracker's own thresholds are far above the scores of a YOLOv1.
    tracker = ByteTrackTracker(track_activation_threshold=conf, high_conf_det_threshold=conf)
    zone = sv.LineZone(sv.Point(*line[:2]), sv.Point(*line[2:]), [sv.Position.CENTER], 2)
    faint = None if runner.metadata.fixed_thresholds else FAINT * conf
    for _, frame, found in runner.stream_many([source], faint, classes=classes):
        boxes = sv.Detections(
            found.xyxy,
            confidence=found.confidence,
            class_id=found.class_id,
            data={"class_name": found.class_name},
        )
        tracked = tracker.update(boxes, timestamp=frame.time)  # a live source skips frames
        tracked = tracked[tracked.tracker_id >= 0]
        for direction, crossed in zip(("in", "out"), zone.trigger(tracked), strict=True):
            for class_id in tracked.class_id[crossed] if len(tracked) else ():
                yield frame.time, runner.spec.names[class_id], direction


def main(model: str = "", source: str = "", *rest: str) -> None:
    if len(rest) < 4:
        sys.exit(__doc__)
    line, classes, counts = (
        [float(each) for each in rest[:4]],
        rest[4:] or None,
        {"in": 0, "out": 0},
    )
    with yolo_deploy.load(model) as runner, suppress(KeyboardInterrupt):
        for time, name, direction in crossings(runner, source, line, classes):
            counts[direction] += 1
            print(f"{time:.2f} s: {name} {direction}", flush=True)
    print(f"{counts['in']} in, {counts['out']} out")


if __name__ == "__main__":
    main(*sys.argv[1:])
