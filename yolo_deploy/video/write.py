"""Writing an H.264 MP4 that browsers play, with the timing and sound of its source."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from yolo_deploy.errors import InputError
from yolo_deploy.files import staged
from yolo_deploy.images.read import Pixels
from yolo_deploy.video.frame import Frame, Video
from yolo_deploy.video.read import CONVERTER_THREADS

TICKS = 90_000  # a second, as in broadcasting: every usual frame rate divides it
# Without B-frames, packets keep the order of the frames, and so their uneven durations.
ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}
BT709, LIMITED_RANGE = 1, 1  # FFmpeg's numbers for the colours that players expect
FILE_OPTIONS = {"movflags": "faststart"}
# Written in pieces of a second, which play even if the process is killed.
LIVE_OPTIONS = {
    "movflags": "hybrid_fragmented+delay_moov",
    "frag_duration": "1000000",
    "flush_packets": "1",
    "max_interleave_delta": "2000000",
}
LIVE_SOUND_DELAY = 2.0  # seconds that live sound may arrive after its picture
SAMPLE_RATE = 48_000
SOUND_SLACK = SAMPLE_RATE // 20  # timestamps may be this many samples off, and cause no click


@contextmanager
def write_video(path: Path, source: Video) -> Iterator["VideoWriter"]:
    """Yield a writer for a copy of `source`. Raises `InputError` if `path` cannot be written.

    The copy of a file appears whole or not at all. A live source cannot be read again, so its copy
    grows in place and is kept however the block ends.
    """
    with (
        InputError.explaining(f"cannot write {path}", OSError, av.FFmpegError),
        nullcontext(path) if source.live else staged(path) as destination,
        closing(VideoWriter(destination, source)) as writer,
    ):
        yield writer


class VideoWriter:
    """Encodes pictures and sound into `path`, which is created with the first picture."""

    def __init__(self, path: Path, source: Video) -> None:
        self._path, self._source = path, source
        self._container: OutputContainer | None = None
        self._stream: av.VideoStream  # made with the container
        self._soundtrack: _Soundtrack | None = None
        self._waiting_sound: deque[tuple[float, av.AudioFrame]] = deque()
        self._durations: dict[int | None, int] = {}  # of the frames inside the encoder, by pts

    def add_sound(self, time: float, piece: av.AudioFrame) -> None:
        """Keep a piece of sound, to encode with the next picture. Any thread may call this."""
        self._waiting_sound.append((time, piece))

    def add_picture(self, pixels: Pixels, frame: Frame) -> None:
        """Show RGB `pixels` at the time of `frame`."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # browsers play only 4:2:0, whose sides are even
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._container is None:
            self._container = self._open(pixels.shape[1], pixels.shape[0])
        picture = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            self._stream.width,
            self._stream.height,
            "yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
            threads=CONVERTER_THREADS,
        )
        picture.pts, picture.time_base = round(frame.time * TICKS), Fraction(1, TICKS)
        self._durations[picture.pts] = round(frame.duration * TICKS)
        self._container.mux(self._encode(picture))
        self._encode_waiting_sound()
        # A camera may announce sound and never send it, and the file would wait for that sound.
        if self._soundtrack and self._source.live:
            self._soundtrack.add_silence_until(frame.time - LIVE_SOUND_DELAY)

    def close(self) -> None:
        """Finish the file, if any picture was added."""
        if self._container is None:
            return
        with self._container:
            self._container.mux(self._encode(None))
            self._encode_waiting_sound()
            if self._soundtrack:
                self._soundtrack.finish()

    def _open(self, width: int, height: int) -> OutputContainer:
        source = self._source
        options = LIVE_OPTIONS if source.live else FILE_OPTIONS
        container = av.open(f"file:{self._path}", "w", "mp4", container_options=options)
        tuning = {"tune": "zerolatency"} if source.live else {}
        self._stream = container.add_stream("h264", source.frame_rate, ENCODER_OPTIONS | tuning)
        codec = self._stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.sample_aspect_ratio = source.pixel_aspect
        codec.time_base = self._stream.time_base = Fraction(1, TICKS)
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = LIMITED_RANGE
        if source.has_sound:
            self._soundtrack = _Soundtrack(container)
        return container

    def _encode(self, picture: av.VideoFrame | None) -> "list[av.Packet[av.VideoStream]]":
        packets = self._stream.encode(picture)
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts)
        return packets

    def _encode_waiting_sound(self) -> None:
        while self._waiting_sound:
            time, piece = self._waiting_sound.popleft()
            if self._soundtrack:  # a camera that had no sound may come back with some
                self._soundtrack.add(time, piece)


class _Soundtrack:
    """Encodes any sound as stereo AAC, with silence where the source has a gap."""

    def __init__(self, container: OutputContainer) -> None:
        self._container = container
        self._stream = container.add_stream("aac", SAMPLE_RATE, layout="stereo")
        self._resampler: av.AudioResampler  # made for each new input format
        self._input_format: tuple[str, str, int] | None = None
        self._written = 0  # samples

    def add(self, time: float, piece: av.AudioFrame) -> None:
        """Encode a piece that starts at `time`. One that overlaps the sound so far is dropped."""
        gap = round(time * SAMPLE_RATE) - self._written
        if gap < -SOUND_SLACK:
            return
        if gap > SOUND_SLACK or not self._written:
            self.add_silence_until(time)
        input_format = (piece.format.name, piece.layout.name, piece.sample_rate)
        if input_format != self._input_format:  # a broadcast may change its channels at any time
            self._input_format = input_format
            self._resampler = av.AudioResampler("fltp", "stereo", SAMPLE_RATE)
        piece.pts = None
        for resampled in self._resampler.resample(piece):
            self._encode(resampled)

    def add_silence_until(self, time: float) -> None:
        """Add silence, if the sound so far ends before `time`."""
        while (gap := round(time * SAMPLE_RATE) - self._written) > 0:
            zeros = np.zeros((2, min(gap, SAMPLE_RATE)), np.float32)
            silence = av.AudioFrame.from_ndarray(zeros, "fltp", "stereo")
            silence.sample_rate = SAMPLE_RATE
            self._encode(silence)

    def finish(self) -> None:
        """Write what the encoder still holds."""
        self._container.mux(self._stream.encode(None))

    def _encode(self, piece: av.AudioFrame) -> None:
        piece.pts, piece.time_base = self._written, Fraction(1, SAMPLE_RATE)
        self._written += piece.samples
        self._container.mux(self._stream.encode(piece))
