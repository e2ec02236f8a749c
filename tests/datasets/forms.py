"""The same labelled images, written as each tool writes them."""

import json
from pathlib import Path

from PIL import Image

from tests.helpers import annotation

NAMES = ["red", "green", "blue"]
SIZE = WIDTH, HEIGHT = 40, 20
# Each split's images, with (class, x1, y1, x2, y2) in pixels. The splits share a file name.
OBJECTS = {
    "train": {"1": [("green", 4, 2, 20, 10)], "t": [("red", 0, 0, 40, 20)]},
    "val": {"1": [("blue", 8, 4, 30, 18), ("red", 0, 0, 10, 5)], "café 2": [("red", 2, 2, 6, 6)]},
}


def write(root, files):
    """`files` maps a path to its text, to what JSON it holds or, for None, to a blank image."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", SIZE, (len(name), sum(name.encode()) % 256, 0)).save(path)
        else:
            path.write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )
    return root


def xml(objects):
    return annotation([(name, x1 + 1, y1 + 1, x2, y2) for name, x1, y1, x2, y2 in objects], SIZE)


def txt(objects):
    return "".join(
        f"{NAMES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, x1, y1, x2, y2 in objects
    )


def coco(images, file_name="{name}.png"):
    """The category ids have gaps, and are in another order than NAMES."""
    ids = {"blue": 3, "unused": 4, "red": 18, "green": 7}
    return {
        "images": [
            {"id": 10 * n, "file_name": file_name.format(name=name), "width": 40, "height": 20}
            for n, name in enumerate(images)
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {"image_id": 10 * n, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for n, objects in enumerate(images.values())
            for name, x1, y1, x2, y2 in objects
        ],
    }


def per_image(image, label=None):
    """Files from patterns with {split} and {name}. The label's suffix gives its format."""
    files = {}
    for split, images in OBJECTS.items():
        for name, objects in images.items():
            files[image.format(split=split, name=name)] = None
            if label:
                text = {".xml": xml, ".txt": txt}[Path(label).suffix.lower()](objects)
                files[label.format(split=split, name=name)] = text
    return files


def per_split(path, line, head=""):
    """A text file for each split, with a line for each image."""
    return {
        path.format(split=split): head + "".join(line.format(split=split, name=n) for n in images)
        for split, images in OBJECTS.items()
    }


def per_split_coco(path, file_name="{name}.png"):
    return {path.format(split=split): coco(each, file_name) for split, each in OBJECTS.items()}
