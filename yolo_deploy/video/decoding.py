"""From an open container to timed, upright frames, with a record of what went wrong."""

import math
import time
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from yolo_deploy.errors import InputError
from yolo_deploy.extras import require
from yolo_deploy.images.files import check_size
from yolo_deploy.images.read import naming
from yolo_deploy.video.frame import Footage, Frame

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

DEFAULT_RATE = Fraction(25)
UNTIMED_FORMATS = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}  # FFmpeg makes their times up
# The clock of these may start again anywhere, as where two recordings were joined.
JUMPING_FORMATS = {"mpegts", "mpeg", "hls", "rtsp"}
LONGEST_PAUSE = 10.0  # in those formats, a longer one is a jump of the clock
SHORTEST_FRAME = 0.001
# PyAV keeps its colour converter for good, and a forked child would wait for any threads of that.
CONVERTER_THREADS = 1
# In these, FFmpeg passes over what it cannot parse, and reports no error.
SKIPPING_FORMATS = {"matroska", "flv"}
LONGEST_HEADERS = 256  # bytes between two of their packets


def format_of(container: "InputContainer") -> str:
    """FFmpeg's first name for a container's format, such as `mov` or `matroska`."""
    return container.format.name.split(",")[0]


class Turn(NamedTuple):
    """What makes a stored picture upright, in this order."""

    transpose: bool
    flip_rows: bool
    flip_columns: bool

    @classmethod
    def of(cls, picture: "VideoFrame") -> "Turn":
        """From the display matrix, with which phones turn and mirror their clips."""
        matrix = picture.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls(False, False, False)
        # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
        return cls(True, b < 0, c < 0) if abs(b) > abs(a) else cls(False, d < 0, a < 0)


class Decoded(NamedTuple):
    """A frame before its conversion to RGB, which one that is dropped never needs."""

    picture: "VideoFrame"
    turn: Turn
    time: float
    duration: float

    def upright(self, number: int, live: bool) -> Frame:
        """The frame as a player shows it."""
        pixels: Any = self.picture.to_ndarray(format="rgb24", threads=CONVERTER_THREADS)
        if self.turn.transpose:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: -1 if self.turn.flip_rows else 1, :: -1 if self.turn.flip_columns else 1]
        return Frame.of(np.ascontiguousarray(pixels), number, self.time, self.duration, live)


