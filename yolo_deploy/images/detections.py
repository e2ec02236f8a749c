"""What a Runner returns for one image."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from yolo_deploy.errors import InputError
from yolo_deploy.images.draw import Font, draw_boxes
from yolo_deploy.images.read import Color, ImageLike, Turned, check_color, read_image, size_of
from yolo_deploy.spec.spec import Size


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """Boxes in pixels of the caller's upright image, by falling score, in arrays of its own.

    `truncated` is true if the list reached the model's `max_det`, so that boxes with lower
    scores may be missing.
    """

    xyxy: NDArray[np.float32]  # [n, 4]
    confidence: NDArray[np.float32]  # [n]
    class_id: NDArray[np.int32]  # [n]
    class_name: NDArray[np.str_]  # [n]
    image_size: Size
    truncated: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", Size(*self.image_size))  # a plain pair will do

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, rows: ArrayLike | slice) -> "Detections":
        """The rows that a mask, a slice, an index or a list of indices picks."""
        picked = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        return replace(
            self,
            xyxy=self.xyxy[picked],
            confidence=self.confidence[picked],
            class_id=self.class_id[picked],
            class_name=self.class_name[picked],
        )

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        counts = Counter(self.class_name.tolist()).most_common()
        summary = ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
        return f"<Detections: {summary} in {self.image_size}>"

    def to_dict(self) -> dict[str, Any]:
        """Plain lists under the fields' names, ready for JSON."""
        return {
            "xyxy": self.xyxy.tolist(),
            "confidence": self.confidence.tolist(),
            "class_id": self.class_id.tolist(),
            "class_name": self.class_name.tolist(),
            "image_size": list(self.image_size),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Detections":
        """Read back `to_dict`, an answer of `yolo-deploy serve` or a line of `predict --json`.

        Raises `InputError` if a field is missing, or the lists differ in length.
        """
        with InputError.explaining("these are no detections", KeyError, TypeError, ValueError):
            count = len(fields["confidence"])
            return cls(
                np.array(fields["xyxy"], np.float32).reshape(count, 4),
                np.array(fields["confidence"], np.float32).reshape(count),
                np.array(fields["class_id"], np.int32).reshape(count),
                np.array(fields["class_name"], np.str_).reshape(count),
                Size(*fields["image_size"]),
                bool(fields.get("truncated")),
            )

    def to_yolo(self) -> str:
        """A YOLO label file: lines of class id, centre x, centre y, width and height, in 0..1."""
        corners = self.xyxy.reshape(-1, 2, 2).astype(np.float64) / self.image_size
        centres, sizes = corners.mean(axis=1), corners[:, 1] - corners[:, 0]
        return "".join(
            f"{class_id} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
            for class_id, (x, y), (width, height) in zip(self.class_id, centres, sizes, strict=True)
        )

    def draw(
        self, image: ImageLike, *, color: Color = "rgb", font: Font | None = None
    ) -> Image.Image:
        """An RGB copy of the image that these were found in, with labelled boxes.

        `color` is the order of an array's channels. `font` is a TrueType or OpenType file, or a PIL
        `FreeTypeFont`; the size follows the image. A class whose name the font cannot draw is
        labelled with its id, and a warning is logged once.

        Raises `InputError` if the image or the font cannot be read, or the image has another size.
        """
        check_color(color)
        picture = _rgb_copy(image, color)
        if picture.size != self.image_size:
            raise InputError(
                f"these boxes are for a {self.image_size} image, not {Size(*picture.size)}"
            )
        columns = self.xyxy, self.class_id, self.class_name, self.confidence
        boxes, class_ids, names, scores = (column.tolist() for column in columns)
        draw_boxes(picture, boxes, class_ids, names, scores, font)
        return picture


def _rgb_copy(image: ImageLike, color: Color) -> Image.Image:
    """A picture to draw on. An array or a tensor is copied only once, as Pillow converts it."""
    read = read_image(image)
    if isinstance(read, np.ndarray):
        pixels = np.ascontiguousarray(read)
        return Image.frombytes("RGB", size_of(pixels), pixels, "raw", color.upper())
    return read.upright() if isinstance(read, Turned) else read.copy()
