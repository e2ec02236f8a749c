"""A CSV index of `image,label` rows, beside images/ and a labels/ folder of YOLO text files."""

import csv
import io
from pathlib import Path

from yolo_deploy.datasets import folders, yolo
from yolo_deploy.datasets.box_coordinates import Stated
from yolo_deploy.datasets.dataset import DataSet, split_kind
from yolo_deploy.datasets.splitting import split_files
from yolo_deploy.errors import InputError
from yolo_deploy.files import read_text
from yolo_deploy.images.read import SUFFIXES

INDEX_SUFFIXES = (".csv", ".tsv")


def find(path: Path) -> DataSet | None:
    """The data that a CSV file lists. Indexes such as train.csv and test.csv are its splits."""
    if path.is_file() and path.suffix.lower() not in INDEX_SUFFIXES:
        return None
    folder = path.parent if path.is_file() else path
    files = folders.with_suffix(folders.children(folder), *INDEX_SUFFIXES)
    files = [file for file in files if split_kind(file.stem) and b".txt" in file.read_bytes()]
    return split_files(path, files, _read) if files or path.is_file() else None


def _read(index: Path) -> list[Stated]:
    home = index.parent
    image_folders = [*folders.subfolders(home, folders.IMAGE_FOLDERS), home]
    label_folders = [*folders.subfolders(home, folders.LABEL_FOLDERS), *image_folders]

    def locate(written: str, places: list[Path], line: int) -> Path:
        if found := folders.locate(written, places):
            return found
        raise InputError(f"{index}, line {line}: {written!r} is not in {places[0]}")

    labels: dict[Path, Path | None] = {}
    for line, image_name, label_name in _rows(index):
        image = locate(image_name, image_folders, line)
        label = locate(label_name, label_folders, line) if label_name else None
        if labels.setdefault(image, label) != label:
            raise InputError(f"{index}, line {line}: {image_name!r} already has other labels")
    if not any(labels.values()):
        raise InputError(
            f"{index} must have rows of an image and its label file, as in 1.jpg,1.txt"
        )
    return yolo.read_pairs(list(labels.items()), home)


def _rows(index: Path) -> list[tuple[int, str, str | None]]:
    """The line number, image and label file of each row. A cell is known by its suffix."""
    text = read_text(index)
    separator = max(",;\t|", key=text.count)
    table = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: list[tuple[int, str, str | None]] = []
    with InputError.explaining(str(index), csv.Error):
        for row in table:
            cells = [cell.strip() for cell in row if cell.strip()]
            images = [cell for cell in cells if Path(cell).suffix.lower() in SUFFIXES]
            labels = [cell for cell in cells if cell.lower().endswith(".txt")]
            if not (images or labels or (rows and cells)):  # a title, a header or a blank row
                continue
            if len(images) != 1 or len(labels) > 1 or (len(cells) > 1 and not labels):
                raise InputError(
                    f"{index}, line {table.line_num}: expected an image and its label file, as in "
                    f"1.jpg,1.txt, not {separator.join(row)!r}"
                )
            rows.append((table.line_num, images[0], labels[0] if labels else None))
    return rows
