"""Labelled images, with one reader for each format."""

from yolo_deploy.datasets.dataset import DataSet
from yolo_deploy.datasets.formats import open_labels, read_labels, read_training_labels
from yolo_deploy.datasets.sample import Sample

__all__ = ["DataSet", "Sample", "open_labels", "read_labels", "read_training_labels"]
