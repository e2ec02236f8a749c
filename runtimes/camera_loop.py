"""Print what a camera or a video file shows, frame by frame.

python runtimes/camera_loop.py MODEL [CAMERA_NUMBER | VIDEO]
"""

import sys
from collections.abc import Iterator

import cv2
from cv2.typing import MatLike

import yolo_deploy


def frames(source: str) -> Iterator[MatLike]:
    camera = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    if not camera.isOpened():
        sys.exit(f"cannot open {source}")
    try:
        while (frame := camera.read()[1]) is not None:
            yield frame
    finally:
        camera.release()


def main(model: str, source: str = "0") -> None:
    with yolo_deploy.load(model) as runner:
        # `predict` always answers for the newest frame. For a file, `runner.stream` is faster.
        for number, frame in enumerate(frames(source)):
            print(number, runner.predict(frame, color="bgr"))


if __name__ == "__main__":
    main(*sys.argv[1:])
