"""PASCAL VOC: an XML file for each image, with corners that are 1-based in most tools."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from yolo_deploy.datasets import folders
from yolo_deploy.datasets.annotation import (
    RawAnnotation,
    RawObject,
    annotation_of,
    object_of,
    stated_size,
)
from yolo_deploy.datasets.sample import composed
from yolo_deploy.datasets.splits import DataSet, split_folder
from yolo_deploy.errors import InputError, listed
from yolo_deploy.images.read import SUFFIXES

CORNERS = ("xmin", "ymin", "xmax", "ymax")
SIDES = ("width", "height")
CVAT_SOURCE = {"database": "Unknown", "annotation": "Unknown", "image": "Unknown"}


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

    empty = _images_without_objects(root, images, images_of)

    def read(chosen: Sequence[Path]) -> list[RawAnnotation]:
        return [
            _read(path, images_of[path])
            if path in images_of
            else annotation_of(path, path, [], None)
            for path in chosen
        ]

    return split_folder(root, annotations + empty, files, read)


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


def _images_without_objects(
    root: Path, images: list[Path], images_of: dict[Path, list[Path]]
) -> list[Path]:
    """The images that have no XML file because they have no objects. Warns of the others.

    Label Studio writes no file for such an image. Other tools write an empty one.
    """
    paired = {image for found in images_of.values() for image in found}
    homes = {image.parent for image in paired}
    with InputError.explaining(f"cannot read the XML files in {root}", OSError):
        if not all(b"<name>Label Studio</name>" in path.read_bytes() for path in images_of):
            homes.clear()
    unpaired = [image for image in images if image not in paired]
    folders.warn_of_unused(
        [image for image in unpaired if image.parent not in homes],
        "give it an XML file that holds just <annotation/>",
    )
    return [image for image in unpaired if image.parent in homes]


def _read(annotation: Path, images: list[Path]) -> RawAnnotation:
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
        objects = [_read_object(element) for element in root.iter("object")]
        sides = _fields(root.find("size"))
        size = stated_size(*(_number(sides, tag) if sides.get(tag) else 0 for tag in SIDES))
        by_label_studio = _fields(root.find("owner")).get("name") == "Label Studio"
        by_cvat = _fields(root.find("source")) == CVAT_SOURCE
        if not objects and (by_label_studio or (by_cvat and _text(root, "segmented") == "1")):
            raise ValueError(
                "the image was labelled with polygons or masks, which the tool leaves out of VOC "
                "XML. Export the labels as COCO JSON or, if the image has no objects, make this "
                "file hold just <annotation/>."
            )

    raw = annotation_of(image, annotation, objects, size)
    if not (raw.in_fractions or by_cvat or by_label_studio):  # these count pixels from 0
        raw.sample.boxes[:, :2] -= 1
    return raw


def _only_image(images: list[Path], filename: str) -> Path:
    images = [path for path in images if path.name == filename] or images
    if len(images) != 1:
        found = listed([str(path) for path in images]) or "none"
        raise ValueError(f"it needs one image of the same name, and has {found}")
    return images[0]


def _read_object(element: ElementTree.Element) -> RawObject:
    fields, boxes = _fields(element), element.findall("bndbox")
    if not (label := fields.get("name")):
        raise ValueError("an object has no <name>")
    if len(boxes) != 1:
        raise ValueError(f"a {label!r} must have one <bndbox>, and has {len(boxes)}")
    fields |= _fields(boxes[0])
    xmin, ymin, xmax, ymax = [_number(fields, tag) for tag in CORNERS]
    if xmax < xmin or ymax < ymin:
        raise ValueError(f"the box of a {label!r} ends before it starts")
    attributes = {
        _text(attribute, "name"): _text(attribute, "value")
        for group in element.findall("attributes")
        for attribute in group
    }
    return object_of(composed(label), (xmin, ymin, xmax, ymax), fields, attributes)


def _fields(element: ElementTree.Element | None) -> dict[str, str]:
    """The text of each child, by its tag. Of several with one tag, the first counts."""
    children = () if element is None else reversed(element)
    return {child.tag: (child.text or "").strip() for child in children}


def _text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _number(fields: dict[str, str], tag: str) -> float:
    text = fields.get(tag, "")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"<{tag}> must be a number, not {text!r}")
    return number
