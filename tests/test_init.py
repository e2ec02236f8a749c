"""What `import yolo_deploy` shows."""

import pydoc
import re
from importlib.resources import files

import pytest

import yolo_deploy


def test_dir_and_help_show_the_api():
    assert set(yolo_deploy.__all__) <= set(dir(yolo_deploy))
    page = pydoc.render_doc(yolo_deploy, renderer=pydoc.plaintext)
    page = re.sub(r"\(\n +", "(", page)  # Python 3.13 breaks a long signature into lines
    for shown in ("load(path", "class Runner", "class Detections", "frames(", "BUNDLED"):
        assert shown in page


@pytest.mark.parametrize("name", yolo_deploy.__all__)
def test_each_public_name_can_be_imported(name):
    assert getattr(yolo_deploy, name)


def test_type_checkers_are_told_to_read_the_annotations():
    assert files(yolo_deploy).joinpath("py.typed").is_file()
