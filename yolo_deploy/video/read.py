"""Reading a video file frame by frame, and judging whether it is whole."""

import errno
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from yolo_deploy.errors import InputError, counted
from yolo_deploy.files import require_file
from yolo_deploy.images.read import EXIF_ORIENTATIONS, Orientation, check_size, naming
from yolo_deploy.video.frame import DEFAULT_RATE, Frame, OnSound, Video
from yolo_deploy.video.log import logged_errors

# FFmpeg goes by content, not by suffix. Playlists, which name other files and URLs, are not here.
FILE_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,mxf,dv,dhav,yuv4mpegpipe,mjpeg,mpjpeg,"
    "jpeg_pipe,m4v,h264,hevc,gif,apng"
)
# These state one duration for the whole file. For TS and MPEG, FFmpeg only measures what is left.
FORMATS_WITH_DURATION = {"matroska", "asf", "flv", "mxf"}
# These skip over bad data and only log it, even while the file is being opened.
SKIPPING_FORMATS = {"matroska", "asf", "flv", "ogg"}
# These hold no timestamps, so FFmpeg makes some up.
UNTIMED_FORMATS = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}
# The clock of these may start again anywhere, as where two recordings were joined.
JUMPING_FORMATS = {"mpegts", "mpeg", "hls", "rtsp"}
LONGEST_PAUSE = 10.0  # seconds; in those formats, a longer pause is a jump of the clock
# These log errors for a trimmed clip too, so only a failure or a corrupt frame counts for them.
NOISY_DECODERS = {"h264", "hevc"}
# PyAV crashes on the side data of their frames, if that holds a colour profile.
PNG_DECODERS = {"png", "apng"}
HARMLESS_ERROR = "unable to decode APP fields"  # about a JPEG's metadata, and common from webcams

CODEC_DELAY = 0.15  # seconds that reordered frames or a sound codec may add to a stated duration
SHORTEST_FRAME = 0.001  # seconds
UNKNOWN_FRAME_COUNT = 2**30  # what FFmpeg writes in an AVI that it sends down a pipe
# PyAV keeps its colour converter for good, and a forked child would wait for any threads of that.
CONVERTER_THREADS = 1


def open_file(path: Path, max_pixels: int | None) -> "VideoFile":
    """Open a local video. Other files and URLs that it names are never opened."""
    require_file(path)
    options = {"protocol_whitelist": "file", "format_whitelist": FILE_FORMATS}
    try:
        with logged_errors() as errors:
            container = av.open(
                f"file:{path.absolute()}", container_options=options, metadata_errors="replace"
            )
    except av.FFmpegError:
        # PyAV's exception quotes the latest logged error, which may be about another video's URL.
        raise InputError(f"cannot read {path}: it is truncated or not a video") from None
    return VideoFile(Decoder(container, str(path), max_pixels), path.stem, errors)


def format_of(container: InputContainer) -> str:
    """FFmpeg's first name for a container's format, such as `mov` or `matroska`."""
    return container.format.name.split(",")[0]


class DecodedVideo(Video):
    """A video that FFmpeg decodes."""

    def __init__(self, decoder: "Decoder", stem: str) -> None:
        self._decoder = decoder
        self.name, self.stem, self.live = decoder.name, stem, decoder.live
        self.frame_rate, self.has_sound = decoder.frame_rate, decoder.has_sound

    @property
    def pixel_aspect(self) -> Fraction:
        return self._decoder.pixel_aspect


