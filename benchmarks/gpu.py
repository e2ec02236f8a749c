"""The 24-layer network on a GPU, in every runtime there, and as a bare engine with NumPy.

python -m benchmarks.gpu
"""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch

import yolo_deploy
from benchmarks.bare_engine import bare_runner
from benchmarks.network import paper_network
from yolo_deploy import Runner
from yolo_deploy.backends import driver
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.table import BUILDERS
from yolo_deploy.backends.tensor_rt import library
from yolo_deploy.checks.parity import check_parity
from yolo_deploy.export.build import export
from yolo_deploy.export.engine import architectures
from yolo_deploy.export.options import ExportOptions
from yolo_deploy.export.source import Source, from_checkpoint
from yolo_deploy.images.textures import textured
from yolo_deploy.measure.latency import Case, measure
from yolo_deploy.networks.checkpoint import Checkpoint
from yolo_deploy.runner.doctor import examine, gpu_names
from yolo_deploy.runner.load import open_model
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Size

CALLERS = 2
BARE = "{} fp16, bare + NumPy"


class Load(NamedTuple):
    """One kind of call."""

    batch: int = 1
    callers: int = 1
    size: Size | None = None  # of the frames, if it is not the network's
    layout: Literal["RGB", "BGR", "on the GPU"] = "RGB"


HD = Size(1920, 1080)
LOADS = [
    Load(),
    Load(size=HD),
    Load(size=HD, layout="BGR"),
    Load(size=HD, layout="on the GPU"),
    Load(batch=32),
    Load(batch=32, callers=CALLERS),
    Load(batch=32, callers=CALLERS, size=HD),
]


def openers(checkpoint: Checkpoint, work: Path, max_batch: int) -> dict[str, Callable[[], Runner]]:
    """By name, how to open each runner whose runtime works here. Each is checked as it opens."""
    source = from_checkpoint(checkpoint)

    @cache
    def graph() -> Path:  # PyTorch's runners need none, so they do not depend on the export
        export(source, work / "model.onnx", ExportOptions(precision="fp16", max_batch=max_batch))
        return work / "model.onnx"

    def in_torch(precision: str) -> Runner:
        way = RunOptions(device="cuda", precision=precision, concurrency=CALLERS)
        runner = open_model(checkpoint, Metadata(spec=checkpoint.spec, max_batch=max_batch), way)
        return checked(runner, source)

    def in_onnxruntime() -> Runner:
        return checked(yolo_deploy.load(graph(), device="cuda", concurrency=CALLERS), source)

    working = [found.runtime for found in examine() if found.works and found.device == "cuda"]
    found = {}
    if "torch" in working:
        found |= {f"torch {each}": partial(in_torch, each) for each in ("fp32", "fp16")}
    if "onnxruntime" in working:
        found["onnxruntime fp16"] = in_onnxruntime
    for builder in (name for name in BUILDERS if name in working):
        targets = architectures(library(builder))
        if targets and driver.gpus()[0].architecture not in targets:
            continue  # such as tensorrt-rtx on an H100
        found[f"{builder} fp16"] = lambda builder=builder: engine_runner(graph(), builder)
        found[BARE.format(builder)] = lambda builder=builder: bare_runner(graph(), builder, CALLERS)
    return found


def checked(runner: Runner, source: Source) -> Runner:
    """The runner, once it has passed the parity check."""
    images, largest = textured(runner.spec.size, 3), runner.metadata.max_batch
    check_parity(runner, source.baseline(), images, batch_sizes=[largest])
    return runner


def engine_runner(graph: Path, builder: str) -> Runner:
    """Build, check and open an engine that is tuned for its largest batch too."""
    engine = graph.with_name(f"{builder}.engine")
    yolo_deploy.export.to_engine(graph, engine, builder=builder, throughput=True)
    return yolo_deploy.load(engine, concurrency=CALLERS)


def report(
    checkpoint: Checkpoint, loads: Sequence[Load] = LOADS, seconds: float = 6
) -> Iterator[str]:
    """Yield a Markdown table of every runner on every kind of call, each row once it is known.

    A runner or a kind of call that fails is reported after the table, and does not stop the others.
    """
    notes, runners = [], {}

    @contextmanager
    def reporting(step: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notes.append(f"FAILED {step}: {' '.join(str(error).split())[:300]}")

    yield "| Call | Runner | p50 ms | p99 ms | Device ms | Host ms | Images a second |"
    yield "| --- " * 7 + "|"
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, opener in openers(checkpoint, work, max(x.batch for x in loads)).items():
            with reporting(name):
                runners[name] = stack.enter_context(opener())
        for load in loads:
            size = load.size or checkpoint.spec.size
            call, cases = f"{load.batch} of {size} {load.layout}, callers {load.callers}", {}
            for name, runner in runners.items():
                with reporting(f"{name}, {call}"):
                    frames = frames_for(size, load.layout)
                    runner.predict_batch(frames)
                    cases[name] = Case(runner, frames, load.batch, load.callers)
            with reporting(call):
                if cases:
                    measure(list(cases.values()), seconds, seconds)
                yield from (row(call, name, case) for name, case in cases.items())
                notes += cost_of_nms(call, cases)
    yield ""
    yield from notes


def frames_for(size: Size, layout: str) -> list:
    frames = textured(size, 4)
    if layout == "on the GPU":
        return [torch.tensor(frame, device="cuda") for frame in frames]
    return [frame[..., ::-1] for frame in frames] if layout == "BGR" else frames


def row(call: str, name: str, case: Case) -> str:
    times = case.median_ms, case.percentile_ms(99), case.device_ms, case.host_ms
    cells = " | ".join("-" if time is None else f"{time:.2f}" for time in times)
    return f"| {call} | {name} | {cells} | {case.images_per_second:.0f} |"


def cost_of_nms(call: str, cases: dict[str, Case]) -> Iterator[str]:
    for builder in BUILDERS:
        whole, bare = cases.get(f"{builder} fp16"), cases.get(BARE.format(builder))
        if whole and bare and whole.callers == 1:
            on_gpu, on_host = whole.device_ms - bare.device_ms, bare.host_ms - whole.host_ms
            cost = f"{on_gpu:.2f} ms in the engine, {on_host:.2f} ms in NumPy"
            yield f"Decode and NMS, {builder}, {call}: {cost}"


if __name__ == "__main__":
    if not gpu_names():
        sys.exit("Not run: there is no GPU.")
    for line in report(paper_network()):
        print(line, flush=True)  # so that a crash in a runtime loses no earlier row
