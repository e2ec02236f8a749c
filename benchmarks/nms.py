"""What decode and NMS cost in ONNX Runtime, behind a network that costs nothing.

python -m benchmarks.nms
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import yolo_deploy
from benchmarks.common import interleave, quartiles

CASES = [("aladdinpersson", 7, 2), ("motokimura", 7, 2), ("abeardear", 14, 2), ("darknet", 7, 3)]


def main() -> None:
    torch.manual_seed(0)
    calls = {}
    for dialect, grid, boxes in CASES:
        linear = nn.Linear(3, grid * grid * (5 * boxes + 20))
        linear.weight.data.zero_()
        nn.init.uniform_(linear.bias, 0.1, 0.8)
        with tempfile.TemporaryDirectory() as work:
            (file := Path(work, "dialect.toml")).write_text(f'base = "{dialect}"\nboxes = {boxes}')
            start, path = time.perf_counter(), Path(work, "model.onnx")
            yolo_deploy.export.to_onnx(
                nn.Sequential(nn.Flatten(), linear), path, dialect=file, imgsz=1
            )
            seconds, runner = time.perf_counter() - start, yolo_deploy.load(path, device="cpu")
        row = f"| `{dialect}`, B={boxes} | {runner.spec.candidate_count} | {seconds:.0f}"
        calls[row] = partial(runner.predict, np.zeros((1, 1, 3), np.uint8), conf=0.001)
    print("| Dialect | Candidates | Export, s | ms an image |\n| --- | --- | --- | --- |")
    for row, times in interleave(calls, 40).items():
        print(f"{row} | {quartiles(times)} |")


if __name__ == "__main__":
    main()
