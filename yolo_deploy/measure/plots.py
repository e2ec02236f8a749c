"""The charts of `bench`, `eval` and `compare`. Each model has one colour."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolo_deploy.errors import UsageError, counted, option
from yolo_deploy.extras import require
from yolo_deploy.files import require_writable, staged
from yolo_deploy.intervals import Interval, bootstrap, median_of
from yolo_deploy.measure.accuracy import Accuracy
from yolo_deploy.measure.bench import Benchmark, Measurement
from yolo_deploy.measure.machine import Machine

FORMATS = (".png", ".svg", ".pdf")
SMALL_CHART = 4.8, 2.5  # inches; its text is still legible at a phone's width
MOST_POINTS = 400  # of a curve in a report


class Bar(NamedTuple):
    """One row of a bar chart."""

    label: str
    model: str  # the rows of one model share a colour
    values: Sequence[Interval]  # one for each panel


def check_plot(path: Path) -> None:
    """Fail before the measurement, not after it."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"{option('plot')} takes a file that ends in {', '.join(FORMATS)}")
    require("matplotlib.figure")
    require_writable(path)


def plot_curves(results: Sequence[tuple[str, Accuracy]], path: Path) -> None:
    """A panel for each class, with each titled model's precision against its recall."""
    names = list(dict.fromkeys(name for _, result in results for name in result.curves))
    columns = min(5, len(names))
    rows = math.ceil(len(names) / columns)
    title = f"Precision against recall, on {counted(results[0][1].images, 'image')}"
    figure = _titled(max(2.5 * columns, 8), 2.3 * rows + 1.2 + 0.25 * len(results), title)
    lines = {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlim=(0, 1), ylim=(0, 1.03))
        axes.set_title(_literal(name))
        axes.set_xlabel("recall" if place > len(names) - columns else "")
        for index, (_, result) in enumerate(results):
            if curve := result.curves.get(name):
                # From recall 0, or a class whose one object is found first would show nothing.
                recall = [0, *curve.recall]
                precision = [max(curve.precision[:1], default=0), *curve.precision]
                (lines[index],) = axes.plot(recall, precision, _style(index))
    labels = []
    for model, result in results:
        mean = bootstrap(result.resampled, result.images)[-1]
        spread = f"95% interval {mean.low:.3f} to {mean.high:.3f}"
        labels.append(_literal(f"{model}: mAP {mean.value:.3f}, {spread}"))
    figure.legend([lines[i] for i in sorted(lines)], labels, loc="outside lower center")
    figure.supylabel("precision")
    _save(figure, path)


def plot_benchmark(benchmark: Benchmark, path: Path) -> None:
    """Each row's latency and throughput."""
    is_sweep = len({(row.batch, row.callers) for row in benchmark.results}) > 1
    bars = [
        Bar(
            row.title + is_sweep * f"\nbatch {row.batch}, {counted(row.callers, 'caller')}",
            row.title,
            [median_of(row.rounds_ms), median_of(row.rounds_images_per_second)],
        )
        for row in benchmark.results
    ]
    title = f"From an array to Detections, on {benchmark.timed}"
    if benchmark.conditions.busy:
        title += "\nUnreliable: other processes were using the CPU"
    panels = ["median ms, with its 95% interval", "images a second, with its 95% interval"]
    plot_bars(title, panels, bars, path)


def plot_bars(title: str, panels: Sequence[str], bars: Sequence[Bar], path: Path) -> None:
    """One panel for each quantity, with a bar and its spread in each row."""
    figure = _titled(5 + 3.5 * len(panels), 1.6 + 0.45 * len(bars), title)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    models = list(dict.fromkeys(bar.model for bar in bars))
    colours = [f"C{models.index(bar.model) % 10}" for bar in bars]
    for index, (axes, panel) in enumerate(zip(row, panels, strict=True)):
        values = [bar.values[index] for bar in bars]
        spread = [[x.value - x.low for x in values], [x.high - x.value for x in values]]
        lengths = [each.value for each in values]
        drawn = axes.barh(range(len(bars)), lengths, xerr=spread, color=colours, capsize=3)
        axes.bar_label(drawn, [f"{length:.4g}" for length in lengths], padding=5)
        axes.set_xlabel(panel)
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_yticks(range(len(bars)), [_literal(bar.label) for bar in bars])
    row[0].invert_yaxis()
    _save(figure, path)


def latency_chart(results: Mapping[str, Measurement]) -> bytes:
    """An SVG histogram of each model's calls."""
    axes = _small_axes("ms for a call with one image", "% of the calls")
    ends = [np.percentile(each.samples_ms, [0, 99]) for each in results.values()]
    bins = np.linspace(np.min(ends) * 0.98, np.max(ends) * 1.02, 50)
    for index, (name, result) in enumerate(results.items()):
        samples = np.clip(result.samples_ms, None, bins[-1])  # the last bin holds the slowest calls
        weights = np.full(len(samples), 100 / len(samples))
        label = f"{name}: median {result.p50_ms:.2f}"
        axes.hist(samples, bins, weights=weights, color=f"C{index}", alpha=0.65, label=label)
    return _as_svg(axes)


def f1_chart(results: Mapping[str, tuple[Accuracy, float]]) -> bytes:
    """An SVG chart of each model's F1 against the score, with a mark at its threshold."""
    axes = _small_axes("threshold on the score", "F1")
    thresholds = np.linspace(0, 1, MOST_POINTS)
    for index, (name, (accuracy, conf)) in enumerate(results.items()):
        kept = np.searchsorted(-accuracy.pooled.scores, -thresholds)
        f1 = np.append(0, accuracy.pooled.f1)[kept]
        axes.plot(thresholds, f1, _style(index), label=f"{name}: at best {f1.max():.3f}")
        axes.axvline(conf, color=f"C{index}", linestyle=":")
    axes.set(xlim=(0, 1), ylim=(0, None))
    return _as_svg(axes)


def _style(index: int) -> str:
    return f"C{index % 10}{'--' if index else '-'}"  # dashed, so that equal curves both show


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure").Figure((width, height), layout="constrained")


def _titled(width: float, height: float, title: str) -> Any:
    figure = _figure(width, height)
    figure.suptitle(_literal(f"{title}\n{Machine.here().hardware}"), wrap=True)
    return figure


def _small_axes(across: str, up: str) -> Any:
    axes = _figure(*SMALL_CHART).add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _as_svg(axes: Any) -> bytes:
    axes.figure.legend(loc="outside upper center", ncols=2, frameon=False)
    axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib would read it as mathematics


def _save(figure: Any, path: Path) -> None:
    with staged(path) as scratch:
        figure.savefig(scratch)
