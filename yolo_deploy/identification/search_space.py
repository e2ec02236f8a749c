"""The values that the search tries for each part of a dialect, and how to apply them."""

import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import structs

from yolo_deploy.errors import InputError
from yolo_deploy.spec.dialects import BUILT_IN, choices, read_dialect
from yolo_deploy.spec.spec import Dialect, Size, Spec

Change = dict[str, Any]  # some keys of a dialect, with new values

LETTERBOX_KEYS = ("letterbox", "pad_first", "letterbox_align", "letterbox_rounding", "pad_value")
RESIZE_KEYS = ("resize", "float_resize", *LETTERBOX_KEYS)
PREPROCESSING_KEYS = (*RESIZE_KEYS, "channels", "divisor", "mean", "std")
LAYOUT_KEYS = ("boxes", "layout", "box_order", "channels_first")
LIST_KEYS = (
    "candidates", "min_box_conf", "threshold_on", "rank_by", "nms_scope", "overlap",
    "overlap_padding", "clip_before_nms", "one_per_cell", "iou",
)  # fmt: skip
BOX_PARTS = ("centre", "size", "conf")

DEFAULT = Dialect(name="identified")
BUILT_IN_DIALECTS = [read_dialect(name).dialect for name in BUILT_IN]
NEARBY = 1.5  # two normalisations are nearby if their scales differ by less than this factor
PAD_VALUES = [(114,) * 3, (0,) * 3, (128,) * 3, (127,) * 3, (255,) * 3, (124, 116, 104)]


def product(**values: Sequence[Any]) -> list[Change]:
    """Every way to give each key one of its values."""
    return [
        dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())
    ]


def normalisation(divisor: float, mean: Sequence[float], std: Sequence[float]) -> Change:
    """The change that sets a normalisation. One mean or std stands for all channels."""
    three = {"mean": np.resize(mean, 3).tolist(), "std": np.resize(std, 3).tolist()}
    return {"divisor": divisor} | {key: tuple(map(float, each)) for key, each in three.items()}


# Normalisations so far apart that the output under one says little about the output under another.
SCALES = [
    normalisation(255.0, [0], [1]),
    normalisation(255.0, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    normalisation(255.0, [0.5], [0.5]),
    normalisation(1.0, [123, 117, 104], [1]),
    normalisation(1.0, [0], [1]),
]
GREY_SCALES = [
    normalisation(255.0, [0], [1]),
    normalisation(255.0, [0.449], [0.226]),
    normalisation(255.0, [0.5], [0.5]),
    normalisation(1.0, [128], [1]),
    normalisation(1.0, [0], [1]),
]
LETTERBOXES = [
    {"letterbox": False, "pad_first": False},
    *product(letterbox=[True], letterbox_align=choices("letterbox_align")),
]
CENTRES = product(
    centre_activation=["none", "sigmoid", "tanh"],
    centre_origin=["corner", "centre"],
    centre_unit=choices("centre_unit"),
) + product(
    centre_activation=["none", "sigmoid", "tanh"], centre_origin=["image"], centre_unit=["image"]
)
SIZES = product(
    size_activation=["none", "sigmoid"],
    size_sqrt=[False, True],
    size_unit=["image", "cell", "pixel"],
) + product(size_activation=["exp"], size_sqrt=[False], size_unit=["image", "cell", "pixel"])
SCORES = product(
    score=["conf*class"],
    conf_activation=["none", "sigmoid", "clamp"],
    class_activation=["none", "sigmoid", "softmax"],
) + product(score=["conf"], conf_activation=["none", "sigmoid"], class_activation=["none"])


def values_of(dialect: Dialect, keys: Iterable[str]) -> Change:
    """The change that gives these keys the values that they have in this dialect."""
    return {key: getattr(dialect, key) for key in keys}


def only(dialect: Dialect, keys: Iterable[str]) -> Dialect:
    """A dialect with these keys of this one, and defaults for the rest."""
    return structs.replace(DEFAULT, **values_of(dialect, keys))


def changed(spec: Spec, change: Change) -> Spec:
    """The spec with these keys of its dialect set, and spelt in the fewest keys."""
    activations = spec.dialect.activations
    spelt_out = {f"{part}_activation": activations[part] for part in BOX_PARTS}
    dialect = structs.replace(spec.dialect, **spelt_out | change)

    # Each meaning gets one spelling, so that specs which mean the same are equal.
    own = [dialect.activations[part] for part in BOX_PARTS]
    shared = "sigmoid" if own.count("sigmoid") > 1 else "none"
    short: Change = {"box_activation": shared}
    for part, activation in zip(BOX_PARTS, own, strict=True):
        short[f"{part}_activation"] = None if activation == shared else activation
    if not isinstance(dialect.layout, str):
        short |= NAMED_LAYOUTS.get(dialect.groups, {"box_order": DEFAULT.box_order})
    if not dialect.letterbox:
        short |= values_of(DEFAULT, LETTERBOX_KEYS)
    return structs.replace(spec, dialect=structs.replace(dialect, **short))


NAMED_LAYOUTS = {
    structs.replace(DEFAULT, **change).groups: change
    for change in product(layout=["boxes-first", "classes-first"], box_order=choices("box_order"))
}


def variants(spec: Spec, changes: Iterable[Change]) -> Iterator[Spec]:
    """The spec under each change that a dialect allows."""
    for change in changes:
        with suppress(InputError):
            yield changed(spec, change)


def distance(dialect: Dialect, other: Dialect) -> int:
    """In how many keys two dialects differ, leaving out the name."""
    return sum(map(operator.ne, structs.astuple(dialect)[1:], structs.astuple(other)[1:]))


def distance_to_builtin(spec: Spec) -> int:
    """In how many keys a spec differs from the nearest built-in dialect."""
    return min(distance(spec.dialect, each) for each in BUILT_IN_DIALECTS)


def describe_change(spec: Spec, other: Spec) -> str:
    """The keys in which the other spec differs, as a dialect file would set them."""

    def keys(each: Spec) -> Change:
        own = {f"{part}_activation": each.dialect.activations[part] for part in BOX_PARTS}
        grid = str(Size(each.columns, each.rows))
        return structs.asdict(each.dialect) | own | {"box_activation": None, "grid": grid}

    before = keys(spec)
    new = {key: value for key, value in keys(other).items() if value != before[key]}
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in new.items())


