"""A comparison as sentences and tables of plain text, which every form of the report shows."""

from collections.abc import Sequence
from typing import NamedTuple

from yolo_deploy.comparing.gates import FEWEST_LABELLED
from yolo_deploy.comparing.result import MOST_DIFFERENT, Change, ModelComparison
from yolo_deploy.errors import counted, listed
from yolo_deploy.images.detections import Detections
from yolo_deploy.measure.profile import ORDER

GATE_NAMES = {"max_slowdown": "Speed", "max_loss": "Accuracy", "min_agreement": "Agreement"}


class Verbatim(str):
    """Text that holds a user's names, which Markdown must show as it is."""


class Table(NamedTuple):
    """Rows of text. The first `text` columns hold words, and the others numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text: int = 1


def headline(comparison: ModelComparison) -> str:
    """The verdict in one sentence."""
    if not comparison.gates:
        return "No gate was set, so there is no verdict."
    names = [
        GATE_NAMES[x.name].lower() for x in comparison.gates if x.outcome == comparison.verdict
    ]
    gates = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return {
        "passed": f"Passed: the new model keeps the limits on {gates}.",
        "failed": f"Failed: the new model breaks the limit on {gates}.",
        "undecided": f"No gate failed, but there is too little data to judge {gates}.",
    }[comparison.verdict]


def figures(comparison: ModelComparison) -> Table:
    """Each figure of both models, and its change."""
    rows = [
        _row("latency, ms", comparison.latency_ms, "{:.2f}", "{:+z.1%}"),
        _row(
            f"img/s, batch {comparison.batch}", comparison.images_per_second, "{:.1f}", "{:+z.1%}"
        ),
    ]
    if comparison.peak_memory_mb:
        rows.append(_row("peak memory, MB", comparison.peak_memory_mb, "{:.0f}", "{:+z.0f}"))
    if comparison.file_mb:
        rows.append([*_row("file, MB", comparison.file_mb, "{:.1f}", "{:+z.1f}")[:-1], "exact"])
    if comparison.map_11point:
        rows.append(_accuracy_row("mAP", comparison.map_11point, comparison))
    return Table(["", "old", "new", "change", "95% interval"], rows)


def boxes(comparison: ModelComparison) -> str:
    """How far the detections agree, in a paragraph."""
    agreement, photos = comparison.agreement, counted(len(comparison.images), "photo")
    if not (share := agreement.share):
        return f"Neither model finds anything in the {photos}."
    (old_shared, old_narrowly, old), (new_shared, new_narrowly, new) = agreement.counts.sum(
        axis=0
    ).astype(int)
    text = (
        f"In {photos}, {share.value:.1%} of the boxes agree. "
        f"The new model finds {old_shared} of the old one's {old} over conf "
        f"{agreement.old_conf:g}, and the old model finds {new_shared} of the new one's {new} over "
        f"conf {agreement.new_conf:g}."
    )
    if balanced := min(old_narrowly, new_narrowly):
        text += f" On each side, {balanced} more lie right at the threshold, and count as matches."
    return text


def timing(comparison: ModelComparison) -> str:
    """What was timed."""
    benchmark = comparison.benchmark
    return (
        f"The models took turns for {benchmark.conditions.rounds} rounds, on {benchmark.timed}. "
        "A change in speed is the median of the rounds' own changes."
    )


def classes(comparison: ModelComparison) -> Table:
    """Each class's AP, from the one that loses most."""
    changes = sorted(comparison.ap_11point.items(), key=lambda item: item[1].change.value)
    rows = [_accuracy_row(Verbatim(name), change, comparison) for name, change in changes]
    return Table(["class", "old", "new", "change", "95% interval"], rows)


def stages(comparison: ModelComparison) -> Table:
    """Both models' milliseconds in each stage of a call."""
    both = [x.profile.stages_ms if x.profile else {} for x in (comparison.old, comparison.new)]
    rows = [
        [stage, *(f"{each[stage]:.2f}" if stage in each else "-" for each in both)]
        for stage in ORDER
        if any(stage in each for each in both)
    ]
    return Table(["stage", "old, ms", "new, ms"], rows)


def photos(comparison: ModelComparison) -> Table:
    """The photos that differ most, with the boxes that only one model finds."""
    rows = [
        [Verbatim(comparison.image_names[x.number]), *map(describe, (x.old.alone, x.new.alone))]
        for x in comparison.agreement.most_different(MOST_DIFFERENT)
    ]
    return Table(["photo", "only the old model", "only the new model"], rows, text=3)


def describe(found: Detections, most: int = 3) -> str:
    """`dog 0.41, cat 0.30 and 2 more`."""
    rows = zip(found.class_name, found.confidence, strict=True)
    return Verbatim(listed([f"{name} {score:.2f}" for name, score in rows], most)) or "-"


def _accuracy_row(name: str, change: Change, comparison: ModelComparison) -> list[str]:
    row = _row(name, change, "{:.4f}", "{:+z.4f}")
    return row if len(comparison.images) >= FEWEST_LABELLED else [*row[:-1], "too few images"]


def _row(name: str, change: Change, value_form: str, change_form: str) -> list[str]:
    value, signed, interval = value_form.format, change_form.format, change.change
    ends = f"{signed(interval.low)} to {signed(interval.high)}"
    return [name, value(change.old), value(change.new), signed(interval.value), ends]
