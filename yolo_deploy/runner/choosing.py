"""Which row of the backend table runs a model, on which device and in which precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from yolo_deploy.backends import driver
from yolo_deploy.backends.base import Settings
from yolo_deploy.backends.table import RUNTIMES, TABLE, Row, rows_for, what_each_runs
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.files import StrPath
from yolo_deploy.spec.kinds import LIMITS, FileKind
from yolo_deploy.spec.metadata import Metadata


@dataclass(frozen=True)
class Request:
    """What the caller asked for. None leaves the choice open."""

    runtime: str | None
    device: str | None
    precision: str | None
    threads: int | None
    concurrency: int

    def __post_init__(self) -> None:
        if self.runtime not in (None, *RUNTIMES):
            raise InputError(f"runtime must be one of {', '.join(RUNTIMES)}, not {self.runtime!r}")
        if self.precision not in (None, *LIMITS):
            known = ", ".join(LIMITS)
            raise InputError(f"precision must be one of {known}, not {self.precision!r}")
        device = "cpu" if self.device is None else self.device
        Settings(device, "fp32", self.threads, self.concurrency)  # it checks the rest

    def allows(self, row: Row) -> bool:
        """Whether the row has the runtime and the device that were asked for."""
        device = self.device or row.device
        return self.runtime in (None, row.runtime) and device.startswith(row.device)

    def check_suits(self, name: StrPath, kind: FileKind) -> None:
        """Raise `InputError` if no machine could run this kind of file so."""
        if not any(row.kind is kind and self.allows(row) for row in TABLE):
            runtime = f" in {self.runtime}" if self.runtime else ""
            device = f" on {self.device}" if self.device else ""
            raise InputError(
                f"cannot run {name}{runtime}{device}: {what_each_runs()}. "
                "`yolo-deploy export` makes these files."
            )


class Choice(NamedTuple):
    """How a model will run."""

    row: Row
    device: str
    precision: str


def runs(runtime: str, path: Path) -> bool:
    """Whether a runtime takes this kind of file."""
    return any(row.runtime == runtime and row.kind is FileKind.of(path) for row in TABLE)


def choose(name: StrPath, kind: FileKind, metadata: Metadata, request: Request) -> Choice:
    """The most preferred row that suits the request, is installed and has its device."""
    request.check_suits(name, kind)
    reasons, installed = [], False
    for row in filter(request.allows, rows_for(kind, metadata)):
        reason = row.missing()
        if row.where in metadata.failed_in:
            reason = "its parity check failed there, so the boxes would be wrong"
        if not reason:
            installed = True
            with advising(name, row, request):
                offered = row.precisions(metadata.precision)
            if request.precision in (None, *offered):
                return _complete(row, metadata, request)
            reason = f"here it runs this model in {' or '.join(offered)}, not {request.precision}"
        reasons.append(f"  {row.where}: {reason}")
    message = "\n".join([f"no runtime here can run {name}:", *reasons])
    if installed:
        raise InputError(
            f"{message}\nOther precisions come from `yolo-deploy export --precision`. "
            "bf16 needs a CPU with AVX-512 BF16 or AMX, and openvino."
        )
    raise RuntimeFailure(message)


@contextmanager
def advising(name: StrPath, row: Row, request: Request) -> Iterator[None]:
    """Add the ways out to a GPU's failure. Moving to the CPU is left to the caller."""
    try:
        yield
    except RuntimeFailure as error:
        if row.device == "cpu":
            raise
        advice = "See `yolo-deploy doctor`"
        if not request.device and row.kind is not FileKind.ENGINE:
            advice += ', or choose the CPU with device="cpu" (--device cpu)'
        message = f"{row.runtime} cannot run {name} on the GPU: {error}\n{advice}."
        raise type(error)(message) from error


def _complete(row: Row, metadata: Metadata, request: Request) -> Choice:
    """What the request leaves open follows the file's tuning, where that can be had here."""
    device: str = row.device
    precision: str = metadata.precision
    tuning = metadata.tuning
    if tuning and tuning.runtime == row.runtime and tuning.device.startswith(row.device):
        index = Settings(tuning.device, tuning.precision).gpu
        if not index or index < len(driver.gpus()):
            device = tuning.device
        if tuning.precision in row.precisions(metadata.precision):
            precision = tuning.precision
    return Choice(row, request.device or device, request.precision or precision)
