"""The check behind `--expect`: a network and its dialect against the user's own detections."""

import json
from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from yolo_deploy.errors import InputError, counted
from yolo_deploy.images.preprocess import to_frame
from yolo_deploy.images.read import read_picture
from yolo_deploy.spec.metadata import Expected, Metadata
from yolo_deploy.spec.spec import Spec
from yolo_deploy.verify.baseline import Baseline
from yolo_deploy.verify.expected import untested
from yolo_deploy.verify.expected.comparison import Comparison, differences
from yolo_deploy.verify.expected.decoded import Decoded
from yolo_deploy.verify.expected.file import ExpectedFile, Photo
from yolo_deploy.verify.selection import Lists

EXACT_ENOUGH = ("fp32", "fp16")  # the noise of a lower precision would hide a wrong dialect
NO_NOISE = 1e-3  # in scores


def check_expected(network: Baseline, metadata: Metadata, expected: ExpectedFile) -> Expected:
    """Run the network on the file's photos, read it as `metadata` says, and return the record.

    Raises `InputError`, saying what differs, unless that gives all the user's detections and no
    others, or if the file cannot test the dialect.
    """
    if network.precision not in EXACT_ENOUGH:
        raise InputError(
            f"--expect cannot be judged on {network.name} in {network.precision}, whose own noise "
            "would hide a wrong dialect. Add --against with the checkpoint or the FP32 file."
        )
    spec = metadata.spec
    _check_classes(expected, spec.names)
    untested.require_boxes(expected)
    if not metadata.source_size:
        untested.require_resizing(expected, spec.size)
    if fixed := metadata.fixed_thresholds:
        spec = structs.replace(spec, dialect=structs.replace(spec.dialect, iou=fixed[1]))

    decoded = [_decode(network, metadata, photo) for photo in expected.photos]
    comparison = Comparison(decoded)
    if wrong := comparison.wrong_values():
        where = f"the largest error is in {comparison.worst_photo.path.name}"
        raise _failed(expected, f"{describe_values(wrong, comparison)}; {where}")
    lists = _check_lists(comparison, spec, expected)

    open_keys = _check_preprocessing(network, comparison, spec, expected)
    open_keys += untested.untested_rules(comparison, spec)
    return Expected(
        file=expected.path.name,
        network=network.name,
        images=len(decoded),
        boxes=lists.same,
        near_ties=lists.near_ties,
        conf=round(comparison.threshold(spec.dialect), 4),
        score_error=comparison.score_error,
        box_error=comparison.box_error,
        untested=tuple(dict.fromkeys(open_keys)),
    )


def describe_values(wrong: Counter[str], comparison: Comparison) -> str:
    """Say which of boxes, scores and classes differ, and by how much."""
    details = {
        "boxes": f" (by up to {comparison.box_error:.1%} of the image; "
        f"the limit is {comparison.box_limit:.1%})",
        "scores": f" (by up to {comparison.score_error:.2g}; "
        f"the limit is {comparison.score_limit:.2g})",
        "classes": "",
    }
    return "; ".join(
        f"the {kind} differ in {count} of {counted(comparison.count, 'detection')}{details[kind]}"
        for kind, count in wrong.most_common()
    )


def describe_lists(lists: Lists) -> str:
    """Say how the lists differ, where the network offers each of the user's boxes."""
    return (
        f"the boxes and scores agree, but not which are kept: {lists.same} are the same, "
        f"{lists.missing} of yours are missing, {lists.extra} are extra, and {lists.near_ties} "
        "are near ties that fell the other way"
    )


def _decode(network: Baseline, metadata: Metadata, photo: Photo) -> Decoded:
    if metadata.source_size not in (None, photo.size):
        raise InputError(
            f"{photo.path} is {photo.size}, and the model takes only {metadata.source_size} "
            "(--source-size). Run your own code on photos of that size."
        )
    frame = to_frame(read_picture(photo.path), network.size, metadata.spec.dialect)
    return Decoded(photo, network.finite_output(frame), metadata.spec)


def _check_preprocessing(
    network: Baseline, comparison: Comparison, spec: Spec, expected: ExpectedFile
) -> list[str]:
    """Fail if another way to feed the network fits better. Return the keys that stay open."""
    # A slightly wrong mean or std looks just like noise.
    open_keys = ["divisor", "mean", "std"] if comparison.score_error > NO_NOISE else []
    if network.size != spec.size:  # a graph that resizes its input cannot be fed in another way
        return [*untested.preprocessing_values(spec.dialect), *open_keys]
    rivals = untested.preprocessing_rivals(network, comparison.photos, spec)
    if better := next((rival for rival in rivals if rival.fits_better), None):
        setting = f"{better.key} = {json.dumps(better.value)}"
        raise _failed(expected, f"the dialect comes near, but `{setting}` comes much nearer")
    return [rival.key for rival in rivals] + open_keys


def _check_lists(comparison: Comparison, spec: Spec, expected: ExpectedFile) -> Lists:
    conf = comparison.threshold(spec.dialect)
    by_photo = [comparison.list_of(each, spec.dialect, conf) for each in comparison.photos]
    if differences(lists := Lists.total(by_photo)):
        worst = expected.photos[by_photo.index(max(by_photo, key=differences))]
        where = f"most in {worst.path.name}; conf {conf:.3g}, iou {spec.dialect.iou:g}"
        cap = "" if lists.missing else ". If your code keeps only its best N, give --max-det N"
        raise _failed(expected, f"{describe_lists(lists)} ({where}){cap}")
    return lists


def _check_classes(expected: ExpectedFile, names: Sequence[str]) -> None:
    if expected.least_classes > len(names):
        highest = expected.least_classes - 1
        raise _failed(
            expected,
            f"the classes differ: it has class_id {highest}, of {len(names)} classes from 0",
        )
    for class_id, name in expected.class_names.items():
        if name != names[class_id]:
            raise InputError(
                f"the classes differ: {expected.path} calls class {class_id} {name!r}, and the "
                f"model calls it {names[class_id]!r}. Give your names, in order, with --names."
            )


def _failed(expected: ExpectedFile, reason: str) -> InputError:
    return InputError(
        f"the model does not find what {expected.path} holds: {reason}.\n"
        f"`yolo-deploy identify CHECKPOINT --expect {expected.path} -o my.toml` searches for the "
        "dialect that does."
    )
