"""`stream` against a `predict` loop over JPEG files, and `predict` on a folder ten times as large.

python -m benchmarks.stream MODEL.onnx
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import yolo_deploy
from benchmarks.common import interleave, write_photos

FILES, ROUNDS = 400, 7
# The kernel's own count for a child would include this process, from before the exec.
COMMAND = """
import atexit, sys
from yolo_deploy.cli.app import main
from yolo_deploy.measure.footprint import memory_mb
atexit.register(lambda: print("peak", memory_mb("VmHWM"), file=sys.stderr))
main()
"""


def compare_with_a_loop(model: str, runtime: str, files: list[Path]) -> None:
    with yolo_deploy.load(model, runtime=runtime) as runner:
        calls = {
            "loop": lambda: [runner.predict(file) for file in files],
            "stream": lambda: list(runner.stream(files)),
        }
        loop, stream = (1000 * FILES / median(t) for t in interleave(calls, ROUNDS).values())
    print(f"{runtime}: loop {loop:.0f}, stream {stream:.0f} images a second: {stream / loop:.2f}x")


def run_command(model: str, folder: Path) -> None:
    command = [sys.executable, "-c", COMMAND, "predict", model, folder, "--json"]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, peak = time.perf_counter() - start, re.findall(r"peak (\d+)", result.stderr)[0]
    print(f"predict, {len(result.stdout.splitlines())} images: {seconds:.1f} s, peak {peak} MB")


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        files = write_photos(Path(work, "few"), FILES)
        for runtime in ("onnxruntime", "openvino"):
            compare_with_a_loop(model, runtime, files)
        for copy in range(10):
            shutil.copytree(Path(work, "few"), Path(work, "many", str(copy)))
        for folder in ("few", "many"):
            run_command(model, Path(work, folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
