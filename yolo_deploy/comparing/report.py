"""Writing a comparison as one self-contained web page, or as Markdown for a pull request."""

import base64
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from yolo_deploy.comparing import tables
from yolo_deploy.comparing.result import MOST_DIFFERENT, ModelComparison
from yolo_deploy.comparing.tables import Table, Verbatim
from yolo_deploy.errors import UsageError, option, printable
from yolo_deploy.extras import require
from yolo_deploy.files import require_writable, staged
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.read import read_picture
from yolo_deploy.measure import plots
from yolo_deploy.spec.spec import Size

PHOTO_SIDE = 640  # pixels


def check_report(path: Path) -> None:
    """Fail before the measurement, not after it."""
    if path.suffix.lower() not in (".html", ".md"):
        raise UsageError(f"{option('report')} takes a file that ends in .html or .md, not {path}")
    if path.suffix.lower() == ".html":
        for package in ("jinja2", "matplotlib.figure"):
            require(package)
    require_writable(path)


def write_report(comparison: ModelComparison, path: Path) -> None:
    """Write the form of the report that the file's suffix names."""
    is_page = path.suffix.lower() == ".html"
    text = _page(comparison) if is_page else "\n\n".join(_markdown(comparison)) + "\n"
    with staged(path) as scratch:
        scratch.write_text(printable(text), encoding="utf-8")


def _page(comparison: ModelComparison) -> str:
    jinja2 = require("jinja2")
    template = jinja2.Template(
        files(__package__).joinpath("report.html").read_text(encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    photos = []
    for photo in comparison.agreement.most_different(MOST_DIFFERENT):
        picture = read_picture(comparison.images[photo.number]).copy()
        picture.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        drawn = [(side, _drawn(side.found, picture)) for side in (photo.old, photo.new)]
        photos.append((comparison.image_names[photo.number], drawn))

    latencies = plots.latency_chart({"old": comparison.old, "new": comparison.new})
    f1_scores = None
    if comparison.accuracies:
        confs = comparison.agreement.old_conf, comparison.agreement.new_conf
        curves = zip(comparison.accuracies, confs, strict=True)
        f1_scores = plots.f1_chart(dict(zip(("old", "new"), curves, strict=True)))
    page: str = template.render(
        comparison=comparison,
        tables=tables,
        photos=photos,
        latency_chart=_embedded(latencies, "svg+xml"),
        f1_chart=f1_scores and _embedded(f1_scores, "svg+xml"),
    )
    return page


def _drawn(found: Detections, picture: Image.Image) -> str:
    """The boxes on a smaller copy of their photo."""
    scale = np.tile(np.divide(picture.size, found.image_size, dtype=np.float32), 2)
    smaller = replace(found, xyxy=found.xyxy * scale, image_size=Size(*picture.size))
    smaller.draw(picture).save(file := io.BytesIO(), "JPEG", quality=80)
    return _embedded(file.getvalue(), "jpeg")


def _embedded(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _markdown(comparison: ModelComparison) -> Iterator[str]:
    """The report's paragraphs."""
    machine = comparison.benchmark.machine
    yield f"## {tables.headline(comparison)}"
    yield f"Old: {_code(comparison.old.title)}. New: {_code(comparison.new.title)}."
    gates = (
        f"- **{tables.GATE_NAMES[x.name]}: {x.outcome}.** {x.reason}" for x in comparison.gates
    )
    yield "\n".join([*gates, *(f"- {_code(note)}" for note in comparison.notes)])
    if warning := comparison.benchmark.conditions.warning:
        yield f"**{warning}**"
    yield _table(tables.figures(comparison))
    yield f"{tables.timing(comparison)} {tables.boxes(comparison)}"
    folded = {
        "Where the time of a call goes": tables.stages(comparison),
        "AP by class": tables.classes(comparison),
        "The photos that differ most": tables.photos(comparison),
    }
    for title, table in folded.items():
        if table.rows:
            yield f"<details><summary>{title}</summary>\n\n{_table(table)}\n\n</details>"
    yield f"Measured on {_code(machine.hardware)}, with {machine.software}."


def _table(table: Table) -> str:
    rule = ["---" if column < table.text else "---:" for column in range(len(table.headers))]
    rows = (
        [_code(cell).replace("|", r"\|") if isinstance(cell, Verbatim) else cell for cell in row]
        for row in (table.headers, rule, *table.rows)
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _code(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    fence = "`" * (1 + max(map(len, re.findall("`*", text))))
    line = " ".join(text.split())
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"
