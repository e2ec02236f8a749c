import numpy as np
import pytest

from yolo_deploy.errors import InputError
from yolo_deploy.spec.names import default_names, read_names
from yolo_deploy.spec.spec import VOC_NAMES

NAMES = ("traffic light", "no", "010", "猫")


@pytest.fixture
def read(tmp_path):
    def call(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_names(tmp_path / name)

    return call


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\N{BYTE ORDER MARK}" + text.replace("\n", " \r\n") + "\r\n"]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("obj.names", "traffic light\nno\n\n010\n猫"),
        ("classes.json", '[\n"traffic light",\n"no",\n"010",\n"\\u732b"\n]'),
        ("classes.JSON", '{\n"猫": 3,\n"no": 1,\n"traffic light": 0,\n"010": 2\n}'),
        ("classes.json", '{"3": "猫", "0": "traffic light", "1": "no", "2": "010"}'),
        ("from_one.json", '{"traffic light": 1, "no": 2, "010": 3, "猫": 4}'),
        ("typed.json", '{"traffic\\u00a0light": 0.0, "no": 1.0, " 010 ": 2.0, "猫": 3.0}'),
        ("config.json", '{"lr": 0.1, "classes": ["traffic light", "no", "010", "猫"]}'),
        ("names.yml", "- traffic light\n- no\n- 010\n- 猫\n"),
        ("data.yaml", "nc: 4\nnames: [traffic light, no, 010, 猫]  # four\n"),
        ("data.yaml", "train: a\nnames:\n  1: no\n  0: traffic light\n  2: 010\n  3: 猫\n"),
    ],
)
def test_every_form_gives_the_names_in_the_order_of_their_ids(read, name, text, saved):
    assert read(name, saved(text)) == NAMES


def test_names_that_are_numbers(read):
    assert read("coins.json", '{"50": 1, "20": 0}') == ("20", "50")
    assert read("coins.yaml", "0: 20\n1: 50") == ("20", "50")
    assert read("digits.json", "[0, 1]") == ("0", "1")


def test_default_names_are_the_first_that_fit_the_count():
    assert default_names(4, NAMES) == NAMES
    assert default_names(20, NAMES) == default_names(20) == VOC_NAMES
    assert default_names(2, NAMES) == ("0", "1")


def test_names_from_python():
    assert read_names(np.array(NAMES)) == read_names(dict(enumerate(NAMES))) == NAMES
    with pytest.raises(InputError, match="must be a list"):
        read_names(set(NAMES))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n", "no class names"),
        ("a.txt", "cat\ncat", "appears 2 times"),
        ("a.txt", '{\n"cat": 0,\n"dog": 1\n}', "ends in .json or .yaml"),
        ("a.txt", "['cat', 'dog']", "ends in .json or .yaml"),
        ("a.json", '["cat",]', "not valid JSON"),
        ("a.json", '{"cat": 0, "dog": 2}', "no gap, not 0, 2"),
        ("a.json", '{"cat": 0, "dog": 0}', "same id"),
        ("a.json", '{"0": 1, "1": 2, "2": 0}', "either side"),
        ("a.json", '[{"name": "cat"}]', "must be text"),
        ("a.json", "[true]", "must be text"),
        ("a.yaml", "names: [cat", "not valid YAML"),
        ("a.yaml", "names: other.txt", "expected a list"),
        ("a.yaml", "nc: 2", "count up"),
        ("a.yaml", "names: [cat]\nclasses: [dog]", "more than one"),
    ],
)
def test_a_file_in_doubt_is_named_with_the_cause(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, text)


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="UTF-8"):
        read("a.txt", "cat\ndog", "utf-16")
