"""From a camera's frame to the boxes, against Pillow with the bare network in stock ONNX Runtime.

python -m benchmarks.frames [CHECKPOINT [FLAGS OF EXPORT...]]

It takes the bundled model by default, or another whose dialect has RGB and Pillow's resize. The
flags are passed to `yolo-deploy export`.
"""

import asyncio
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import av
import cv2
import numpy as np
from PIL import Image

import yolo_deploy
from benchmarks.alternatives import nms
from benchmarks.common import interleave, photos
from yolo_deploy import Runner
from yolo_deploy.cli.predict import Predictor
from yolo_deploy.export import optimize
from yolo_deploy.extras import require, versions
from yolo_deploy.images.preprocess import place
from yolo_deploy.measure.machine import cpu_name
from yolo_deploy.passes.onnx_file import read_part, save
from yolo_deploy.spec import reference
from yolo_deploy.spec.spec import Size, Spec
from yolo_deploy.spec.tensors import NETWORK_INPUT, NETWORK_OUTPUT

ROUNDS = 25
VIDEO_ROUNDS, VIDEO_FRAMES = 7, 200
FRAMES = {  # the size, and how many frames make one turn
    "500x375": (Size(500, 375), 16),
    "720p": (Size(1280, 720), 16),
    "1080p": (Size(1920, 1080), 16),
    "1080p, portrait": (Size(1080, 1920), 16),
    "4K": (Size(3840, 2160), 8),
    "12 megapixels": (Size(4000, 3000), 8),
}


class Bare:
    """What a user would write: Pillow's resize, NumPy, and the network in a stock session."""

    def __init__(self, exported: Path, spec: Spec) -> None:
        save(
            read_part(exported, [NETWORK_INPUT], [NETWORK_OUTPUT]),
            path := exported.with_stem("bare"),
        )
        providers = ["CPUExecutionProvider"]
        self.session, self.spec = (
            require("onnxruntime").InferenceSession(path, None, providers),
            spec,
        )
        levels = spec.dialect.divisor * np.float32([spec.dialect.mean, spec.dialect.std])
        self.mean, self.std = levels[..., None, None]

    def output(self, frame: np.ndarray | Image.Image) -> np.ndarray:
        """The raw grid. This leaves out decode and NMS, which favours it."""
        picture = frame if isinstance(frame, Image.Image) else Image.fromarray(frame)
        spec = self.spec
        size, left, top, _, _ = place(Size(*picture.size), spec.size, spec.dialect)
        small = picture.resize(size, Image.Resampling.BILINEAR)
        if spec.dialect.letterbox:
            (padded := Image.new("RGB", spec.size, spec.dialect.pad_value)).paste(
                small, (left, top)
            )
            small = padded
        planes = np.ascontiguousarray(np.asarray(small).transpose(2, 0, 1)[None], np.float32)
        planes = (planes - self.mean) / self.std
        return self.session.run(None, {NETWORK_INPUT: planes})[0][0]

    def count_in_video(self, video: Path) -> int:
        """The number of boxes, from a loop of OpenCV's capture with decode and NMS in NumPy."""
        capture, count = cv2.VideoCapture(str(video)), 0
        while (read := capture.read())[0]:
            output = self.output(cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB))
            rows = reference.candidates(reference.decode(output, self.spec), self.spec.dialect)
            count += len(nms(rows.boxes, rows.scores, rows.classes))
        return count


def frames_of(size: Size, count: int) -> list[np.ndarray]:
    return [np.asarray(photo.resize(size)) for photo in photos(count)]


def write_video(path: Path) -> Path:
    """A slow pan over a photo with sensor noise, in H.264 at 8 Mbit/s."""
    (scene,), rng = frames_of(Size(1920 + 2 * VIDEO_FRAMES, 1080), 1), np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast"})
        stream.width, stream.height, stream.bit_rate = 1920, 1080, 8_000_000
        for index in range(VIDEO_FRAMES):
            noise = rng.integers(0, 6, (1080, 1920, 1), np.uint8)
            pixels = scene[:, 2 * index : 2 * index + 1920].clip(0, 250) + noise
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def ways(runner: Runner, frames: list[np.ndarray]) -> dict[str, Callable[[], object]]:
    async def all_at_once() -> None:
        await asyncio.gather(*map(runner.predict_async, frames))

    return {
        "predict": lambda: list(map(runner.predict, frames)),
        "stream": lambda: list(runner.stream(frames)),
        "predict_async": lambda: asyncio.run(all_at_once()),
    }


def row(name: str, times: dict[str, list[float]], count: int) -> str:
    """Milliseconds a frame, and each round's own ratio to the first, since the speed drifts."""
    first, *others = times.values()
    cells = [f"{median(x) / count:.1f} ({median(np.divide(first, x)):.2f}x)" for x in others]
    return f"| {name} | {median(first) / count:.1f} | {' | '.join(cells)} |"


def array_rows(bare: Bare, plain: Runner, tuned: Runner) -> Iterator[str]:
    yield "| Frame | Pillow and ONNX Runtime | Default | Fast | Fast, `stream` | Fast, async |"
    yield "| --- " * 6 + "|"
    for name, (size, count) in FRAMES.items():
        frames = frames_of(size, count)
        ours = plain.infer([plain.prepare(frames[0]).pixels], plain.thresholds()).network_output
        np.testing.assert_allclose(ours[0], bare.output(frames[0]), atol=1e-3)  # the same job
        calls = {
            "bare": lambda frames=frames: list(map(bare.output, frames)),
            "default": ways(plain, frames)["predict"],
            **ways(tuned, frames),
        }
        yield row(name, interleave(calls, ROUNDS), count)


def video_row(bare: Bare, plain: Runner, tuned: Runner, video: Path) -> str:
    def count_in_video(runner: Runner) -> int:
        return sum(len(result.found) for result in Predictor(runner, [str(video)]).outcomes())

    calls = {
        "bare": partial(bare.count_in_video, video),
        "default": partial(count_in_video, plain),
        "fast": partial(count_in_video, tuned),
    }
    print("\nBoxes in the video:", {name: call() for name, call in calls.items()})
    return row("1080p H.264 file", interleave(calls, VIDEO_ROUNDS), VIDEO_FRAMES)


def main(*arguments: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        exported, fast = Path(work, "model.onnx"), Path(work, "fast.onnx")
        command = [sys.executable, "-m", "yolo_deploy", "export", *arguments, "-o", exported]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        tuning = optimize(exported, fast, device="cpu", fast_resize=True).metadata.tuning
        print(f"{cpu_name()}; {versions()}\n{tuning}\n")
        with yolo_deploy.load(exported, device="cpu") as plain, yolo_deploy.load(fast) as tuned:
            bare = Bare(exported, plain.spec)
            for line in array_rows(bare, plain, tuned):
                print(line, flush=True)
            print(video_row(bare, plain, tuned, write_video(Path(work, "clip.mp4"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
