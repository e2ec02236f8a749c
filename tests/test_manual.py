"""The manual and the workflows agree with the code."""

import ast
import re
import tomllib

import pytest
import yaml

from tests.helpers import ROOT


def texts_in_the_code():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "yolo_deploy").rglob("*.py"))
    constants = (node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    return "\n".join(node.value for node in constants if isinstance(node.value, str))


def test_each_message_in_the_troubleshooting_page_exists():
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\| (`.*?) \|", page, re.M)))
    code = texts_in_the_code()
    assert len(quoted) > 30
    assert [words for words in quoted if words not in code] == []


def test_each_page_is_in_the_sites_menu_and_in_the_readme():
    menu = str(tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"])
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if page not in menu or page not in readme] == []


@pytest.mark.parametrize("folder", ["yolo_deploy", "benchmarks", "export"])
def test_the_pages_that_the_code_names_exist(folder):
    code = " ".join(path.read_text("utf-8") for path in (ROOT / folder).rglob("*.py"))
    assert [x for x in re.findall(r"docs/[\w/-]+\.\w+", code) if not (ROOT / x).exists()] == []


def test_the_workflow_calls_the_targets_of_the_ci_script():
    script = (ROOT / ".ci/run").read_text("utf-8")
    targets = " ".join(re.findall(r"^ *make (.*)", script, re.M)).split()
    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_bytes())
    jobs = workflow["jobs"]["check"]["strategy"]["matrix"]["targets"]
    assert set(" ".join(jobs).split()) == {*targets, "test-newest"}
