"""What `make demo` would run on each kind of machine. Nothing is installed."""

import os
import re
import subprocess

import pytest

from tests.helpers import ROOT

NO_DRIVER = "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."


@pytest.mark.parametrize(
    ("kernel", "driver", "environment", "tensorrt"),
    [
        ("6.8.0-generic", "580.65.06", ".venv-cu13", ["tensorrt-cu13"]),
        ("6.8.0-generic", "610.12\n610.12", ".venv-cu13", ["tensorrt-cu13"]),
        ("6.8.0-generic", "575.57.08", ".venv-cu12", ["tensorrt-cu12"]),
        ("6.8.0-generic", "535.54.03", ".venv-cu12", ["tensorrt-cu12"]),
        ("6.8.0-generic", "530.30.02", ".venv", []),
        ("6.8.0-generic", NO_DRIVER, ".venv", []),
        ("6.8.0-generic", "", ".venv", []),
        ("6.8.12-tegra", "580.00", ".venv-jetson", []),
        ("6.8.12-tegra", "", ".venv-jetson", []),
    ],
)
def test_the_demo_installs_the_tensorrt_that_fits(tmp_path, kernel, driver, environment, tensorrt):
    for program, answer in {"uname": kernel, "nvidia-smi": driver}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / program).chmod(0o755)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    make = subprocess.run(
        ["make", "--dry-run", "--file", ROOT / "Makefile", "demo"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (make.returncode, make.stderr) == (0, "")
    assert set(re.findall(r"\.venv[\w-]*", make.stdout)) == {environment}
    assert re.findall(r"tensorrt[\w-]*", make.stdout) == tensorrt
    assert ("--system-site-packages" in make.stdout) == ("tegra" in kernel)
