"""`Frame`, one picture of a video, and `Video`, which gives them. This module needs no PyAV."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from yolo_deploy.images.read import Pixels

if TYPE_CHECKING:
    import av

DEFAULT_RATE = Fraction(25)

# Called with each piece of sound and its time in seconds, on the thread that decodes.
OnSound = Callable[[float, "av.AudioFrame"], None]


class Frame(np.ndarray[Any, np.dtype[np.uint8]]):
    """Upright RGB pixels, uint8 `[H, W, 3]`: an array that also knows its place in its source.

    Attributes:
        number: Its count from 0. The numbers of a live source skip the frames that were dropped.
        time: When it is shown, in seconds from the start of the source.
        duration: For how many seconds, as far as the source says.
        live: Whether the source goes on without waiting for its reader.
    """

    number: int = 0
    time: float = 0.0
    duration: float = 0.0
    live: bool = False

    @classmethod
    def of(cls, pixels: Pixels, number: int, time: float, duration: float, live: bool) -> Self:
        """Make a frame of `pixels`, without copying them."""
        frame = pixels.view(cls)
        frame.number, frame.time, frame.duration, frame.live = number, time, duration, live
        return frame

    def __array_finalize__(self, original: object) -> None:
        """A crop or a copy keeps the attributes."""
        if isinstance(original, Frame):
            self.__dict__.update(original.__dict__)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle keeps the attributes too."""
        return self.of, (np.asarray(self), self.number, self.time, self.duration, self.live)

    def __array_wrap__(self, result: Any, *_: Any, **__: Any) -> Any:
        """Arithmetic gives plain arrays and numbers."""
        return np.asarray(result)[()]


class Video(ABC):
    """An open file, camera or stream. Its frames can be read once."""

    name: str  # what messages and results call the video. It holds no password.
    stem: str  # the start of the names of files that are written for the video
    live = False  # whether the video goes on without waiting for its reader
    seconds: float | None = None  # the duration that a file states, if it does
    frame_rate = DEFAULT_RATE
    has_sound = False

    @property
    def connected(self) -> bool:
        """False while a live source is lost."""
        return True

    @property
    def pixel_aspect(self) -> Fraction:
        """The width of an upright pixel over its height. It is known after the first frame."""
        return Fraction(1)

    @abstractmethod
    def frames(self, on_sound: OnSound | None = None) -> Generator[Frame, None, None]:
        """Yield the frames. The first sound track is decoded too if `on_sound` is given."""

    @abstractmethod
    def close(self) -> None:
        """Release the file, device or connection."""
