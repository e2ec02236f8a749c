"""Charts for `eval --plot` and `bench --plot`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yolo_deploy.errors import InputError, option
from yolo_deploy.extras import require
from yolo_deploy.files import require_writable, staged
from yolo_deploy.measure.accuracy import Accuracy

FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Fail before the measurement, not after it."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{option('plot')} takes a file that ends in {', '.join(FORMATS)}")
    require("matplotlib.figure")
    require_writable(path)


def plot_curves(results: Sequence[tuple[str, Accuracy]], path: Path) -> None:
    """A panel for each class, with each titled model's precision against its recall."""
    names = list(dict.fromkeys(name for _, result in results for name in result.curves))
    columns = min(5, len(names))
    rows = math.ceil(len(names) / columns)
    figure = _figure(max(2.5 * columns, 6), 2.3 * rows + 0.8)
    lines = {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlim=(0, 1), ylim=(0, 1.03))
        axes.set_title(_literal(name))
        for index, (_, result) in enumerate(results):
            if curve := result.curves.get(name):
                style = "--" if index else "-"  # so that equal curves both show
                # From recall 0, or a class whose one object is found first would show nothing.
                recall = [0, *curve.recall]
                precision = [max(curve.precision[:1], default=0), *curve.precision]
                (lines[index],) = axes.plot(recall, precision, f"C{index % 10}{style}")
    labels = [_literal(f"{model}: mAP {result.map_11point:.3f}") for model, result in results]
    figure.legend([lines[i] for i in sorted(lines)], labels, loc="outside upper center", ncols=2)
    figure.supxlabel("recall")
    figure.supylabel("precision")
    _save(figure, path)


def plot_bars(labels: Sequence[str], panels: Mapping[str, Sequence[float]], path: Path) -> None:
    """One panel for each quantity, with a bar for each label."""
    figure = _figure(4 + 3.5 * len(panels), 1 + 0.4 * len(labels))
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for index, (axes, (title, values)) in enumerate(zip(row, panels.items(), strict=True)):
        axes.bar_label(
            axes.barh(range(len(labels)), values, color=f"C{index}"), fmt="%.4g", padding=3
        )
        axes.set_xlabel(title)
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_yticks(range(len(labels)), [_literal(label) for label in labels])
    row[0].invert_yaxis()
    _save(figure, path)


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure").Figure((width, height), layout="constrained")


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib would read it as mathematics


def _save(figure: Any, path: Path) -> None:
    with staged(path) as scratch:
        figure.savefig(scratch)
