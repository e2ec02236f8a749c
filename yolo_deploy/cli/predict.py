"""`yolo-deploy predict`: find the inputs, run the model on each, and print what it finds."""

import functools
import glob
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from PIL import Image
from typer import Argument, Exit, Option

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import progress, say, show, show_json
from yolo_deploy.cli.saving import Copies, LabelFiles, annotate
from yolo_deploy.errors import InputError, YoloDeployError, counted, told_apart
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.draw import check_font
from yolo_deploy.images.find import find_files
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.images.urls import scheme_of, without_secrets
from yolo_deploy.runner.class_filter import split_classes
from yolo_deploy.runner.load import load
from yolo_deploy.runner.runner import Runner
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.video.animation import is_animation
from yolo_deploy.video.frame import Frame, Video
from yolo_deploy.video.open import VIDEO_SUFFIXES, is_camera_or_url, open_video

log = logging.getLogger(__name__)

Input = Path | str  # a file, or the text that names a camera or a URL


@flags.takes_checkpoint
def command(
    options: CheckpointOptions,
    path: Annotated[Path, Argument(metavar="MODEL", help="An artifact or a checkpoint.")],
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Images, videos, folders, globs, cameras' numbers, and RTSP or HTTP URLs.",
        ),
    ],
    conf: Annotated[
        float | None,
        Option(help="Drop a box that scores no more than this. [default: the model's]"),
    ] = None,
    iou: flags.Iou = None,
    classes: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Keep only these classes: names or ids.")
    ] = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write annotated copies here.")] = None,
    save_txt: Annotated[
        Path | None, Option(metavar="DIR", help="Write labels in YOLO's format here.")
    ] = None,
    font: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the names for --save in this font.")
    ] = None,
    max_pixels: Annotated[
        int | None,
        Option(help="Refuse larger images and frames. [default: Pillow's limit, 179 million]"),
    ] = None,
    runtime: flags.Runtime = None,
    device: flags.Device = None,
    precision: flags.RunPrecision = None,
    threads: flags.Threads = None,
    json: Annotated[bool, Option("--json", help="Print a JSON line an image or frame.")] = False,
) -> None:
    with load(
        path,
        runtime=runtime,
        device=device,
        precision=precision,
        threads=threads,
        max_pixels=max_pixels,
        **options,
    ) as runner:
        predictor = Predictor(
            runner,
            sources,
            conf=conf,
            iou=iou,
            classes=split_classes(classes, runner.spec.names) if classes else None,
            save=save,
            save_txt=save_txt,
            font=font,
        )
        failures, truncated = _print_outcomes(predictor, json)
    if truncated:
        say(
            f"warning: {truncated} of the lists reached the model's max_det of "
            f"{runner.metadata.max_det}, so boxes with lower scores may be missing. Raise --conf, "
            "or export with a larger --max-det.",
            style="yellow",
        )
    if failures:
        say(f"{failures} of the inputs failed.", style="red")
        raise Exit(1)


def _print_outcomes(predictor: "Predictor", json: bool) -> tuple[int, int]:
    """Return how many inputs failed, and how many lists of boxes were cut at `max_det`."""
    failures = truncated = 0

    def report(failure: Failure) -> None:
        nonlocal failures
        failures += 1
        say(f"error: {failure}", style="red")

    predictor.on_failure = report
    try:
        with progress() as bar, closing(predictor.outcomes()) as outcomes:
            task = bar.add_task("Detecting")
            for outcome in outcomes:
                bar.update(task, total=predictor.total, completed=predictor.done)
                bar.update(task, visible=not predictor.live)
                if isinstance(outcome, Failure):
                    report(outcome)
                    continue
                truncated += outcome.found.truncated
                if json:
                    show_json(outcome.to_dict(), indent=None)
                else:
                    show(outcome)
            bar.update(task, completed=predictor.total)
    except KeyboardInterrupt:
        if not predictor.live:  # Ctrl-C is the usual way to stop a live source
            raise
    return failures, truncated


