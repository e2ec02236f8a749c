"""Writing an H.264 MP4 that browsers play, with the timing and sound of its source."""

from collections import deque
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from yolo_deploy.extras import require
from yolo_deploy.images.views import Pixels
from yolo_deploy.video.decoding import CONVERTER_THREADS
from yolo_deploy.video.frame import Footage, Frame

if TYPE_CHECKING:
    from av import AudioFrame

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


class Recorder:
    """Encodes pictures into `path`. Make it before the first frame of `footage` is read.

    Its methods raise PyAV's errors, of which those of the disk are `OSError`s.
    """

    def __init__(self, path: Path, footage: Footage) -> None:
        self._av, self._path, self._footage = require("av"), path, footage
        self._container: Any = None
        self._video: Any = None
        self._soundtrack: _Soundtrack | None = None
        self._durations: dict[int, int] = {}  # of the frames inside the encoder, by their time
        if footage.has_sound:
            footage.sound = deque()

    def add(self, pixels: Pixels, frame: Frame) -> None:
        """Show RGB `pixels` at the time of `frame`."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # browsers play only 4:2:0, whose sides are even
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._container is None:
            self._open(pixels.shape[1], pixels.shape[0])
        picture = self._av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            self._video.width,
            self._video.height,
            "yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
            threads=CONVERTER_THREADS,
        )
        picture.pts, picture.time_base = round(frame.time * TICKS), Fraction(1, TICKS)
        self._durations[picture.pts] = round(frame.duration * TICKS)
        self._encode(picture)
        if self._soundtrack:
            self._soundtrack.catch_up()
            if self._footage.live:  # the file would wait for a sound that a camera only announces
                self._soundtrack.fill_until(frame.time - LIVE_SOUND_DELAY)

    def close(self) -> None:
        """Finish the file, if any picture was added."""
        if self._container is None:
            return
        with self._container:
            self._encode(None)
            if self._soundtrack:
                self._soundtrack.finish()

    def _open(self, width: int, height: int) -> None:
        footage = self._footage
        options = LIVE_OPTIONS if footage.live else FILE_OPTIONS
        container = self._av.open(f"file:{self._path}", "w", "mp4", container_options=options)
        tuning = {"tune": "zerolatency"} if footage.live else {}
        self._video = container.add_stream("h264", footage.frame_rate, ENCODER_OPTIONS | tuning)
        codec = self._video.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.sample_aspect_ratio = footage.pixel_aspect
        codec.time_base = self._video.time_base = Fraction(1, TICKS)
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = LIMITED_RANGE
        if footage.sound is not None:
            self._soundtrack = _Soundtrack(container, footage.sound)
        self._container = container

    def _encode(self, picture: Any) -> None:
        for packet in self._video.encode(picture):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


class _Soundtrack:
    """Any sound as stereo AAC, with silence where the source has a gap."""

    def __init__(self, container: Any, pieces: "deque[tuple[float, AudioFrame]]") -> None:
        self._av, self._container, self._pieces = require("av"), container, pieces
        self._stream = container.add_stream("aac", SAMPLE_RATE, layout="stereo")
        self._resampler: Any = None
        self._form: tuple[str, str, int] | None = None
        self._written = 0  # samples

    def catch_up(self) -> None:
        """Encode the pieces that have been decoded so far."""
        while self._pieces:
            time, piece = self._pieces.popleft()
            gap = round(time * SAMPLE_RATE) - self._written
            if gap < -SOUND_SLACK:
                continue
            if gap > SOUND_SLACK or not self._written:
                self.fill_until(time)
            for converted in self._convert(piece):
                self._write(converted)

    def fill_until(self, time: float) -> None:
        """Add silence, if the sound so far ends before `time`."""
        while (gap := round(time * SAMPLE_RATE) - self._written) > 0:
            self._write(self._silence(min(gap, SAMPLE_RATE)))

    def finish(self) -> None:
        """Encode all that is left."""
        self.catch_up()
        self._container.mux(self._stream.encode(None))

    def _convert(self, piece: "AudioFrame") -> Any:
        form = (piece.format.name, piece.layout.name, piece.sample_rate)
        if form != self._form:  # a broadcast may change its channels at any time
            self._form = form
            self._resampler = self._av.AudioResampler("fltp", "stereo", SAMPLE_RATE)
        piece.pts = None
        return self._resampler.resample(piece)

    def _silence(self, samples: int) -> Any:
        zeros = np.zeros((2, samples), np.float32)
        silence = self._av.AudioFrame.from_ndarray(zeros, "fltp", "stereo")
        silence.sample_rate = SAMPLE_RATE
        return silence

    def _write(self, piece: Any) -> None:
        piece.pts, piece.time_base = self._written, Fraction(1, SAMPLE_RATE)
        self._written += piece.samples
        self._container.mux(self._stream.encode(piece))
