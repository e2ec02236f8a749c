import numpy as np
import pytest
from msgspec import structs

from tests.random_dialects import random_spec
from yolo_deploy import InputError
from yolo_deploy.spec.dialects import BUILT_IN, read_dialect, to_toml
from yolo_deploy.spec.fitting import fit
from yolo_deploy.spec.spec import VOC_NAMES, Dialect, Size

SAVED_AS = [
    lambda text: text,
    lambda text: "\ufeff" + text,
    lambda text: text.replace("\n", "\r\n"),
    lambda text: "\n" + text.replace("\n", " \t\n  ") + "\n\n",
]


@pytest.fixture
def write(tmp_path):
    def write(text):
        (path := tmp_path / "mon modèle.toml").write_bytes(text.encode())
        return path

    return write


@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_as_people_save_them(write, saved):
    text = 'base = "holocron"\nboxes = 3\nmin_box_conf = false\nnames = ["猫"]\nimgsz = 64\n'
    expected = structs.replace(
        read_dialect("holocron").dialect, name="mon modèle", boxes=3, min_box_conf=None
    )
    assert read_dialect(write(saved(text)))[:3] == (expected, ("猫",), (64, 64))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size_sqr = true", "unknown key `size_sqr`; did you mean `size_sqrt`"),
        ('resize = "cubic"', "`resize` must be one of.*pillow"),
        ('boxes = "two"', "`boxes`"),
        ("boxes = 0", "`boxes`"),
        ("iou = nan", "`iou`"),
        ("std = [1, 0, 1]", "`std`"),
        ("mean = [1, 2]", "`mean`"),
        ("mean = [123, 117, 104]", "`mean`"),
        ("states_boxes = true", "unknown key `states_boxes`"),
        ("names = 3", "`names`"),
        ("imgsz = -1", "`imgsz`"),
        ('candidates = "every-class"', "every-class"),
        ("imgsz = [448, 224]", "`imgsz`.*WIDTHxHEIGHT"),
        ("anchors = 3", "unknown key `anchors`.*upgrade yolo-deploy"),
        ('size_activation = "softplus"', "`size_activation` must be one of.*upgrade yolo-deploy"),
        ('layout = ["x y w h", "classes"]', "`layout` must name"),
        ('layout = ["x y w h conf classes"]', "`layout` must name"),
        ('layout = ["x y w h conf", "classes"]\nbox_order = "conf-first"', "`box_order`"),
        ("pad_value = 256", "`pad_value`"),
        ("pad_value = 0.5", "`pad_value`"),
        ('channels = "grey"\nmean = [0.4, 0.5, 0.6]', "one `mean`"),
        ("iou = 0,5", "line 2"),
    ],
)
def test_a_bad_dialect_file_names_the_field(write, text, message):
    with pytest.raises(InputError, match=f"mon modèle.toml: .*{message}"):
        read_dialect(write(f'base = "aladdinpersson"\n{text}'))


def test_an_unknown_dialect_lists_the_known(write):
    for source in ("aladin", write('base = "aladin"')):
        with pytest.raises(InputError, match="aladdinpersson, motokimura"):
            read_dialect(source)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("change", [{}, {"channels": "bgr", "min_box_conf": None, "boxes": 1}])
def test_a_printed_spec_reads_back(write, name, change):
    dialect = structs.replace(read_dialect(name).dialect, name="mon modèle", **change)
    shape = [9 * (5 * dialect.boxes + 3)]
    spec = fit(dialect, ['a "b"\\', "猫", "🐈"], Size(96, 96), shape)
    read = read_dialect(write(to_toml(spec)))
    assert fit(read.dialect, read.names, read.imgsz, shape, read.grid) == spec


def test_a_file_needs_no_base_and_one_value_serves_all_channels(write):
    read = read_dialect(write('mean = 0.5\nstd = [0.25]\npad_value = 0\nimgsz = "1248 X 384"'))
    plain = Dialect(name="mon modèle", mean=(0.5,) * 3, std=(0.25,) * 3, pad_value=(0, 0, 0))
    assert (read.dialect, read.imgsz) == (plain, (1248, 384))


@pytest.mark.parametrize("seed", range(40))
def test_any_spec_reads_back(write, seed):
    spec = random_spec(np.random.default_rng(seed))
    read = read_dialect(write(to_toml(spec)))
    again = fit(read.dialect, read.names, read.imgsz, [spec.output_width], read.grid)
    assert again.dialect.groups == spec.dialect.groups
    as_written = structs.replace(again.dialect, name="random", box_order=spec.dialect.box_order)
    assert structs.replace(again, dialect=as_written) == spec


@pytest.mark.parametrize(
    ("size", "shape", "grid"),
    [
        ((1248, 384), [12, 39, 30], (39, 12)),
        ((1248, 384), [30, 12, 39], (39, 12)),
        ((1248, 384), [12 * 39 * 30], (39, 12)),
        ((360, 640), [20 * 12, 30], (12, 20)),
        ((640, 480), [1470], 7),
    ],
)
def test_an_oblong_input_gives_a_square_grid_or_one_of_its_proportions(size, shape, grid):
    assert fit(Dialect(name="plain"), VOC_NAMES, Size(*size), shape).grid == grid


def test_a_flat_output_that_fits_two_grids_needs_one_named():
    arguments = Dialect(name="plain"), VOC_NAMES, Size(288, 128), [36 * 30]
    with pytest.raises(InputError, match='"9x4" or "6x6"'):
        fit(*arguments)
    assert fit(*arguments, Size(9, 4)).grid == (9, 4)


def test_voc_names_come_in_the_dialects_order():
    assert read_dialect("nsoul97").class_names("voc")[0] == "person"
    assert read_dialect("darknet").class_names("voc") == VOC_NAMES == tuple(sorted(VOC_NAMES))


@pytest.mark.parametrize(
    ("shape", "first"),
    [([1470], False), ([7, 7, 30], False), ([49, 30], False), ([30, 7, 7], True), ([30, 49], True)],
)
def test_the_grid_follows_from_the_output(shape, first):
    spec = fit(read_dialect("motokimura").dialect, VOC_NAMES, Size(8, 8), shape)
    assert (spec.grid, spec.dialect.channels_first) == (7, first)


@pytest.mark.parametrize(
    ("shape", "message"),
    [([1471], "does not fit"), ([7, 30, 7], "does not fit"), ([30, 30, 30], "channels_first")],
)
def test_an_unclear_output_is_refused(shape, message):
    with pytest.raises(InputError, match=message):
        fit(read_dialect("motokimura").dialect, VOC_NAMES, Size(8, 8), shape)
