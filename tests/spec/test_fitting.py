import itertools

import pytest

from yolo_deploy import InputError
from yolo_deploy.spec.dialects import DialectFile
from yolo_deploy.spec.fitting import infer_grid_shape
from yolo_deploy.spec.spec import Dialect, Size

PLAIN = DialectFile(Dialect(name="plain"))


def read(side, boxes, classes, known=PLAIN):
    width = side**2 * (5 * boxes + classes)
    shape = infer_grid_shape(width, Size(448, 448), known)
    return shape.grid.width, shape.boxes, shape.classes


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 5, 20, 80])
def test_the_usual_grid_and_boxes_need_no_names(classes):
    assert read(7, 2, classes) == (7, 2, classes)


@pytest.mark.parametrize(
    "fork",
    [
        *((7, 3, classes) for classes in (1, 3, 10, 20, 80)),
        *((7, 1, classes) for classes in (1, 20, 80)),
        *((side, 2, classes) for side in (5, 9, 14) for classes in (1, 20, 80)),
        (7, 2, 10),
        (7, 5, 20),
    ],
    ids=str,
)
def test_a_width_in_doubt_is_asked_about(fork):
    with pytest.raises(InputError, match=r"could be .*`names=.*`grid` and `boxes`"):
        read(*fork)


def test_names_settle_the_grid_and_the_boxes():
    forks = itertools.product((5, 7, 11), (1, 2, 3, 5), (1, 3, 10, 20, 80))
    for fork in [*forks, (14, 2, 20), (14, 3, 20)]:
        assert read(*fork, PLAIN._replace(names=tuple(map(str, range(fork[2]))))) == fork


def test_a_stated_grid_and_boxes_settle_the_classes():
    for side, boxes, classes in itertools.product((2, 7, 14), (1, 2, 3, 9), (1, 10, 110)):
        known = DialectFile(
            Dialect(name="file", boxes=boxes), grid=Size(side, side), states_boxes=True
        )
        assert read(side, boxes, classes, known) == (side, boxes, classes)