def scales(dialect: Dialect) -> list[Change]:
    """A few normalisations that are far apart."""
    return GREY_SCALES if dialect.channels == "grey" else SCALES


def channel_changes(dialect: Dialect) -> list[Change]:
    """Red and blue swapped: first in the pixels alone, and then in the mean and std too."""
    if dialect.channels == "grey":
        return []
    other = {"channels": "bgr" if dialect.channels == "rgb" else "rgb"}
    return [other, other | {"mean": dialect.mean[::-1], "std": dialect.std[::-1]}]


def coarse_preprocessings(dialect: Dialect) -> list[list[Change]]:
    """Preprocessings that are far apart, likeliest first. Each round tries every scale."""
    return [
        [letterbox | scale | {"channels": channels} for scale in scales(dialect)]
        for letterbox in [
            *LETTERBOXES,
            *product(letterbox=[True], pad_value=[(0,) * 3, (255,) * 3]),
        ]
        for channels in (["grey"] if dialect.channels == "grey" else ["rgb", "bgr"])
    ]


def normalisations(dialect: Dialect) -> list[Change]:
    """The common normalisations. With BGR, the mean and std may or may not be reordered."""
    if dialect.channels == "grey":
        return GREY_SCALES
    forms = [(each["divisor"], each["mean"], each["std"]) for each in SCALES]
    forms += [(each.divisor, each.mean, each.std) for each in BUILT_IN_DIALECTS]
    if dialect.channels == "bgr":
        forms += [(divisor, mean[::-1], std[::-1]) for divisor, mean, std in forms]
    return [normalisation(*form) for form in dict.fromkeys(forms)]


def nearby_normalisations(dialect: Dialect) -> list[Change]:
    """The common normalisations that scale the pixels about as the dialect does."""
    own = dialect.divisor * dialect.std[0]
    return [
        each
        for each in normalisations(dialect)
        if 1 / NEARBY < each["divisor"] * each["std"][0] / own < NEARBY
    ]


def preprocessing_changes(dialect: Dialect, *, nearby: bool = False) -> list[Change]:
    """Each single change to the preprocessing or, if `nearby`, only those that are small."""
    changes = [*LETTERBOXES, *product(resize=choices("resize"))]
    if nearby:  # under one grey level, which is too little to tell the user of as a rival
        changes += product(float_resize=[False, True])
    changes += nearby_normalisations(dialect) if nearby else normalisations(dialect)
    changes += channel_changes(dialect)
    if dialect.letterbox:
        changes += product(
            pad_first=[False, True], letterbox_rounding=choices("letterbox_rounding")
        )
        changes += product(pad_value=PAD_VALUES[:3] if nearby else PAD_VALUES)
    return changes


def decoding_changes(dialect: Dialect) -> list[Change]:
    """Each single change to how boxes and scores are read from their fields."""
    keys = [f"{part}_activation" for part in BOX_PARTS]
    keys += ["centre_origin", "centre_unit", "size_unit", "score"]
    changes = [{key: value} for key in keys for value in choices(key)]
    # If the score is the conf, the class values only choose the class, and only a clamp makes ties.
    by_conf = dialect.score == "conf"
    changes += product(
        class_activation=["none", "clamp"] if by_conf else choices("class_activation")
    )
    return [*changes, {"size_sqrt": not dialect.size_sqrt}]
