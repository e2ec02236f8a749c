"""How many CPU cores this process may use.

The standard library knows nothing of cgroup quotas. joblib's `cpu_count` reads only the root of the
cgroup mount, so it misses the quota of a systemd unit or of a parent group.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores of the affinity mask (`taskset`), or fewer under a cgroup quota (`--cpus`)."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas()])


def default_threads() -> int | None:
    """The size of a runtime's thread pool, or None if the process may use the whole machine.

    There the runtime chooses better, since it can tell physical cores from logical ones.
    """
    cores = usable_cores()
    return cores if cores < (os.cpu_count() or 1) else None


def cgroup_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota, in cores rounded up, of each cgroup that holds this process and has one."""
    for folder in _cgroup_folders(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota.isdecimal():  # no quota is "max" or -1
                    yield math.ceil(int(quota) / int(period))


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """The folder of each cgroup that holds this process, up to the root of the mount.

    A parent's quota binds too, and in a container the root itself is the process's cgroup.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                for each in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / each
