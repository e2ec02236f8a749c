"""The JSON that every artifact carries. docs/reference/formats.md describes it."""

import numbers
import re
from pathlib import Path
from typing import Literal, TypeVar, get_args

import msgspec
from msgspec import Struct, structs

from yolo_deploy import __version__
from yolo_deploy.errors import InputError, UsageError
from yolo_deploy.spec.kinds import Precision
from yolo_deploy.spec.spec import Size, Spec

FORMAT_VERSION = 3
KEY = "yolo_deploy"
DEFAULT_MAX_BATCH = 8
DEFAULT_MAX_DET = 100
DEFAULT_CONF = 0.25

Builder = Literal["tensorrt", "tensorrt-rtx"]


class Versioned(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    producer: str = f"yolo-deploy {__version__}"


class Parity(Struct, frozen=True, kw_only=True):
    """The record of a passed parity check."""

    against: str
    runtime: str
    device: str
    precision: str
    tolerance: float
    images: int
    boxes_compared: int
    score_error: float
    box_error: float
    nms_detections: int
    reference_detections: int
    matched_detections: int
    resize_error: int | None = None
    # From format 2. Of several runtimes, `runtime` is the default and the figures are the worst.
    runtimes: tuple[str, ...] = ()  # each as "openvino on cpu"
    unverified_in: tuple[str, ...] = ()  # those that were installed, and could not load it
    failed_in: tuple[str, ...] = ()  # those that gave wrong results, and must never run it
    passed_earlier: tuple[str, ...] = ()  # those that passed an earlier check, and missed this one
    faint_misses: float = 0  # the share of all boxes that differ, and are too faint to count
    largest_batch: int | None = None
    batch_sizes: tuple[int, ...] = ()  # if empty, every size up to the largest ran
    conf: float = DEFAULT_CONF  # the threshold of the four counts of detections
    own_detections: int | None = None
    matched_own_detections: int | None = None
    generated_images: bool = False  # from format 3: whether the check saw none of the user's photos

    @property
    def passed_in(self) -> tuple[str, ...]:
        """Every runtime and kind of device that has passed, each as "onnxruntime on cuda"."""
        passed = self.runtimes or (f"{self.runtime} on {self.device}",)
        return tuple(each.partition(":")[0] for each in passed + self.passed_earlier)

    @property
    def agreement(self) -> float | None:
        """The lesser share of either side's detections that the other has, if there are any."""
        sides = [
            (self.matched_detections, self.reference_detections),
            (self.matched_own_detections or 0, self.own_detections),
        ]
        return min((matched / total for matched, total in sides if total), default=None)


class Expected(Struct, frozen=True, kw_only=True):
    """The record of a passed comparison with the detections of the user's own code."""

    file: str  # its name, without a folder; or the name of the user's detect function
    images: int
    boxes: int
    conf: float  # the user's threshold, as inferred
    score_error: float
    box_error: float  # in fractions of the image
    # Release 0.2 did not record these.
    network: str | None = None  # the checkpoint or file whose network ran
    near_ties: int | None = None  # boxes that only one list has, and that noise explains
    untested: tuple[str, ...] | None = None  # the dialect's keys for which another value fits too
    # Only a detect function has these.
    max_det: int | None = None  # the most boxes that it returns, if it has a limit
    longest_list: int | None = None  # of the function, in the photos
    pixel_error: float | None = None  # between its input to the network and ours, in grey levels
    planted_outputs: int = 0  # that it was given in place of its network's
    planted_boxes: int = 0  # that it made of those


class Tuning(Struct, frozen=True, kw_only=True):
    """How a file ran fastest on the machine that it was tuned on."""

    source: str  # the name of the file that it was made from
    runtime: str
    device: str
    precision: str
    machine: str
    batch: int
    threads: int | None
    passes: tuple[str, ...]  # the rewrites that the graph has had


class Engine(Struct, frozen=True, kw_only=True):
    sha256: str
    builder: Builder
    builder_version: str
    gpu: str | None  # None for a plan that tensorrt-rtx built for SM 8.0 and later


class Metadata(Versioned, frozen=True, kw_only=True):
    spec: Spec
    precision: Precision = "fp32"
    max_batch: int = DEFAULT_MAX_BATCH
    max_det: int = DEFAULT_MAX_DET
    conf: float = DEFAULT_CONF  # for a call that gives none
    fixed_thresholds: tuple[float, float] | None = None
    source_size: Size | None = None
    fast_resize: bool = False  # whether a Runner on a CPU may resize to within one grey level
    float_layers: tuple[str, ...] = ()  # those that a lower precision left alone
    calibration: tuple[str, ...] = ()  # a digest of each image that INT8 was fitted to
    parity: Parity | None = None
    expected: Expected | None = None
    fingerprint: bytes | None = None  # what the network gives for one generated image
    tuning: Tuning | None = None
    engine: Engine | None = None

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise InputError(
                f"precision must be one of {get_args(Precision)}, not {self.precision!r}"
            )
        check_count("max_batch", self.max_batch)
        check_count("max_det", self.max_det)
        for side in self.source_size or ():
            check_count("each side of source_size", side)
        check_thresholds(self.conf, self.spec.dialect.iou)
        if self.fixed_thresholds:
            check_thresholds(*self.fixed_thresholds)

    @property
    def failed_in(self) -> tuple[str, ...]:
        """The runtimes that gave wrong results, each as "openvino on cpu"."""
        return self.parity.failed_in if self.parity else ()

    @property
    def default_thresholds(self) -> tuple[float, float]:
        """The `(conf, iou)` of a call that gives neither."""
        return self.fixed_thresholds or (self.conf, self.spec.dialect.iou)

    @property
    def own_spec(self) -> Spec:
        """The spec with the IoU threshold that the file really uses by default."""
        _, iou = self.default_thresholds
        return structs.replace(self.spec, dialect=structs.replace(self.spec.dialect, iou=iou))

    @property
    def input_size(self) -> Size:
        """The size of the graph's `images`."""
        return self.source_size or self.spec.size

    @property
    def has_fast_resize(self) -> bool:
        """Whether `fast_resize` can make a difference: only where a CPU uses Pillow's filter."""
        dialect = self.spec.dialect
        in_pillow = dialect.resize == "pillow" and not dialect.float_resize
        return in_pillow and not self.source_size and not self.engine

    @property
    def uses_fast_resize(self) -> bool:
        """Whether a Runner on a CPU resizes to within one grey level, and not exactly."""
        return self.fast_resize and self.has_fast_resize

    @property
    def eight_bit_weights(self) -> bool:
        """Whether this is an INT8 graph of format 1, whose sums overflow in some stock kernels."""
        return self.precision == "int8" and self.format_version == 1 and not self.engine

    @property
    def rows(self) -> int:
        """K, the number of rows in the graph's outputs."""
        return min(self.max_det, self.spec.candidate_count)


def check_count(name: str, value: object) -> None:
    """Raise `InputError` unless the value is a whole number of at least 1."""
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_thresholds(conf: object, iou: object) -> None:
    """Raise `InputError` unless both are numbers from 0 to 1."""
    for name, value in (("conf", conf), ("iou", iou)):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
            raise UsageError(f"{name} must be a number from 0 to 1, not {value!r}")


Record = TypeVar("Record", bound=Versioned)


def to_json(record: Versioned | dict[str, object]) -> str:
    """The record as it is stored."""
    return msgspec.json.format(msgspec.json.encode(record)).decode()


def from_json(text: str | bytes, kind: type[Record], path: Path) -> Record:
    """A stored record of this or an earlier format. `path` names it in errors."""
    with InputError.explaining(
        f"the metadata of {path} is damaged", msgspec.DecodeError, UnicodeError, RecursionError
    ):
        header = msgspec.json.decode(text, type=Versioned)
        if header.format_version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {header.format_version}, newer than the "
                f"{FORMAT_VERSION} that this release reads. Upgrade yolo-deploy."
            )
        try:
            return msgspec.json.decode(text, type=kind)
        except UsageError as error:  # a value that would be wrong as an option too
            raise InputError(f"the metadata of {path} is damaged: {error}") from error
        except msgspec.ValidationError as error:
            if not re.search("unknown field|Invalid enum value", str(error)):
                raise
            raise InputError(
                f"{path}, written by {header.producer}, says something that this release does not "
                f"know ({error}). Please upgrade yolo-deploy."
            ) from error
