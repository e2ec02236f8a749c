"""Video that has an end, frame by frame, and the judgement of whether it is whole."""

import errno
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

from yolo_deploy.errors import InputError, counted
from yolo_deploy.extras import require
from yolo_deploy.files import require_file
from yolo_deploy.video.decoding import Decoder, format_of
from yolo_deploy.video.frame import Footage, Frame
from yolo_deploy.video.truncation import is_cut_short

if TYPE_CHECKING:
    from av.container import InputContainer

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx",
    ".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".m2v", ".vob", ".wmv", ".asf", ".flv",
    ".ogv", ".mxf", ".dv", ".dav", ".y4m", ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".265",
    ".hevc",
}  # fmt: skip
# FFmpeg goes by content, not by suffix. Playlists, which name other files and URLs, are not here.
FILE_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,mxf,dv,dhav,yuv4mpegpipe,mjpeg,mpjpeg,"
    "jpeg_pipe,m4v,h264,hevc"
)
# The others state no length: FFmpeg measures or estimates it, from a cut file as from a whole one.
FORMATS_WITH_LENGTH = {"matroska", "asf", "flv", "mxf"}
UNKNOWN_FRAME_COUNT = 2**30  # what FFmpeg writes in an AVI that it sends down a pipe


def open_video_file(path: Path) -> "Video":
    """Open a local file. Nothing that the file names is opened with it."""
    require_file(path)
    av = require("av")
    only_this_file = {"protocol_whitelist": "file", "format_whitelist": FILE_FORMATS}
    try:
        container = av.open(
            f"file:{path.absolute()}", container_options=only_this_file, metadata_errors="replace"
        )
    except av.FFmpegError as error:
        raise InputError(f"cannot read {path}: it is truncated or not a video") from error
    return Video(container, str(path), path.stem, is_cut_short(path, format_of(container)))


class Video(Footage):
    """Every frame of a container, in order."""

    def __init__(
        self, container: "InputContainer", name: str, stem: str, cut_short: bool = False
    ) -> None:
        self.name, self.stem, self._container = name, stem, container
        self._av = require("av")
        self._decoder = Decoder(container, self)
        self._cut_short, self._being_read = cut_short, False
        self.seconds = container.duration / self._av.time_base if container.duration else None

    def frames(self) -> Generator[Frame, None, None]:
        """Yield every frame that decodes, and then raise `InputError` if the video is damaged."""
        self._being_read = True
        with self._container:
            yield from self._frames()

    def close(self) -> None:
        """Close an unread container. `frames` closes its own, once it is out of FFmpeg."""
        if not self._being_read:
            self._container.close()

    def _frames(self) -> Generator[Frame, None, None]:
        count, failure = 0, None
        try:
            for decoded in self._decoder:
                yield decoded.upright(count, live=False)
                count += 1
        except self._av.FFmpegError as error:
            # A server that states no size ends by hanging up. The timestamps then judge.
            if self._container.size or error.errno != errno.EIO:
                failure = f"reading fails ({error.strerror})"
            for decoded in self._decoder.remaining():
                yield decoded.upright(count, live=False)
                count += 1
        if not count:
            raise InputError(f"cannot read {self.name}: none of its frames can be decoded")
        if damage := self._missing_end() or failure or self._bad_data():
            raise InputError(f"{self.name} is damaged: {damage}. Read {counted(count, 'frame')}.")

    def _bad_data(self) -> str | None:
        if self._cut_short:
            return "the end of the file is missing"
        faults = self._decoder.faults
        return f"its data is bad near {faults[0]:.2f} s" if faults else None

    def _missing_end(self) -> str | None:
        """Compare timestamps, since a count of frames is wrong for a trimmed or uneven clip."""
        video, ends = self._decoder.video, self._decoder.ends
        kind = format_of(self._container)
        reached = ends.get(video.index, 0.0)
        if kind == "mov" and video.duration and video.time_base:
            stated = float(((video.start_time or 0) + video.duration) * video.time_base)
        elif kind == "avi" and video.time_base and video.frames != UNKNOWN_FRAME_COUNT:
            stated = float(video.frames * video.time_base)  # its ticks, with or without a frame
        elif kind in FORMATS_WITH_LENGTH and self.seconds:
            stated, reached = self.seconds, max(ends.values(), default=0.0)
        else:
            return None
        # Few containers record exactly how long their last frame is shown.
        if reached >= stated - 1.5 * self._decoder.longest_frame:
            return None
        return f"it ends after {reached:.2f} of {stated:.2f} s"