class Decoder:
    """Decodes a container's main video, and its sound if `footage` asks for that.

    It fills in what `footage` says of itself. Times count from `start`, and always rise.
    """

    def __init__(self, container: "InputContainer", footage: Footage, start: float = 0.0) -> None:
        self._av, self._container, self._footage = require("av"), container, footage
        cover_art = self._av.stream.Disposition.attached_pic
        videos = [video for video in container.streams.video if not video.disposition & cover_art]
        if not videos:
            raise InputError(f"cannot read {footage.name}: it holds no video")
        best = container.streams.best("video")
        self.video = next((video for video in videos if video is best), videos[0])
        if not self.video.codec_context:
            raise InputError(f"cannot read {footage.name}: PyAV has no decoder for its codec")
        if not footage.live:  # threads would hold frames back
            self.video.thread_type = "AUTO"
        self._audio = next(
            (audio for audio in container.streams.audio if audio.codec_context), None
        )
        self._rate = Fraction(self.video.guessed_rate or DEFAULT_RATE)
        footage.frame_rate, footage.has_sound = self._rate, self._audio is not None

        self._tick = float(self.video.time_base or 0)
        self._format = format_of(container)
        self._clock_zero = time.monotonic() - start
        self._offset = start - (container.start_time or 0) / self._av.time_base
        self._start = start
        self._latest: Decoded | None = None
        self._read_until = 0  # a place in the file
        self._resumed_at = -math.inf  # the time of the latest packet that followed skipped bytes
        self.faults: list[float] = []  # the times near which the data was bad
        self.ends: dict[int, float] = {}  # how far each stream's packets reach, on its own clock
        self.longest_frame = float(1 / self._rate)

    def __iter__(self) -> Iterator[Decoded]:
        """Yield what decodes. An error in reading the container ends it, with PyAV's exception."""
        self._check_size(self.video.width, self.video.height)
        for packet in self._container.demux():
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None:
                end = float((stamp + (packet.duration or 0)) * packet.time_base)
                self.ends[packet.stream.index] = max(end, self.ends.get(packet.stream.index, end))
                if self._format in SKIPPING_FORMATS and self._follows_skipped_bytes(packet):
                    self._resumed_at = end + self._offset
            if packet.stream is self.video:
                yield from self._pictures(packet)
            elif packet.stream is self._audio:
                self._keep_sound(packet)

    def remaining(self) -> Iterator[Decoded]:
        """The frames that the decoder still holds, after the container has failed."""
        return self._pictures(None)

    def _check_size(self, width: int, height: int) -> None:
        if width and height:  # some streams state no size before their first frame
            with naming(self._footage.name):
                check_size((width, height), self._footage.max_pixels, encoded=True)

    def _follows_skipped_bytes(self, packet: Any) -> bool:
        start = max(packet.pos or 0, self._read_until)  # packets in one block share its place
        skipped = start - self._read_until if self._read_until else 0
        extras = sum(extra.data_size for extra in packet.iter_sidedata())  # such as alpha
        self._read_until = start + packet.size + extras
        return skipped > LONGEST_HEADERS

    def _pictures(self, packet: Any) -> Iterator[Decoded]:
        if packet is not None and not packet.size and packet.dts is not None:
            return  # it repeats the last frame, and a decoder would take it for the end
        try:
            pictures = self.video.decode(packet)
        except self._av.FFmpegError:
            self._note_fault()
            return
        if packet is not None and packet.is_corrupt:
            self._note_fault()
        for picture in pictures:
            self._check_size(picture.width, picture.height)  # it may change at any frame
            if picture.is_corrupt:
                self._note_fault()
            yield self._timed(picture)

    def _note_fault(self) -> None:
        # A stream that was joined between two key frames starts with errors, and is whole.
        if self._latest:
            self.faults.append(self._latest.time)

    def _timed(self, picture: "VideoFrame") -> Decoded:
        latest = self._latest
        duration = picture.duration * self._tick or float(1 / self._rate)
        turn = latest.turn if latest else Turn.of(picture)
        if not latest:
            aspect = Fraction(self.video.sample_aspect_ratio or 1)
            self._footage.pixel_aspect = 1 / aspect if turn.transpose else aspect
        shown = max(self._time_of(picture), latest.time + SHORTEST_FRAME if latest else self._start)
        if latest:
            self.longest_frame = max(self.longest_frame, shown - latest.time)
            # A pause alone may be a variable rate, and skipped bytes alone may be padding.
            if shown - latest.time > 1.5 * latest.duration and abs(shown - self._resumed_at) < 0.5:
                self._note_fault()
        self._latest = Decoded(picture, turn, shown, duration)
        return self._latest

    def _time_of(self, picture: "VideoFrame") -> float:
        if self._footage.live and self._format in UNTIMED_FORMATS:
            return time.monotonic() - self._clock_zero
        expected = self._latest.time + self._latest.duration if self._latest else self._start
        # AVI stores no times of showing, and FFmpeg's guesses are out of order with B-frames.
        stamp = picture.dts if self._format == "avi" else picture.pts
        if stamp is None:
            return expected
        stated: float = stamp * self._tick + self._offset
        if self._format in JUMPING_FORMATS and not -1 < stated - expected < LONGEST_PAUSE:
            self._offset += expected - stated
            # A join also breaks the count of packets, which FFmpeg reports as damage.
            self.faults = [fault for fault in self.faults if fault < expected - 1]
            return expected
        return stated

    def _keep_sound(self, packet: Any) -> None:
        if (sound := self._footage.sound) is None:
            return
        try:
            pieces = packet.decode()
        except self._av.FFmpegError:
            return  # the copy is silent there
        now = self._latest.time if self._latest else self._start
        for piece in pieces:
            if piece.time is None:
                continue
            heard = piece.time + self._offset
            # The sound may meet a jump of the clock before the picture does.
            if self._format not in JUMPING_FORMATS or heard < now + LONGEST_PAUSE:
                sound.append((heard, piece))
