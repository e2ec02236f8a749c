"""The options of `export`, `optimize` and `verify`. Each field is a keyword and a flag.

`--help` imports this module, so it must not import NumPy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from yolo_deploy.errors import UsageError, option
from yolo_deploy.files import StrPath, require_writable
from yolo_deploy.spec.flags import Flag, Options
from yolo_deploy.spec.kinds import FileKind, Precision
from yolo_deploy.spec.metadata import DEFAULT_CONF, DEFAULT_MAX_BATCH, DEFAULT_MAX_DET, Builder
from yolo_deploy.spec.options import Detect, Expect, ImageSize, check_expect, parse_size
from yolo_deploy.spec.spec import Size
from yolo_deploy.spec.tolerances import LIMITS

if TYPE_CHECKING:
    from yolo_deploy.images.find import Images

LARGEST_BATCH = 1024  # the check runs a batch of that size, which must fit in memory
DEFAULT_MAX_LOSS = 0.01
KEPT = "[default: the source's, or {}]"

DetectOption = Annotated[
    Detect | None,
    Flag(
        "Your function from an image's path to boxes, scores and class ids. It takes the place "
        "of a checkpoint, and needs --images.",
        "FILE.py:NAME",
        parsed_as=str,
    ),
]


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    """The options of the parity check, which all three commands take."""

    images: Annotated[
        "Images | None",
        Flag("An image, a folder or a glob. [default: generated images]", parsed_as=Path),
    ] = None
    expect: Annotated[
        Expect | None,
        Flag("Your own code's detections, which must be reproduced.", "FILE.jsonl", parsed_as=Path),
    ] = None
    tolerance: Annotated[float, Flag("Scales the parity check's limits.")] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expect is not None:
            check_expect(self.expect)
        if not 0 < self.tolerance < math.inf:
            raise UsageError(
                f"{option('tolerance')} must be a positive number, not {self.tolerance}"
            )


@dataclass(frozen=True, kw_only=True)
class BuildOptions(CheckOptions):
    """What `export` and `optimize` share. For None, an exported source's own value is kept."""

    conf: Annotated[
        float | None,
        Flag(f"The conf threshold for a call that gives none. {KEPT.format(DEFAULT_CONF)}"),
    ] = None
    max_batch: Annotated[
        int | None, Flag(f"The largest batch. {KEPT.format(DEFAULT_MAX_BATCH)}", least=1)
    ] = None
    max_det: Annotated[
        int | None, Flag(f"The most boxes in an image. {KEPT.format(DEFAULT_MAX_DET)}", least=1)
    ] = None
    fixed_thresholds: Annotated[
        tuple[float, float] | None,
        Flag("Build these thresholds into the graph, so that no call can change them.", "CONF IOU"),
    ] = None
    source_size: Annotated[
        ImageSize | None,
        Flag("Take frames of this size, and resize in the graph.", "N|WxH", parsed_as=str),
    ] = None
    fast_resize: Annotated[
        bool | None,
        Flag(
            "Resize on a CPU with SIMD, within one grey level. By default, export does so for "
            "fp16 and int8, and optimize if it is faster on --images."
        ),
    ] = None
    keep_fp32: Annotated[
        str | Sequence[str] | None,
        Flag("Layers to leave in FP32; repeatable.", "PATTERN", parsed_as=list[str]),
    ] = None
    builder: Annotated[
        Builder | None, Flag("What builds the engine. [default: tensorrt, if it works here]")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_batch and self.max_batch > LARGEST_BATCH:
            raise UsageError(
                f"{option('max_batch')} can be at most {LARGEST_BATCH}. "
                "A Runner splits longer lists by itself."
            )
        self.frame_size()  # a malformed size fails before the model is opened

    def frame_size(self) -> Size | None:
        """`source_size` as a `Size`. It takes the forms that `imgsz` takes."""
        return parse_size("source_size", self.source_size)

    def keep_patterns(self) -> Sequence[str]:
        """`keep_fp32` as a list, since Python callers may give a single pattern."""
        patterns = self.keep_fp32 or []
        return [patterns] if isinstance(patterns, str) else patterns


@dataclass(frozen=True, kw_only=True)
class ExportOptions(BuildOptions):
    """The options of `export`, `to_onnx`, `to_engine` and `from_detect`."""

    detect: DetectOption = None
    precision: Annotated[
        Precision | None,
        Flag("The network's precision. [default: fp32 for .onnx, fp16 for .engine]"),
    ] = None
    throughput: Annotated[bool, Flag("Tune an engine for its largest batch too.")] = False
    architecture: Annotated[
        str | None,
        Flag("The GPU for tensorrt-rtx to build for. [default: this one, or 8.0 and later]", "7.5"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class OptimizeOptions(BuildOptions):
    """The options of `optimize`."""

    images: Annotated[
        "Images | None",
        Flag(
            "Your photos, to time on. They add the lower precisions and the fast resize.",
            parsed_as=Path,
        ),
    ] = None
    data: Annotated[
        StrPath | None,
        Flag("Labelled images, as in eval. They add the mAP.", "PATH", parsed_as=Path),
    ] = None
    split: Annotated[
        str | None, Flag("The part of the data to use. [default: test, or else val]")
    ] = None
    max_loss: Annotated[float, Flag("The most mAP to give up.")] = DEFAULT_MAX_LOSS
    batch: Annotated[int, Flag("The batch size to time.", least=1)] = 1
    threads: Annotated[int | None, Flag("The CPU threads to time with.", least=1)] = None
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        Flag("Try only cpu or only cuda. [default: both]", parsed_as=str),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.max_loss <= 1:
            raise UsageError(f"{option('max_loss')} must be from 0 to 1, not {self.max_loss}")
        if not self.data and (self.split or self.max_loss != DEFAULT_MAX_LOSS):
            raise UsageError(f"{option('split')} and {option('max_loss')} go with {option('data')}")
        if self.max_batch and self.batch > self.max_batch:
            raise UsageError(
                f"{option('batch', self.batch)} is more than {option('max_batch', self.max_batch)}"
            )


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(CheckOptions):
    """The options of `verify`."""

    detect: DetectOption = None
    against: Annotated[Path | None, Flag("The checkpoint or .onnx file that it came from.")] = None
    runtime: Annotated[
        str | None, Flag("The runtime to check in. [default: every one that is installed]")
    ] = None
    device: Annotated[
        str | None, Flag("cpu, cuda or cuda:N. [default: as tuned, or a GPU if there is one]")
    ] = None
    precision: Annotated[
        str | None,
        Flag(
            f"One of {', '.join(LIMITS)}, as far as the runtime can run the model in it. "
            "[default: as tuned, or the model's own]"
        ),
    ] = None
    record: Annotated[bool, Flag("Store the result in the .onnx file, which changes it.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.detect is None) != bool(self.against or self.expect):
            raise UsageError(
                f"say what to compare with: {option('against', 'SOURCE')}, "
                f"{option('expect', 'FILE.jsonl')} or both, or else {option('detect')} alone"
            )


def check_output(output: Path) -> None:
    """Raise `InputError` unless the path names an `.onnx` or `.engine` file that can be written."""
    if FileKind.of(output) is FileKind.CHECKPOINT:
        raise UsageError(f"the output must end in .onnx or .engine, not {output}")
    require_writable(output)
