"""What a network's numbers mean: one validated, immutable value that every artifact carries."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from yolo_deploy.errors import InputError

VOC_NAMES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip

TRAINED_DIALECT = "yolo-deploy"  # the name of the dialect in which `train` makes its networks
BOX_FIELDS = ("x", "y", "w", "h", "conf")
DECODED_FIELDS = ("x1", "y1", "x2", "y2", "score", "class")  # a row of `layout = "decoded"`
# The keys of a dialect whose work a decode function does
DECODING_KEYS = (
    "boxes", "layout", "box_order", "channels_first", "box_activation", "centre_activation",
    "size_activation", "conf_activation", "class_activation", "centre_origin", "centre_unit",
    "size_unit", "size_sqrt", "candidates", "min_box_conf", "score", "threshold_on", "rank_by",
    "one_per_cell",
)  # fmt: skip

Layout = Literal["boxes-first", "classes-first", "blocks", "decoded"]
Filter = Literal["pillow", "opencv", "darknet", "pillow-bicubic", "opencv-area"]
Groups = tuple[tuple[str, ...], ...]


class Size(NamedTuple):
    """The width and height of an image in pixels, or of a grid in cells."""

    width: int
    height: int

    @classmethod
    def parse(cls, value: object) -> "Size":
        """A square from `448`, or width and height from `"640x480"`."""
        match = re.fullmatch(
            r"([1-9]\d*)(?:\s*[x\N{MULTIPLICATION SIGN}]\s*([1-9]\d*))?", str(value).strip().lower()
        )
        if not match:
            raise InputError(f'a size is a number or "WIDTHxHEIGHT", not {value!r}')
        return cls(int(match[1]), int(match[2] or match[1]))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Dialect(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One project's conventions. docs/reference/dialects.md describes each field."""

    name: str

    # The network sees (pixel / divisor - mean) / std.
    resize: Filter = "pillow"
    float_resize: bool = False
    letterbox: bool = False
    pad_first: bool = False
    letterbox_align: Literal["centre", "top-left"] = "centre"
    letterbox_rounding: Literal["nearest", "down"] = "nearest"
    pad_value: tuple[int, int, int] = (114, 114, 114)  # red, green, blue
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    divisor: float = 255.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    # Decoding
    boxes: int = 2
    layout: Layout | tuple[str, ...] = "boxes-first"
    box_order: Literal["conf-last", "conf-first"] = "conf-last"
    channels_first: bool | None = None
    box_activation: Literal["none", "sigmoid"] = "none"
    centre_activation: Literal["none", "clamp", "sigmoid", "tanh"] | None = None
    size_activation: Literal["none", "clamp", "sigmoid", "exp"] | None = None
    conf_activation: Literal["none", "clamp", "sigmoid"] | None = None
    class_activation: Literal["none", "clamp", "sigmoid", "softmax"] = "none"
    centre_origin: Literal["corner", "centre", "image"] = "corner"
    centre_unit: Literal["cell", "image"] = "cell"
    size_unit: Literal["cell", "image", "pixel"] = "image"
    size_sqrt: bool = False

    # Making the list
    candidates: Literal["best-box", "every-box", "every-class"] = "every-box"
    min_box_conf: float | None = None
    score: Literal["conf", "conf*class"] = "conf*class"
    threshold_on: Literal["score", "conf"] = "score"
    rank_by: Literal["score", "conf"] = "score"
    nms_scope: Literal["class", "all"] = "class"
    overlap: Literal["iou", "smaller"] = "iou"
    overlap_padding: float = 0.0  # pixels of the network's input
    clip_before_nms: bool = False
    one_per_cell: bool = False
    iou: float = 0.5

    def __post_init__(self) -> None:
        fields = [field for group in self.groups for field in group]
        rules = {
            '`layout` must name x, y, w, h and conf once each, and "classes" on its own': (
                sorted(fields) == sorted([*BOX_FIELDS, "classes"])
                and ("classes",) in self.groups
                and all(self.groups)
            ),
            "`pad_value` must be from 0 to 255": all(0 <= pad <= 255 for pad in self.pad_value),
            '`channels = "grey"` takes one `mean` and one `std`': (
                self.channels != "grey" or len({*zip(self.mean, self.std, strict=True)}) == 1
            ),
            "`pad_first` needs `letterbox = true`": self.letterbox or not self.pad_first,
            '`centre_origin = "image"` needs `centre_unit = "image"`': (
                self.centre_origin != "image" or self.centre_unit == "image"
            ),
            "`boxes` must be at least 1": self.boxes >= 1,
            "`divisor` must be positive": 0 < self.divisor < math.inf,
            "`std` must be positive": all(0 < std < math.inf for std in self.std),
            "`mean` must lie within the range of pixel / `divisor`": all(
                abs(mean) * self.divisor <= 255 for mean in self.mean
            ),
            "`mean` and `std` are fractions, so `divisor` must be 255": not (
                self.divisor == 1 and all(0 < value < 1 for value in self.mean + self.std)
            ),
            "`iou` must be from 0 to 1": 0 <= self.iou <= 1,
            "`overlap_padding` must be 0 or more": 0 <= self.overlap_padding < math.inf,
            "`min_box_conf` must be from 0 to 1": 0 <= (self.min_box_conf or 0) <= 1,
            '`channels_first` cannot go with `layout = "blocks"`': not (
                self.channels_first and self.layout == "blocks"
            ),
            '`candidates = "every-class"` needs `score = "conf*class"` and `nms_scope = "class"`': (
                self.candidates != "every-class"
                or (self.score, self.nms_scope) == ("conf*class", "class")
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(rule)

    def for_decoder(self) -> "Dialect":
        """This preprocessing and these rules of NMS, around the rows of a decode function."""
        plain = Dialect(name=self.name, layout="decoded", boxes=1, channels_first=False)
        return structs.replace(self, **{key: getattr(plain, key) for key in DECODING_KEYS})

    @property
    def decoded(self) -> bool:
        """Whether the network ends in the user's decode function, and so gives rows of boxes."""
        return self.layout == "decoded"

    @property
    def tests_score(self) -> bool:
        """Whether the conf threshold applies to the score that a detection is given."""
        return self.score == "conf" or self.threshold_on == "score"

    @property
    def threshold_only_cuts(self) -> bool:
        """Whether a higher threshold does no more than drop the lowest scores from the list."""
        return self.tests_score and (self.score == "conf" or self.rank_by == "score")

    @property
    def input_channels(self) -> int:
        """How many channels the network takes."""
        return 1 if self.channels == "grey" else 3

    @property
    def groups(self) -> Groups:
        """The fields in their order. Each group but the classes repeats for each box."""
        if not isinstance(self.layout, str):
            return tuple(tuple(group.replace(",", " ").split()) for group in self.layout)
        xywh = BOX_FIELDS[:4]
        if self.layout == "blocks":
            return ("classes",), ("conf",), xywh
        box = ("conf", *xywh) if self.box_order == "conf-first" else BOX_FIELDS
        return (("classes",), box) if self.layout == "classes-first" else (box, ("classes",))

    @property
    def activations(self) -> dict[str, str]:
        """What is applied to the centre, the size, the conf and the classes after `forward`."""
        return {
            "centre": self.centre_activation or self.box_activation,
            "size": self.size_activation or self.box_activation,
            "conf": self.conf_activation or self.box_activation,
            "classes": self.class_activation,
        }


class Spec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A dialect together with one network's classes, grid and input size.

    The K rows of a decode function count as a grid of K columns and one row, with one box a cell.
    """

    dialect: Dialect
    names: tuple[str, ...]
    grid: int | tuple[int, int]  # S, or columns and rows where they differ
    size: Size

    def __post_init__(self) -> None:
        check_names(self.names)
        if min(self.columns, self.rows, *self.size) < 1:
            raise InputError("the grid and the input size must be positive")
        if self.dialect.decoded and self.dialect != self.dialect.for_decoder():
            raise InputError('`layout = "decoded"` cannot go with other decoding or scoring keys')

    @property
    def columns(self) -> int:
        """Cells across the grid."""
        return self.grid if isinstance(self.grid, int) else self.grid[0]

    @property
    def rows(self) -> int:
        """Cells down the grid."""
        return self.grid if isinstance(self.grid, int) else self.grid[1]

    @property
    def cells(self) -> int:
        """Cells in the grid."""
        return self.columns * self.rows

    @property
    def cell_width(self) -> int:
        """Values in a cell."""
        if self.dialect.decoded:
            return len(DECODED_FIELDS)
        return 5 * self.dialect.boxes + len(self.names)

    @property
    def output_width(self) -> int:
        """Values in the network's output for one image."""
        return self.cells * self.cell_width

    @property
    def candidate_count(self) -> int:
        """Boxes that enter NMS for one image."""
        boxes = self.dialect.boxes
        in_cell = {"best-box": 1, "every-box": boxes, "every-class": boxes * len(self.names)}
        return self.cells * in_cell[self.dialect.candidates]

    def __str__(self) -> str:
        side = self.columns if self.columns == self.rows else Size(self.columns, self.rows)
        boxes = f"S={side}, B={self.dialect.boxes}"
        if self.dialect.decoded:
            boxes = f"{self.cells} boxes from a decode function"
        return f"dialect {self.dialect.name}, {self.size} px, {boxes}, {len(self.names)} classes"


def check_names(names: Sequence[str]) -> None:
    """Refuse class names that are missing, empty, repeated or not plain text."""
    if not names:
        raise InputError("there are no class names")
    for name, count in Counter(names).items():
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"a class name must be text, not {name!r}")
        if any(unicodedata.category(letter) == "Cc" for letter in name):
            raise InputError(f"the class name {name!r} holds a control character")
        if count > 1:
            raise InputError(f"the class name {name!r} appears {count} times")
