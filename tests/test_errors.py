import copy
import pickle

import pytest

from yolo_deploy import InputError, RuntimeFailure
from yolo_deploy.measure.parity import ParityError


class TwoArguments(InputError):
    def __init__(self, path, *, line):
        super().__init__(f"{path}, line {line}")
        self.line = line


def through_pickle(error):
    return pickle.loads(pickle.dumps(error))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_pickle])
@pytest.mark.parametrize(
    "error",
    [InputError("a"), RuntimeFailure("b"), ParityError("c"), TwoArguments("d.txt", line=3)],
    ids=repr,
)
def test_a_copy_of_an_error_is_the_same(error, duplicate):
    error.add_note("while testing")
    again = duplicate(error)
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))
