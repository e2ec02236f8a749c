"""Every text file that is parsed gets a short error if it nests or repeats without end."""

import pytest

from tests.datasets.forms import write
from yolo_deploy.datasets import read_labels
from yolo_deploy.errors import InputError
from yolo_deploy.spec.dialects import read_dialect
from yolo_deploy.spec.names import read_names

PAIR = {"images/a.png": None, "labels/a.txt": "1 0.5 0.5 0.5 0.5"}


def nested(depth):
    return "[" * depth + "]" * depth


def aliases(levels, width=10):
    """YAML in which `*last` stands for `width ** levels` items."""
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(levels)]
    return "\n".join(["a0: &a0 x", *lines, f"last: &last [*a{levels}]\n"])


CASES = {
    "aliases": (read_names, "a.yaml", aliases(10) + "names: *last", "5,000,000"),
    "aliases as names": (read_names, "a.yaml", aliases(5) + "names: *last", "must be text"),
    "a chain of aliases": (read_names, "a.yaml", aliases(2000, 1) + "names: *last", "5,000|32"),
    "a long alias": (read_names, "a.yaml", f"[&a {'x' * 9999}, {'*a, ' * 999}]", "5,000,000"),
    "a circle": (read_names, "a.yaml", "names: &a [*a]", "recursive"),
    "deep YAML": (read_names, "a.yaml", nested(2000), "32 deep"),
    "deep YAML blocks": (read_names, "a.yaml", "- " * 2000, "32 deep"),
    "no such character": (read_names, "a.yaml", '["\\UFFFFFFFF"]', "not valid YAML"),
    "deep JSON": (read_names, "a.json", nested(100_000), "32 deep"),
    "a long number": (read_names, "a.json", f"[{'1' * 5000}]", "not valid JSON"),
    "aliases in data.yaml": (read_labels, "a.yaml", aliases(10) + "val: *last", "5,000,000"),
    "aliases as a split": (read_labels, "a.yaml", aliases(5) + "val: *last", "list of paths"),
    "aliases as path": (read_labels, "a.yaml", aliases(5) + "val: a\npath: *last", "be a path"),
    "deep COCO": (read_labels, "a.json", f'{{"images": {nested(100_000)}}}', "nests"),
    "deep TOML": (read_dialect, "a.toml", f"names = {nested(2000)}", "32 deep"),
    "deep TOML tables": (read_dialect, "a.toml", "a = " + "{a = " * 2000, "32 deep"),
    "a deep TOML key": (read_dialect, "a.toml", "a." * 100_000 + "a = 1", "32 deep"),
    "a long TOML number": (read_dialect, "a.toml", f"boxes = {'1' * 5000}", "digits"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_past_a_limit_is_named_in_a_short_message(tmp_path, case):
    read, name, text, message = CASES[case]
    with pytest.raises(InputError, match=f"{name}.*({message})") as caught:
        read(write(tmp_path, {name: text}) / name)
    assert len(str(caught.value)) < 1000


def test_the_stated_depth_is_the_limit(tmp_path):
    write(tmp_path, {f"{n}.yaml": f"names: [a]\nmore: {nested(n - 1)}" for n in (32, 33)})
    assert read_names(tmp_path / "32.yaml") == ("a",)
    with pytest.raises(InputError, match="more than 32 deep"):
        read_names(tmp_path / "33.yaml")


def test_ordinary_aliases_are_followed(tmp_path):
    text = "all: &pets [cat, dog]\nnames: *pets\ntrain: &train [images]\nval: *train"
    assert read_labels(write(tmp_path, PAIR | {"data.yaml": text}))[0].labels == ("dog",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_refused(tmp_path, encoding):
    reference = "&e{};".format
    entities = "".join(f'<!ENTITY e{n + 1} "{10 * reference(n)}">' for n in range(9))
    text = f'<!DOCTYPE annotation [<!ENTITY e0 "x">{entities}]><annotation>&e9;</annotation>'
    (write(tmp_path, {"a.png": None}) / "a.xml").write_text(text, encoding)
    with pytest.raises(InputError, match=r"a\.xml: XML entities are not read"):
        read_labels(tmp_path)


def test_deep_xml_is_read(tmp_path):
    text = f"<annotation>{'<a>' * 100_000}{'</a>' * 100_000}</annotation>"
    assert read_labels(write(tmp_path, {"a.png": None, "a.xml": text}))[0].labels == ()
