"""Run the GPU tests and the GPU benchmark, and end with one report to paste. It installs nothing.

python -m benchmarks.gpu_check
"""

import platform
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from yolo_deploy import __version__
from yolo_deploy.backends import driver
from yolo_deploy.extras import versions
from yolo_deploy.measure.machine import cpu_name
from yolo_deploy.runner.doctor import driver_cuda, examine, gpu_names, problems

MOST_FAILURES = 5
# Other test files import packages that a user need not have.
TEST_FILES = [
    "tests/runner/test_runner.py",
    "tests/backends/test_gpu_frames.py",
    "tests/measure/test_profile.py",
]


def machine() -> Iterator[str]:
    """The card, the driver, the versions, and what `doctor` finds."""
    yield f"GPU: {', '.join(gpu_names()) or 'none'}"
    yield f"Driver: {driver_version()}, for CUDA up to {driver_cuda() or 'none'}"
    yield f"Host: {cpu_name()}; {platform.platform()}"
    software = {"yolo-deploy": __version__, "python": platform.python_version()} | versions()
    yield f"Versions: {', '.join(map(' '.join, software.items()))}"
    for found in examine():
        if found.device == "cuda":
            yield f"{found.runtime}: {'starts' if found.works else found.detail}"
    yield from problems()


def driver_version() -> str:
    """As nvidia-smi gives it. A Jetson may have none."""
    if not shutil.which("nvidia-smi"):
        return "unknown"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]


def tests() -> Iterator[str]:
    """Run the GPU tests, and yield the outcomes for each runtime."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={results}"]
        command = [*pytest, "--continue-on-collection-errors", *TEST_FILES]
        if status := subprocess.run(command).returncode:
            yield f"FAILED: pytest ended with status {status}"
        if results.exists():
            yield from outcomes(results)


def outcomes(results: Path) -> Iterator[str]:
    """Counts for each backend, and the first failures."""
    counts: dict[str, Counter] = defaultdict(Counter)
    failures = []
    for case in ElementTree.parse(results).iter("testcase"):
        name = case.attrib["name"].partition("[")[0]
        properties = {each.get("name"): each.get("value") for each in case.iter("property")}
        runtime, outcome = properties.get("backend", "other"), "passed"
        for child in case:
            if child.tag == "skipped":
                outcome = "skipped"
            elif child.tag in ("failure", "error"):
                outcome, reason = "failed", " ".join(child.get("message", "").split())[:200]
                failures.append(f"FAILED {name}, {runtime}: {reason}")
        counts[runtime][outcome] += 1
    for runtime, count in counts.items():
        yield f"Tests, {runtime}: {', '.join(f'{n} {outcome}' for outcome, n in count.items())}"
    yield from failures[:MOST_FAILURES]


def figures() -> Iterator[str]:
    """In a process of its own, so that the report survives a crash in a runtime."""
    command = [sys.executable, "-m", "benchmarks.gpu"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    yield from done.stdout.splitlines()
    if done.returncode:
        yield f"FAILED: the benchmark ended with status {done.returncode}"


def lines_of(step: Callable[[], Iterable[str]]) -> Iterator[str]:
    """A step's lines as far as it gets, so that its failure loses no other part of the report."""
    try:
        yield from step()
    except Exception as error:
        yield f"FAILED: {step.__name__} stopped with {error!r}"


def main() -> None:
    """Exits with 0 only if there is a GPU, and nothing failed."""
    report = list(lines_of(machine))
    if has_gpu := driver.gpu_present():
        report += ["", *lines_of(tests), "", *lines_of(figures)]
    else:
        report.append("Nothing was run: there is no GPU.")
    passed = has_gpu and not any(line.startswith("FAILED") for line in report)
    print("\n---- yolo-deploy GPU check: paste from here ----", *report, sep="\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
