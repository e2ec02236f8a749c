"""This project against the tutorial way and the do-it-yourself way, interleaved in one process.

python -m benchmarks.compare [CHART.png]

ncnn takes part if it is installed: pip install ncnn
"""

import copy
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch

import yolo_deploy
from benchmarks import alternatives
from benchmarks.common import interleave, photos, quartiles
from benchmarks.in_ncnn import in_ncnn
from benchmarks.network import paper_network
from yolo_deploy.backends.open_vino import has_bf16
from yolo_deploy.export import optimize, to_engine
from yolo_deploy.export.build import export
from yolo_deploy.export.options import ExportOptions
from yolo_deploy.export.source import from_checkpoint, open_source
from yolo_deploy.export.trace import quiet
from yolo_deploy.extras import require, versions
from yolo_deploy.intervals import Interval
from yolo_deploy.measure.machine import cpu_name
from yolo_deploy.measure.plots import Bar, plot_bars
from yolo_deploy.runner.doctor import gpu_names

ROUNDS = 30
TUTORIAL = "fp32, tutorial: eager PyTorch"
BARE = "fp32, bare network alone: onnxruntime"


def export_bare(network: torch.nn.Module, path: Path) -> Path:
    example = torch.zeros(1, 3, 448, 448, dtype=next(network.parameters()).dtype)
    with quiet():
        torch.onnx.export(
            network, (example,), path, input_names=["planes"], verbose=False, external_data=False
        )
    return path


def quantize_bare(source: Path, images: list, path: Path) -> Path:
    tools, feeds = (
        require("onnxruntime.quantization"),
        ({"planes": alternatives.preprocess(i)} for i in images),
    )
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with quiet():
        tools.quantize_static(
            source, path, reader, per_channel=True, activation_type=tools.QuantType.QUInt8
        )
    return path


def contenders(work: Path) -> dict[str, Callable[[], object]]:
    checkpoint, images = paper_network(), [np.asarray(photo) for photo in photos(48)]
    photo = images[0]
    ours = {name: work / f"{name}.onnx" for name in ("fp32", "int8", "tuned")}
    export(from_checkpoint(checkpoint), ours["fp32"], ExportOptions())
    export(
        open_source(ours["fp32"], {}), ours["int8"], ExportOptions(precision="int8", images=images)
    )
    optimize(ours["fp32"], ours["tuned"], device="cpu")
    bare = {"fp32": export_bare(checkpoint.network, work / "bare.onnx")}
    bare["int8"] = quantize_bare(bare["fp32"], images[:6], work / "bare-int8.onnx")

    calls = {TUTORIAL: partial(alternatives.tutorial, checkpoint.network, photo)}
    for precision in ["fp32", *["bf16"] * has_bf16(), "int8"]:
        stored = "fp32" if precision == "bf16" else precision
        for runtime in ["openvino"] if precision == "bf16" else ["onnxruntime", "openvino"]:
            if runtime == "openvino":
                network = alternatives.in_openvino(bare[stored], precision)
            else:
                network = alternatives.in_onnxruntime(bare[stored])
            runner = yolo_deploy.load(
                ours[stored], runtime=runtime, device="cpu", precision=precision
            )
            if (precision, runtime) == ("fp32", "onnxruntime"):
                calls[BARE] = partial(network, alternatives.preprocess(photo))
                # The contenders must be doing the same job.
                theirs = alternatives.do_it_yourself(network, photo)
                np.testing.assert_allclose(runner.predict(photo).xyxy, theirs, atol=0.1)
                assert len(calls[TUTORIAL]()) == len(theirs)
            calls[f"{precision}, do-it-yourself: {runtime}"] = partial(
                alternatives.do_it_yourself, network, photo
            )
            calls[f"{precision}, yolo-deploy: {runtime}"] = partial(runner.predict, photo)

    tuned = yolo_deploy.load(ours["tuned"])
    np.testing.assert_allclose(tuned.predict(photo).xyxy, theirs, atol=0.1)
    calls[f"fp32, yolo-deploy tuned: {tuned.runtime}"] = partial(tuned.predict, photo)
    if importlib.util.find_spec("ncnn"):
        network = in_ncnn(checkpoint.network, work)
        np.testing.assert_allclose(alternatives.do_it_yourself(network, photo), theirs, atol=0.1)
        calls["fp32, bare network alone: ncnn"] = partial(network, alternatives.preprocess(photo))

    if gpu_names() and all(map(importlib.util.find_spec, ("tensorrt", "polygraphy"))):
        network = alternatives.in_polygraphy(
            export_bare(copy.deepcopy(checkpoint.network).half(), work / "half.onnx")
        )
        to_engine(ours["fp32"], work / "fp16.engine")
        calls["fp16, do-it-yourself: Polygraphy"] = partial(
            alternatives.do_it_yourself, network, photo
        )
        calls["fp16, yolo-deploy: tensorrt"] = partial(
            yolo_deploy.load(work / "fp16.engine").predict, photo
        )
    return calls


def main(chart: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as work:
        times = interleave(contenders(Path(work)), ROUNDS)
    print(f"{cpu_name()}; {gpu_names() or 'no GPU'}; {versions()}\n")
    print("| | ms: median (quartiles) | Against the tutorial | Against the bare network |")
    print("| --- " * 4 + "|")
    for name, values in times.items():
        # Ratios within each round, since the machine's speed drifts.
        over_tutorial, over_bare = (
            median(np.divide(times[TUTORIAL], values)),
            median(np.divide(times[BARE], values)),
        )
        print(f"| {name} | {quartiles(values)} | {over_tutorial:.2f} | {over_bare:.2f} |")
    if chart:
        bars = [
            Bar(name, name.split(", ")[1], [Interval(*np.percentile(values, [50, 25, 75]))])
            for name, values in times.items()
        ]
        title = "The 24-layer network, from a photo to boxes"
        plot_bars(title, ["median ms, with the quartiles"], bars, Path(chart))


if __name__ == "__main__":
    main(*sys.argv[1:])
