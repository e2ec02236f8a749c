import copy
import pickle

import pytest

from yolo_deploy import InputError, RuntimeFailure
from yolo_deploy.checks.parity import ParityError
from yolo_deploy.errors import on_command_line, option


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


def test_a_lack_of_memory_is_not_the_inputs_fault():
    with pytest.raises(MemoryError), InputError.explaining("cannot read it", Exception):
        raise MemoryError
    with pytest.raises(RuntimeFailure), RuntimeFailure.explaining("cannot run it", Exception):
        raise MemoryError


@pytest.mark.parametrize(
    "code",
    [
        "raise MemoryError",
        "def Net(): raise MemoryError",
        "from tests.swatches import Swatches\n"
        "class Net(Swatches):\n"
        "    def forward(self, images): raise MemoryError",
    ],
    ids=["importing", "building", "running"],
)
def test_a_command_that_runs_out_of_memory_says_so(cli, swatch_checkpoint, tmp_path, code):
    (tmp_path / "net.py").write_text(code)
    flags = "--model", f"{tmp_path}/net.py:Net", *swatch_checkpoint[3:]
    result = cli("inspect", swatch_checkpoint[0], *flags, fails="memory")
    assert result.err == "error: there is not enough memory.\n"


def test_an_option_is_named_as_the_caller_writes_it():
    with on_command_line():
        assert (option("max_det"), option("device", "cpu")) == ("--max-det", "--device cpu")
    assert (option("max_det"), option("device", "cpu")) == ("`max_det`", "`device='cpu'`")
