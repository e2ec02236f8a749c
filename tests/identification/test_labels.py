import numpy as np
import pytest
import torch

from tests.helpers import write_scenes, write_voc
from tests.swatches import NAMES, Swatches
from yolo_deploy.datasets import read_labels
from yolo_deploy.identification import identify_from_labels
from yolo_deploy.spec.dialects import read_dialect
from yolo_deploy.spec.spec import Size

pytestmark = pytest.mark.slow

FORK = """
from tests.swatches import Swatches

class Fork(Swatches):
    def forward(self, images):
        cells = super().forward(images.flip(1)).clone()
        cells[..., [6, 7, 11, 12]] = (cells[..., [6, 7, 11, 12]] / 4).sqrt()
        return cells
"""


@pytest.fixture
def run(cli, swatch_checkpoint, scenes):
    def run(*more, weights=swatch_checkpoint[0], data=scenes, **expected):
        described = (
            swatch_checkpoint[5:]
            if "--model" in more
            else swatch_checkpoint[1:3] + swatch_checkpoint[5:]
        )
        return cli("identify", weights, *described, "--data", data, *more, **expected)

    return run


def test_the_true_dialect_ranks_first_and_what_makes_no_difference_is_said(run):
    result = run("--json")
    assert result.json["ranking"][0] == {"dialect": "aladdinpersson", "map_11point": 1}
    assert len(result.json["ranking"]) == 8
    assert set(result.json) == {
        "map_11point", "images", "ranking", "failure", "indistinguishable", "fits", "dialect_file",
    }  # fmt: skip
    assert 'cannot be told apart from: resize = "opencv"' in result.err  # these need no resizing


def test_a_fork_gets_a_file_that_works(cli, run, swatch_checkpoint, scenes, tmp_path):
    (tmp_path / "fork.py").write_text(FORK)
    model = "--model", f"{tmp_path}/fork.py:Fork"
    printed = run(*model).out
    (file := tmp_path / "my.toml").write_text(printed[printed.index("# mAP") :])
    dialect = read_dialect(file).dialect
    assert (dialect.channels, dialect.size_sqrt, dialect.size_unit) == ("bgr", True, "image")
    result = cli(
        "eval", swatch_checkpoint[0], *model, "--dialect", file, "--data", scenes, "--json"
    )
    assert result.json["map_11point"] == 1


def test_when_nothing_fits_it_says_so(run, tmp_path):
    torch.save(
        {key: 0 * value for key, value in Swatches().state_dict().items()}, tmp_path / "w.pt"
    )
    result = run(
        "--json", weights=tmp_path / "w.pt", data=write_scenes(tmp_path, 5), fails="no dialect fits"
    )
    assert result.json["dialect_file"] is None


class Oracle:
    """Finds the one rectangle in an image, and says so as logits: conf, classes, x, y, w, h."""

    size, channels, shape, known = Size(32, 32), 3, (4, 4, 8), None

    def __init__(self, encode_size=np.log, conf=4.0):
        self.encode_size, self.conf = encode_size, conf

    def run(self, planes):
        cells = np.full((len(planes), *self.shape), -6.0, np.float32)
        cells[..., 1:4] = 4
        for image, grid in zip(planes, cells, strict=True):
            if len(lit := np.argwhere((image > 0.99) & (image < 1.01))):
                (colour, top, left), (_, bottom, right) = lit.min(0), lit.max(0) + 1
                (column, x), (row, y) = (
                    divmod((left + right) / 16, 1),
                    divmod((top + bottom) / 16, 1),
                )
                cell = grid[int(row), int(column)]
                cell[1:4] = -6
                cell[0], cell[1 + (colour + 1) % 3] = self.conf, 4
                cell[4:] = x - 0.5, y - 0.5, *self.encode_size([right - left, bottom - top])
        return cells.reshape(len(planes), -1)


@pytest.fixture(scope="module")
def rectangles(tmp_path_factory):
    rng, examples = np.random.default_rng(0), {}
    for index in range(40):
        (left, top), (right, bottom) = (
            np.sort(rng.choice(17, 4, replace=False).reshape(2, 2), 0) * 2
        )
        image = np.zeros((32, 32, 3), np.uint8)
        image[top:bottom, left:right, index % 3] = 255
        examples[f"{index}.png"] = image, [(NAMES[index % 3], left + 1, top + 1, right, bottom)]
    return read_labels(write_voc(tmp_path_factory.mktemp("rectangles"), examples))


def test_one_box_a_cell_log_sizes_and_another_order_of_classes_are_found(rectangles):
    found = identify_from_labels(Oracle(), rectangles, NAMES)
    dialect = found.spec.dialect
    assert (found.failure, found.figures["map_11point"]) == (None, 1)
    assert found.spec.names == ("blue", "red", "green")
    assert (dialect.boxes, dialect.centre_origin, dialect.size_unit) == (1, "centre", "pixel")
    assert (dialect.activations["size"], dialect.activations["conf"]) == ("exp", "sigmoid")


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Oracle(encode_size=lambda size: np.log(np.divide(size, 1.2))), "always off"),
        (Oracle(conf=-3.0), "next to nothing at conf 0.25"),
    ],
)
def test_a_good_map_is_not_enough(rectangles, network, message):
    found = identify_from_labels(network, rectangles, NAMES)
    assert found.figures["map_11point"] > 0.9
    assert message in found.failure
