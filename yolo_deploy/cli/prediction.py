"""Running a Runner over files, folders, cameras and URLs, and saving what it finds."""

import functools
import glob
import itertools
import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from yolo_deploy.cli.saving import Annotated, Copies, LabelFiles, annotate
from yolo_deploy.errors import InputError, YoloDeployError, counted
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.draw import check_font
from yolo_deploy.images.find import find_files
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.images.urls import scheme_of, without_secrets
from yolo_deploy.runner.runner import Runner
from yolo_deploy.video.animation import is_animation
from yolo_deploy.video.frame import Footage, Frame
from yolo_deploy.video.open import is_camera_or_url, open_footage
from yolo_deploy.video.read import VIDEO_SUFFIXES

log = logging.getLogger(__name__)

Input = Path | str  # a file, or the text that names a camera or a URL


@dataclass(frozen=True)
class Result:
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


@dataclass(frozen=True)
class Failure:
    """An input that could not be read or saved, in whole or in part."""

    source: str
    error: YoloDeployError

    def __str__(self) -> str:
        message = str(self.error)
        return message if self.source in message else f"{self.source}: {message}"


Outcomes = Generator[Result | Failure, None, None]


class Prediction:
    """One pass over `sources`, with the arguments of `yolo-deploy predict`.

    Raises `InputError` for a bad option. A bad input is a `Failure` among the outcomes.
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
        self.inputs = 0  # how many there are, once the outcomes have begun
        self.done = 0.0  # how many are finished, counting the part of a video that is
        self.live = False  # whether it has come to a source that never ends

    def outcomes(self) -> Outcomes:
        """Yield a `Result` for each image or frame, in order, as soon as there is one."""
        inputs: list[Input] = []
        for source in self._sources:
            try:
                inputs += self._find(source)
            except InputError as error:
                yield Failure(source, error)
        self.inputs = len(inputs)
        for are_images, group in itertools.groupby(inputs, _is_still_image):
            if are_images:
                yield from self._run_images([Path(file) for file in group])
            else:
                for footage in group:
                    yield from self._run_footage(footage)

    def _find(self, source: str) -> Sequence[Input]:
        if is_camera_or_url(source):
            return [source]
        found = find_files(source, SUFFIXES | VIDEO_SUFFIXES)
        if not self._save or os.path.isfile(source):
            return found
        # An earlier run's copies, saved below the source folder, are not input.
        saved = self._save.resolve()
        if _fixed_part(source).resolve() not in saved.parents:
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
            for file, found in zip(files, stream, strict=True):
                self.done += 1
                if isinstance(found, InputError):
                    yield Failure(str(file), found)
                elif isinstance(found, Annotated):
                    yield self._save_image(file, *found)
                else:
                    yield self._save_image(file, found)

    def _save_image(
        self, file: Path, found: Detections, picture: Image.Image | None = None
    ) -> Result | Failure:
        try:
            labels = self._labels.save_image(file, found) if self._labels else None
            saved = self._copies.save_image(file, picture) if self._copies and picture else None
        except InputError as error:
            return Failure(str(file), error)
        return Result(str(file), found, saved, labels)

    def _run_footage(self, source: Input) -> Outcomes:
        done = self.done + 1
        name = without_secrets(str(source)) if scheme_of(source) else str(source)
        try:
            with closing(open_footage(source, self._max_pixels)) as footage:
                if footage.live and done < self.inputs:
                    raise InputError("a live source never ends, so it must come last")
                self.live = footage.live
                yield from self._run_frames(footage)
        except YoloDeployError as error:
            yield Failure(name, error)
        self.done = done

    def _run_frames(self, footage: Footage) -> Outcomes:
        done = self.done
        with ExitStack() as stack:
            copy = recorder = None
            if self._copies:
                copy, recorder = stack.enter_context(self._copies.recording(footage))
            folder = self._labels.new_video_folder(footage.stem) if self._labels else None
            try:
                for frame, found in stack.enter_context(closing(self._detect(footage))):
                    if recorder:
                        recorder.add(np.asarray(found.draw(frame, font=self._font)), frame)
                    labels = LabelFiles.save_frame(folder, frame.number, found) if folder else None
                    if footage.seconds:
                        self.done = done + min(frame.time / footage.seconds, 1)
                    yield Result(footage.name, found, copy, labels, frame.number, frame.time)
            except InputError as error:  # the copy keeps the frames that were reported
                yield Failure(footage.name, error)

    def _detect(self, footage: Footage) -> Generator[tuple[Frame, Detections], None, None]:
        in_flight: deque[Frame] = deque()

        def frames() -> Iterator[Frame]:
            for frame in footage.frames():
                # Unless a copy is drawn, an empty crop keeps all that is needed: the labels.
                in_flight.append(frame if self._copies else cast(Frame, frame[:0].copy()))
                yield frame

        with closing(self._stream(frames())) as stream:
            for found in stream:
                yield in_flight.popleft(), found


def _is_still_image(source: Input) -> bool:
    if isinstance(source, str) or source.suffix.lower() in VIDEO_SUFFIXES:
        return False
    return not is_animation(source)


def _fixed_part(source: str) -> Path:
    """A folder itself, a file's folder, or the folder in which a glob starts to search."""
    path = Path(source)
    if not os.path.exists(path):
        path = path.expanduser()
        path = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    return Path(os.path.abspath(path if os.path.isdir(path) else path.parent))


def _common_folder(sources: Sequence[str]) -> Path:
    folders = [_fixed_part(source) for source in sources if not is_camera_or_url(source)]
    return Path(os.path.commonpath(folders)) if folders else Path()
