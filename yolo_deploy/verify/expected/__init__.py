"""Holding a model against what the user's own code found in a few photos."""

from yolo_deploy.verify.expected.check import check_expected
from yolo_deploy.verify.expected.file import ExpectedFile, read_expected

__all__ = ["ExpectedFile", "check_expected", "read_expected"]
