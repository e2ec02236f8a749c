"""The machine that a measurement is made on, and what else is running there."""

import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil
from msgspec import Struct

from yolo_deploy import __version__
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import counted
from yolo_deploy.extras import versions
from yolo_deploy.runner.doctor import gpu_names

IDLE = ("idle", "iowait")
COUNTED_TWICE = ("guest", "guest_nice", "interrupt", "dpc")  # other fields include these


class Machine(Struct, frozen=True):
    """The hardware, and the version of each package that bears on results or speed."""

    cpu: str
    gpus: list[str]
    versions: dict[str, str]

    @classmethod
    def here(cls) -> Self:
        """The machine that this process runs on."""
        own = {"yolo-deploy": __version__, "python": platform.python_version()}
        return cls(cpu_name(), gpu_names(), own | versions())

    @property
    def hardware(self) -> str:
        """The CPU and any GPUs, in one line."""
        return "; ".join([self.cpu, *self.gpus])

    @property
    def software(self) -> str:
        """The versions, in one line."""
        return ", ".join(map(" ".join, self.versions.items()))

    def to_dict(self) -> dict[str, object]:
        """The keys `hardware` and `versions`, for JSON."""
        return {"hardware": {"cpu": self.cpu, "gpus": self.gpus}, "versions": self.versions}


def watch_other_load() -> Callable[[], float]:
    """Return a function that gives the share of our cores' time that others have taken since.

    Others are other processes and, in a virtual machine, other guests of the host.
    """

    def clocks() -> tuple[float, float]:
        return sum(_busy_seconds()) - time.process_time(), time.perf_counter()

    taken_before, start = clocks()

    def share() -> float:
        taken, now = clocks()
        return min(max((taken - taken_before) / ((now - start) * len(_busy_seconds())), 0), 1)

    return share


def _busy_seconds() -> list[float]:
    """For each core that this process may run on, the time that it has spent working."""
    cores = [core._asdict() for core in psutil.cpu_times(percpu=True)]
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    # Some containers list only their own cores, and number them from 0.
    cores = cores if len(ours) >= len(cores) else [x for n, x in enumerate(cores) if n in ours]
    return [sum(core[x] for x in core if x not in IDLE + COUNTED_TWICE) for core in cores]


def cpu_name() -> str:
    """The CPU, the cores that this process may use, and the instructions that matter."""
    flags = (proc_field("cpuinfo", "flags") or "").split()
    notable = [flag for flag in flags if re.fullmatch(r"avx2|avx512f|.*_vnni|.*_bf16", flag)]
    name = proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    return ", ".join([name, counted(usable_cores(), "core"), *notable])


def proc_field(file: str, field: str) -> str | None:
    """A field of a file in Linux's /proc, or None on another system."""
    path = Path("/proc", file)
    match = re.search(rf"^{field}\s*:\s*(.*)", path.read_text(), re.M) if path.exists() else None
    return match[1] if match else None
