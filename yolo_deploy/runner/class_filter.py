"""`classes=`: keeping only some classes' detections, without losing any to `max_det`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from yolo_deploy.errors import InputError, listed
from yolo_deploy.images.preprocess import from_network_input
from yolo_deploy.spec import reference
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.reference import Candidates, Floats, Found

Classes = str | int | np.integer[Any] | Iterable[str | int | np.integer[Any]]

NAMES_IN_A_MESSAGE = 20


def class_ids(classes: Classes, names: Sequence[str]) -> tuple[int, ...]:
    """The ids of one class or several, each given by its name or its id."""
    if isinstance(classes, str | bytes) or not isinstance(classes, Iterable):
        return (_class_id(classes, names),)
    return tuple(_class_id(one, names) for one in classes)


def split_classes(values: Sequence[str], names: Sequence[str]) -> list[str]:
    """The classes in what a user typed. Commas separate them, unless they are part of a name."""
    lists = ([value] if value in names else map(str.strip, value.split(",")) for value in values)
    return [each for classes in lists for each in classes]


def _class_id(given: object, names: Sequence[str]) -> int:
    if isinstance(given, str) and given in names:
        return names.index(given)
    ids = [str(number) for number in range(len(names))]
    if str(given) in ids:
        return ids.index(str(given))
    raise InputError(
        f"this model has no class {given!r}. Give an id from 0 to {len(names) - 1}, "
        f"or a name: {listed(names, NAMES_IN_A_MESSAGE)}"
    )


def of_classes(
    found: Found,
    network_output: Floats,
    thresholds: tuple[float, float],
    ids: Sequence[int],
    metadata: Metadata,
) -> Found:
    """All survivors of these classes, given the graph's best `max_det` of all classes."""
    if len(found.scores) == metadata.max_det:  # other classes may have pushed some out
        found = _survivors(network_output, thresholds, ids, metadata)
    wanted = np.isin(found.classes, ids)
    return Found._make(column[wanted] for column in found)


def _survivors(
    network_output: Floats, thresholds: tuple[float, float], ids: Sequence[int], metadata: Metadata
) -> Found:
    """Decode and NMS on the host, with no limit on the count."""
    spec, dialect = metadata.spec, metadata.spec.dialect
    rows = reference.candidates(reference.decode(network_output, spec), dialect)
    if dialect.nms_scope == "class" and not dialect.one_per_cell:  # other classes remove nothing
        wanted = np.isin(rows.classes, ids)
        rows = Candidates._make(column[wanted] for column in rows)
    conf, iou = np.array(thresholds, np.float32)
    found = reference.greedy_nms(rows, dialect, conf, iou, max_det=spec.candidate_count)
    if metadata.source_size:  # such a graph's boxes are fractions of the source frame
        boxes = from_network_input(found.boxes, metadata.source_size, spec.size, dialect)
        found = found._replace(boxes=boxes)
    return found
