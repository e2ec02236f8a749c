"""`Frame`: one picture of a video. This module needs no PyAV."""

from typing import Any, Self

import numpy as np

from yolo_deploy.images.read import Pixels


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