class VideoFile(DecodedVideo):
    """A video with an end, on disk or behind a URL. It gives every frame, in order.

    `opening_errors` are those that FFmpeg logged as it opened the container.
    """

    def __init__(
        self, decoder: "Decoder", stem: str, opening_errors: Iterable[tuple[str, str]]
    ) -> None:
        super().__init__(decoder, stem)
        self._container = container = decoder.container
        self.seconds = container.duration / av.time_base if container.duration else None
        self._being_read = False

        # The evidence of damage, which is judged after the last frame
        self._read_error: str | None = None
        self._faults: list[float] = []  # the times near which the data was bad
        self._jumps: list[float] = []  # the times at which the clock jumped
        self._ends: dict[int, float] = {}  # how far each stream's packets reach, on its own clock
        self._longest_frame = float(1 / self.frame_rate)
        # Other formats also log errors about their metadata here, in files that are whole.
        self._bad_start = decoder.format in SKIPPING_FORMATS and self._mean_damage(opening_errors)

    def frames(self, on_sound: OnSound | None = None) -> Generator[Frame, None, None]:
        """Yield every frame that decodes, and then raise `InputError` if the video is damaged."""
        self._being_read = True
        count, previous_time = 0, None
        with self._container:
            for decoded in self._decode_all(on_sound):
                if decoded.picture.is_corrupt:
                    self._faults.append(decoded.time)
                if decoded.clock_jumped:
                    self._jumps.append(decoded.time)
                if previous_time is not None:
                    self._longest_frame = max(self._longest_frame, decoded.time - previous_time)
                yield decoded.to_frame(count, live=False)
                count, previous_time = count + 1, decoded.time
            if not count:
                raise InputError(f"cannot read {self.name}: none of its frames can be decoded")
            damage = self._missing_end() or self._read_error or self._bad_data()
        if damage:
            raise InputError(f"{self.name} is damaged: {damage}. Read {counted(count, 'frame')}.")

    def close(self) -> None:
        """Close a video that was never read.

        `frames` closes the container itself, because another thread may still be inside FFmpeg.
        """
        if not self._being_read:
            self._container.close()

    def _decode_all(self, on_sound: OnSound | None) -> Iterator["Decoded"]:
        packets = self._decoder.packets()
        while True:
            with logged_errors() as errors:
                packet = self._read_packet(packets)
                decoded = self._decode(packet, on_sound)
            if self._mean_damage(errors):
                self._faults.append(self._decoder.time)
            yield from decoded
            if packet is None:
                return

    def _read_packet(self, packets: Iterator["av.Packet[Any]"]) -> "av.Packet[Any] | None":
        """The next packet, or None at the end of the file or after an error."""
        try:
            packet = next(packets)
        except StopIteration:
            return None
        except av.FFmpegError as error:
            # A server that states no size ends by hanging up. The duration then shows a cut.
            if self._container.size or error.errno != errno.EIO:
                self._read_error = f"reading fails ({error.strerror})"
            return None
        if packet.is_corrupt:
            self._faults.append(self._decoder.time)
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None and packet.time_base:
            end = float((stamp + (packet.duration or 0)) * packet.time_base)
            self._ends[packet.stream.index] = max(end, self._ends.get(packet.stream.index, end))
        return packet

    def _decode(
        self, packet: "av.Packet[Any] | None", on_sound: OnSound | None
    ) -> Iterable["Decoded"]:
        try:
            return self._decoder.decode(packet, on_sound)
        except av.EOFError:  # the decoder has given its last frame already
            return ()
        except av.FFmpegError:
            # A recording that begins between two key frames starts with errors, and is whole.
            if self._decoder.latest:
                self._faults.append(self._decoder.time)
            return ()

    def _mean_damage(self, errors: Iterable[tuple[str, str]]) -> bool:
        """Whether any of these logged errors shows that data is bad or missing."""
        trusted = {self._container.format.name}
        codec = self._decoder.stream.codec_context.name
        if self._decoder.latest and codec not in NOISY_DECODERS:
            trusted.add(codec)
        return any(name in trusted and HARMLESS_ERROR not in message for name, message in errors)

    def _missing_end(self) -> str | None:
        """Compare timestamps, since a count of frames is wrong for a trimmed or uneven clip."""
        stream, kind = self._decoder.stream, self._decoder.format
        reached = self._ends.get(stream.index, 0.0)
        if kind == "mov" and stream.duration and stream.time_base:
            stated = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
        elif kind == "avi" and stream.time_base and stream.frames != UNKNOWN_FRAME_COUNT:
            stated = float(stream.frames * stream.time_base)  # AVI counts ticks without a frame too
        elif kind in FORMATS_WITH_DURATION and self.seconds:
            stated, reached = self.seconds, max(self._ends.values(), default=0.0)
        else:
            return None
        # Few containers record exactly how long their last frame is shown.
        slack = 1.5 * self._longest_frame
        if kind in ("mov", "matroska"):  # FFmpeg also logs a cut in these, however short
            slack = max(slack, CODEC_DELAY)
        if reached >= stated - slack:
            return None
        return f"it ends after {reached:.2f} of {stated:.2f} s"

    def _bad_data(self) -> str | None:
        # Joining two recordings breaks their count of packets, which FFmpeg reports as damage.
        for fault in self._faults:
            if all(abs(fault - jump) > 1 for jump in self._jumps):
                return f"its data is bad near {fault:.2f} s"
        return "its data is bad in the first seconds" if self._bad_start else None


