"""Which runtimes work on this machine, found by trying each, and what is wrong with its setup."""

import re
import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from typing import NamedTuple

from yolo_deploy.backends import driver
from yolo_deploy.backends.table import TABLE, Row
from yolo_deploy.errors import RuntimeFailure, listed
from yolo_deploy.extras import install_command, versions

# For each major release of CUDA: the oldest driver that its TensorRT supports, and our extra
OLDEST_DRIVER = {12: 537 if sys.platform == "win32" else 535, 13: 580}
EXTRA = {12: "gpu-cu12", 13: "gpu"}


class Finding(NamedTuple):
    """Whether one row of the backend table works here."""

    runtime: str
    device: str
    works: bool
    detail: str  # the version, or the reason and the way out


def gpu_names() -> list[str]:
    """Each GPU's name and architecture, in the order of `cuda:N`."""
    return [str(gpu) for gpu in driver.gpus()]


def examine() -> list[Finding]:
    """Try every runtime on every device."""
    findings, has_gpu = [], driver.gpu_present()
    for row in TABLE:
        if row.device == "cuda" and not has_gpu:  # then no package would help
            findings.append(Finding(row.package, row.device, False, _without_gpu(row)))
            continue
        try:
            findings.append(Finding(row.package, row.device, True, row.probe()))
        except RuntimeFailure as error:
            findings.append(Finding(row.package, row.device, False, str(error)))
    return findings


def _without_gpu(row: Row) -> str:
    if row.package == "tensorrt-rtx" and (version := versions().get(row.package)):
        return f"no GPU was found, but {version} is installed and can build engines for one"
    return "no GPU was found"


def problems(installed: Iterable[Distribution] | None = None) -> list[str]:
    """What is wrong with the driver and the installed packages, each with the way out."""
    found = distributions() if installed is None else installed
    packages = {re.sub(r"[_.]", "-", each.name or "").lower(): each for each in found}
    by_cuda: dict[int, list[str]] = {}
    for name, package in sorted(packages.items()):
        if release := _cuda_release(name, package):
            by_cuda.setdefault(release, []).append(name)

    messages = []
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        messages.append(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. Run "
            "`pip uninstall onnxruntime onnxruntime-gpu`, then install only one of the cpu, gpu "
            "and gpu-cu12 extras."
        )
    if len(by_cuda) > 1:
        sides = (f"CUDA {release} ({listed(names, 3)})" for release, names in by_cuda.items())
        messages.append(
            f"Packages for {' and '.join(sides)} are mixed, and the two cuDNNs overwrite each "
            "other. Make a fresh environment with only one of the gpu and gpu-cu12 extras."
        )
    known = driver.newest_cuda()
    if known and by_cuda and known[0] < (needed := max(by_cuda)):
        messages.append(_old_driver(known, needed, by_cuda[needed]))
    return messages


def _cuda_release(name: str, package: Distribution) -> int | None:
    """The major release of CUDA that a package is built for, if it says."""
    if name in ("cuda-bindings", "nvidia-cuda-runtime"):
        match = re.match(r"(\d\d)\.", package.version)
    elif name in ("onnxruntime-gpu", "torch"):
        match = re.search(r"nvidia-cudnn-cu(\d\d)\b", " ".join(package.requires or ()))
    else:
        match = re.search(r"-cu(\d\d)$", name)
    return int(match[1]) if match else None


def _old_driver(known: tuple[int, int], needed: int, names: list[str]) -> str:
    newer = f"{OLDEST_DRIVER[needed]} or later" if needed in OLDEST_DRIVER else "a newer one"
    message = (
        f"The NVIDIA driver runs CUDA up to {known[0]}.{known[1]}, but CUDA {needed} is needed by "
        f"{listed(names, 3)}. Upgrade the driver to {newer}"
    )
    if known[0] not in EXTRA:
        return f"{message}."
    return f"{message} or, in a fresh environment, run {install_command(EXTRA[known[0]])}."


def driver_cuda() -> str | None:
    """The newest CUDA release that the NVIDIA driver runs, as in "12.4". None without one."""
    known = driver.newest_cuda()
    return f"{known[0]}.{known[1]}" if known else None
