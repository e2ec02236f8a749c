"""Opening a labelled data set, in whichever format it is.

Each format's finder returns a `DataSet`, which holds a reader for each split (`splits.py`). A
reader returns a `RawAnnotation` for each image, with the boxes as the file states them.
`box_coordinates.py` then makes each of those a `Sample`, in pixels of the upright image.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from yolo_deploy.datasets import coco, voc, yolo
from yolo_deploy.datasets.sample import Sample, without
from yolo_deploy.datasets.splits import DataSet
from yolo_deploy.errors import InputError, option

log = logging.getLogger(__name__)

# Each finder returns None for a path that is not in its format. The first to answer is used.
FORMATS: dict[str, Callable[[Path], DataSet | None]] = {
    "a folder of images and their VOC XML files": voc.find,
    "a data.yaml": yolo.find_yaml,
    "a CSV index of image,label rows": yolo.find_csv,
    "a folder with images/ beside YOLO labels/": yolo.find_folder,
    "a COCO JSON file": coco.find,
}


def open_labels(path: Path) -> DataSet:
    """Find the format and the splits of a folder or a file. Raises `InputError` if it has none."""
    if not path.exists():
        raise InputError(f"cannot read {path}: there is no such file or folder")
    for find in FORMATS.values():
        if data := find(path):
            return data
    formats = "; or ".join(FORMATS)
    raise InputError(f"found no labelled images in {path}. {option('data')} takes {formats}")


def read_labels(path: Path, split: str | None = None) -> list[Sample]:
    """The labelled images of a split or, by default, of the one that is meant for scoring.

    Raises `InputError`, naming the file, if the split is missing or a label is broken or in doubt.
    """
    data = open_labels(path)
    return data.read(data.split_to_score(split))


def read_training_labels(path: Path, apart_from: Sequence[Sample]) -> list[Sample]:
    """The data set's training images that are not among `apart_from`. There may be none."""
    data = open_labels(path)
    try:
        split = data.split_of_kind("trainval", "train")
        return without(data.read(split), apart_from) if split else []
    except InputError as error:  # people often fetch every label, and only the images to score
        log.warning("the training images are not used: %s", error)
        return []