class Decoder:
    """Turns the packets of a container's main video stream into timed pictures.

    Times are in seconds. They count from `start`, and always rise.
    """

    def __init__(
        self,
        container: InputContainer,
        name: str,
        max_pixels: int | None,
        *,
        live: bool = False,
        start: float = 0.0,
    ) -> None:
        self.container, self.name, self.live = container, name, live
        self.format = format_of(container)
        self.stream = _main_stream(container, name)
        # Threads would hold a camera's frames back. They also lose the mark of a corrupt frame now
        # and then, which is the only sign of a cut in a TS.
        if self.format == "mpegts":
            self.stream.thread_type = "NONE"
        elif not live:
            self.stream.thread_type = "AUTO"
        self._audio = next((each for each in container.streams.audio if each.codec_context), None)
        self.has_sound = self._audio is not None
        self.frame_rate = Fraction(self.stream.guessed_rate or DEFAULT_RATE)
        self.pixel_aspect = Fraction(self.stream.sample_aspect_ratio or 1)
        self.latest: Decoded | None = None

        self._max_pixels, self._start = max_pixels, start
        self._tick = float(self.stream.time_base or 0)
        self._offset = start - (container.start_time or 0) / av.time_base  # added to timestamps
        self._wall_clock_zero = time.monotonic() - start

    @property
    def time(self) -> float:
        """The time of the latest picture."""
        return self.latest.time if self.latest else self._start

    def packets(self) -> Iterator["av.Packet[Any]"]:
        """The packets of all streams. Reading them may raise PyAV's errors."""
        self._check_size(self.stream.width, self.stream.height)
        return self.container.demux()

    def decode(
        self, packet: "av.Packet[Any] | None", on_sound: OnSound | None
    ) -> Iterable["Decoded"]:
        """The pictures that a packet completes, or for None all that the decoder still holds.

        Raises PyAV's error for a bad video packet, and `InputError` for too large a picture.
        """
        if packet is not None:
            if packet.stream is self._audio and on_sound:
                self._decode_sound(packet, on_sound)
            # An empty packet repeats the last frame, but FFmpeg would take it for the end.
            is_repeat = not packet.size and packet.dts is not None
            if packet.stream is not self.stream or is_repeat:
                return ()
        return map(self._place, self.stream.decode(packet))

    def _decode_sound(self, packet: "av.Packet[Any]", on_sound: OnSound) -> None:
        assert self._audio
        with suppress(av.FFmpegError):  # bad sound becomes silence
            for piece in self._audio.decode(packet):
                if piece.time is None:
                    continue
                heard = piece.time + self._offset
                # The sound may meet a jump of the clock before the picture does.
                if self.format not in JUMPING_FORMATS or heard < self.time + LONGEST_PAUSE:
                    on_sound(heard, piece)

    def _place(self, picture: av.VideoFrame) -> "Decoded":
        """Give a picture its time and its orientation."""
        self._check_size(picture.width, picture.height)  # the size may change at any frame
        if self.latest:
            orientation, earliest = self.latest.orientation, self.latest.time + SHORTEST_FRAME
        else:
            orientation, earliest = self._orientation_of(picture), self._start
            if orientation.transpose:
                self.pixel_aspect = 1 / self.pixel_aspect
        shown, clock_jumped = self._time_of(picture)
        duration = picture.duration * self._tick or float(1 / self.frame_rate)
        self.latest = Decoded(picture, orientation, max(shown, earliest), duration, clock_jumped)
        return self.latest

    def _orientation_of(self, picture: av.VideoFrame) -> Orientation:
        """Read the display matrix, with which phones turn and mirror their clips."""
        if self.stream.codec_context.name in PNG_DECODERS:
            return EXIF_ORIENTATIONS[{-90: 6, 180: 3, -180: 3, 90: 8}.get(picture.rotation, 1)]
        matrix = picture.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return EXIF_ORIENTATIONS[1]
        # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(b) > abs(a):
            return Orientation(True, b < 0, c < 0)
        return Orientation(False, d < 0, a < 0)

    def _time_of(self, picture: av.VideoFrame) -> tuple[float, bool]:
        """When a picture is shown, and whether the stream's clock jumped just before it."""
        if self.live and self.format in UNTIMED_FORMATS:
            return time.monotonic() - self._wall_clock_zero, False
        expected = self.latest.time + self.latest.duration if self.latest else self._start
        # AVI stores no presentation times, and FFmpeg's guesses are out of order with B-frames.
        stamp = picture.dts if self.format == "avi" else picture.pts
        if stamp is None:
            return expected, False
        stated = stamp * self._tick + self._offset
        if self.format in JUMPING_FORMATS and not -1 < stated - expected < LONGEST_PAUSE:
            self._offset += expected - stated
            return expected, True
        return stated, False

    def _check_size(self, width: int, height: int) -> None:
        if width and height:  # some streams state no size before their first frame
            with naming(self.name):
                check_size((width, height), self._max_pixels, encoded=True)


def _main_stream(container: InputContainer, name: str) -> av.VideoStream:
    cover_art = Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
    if not streams:
        raise InputError(f"cannot read {name}: it holds no video")
    best = container.streams.best("video")
    main = next((stream for stream in streams if stream is best), streams[0])
    if not main.codec_context:
        raise InputError(f"cannot read {name}: PyAV has no decoder for its codec")
    return main


class Decoded(NamedTuple):
    """A picture that is not yet RGB. A live source drops most pictures without converting them."""

    picture: av.VideoFrame
    orientation: Orientation
    time: float
    duration: float
    clock_jumped: bool

    def to_frame(self, number: int, live: bool) -> Frame:
        """The upright RGB frame, as a player shows it."""
        pixels: Any = self.picture.to_ndarray(format="rgb24", threads=CONVERTER_THREADS)
        if self.orientation.transpose:
            pixels = pixels.swapaxes(0, 1)
        if self.orientation.flip_rows:
            pixels = pixels[::-1]
        if self.orientation.flip_columns:
            pixels = pixels[:, ::-1]
        return Frame.of(np.ascontiguousarray(pixels), number, self.time, self.duration, live)
