"""PASCAL VOC: an XML file for each image, with corners that are 1-based and inclusive."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from yolo_deploy.data.images import SUFFIXES
from yolo_deploy.data.labels import folders
from yolo_deploy.data.labels.dataset import DataSet
from yolo_deploy.data.labels.placing import Stated, are_fractions, stated_size
from yolo_deploy.data.labels.sample import Sample, composed
from yolo_deploy.data.labels.splitting import split_folder
from yolo_deploy.errors import InputError, listed

FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
CORNERS = ("xmin", "ymin", "xmax", "ymax")
SIDES = ("width", "height")


def find(root: Path) -> DataSet | None:
    """The VOC data in a folder, if some image there has an XML file of its name."""
    files = folders.walk(root)
    annotations = folders.with_suffix(files, ".xml")
    annotations = folders.in_role_folder(annotations, root, folders.LABEL_FOLDERS) or annotations
    images = folders.with_suffix(files, *SUFFIXES)
    images = folders.in_role_folder(images, root, folders.IMAGE_FOLDERS) or images
    images_of = _pair(root, annotations, images)
    if not any(images_of.values()):
        return None

    def read(chosen: Sequence[Path]) -> list[Stated]:
        return [_read(annotation, images_of[annotation]) for annotation in chosen]

    return split_folder(root, annotations, files, read)


def _pair(root: Path, annotations: list[Path], images: list[Path]) -> dict[Path, list[Path]]:
    """Each annotation's images: those in the matching place or, if its name is unique, anywhere."""
    by_key, by_name = defaultdict(list), defaultdict(list)
    for image in images:
        key = folders.key_below(root, image)
        by_key[key].append(image)
        by_name[key[-1]].append(image)
    keys = {annotation: folders.key_below(root, annotation) for annotation in annotations}
    uses = Counter(key[-1] for key in keys.values())
    return {
        annotation: by_key[key] or (by_name[key[-1]] if uses[key[-1]] == 1 else [])
        for annotation, key in keys.items()
    }


def _read(annotation: Path, images: list[Path]) -> Stated:
    # expat raises ValueError or LookupError for an encoding that it lacks.
    with InputError.explaining(
        str(annotation), OSError, ElementTree.ParseError, ValueError, LookupError
    ):
        content = annotation.read_bytes()
        if b"<!ENTITY" in content.replace(b"\0", b""):  # UTF-16 has a zero beside each letter
            raise ValueError("XML entities are not read; write their text in place")
        root = ElementTree.fromstring(content)
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        image = _only_image(images, _text(root, "filename"))
        objects = [_read_object(element) for element in root.findall("object")]
        sides = _group(root, "size")
        size = stated_size(*(_number(sides, tag) if _text(sides, tag) else 0 for tag in SIDES))

    boxes = np.array([box for _, box, _ in objects]).reshape(-1, 4)
    if not (in_fractions := are_fractions(boxes)):
        boxes[:, :2] -= 1
    labels = tuple(label for label, _, _ in objects)
    difficult = np.array([flag for _, _, flag in objects], dtype=bool)
    return Stated(Sample(image, annotation, boxes, labels, difficult), size, in_fractions)


def _only_image(images: list[Path], filename: str) -> Path:
    images = [path for path in images if path.name == filename] or images
    if len(images) != 1:
        found = listed([str(path) for path in images]) or "none"
        raise ValueError(f"it needs one image of the same name, and has {found}")
    return images[0]


def _read_object(element: ElementTree.Element) -> tuple[str, list[float], bool]:
    label, flag = _text(element, "name"), _text(element, "difficult").lower()
    if not label:
        raise ValueError("an object has no <name>")
    if flag not in FLAGS:
        raise ValueError(f"<difficult> must be 0 or 1, not {flag!r}")
    box = _group(element, "bndbox")
    xmin, ymin, xmax, ymax = [_number(box, tag) for tag in CORNERS]
    if xmax < xmin or ymax < ymin:
        raise ValueError(f"the box of a {label!r} ends before it starts")
    return composed(label), [xmin, ymin, xmax, ymax], FLAGS[flag]


def _group(element: ElementTree.Element, tag: str) -> ElementTree.Element:
    """What the children with this tag hold. A search for a path such as `size/width` is slow."""
    group = ElementTree.Element(tag)
    for child in element.findall(tag):
        group.extend(child)
    return group


def _text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _number(element: ElementTree.Element, tag: str) -> float:
    text = _text(element, tag)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"<{tag}> must be a number, not {text!r}")
    return number