@dataclass(frozen=True)
class Prediction:
    """What was found in one image or frame, and where its copy and its label file are."""

    source: str
    found: Detections
    saved: Path | None
    labels: Path | None
    frame: int | None = None
    time: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """A line of `predict --json`."""
        return {
            "source": self.source,
            "frame": self.frame,
            "time": None if self.time is None else round(self.time, 6),
            "saved": self.saved and str(self.saved),
            "labels": self.labels and str(self.labels),
            **self.found.to_dict(),
            "truncated": self.found.truncated,
        }

    def __str__(self) -> str:
        """A heading, and a table of the boxes."""
        found, heading = self.found, self.source
        if self.frame is not None:
            heading += f", frame {self.frame} at {self.time:.2f} s"
        heading += f": {len(found)} found"
        if found.truncated:
            heading += " (cut at max_det)"
        if self.saved:
            heading += f", saved as {self.saved}"
        if not len(found):
            return heading
        width = max(map(len, [*found.class_name, "class"]))
        lines = [heading, f"  {'class':<{width}}  score     x1     y1     x2     y2"]
        for name, score, box in zip(found.class_name, found.confidence, found.xyxy, strict=True):
            edges = "".join(f"{edge:7.0f}" for edge in box)
            lines.append(f"  {name:<{width}} {score:6.2f}{edges}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Failure:
    """An input that could not be read or saved, in whole or in part."""

    source: str
    error: YoloDeployError

    def __str__(self) -> str:
        message = str(self.error)
        return message if self.source in message else f"{self.source}: {message}"


Outcomes = Generator[Prediction | Failure, None, None]
Record = Callable[[Frame, Detections], Prediction]


class Predictor:
    """Runs a model over the command's sources, and saves the copies and label files.

    A bad option raises `InputError`. A bad input is a `Failure` among the outcomes.

    Attributes:
        total: The number of inputs, once the outcomes have begun.
        done: How many inputs are finished. A video that is half read counts as 0.5.
        live: Whether the current inputs are live sources.
        on_failure: Gets the failure of a live source, which cannot wait for another's next frame.
    """

    def __init__(
        self,
        runner: Runner,
        sources: Sequence[str],
        *,
        conf: float | None = None,
        iou: float | None = None,
        classes: Sequence[str] | None = None,
        save: Path | None = None,
        save_txt: Path | None = None,
        font: Path | None = None,
    ) -> None:
        self._stream = functools.partial(runner.stream, conf=conf, iou=iou, classes=classes)
        self._stream_many = functools.partial(
            runner.stream_many, conf=conf, iou=iou, classes=classes
        )
        self._predict = functools.partial(runner.predict, conf=conf, iou=iou, classes=classes)
        self._stream([]).close()  # checks the options
        if font and not save:
            raise InputError("--font is for the annotated copies, so it needs --save")
        check_font(font)
        self._sources, self._save, self._font = sources, save, font
        self._max_pixels = runner.max_pixels
        self._copies = Copies(save) if save else None
        self._labels = None
        if save_txt:
            self._labels = LabelFiles(save_txt, _common_folder(sources), runner.spec.names)
        self.total, self.done, self.live = 0, 0.0, False
        self.on_failure: Callable[[Failure], None] = lambda failure: None

    def outcomes(self) -> Outcomes:
        """Yield a `Prediction` for each image or frame, in order, as soon as it is ready."""
        inputs: list[Input] = []
        for source in self._sources:
            try:
                inputs += self._find_inputs(source)
            except InputError as error:
                yield Failure(source, error)
        self.total = len(inputs)
        # Cameras and URLs come after the files, since a live source never ends.
        files = [each for each in inputs if isinstance(each, Path)]
        # Images that follow each other go through the Runner together, so that they are batched.
        for are_images, group in itertools.groupby(files, _is_still_image):
            if are_images:
                yield from self._run_images(list(group))
            else:
                yield from self._run_videos(list(group))
        yield from self._run_videos([each for each in inputs if isinstance(each, str)])

    def _find_inputs(self, source: str) -> Sequence[Input]:
        if is_camera_or_url(source):
            return [source]
        found = find_files(source, SUFFIXES | VIDEO_SUFFIXES)
        if not self._save or os.path.isfile(source):
            return found
        # An earlier run's copies, saved below the source folder, are not input.
        saved = self._save.resolve()
        if _base_folder(source).resolve() not in saved.parents:
            return found
        kept = [file for file in found if saved not in file.resolve().parents]
        if skipped := len(found) - len(kept):
            log.warning("skipped %s in %s, where copies go", counted(skipped, "file"), self._save)
        return kept

    def _run_images(self, files: list[Path]) -> Outcomes:
        stream = (
            annotate(files, self._predict, self._max_pixels, self._font)
            if self._copies
            else self._stream(files, errors="yield")
        )
        with closing(stream):
            for file, result in zip(files, stream, strict=True):
                self.done += 1
                if isinstance(result, InputError):
                    yield Failure(str(file), result)
                elif isinstance(result, Detections):
                    yield self._save_image(file, result)
                else:
                    yield self._save_image(file, result.found, result.picture)

    def _save_image(
        self, file: Path, found: Detections, picture: Image.Image | None = None
    ) -> Prediction | Failure:
        try:
            labels = self._labels.save_image(file, found) if self._labels else None
            saved = self._copies.save_image(file, picture) if self._copies and picture else None
        except InputError as error:
            return Failure(str(file), error)
        return Prediction(str(file), found, saved, labels)

    def _run_videos(self, sources: Sequence[Input]) -> Outcomes:
        """Run each recording in its turn, and then all the live sources at once."""
        with ExitStack() as stack:
            live = []
            for source in sources:
                done_after = self.done + 1
                try:
                    video = open_video(source, self._max_pixels)
                    if video.live:
                        live.append(stack.enter_context(closing(video)))
                        continue
                    with closing(video):
                        yield from self._run_recording(video)
                except YoloDeployError as error:
                    name = without_secrets(str(source)) if scheme_of(source) else str(source)
                    yield Failure(name, error)
                self.done = done_after
            if live:
                self.live = True
                yield from self._run_live(live)

    def _run_recording(self, video: Video) -> Outcomes:
        done_before = self.done
        with ExitStack() as stack:
            frames, record = self._outputs(video, stack)
            try:
                for frame, found in stack.enter_context(closing(self._detect(frames))):
                    if video.seconds:
                        self.done = done_before + min(frame.time / video.seconds, 1)
                    yield record(frame, found)
            except InputError as error:  # caught here, so that the copy keeps the good frames
                yield Failure(video.name, error)

    def _run_live(self, videos: Sequence[Video]) -> Outcomes:
        """One source's failure is reported at once, and the others go on."""
        # The channels of a recorder may differ only in their parameters, which no name shows.
        for video, name in zip(videos, told_apart(x.name for x in videos), strict=True):
            video.name = name

        def fail(video: Video, error: InputError) -> None:
            video.close()
            self.on_failure(Failure(video.name, error))

        with ExitStack() as stack:
            outputs = {video: self._outputs(video, stack) for video in videos}
            sources = {video: frames for video, (frames, _) in outputs.items()}
            stream = stack.enter_context(closing(self._stream_many(sources, on_failure=fail)))
            for video in videos:  # before the stream ends, which waits for its readers
                stack.callback(video.close)
            for video, frame, found in stream:
                try:
                    yield outputs[video][1](frame, found)
                except InputError as error:
                    fail(video, error)

    def _outputs(self, video: Video, stack: ExitStack) -> tuple[Iterator[Frame], Record]:
        """A video's frames, and the function that saves a frame's copy and its labels."""
        copy = writer = None
        if self._copies:
            copy, writer = stack.enter_context(self._copies.save_video(video))
        folder = self._labels.new_video_folder(video.stem) if self._labels else None

        def record(frame: Frame, found: Detections) -> Prediction:
            if writer:
                writer.add_picture(np.asarray(found.draw(frame, font=self._font)), frame)
            labels = LabelFiles.save_frame(folder, frame.number, found) if folder else None
            return Prediction(video.name, found, copy, labels, frame.number, frame.time)

        return video.frames(on_sound=writer.add_sound if writer else None), record

    def _detect(self, frames: Iterator[Frame]) -> Generator[tuple[Frame, Detections], None, None]:
        """Yield each frame with its detections, while the Runner works on the next frames."""
        in_flight: deque[Frame] = deque()

        def remember(frame: Frame) -> Frame:
            # Without a copy to draw, an empty crop saves memory and keeps the number and the time.
            in_flight.append(frame if self._copies else cast(Frame, frame[:0].copy()))
            return frame

        with closing(self._stream(map(remember, frames))) as stream:
            for found in stream:
                yield in_flight.popleft(), found


def _is_still_image(file: Path) -> bool:
    return file.suffix.lower() not in VIDEO_SUFFIXES and not is_animation(file)


def _base_folder(source: str) -> Path:
    """A folder itself, a file's folder, or the folder in which a glob starts to search."""
    path = Path(source)
    if not os.path.exists(path):
        path = path.expanduser()
        path = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    return Path(os.path.abspath(path if os.path.isdir(path) else path.parent))


def _common_folder(sources: Sequence[str]) -> Path:
    folders = [_base_folder(source) for source in sources if not is_camera_or_url(source)]
    return Path(os.path.commonpath(folders)) if folders else Path()
