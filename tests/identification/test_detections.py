import numpy as np
import pytest
from msgspec import structs
from PIL import Image

from tests.helpers import assert_same_rows, table
from tests.random_dialects import (
    RandomNetwork,
    detections,
    outputs_of,
    pick,
    random_spec,
    threshold_for,
    write_expected,
    write_photos,
)
from yolo_deploy import InputError
from yolo_deploy.checks.comparison import Comparison, DecodedPhoto, read_expected
from yolo_deploy.checks.expected import untested_rules
from yolo_deploy.identification import identify_from_detections
from yolo_deploy.identification.detections import DetectionEvidence, find_list_rules
from yolo_deploy.identification.search import search
from yolo_deploy.spec import reference
from yolo_deploy.spec.dialects import read_dialect, to_toml
from yolo_deploy.spec.spec import Dialect, Size, Spec

pytestmark = pytest.mark.slow

PLAIN = Spec(
    dialect=Dialect(name="plain", channels_first=False, box_activation="sigmoid"),
    names=("a", "b"),
    grid=3,
    size=Size(24, 24),
)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), np.random.default_rng(0), 12)


@pytest.fixture
def identify(photos, tmp_path):
    def identify(network, lists, names=None):
        expected = read_expected(write_expected(tmp_path / "mine.jsonl", photos, lists))
        return identify_from_detections(network, expected, names)

    return identify


def plain(photos, **change):
    spec = structs.replace(PLAIN, dialect=structs.replace(PLAIN.dialect, **change))
    network = RandomNetwork(spec, np.random.default_rng(0), flat=False)
    return network, detections(network, spec, photos, conf=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_dialect_is_found_from_random_weights(identify, photos, seed):
    rng = np.random.default_rng(seed)
    spec = random_spec(rng)
    network = RandomNetwork(spec, rng, gain=pick(rng, 0.02, 1, 1, 2), flat=pick(rng, True, False))
    conf = threshold_for(network, spec, photos)
    lists = detections(network, spec, photos, conf)
    found = identify(network, lists)
    assert found.failure is None
    for ours, theirs in zip(
        detections(network, found.spec, photos, found.figures["conf"]), lists, strict=True
    ):
        ours, theirs = (table(x)[(x.boxes[:, 2:] > x.boxes[:, :2]).all(1)] for x in (ours, theirs))
        assert_same_rows(ours, theirs, atol=1e-2)


def test_values_that_are_on_no_list_are_fitted_and_rounded(identify, photos):
    odd = {"mean": (0.41, 0.52, 0.37), "std": (0.31, 0.2, 0.26), "pad_value": (77,) * 3}
    dialect = identify(*plain(photos, letterbox=True, iou=0.35, **odd), PLAIN.names).spec.dialect
    assert {key: getattr(dialect, key) for key in odd} == odd
    assert dialect.iou == pytest.approx(0.35, abs=0.01)


def test_what_the_photos_cannot_show_is_listed(identify, photos):
    found = identify(*plain(photos, size_unit="cell", size_sqrt=True), PLAIN.names)
    assert "any iou from 0 to 1" not in found.indistinguishable  # a cell's two boxes overlap
    assert "clip_before_nms = true" in found.indistinguishable
    assert not any("resize" in other for other in found.indistinguishable)


def test_a_rule_that_the_lists_leave_open_gets_its_usual_value(identify, photos):
    """The nearest built-in dialect suppresses across classes, and these boxes never meet."""
    built_in = read_dialect("abeardear").dialect
    assert built_in.nms_scope == "all"
    dialect = structs.replace(built_in, channels_first=False, nms_scope="class")
    spec = structs.replace(PLAIN, dialect=dialect)
    network = RandomNetwork(spec, np.random.default_rng(0), flat=False)
    conf = threshold_for(network, spec, photos, boxes=1)
    found = identify(network, detections(network, spec, photos, conf), PLAIN.names)
    assert (found.spec.dialect.nms_scope, found.spec.dialect.iou) == ("class", 0.5)
    assert {"nms_scope", "iou"} <= set(found.untested)
    assert 'nms_scope = "class"  # untested' in to_toml(found.spec, found.untested)


@pytest.mark.parametrize("seed", range(40))
def test_any_rule_that_is_written_wrongly_is_marked(photos, tmp_path, seed):
    rng = np.random.default_rng(seed)
    rules = {
        "clip_before_nms": pick(rng, False, True),
        "nms_scope": pick(rng, "class", "all"),
        "rank_by": pick(rng, "score", "conf"),
        "candidates": pick(rng, "every-box", "best-box"),
    }
    dialect = structs.replace(PLAIN.dialect, iou=pick(rng, 0.3, 0.5), **rules)
    spec = structs.replace(PLAIN, dialect=dialect)
    network = RandomNetwork(spec, rng, gain=4, flat=False)
    conf = threshold_for(network, spec, photos, boxes=pick(rng, 2, 8))
    path = write_expected(tmp_path / "a.jsonl", photos, detections(network, spec, photos, conf))
    pairs = zip(read_expected(path).photos, outputs_of(network, spec, photos), strict=True)
    comparison = Comparison([DecodedPhoto(*pair, spec) for pair in pairs])
    found, _ = find_list_rules(comparison, spec)
    wrong = {key for key, value in rules.items() if getattr(found.dialect, key) != value}
    assert wrong <= set(untested_rules(comparison, found))


def test_the_search_needs_only_outputs_and_no_network(photos, tmp_path):
    dialect = structs.replace(PLAIN.dialect, layout="classes-first", size_sqrt=True)
    spec = structs.replace(PLAIN, dialect=dialect)
    rng = np.random.default_rng(0)
    planted = {path: rng.uniform(0, 1, spec.output_width) for path in photos}
    lists = [
        reference.detect(output, spec, 0.1, dialect.iou).in_pixels(Image.open(path).size)
        for path, output in planted.items()
    ]
    expected = read_expected(write_expected(tmp_path / "mine.jsonl", photos, lists))
    evidence = DetectionEvidence(
        lambda paths, _: [planted[each] for each in paths], expected.photos
    )
    found = search(evidence, [[PLAIN]], None, lambda step: None)
    assert found.failure is None
    assert (found.spec.dialect.layout, found.spec.dialect.size_sqrt) == ("classes-first", True)
    assert 'channels = "bgr"' in found.indistinguishable  # these outputs ignore the pixels


def test_a_list_that_no_rule_makes_fails_at_the_last_stage(identify, photos):
    network, lists = plain(photos)
    without_the_best = [[column[1:] for column in found] for found in lists]
    assert "as far as NMS" in identify(network, without_the_best, PLAIN.names).failure


def test_a_few_detections_are_no_evidence(identify, photos):
    network, lists = plain(photos)
    few = [[column[: index < 3] for column in found] for index, found in enumerate(lists)]
    with pytest.raises(InputError, match="holds 3 detections"):
        identify(network, few)
