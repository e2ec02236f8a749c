"""A picture from a video, and the interface of everything that gives them."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from yolo_deploy.images.views import Pixels

if TYPE_CHECKING:
    from av import AudioFrame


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
        """Label `pixels`, without copying them."""
        frame = pixels.view(cls)
        frame.number, frame.time, frame.duration, frame.live = number, time, duration, live
        return frame

    def __array_finalize__(self, original: object) -> None:
        """A crop or a copy keeps the labels."""
        if isinstance(original, Frame):
            self.__dict__.update(original.__dict__)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle keeps the labels too."""
        return self.of, (np.asarray(self), self.number, self.time, self.duration, self.live)

    def __array_wrap__(self, result: Any, *_: Any, **__: Any) -> Any:
        """Arithmetic gives plain arrays and numbers."""
        return np.asarray(result)[()]


class Footage(ABC):
    """A video file, an animation, a camera or a stream. Its frames can be read once."""

    name: str  # for messages and results: it holds no password
    stem: str  # for the names of files
    live = False
    seconds: float | None = None  # the length that the source states
    frame_rate: Fraction | None = None
    pixel_aspect = Fraction(1)  # width over height, upright
    has_sound = False
    max_pixels: int | None = None  # a larger frame is refused
    # If a reader puts a queue here, it fills with the sound, each piece with its time.
    sound: "deque[tuple[float, AudioFrame]] | None" = None

    @abstractmethod
    def frames(self) -> Generator[Frame, None, None]:
        """Yield the frames. Of damaged footage, yield all that decode and then raise InputError."""

    @abstractmethod
    def close(self) -> None:
        """Release the file, device or connection."""
