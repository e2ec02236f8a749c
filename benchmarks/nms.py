"""What decode and NMS cost, behind a network that costs nothing, and how long they take to export.

    python -m benchmarks.nms [OTHER_CHECKOUT]

On the CPU, it times the portable file, whose NMS is table look-ups, and the tuned file, whose NMS
is a loop. It also compiles the portable file with tensorrt-rtx, which needs no GPU, and counts the
kernels. Files that another checkout of this project exports are measured in the same way.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import nn

import yolo_deploy
from benchmarks.common import interleave
from yolo_deploy.backends.tensor_rt import library
from yolo_deploy.export.engine import build_engine
from yolo_deploy.spec.artifacts import read_metadata

CASES = [("aladdinpersson", 7, 2), ("motokimura", 7, 2), ("abeardear", 14, 2), ("darknet", 7, 3)]
RUNTIMES = ("onnxruntime", "openvino")
EXPORT = "import runpy, sys; runpy.run_path(sys.argv[1])['export'](*sys.argv[2:])"


def export(path: str | Path, dialect: str, grid: str | int, boxes: str | int) -> None:
    """Every candidate passes conf 0.001."""
    torch.manual_seed(0)
    linear = nn.Linear(3, int(grid) ** 2 * (5 * int(boxes) + 20))
    linear.weight.data.zero_()
    nn.init.uniform_(linear.bias, 0.1, 0.8)
    (file := Path(path).with_suffix(".toml")).write_text(f'base = "{dialect}"\nboxes = {boxes}')
    yolo_deploy.export.to_onnx(nn.Sequential(nn.Flatten(), linear), path, dialect=file, imgsz=1)


def export_seconds(path: Path, case: tuple[str, int, int], checkout: str | None = None) -> float:
    """Export in a fresh process, as a user does, and return its CPU time."""
    start = os.times()
    arguments = [Path(__file__).absolute(), path, *map(str, case)]
    subprocess.run([sys.executable, "-c", EXPORT, *arguments], cwd=checkout, check=True)
    return sum(os.times()[2:4]) - sum(start[2:4])


def count_kernels(plan: Path) -> int:
    """The kernels of decode and NMS in a tensorrt-rtx plan, which lists every launch as text."""
    launches = re.findall(rb'function=\{ name=.*? layers="(.*?)"', plan.read_bytes(), re.DOTALL)
    return sum(b"postprocess/" in nodes for nodes in launches)


def time_calls(files: dict[str, Path], runtime: str) -> str:
    runners = {
        name: yolo_deploy.load(x, runtime=runtime, device="cpu") for name, x in files.items()
    }
    pixel = np.zeros((1, 1, 3), np.uint8)
    times = interleave({name: partial(x.predict, pixel, 0.001) for name, x in runners.items()}, 40)
    return ", ".join(f"{name} {median(values):.2f} ms" for name, values in times.items())


def time_build(graph: Path) -> str:
    """Compile the file as it is. `to_engine` would put this checkout's NMS in its place."""
    plan, start = graph.with_suffix(".engine"), time.process_time()
    build_engine(library("tensorrt-rtx"), graph, plan, read_metadata(graph), architecture="8.9")
    return f"{count_kernels(plan)} kernels, built in {time.process_time() - start:.1f} CPU seconds"


def measure(case: tuple[str, int, int], work: Path, other: str | None) -> None:
    portable = {"portable": work / "portable.onnx"}
    export(portable["portable"], *case)
    yolo_deploy.export.optimize(portable["portable"], tuned := work / "tuned.onnx", device="cpu")
    if other:
        portable["other"] = work / "other.onnx"
        export_seconds(portable["other"], case, other)
    print(f"{case[0]}, {read_metadata(tuned).spec.candidate_count} candidates")
    for runtime in RUNTIMES:
        print(f"  {runtime}: {time_calls(portable | {'tuned': tuned}, runtime)}")
    for name, graph in portable.items():
        print(f"  {name} engine: {time_build(graph)}")


def main(other: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as work:
        for case in CASES:
            measure(case, Path(work), other)
        small, large = (
            export_seconds(Path(work, "m.onnx"), ("motokimura", side, 2)) for side in (7, 28)
        )
    print(f"Export, with its imports: {small:.1f} CPU seconds at S=7, and {large:.1f} at S=28")


if __name__ == "__main__":
    main(*sys.argv[1:])
