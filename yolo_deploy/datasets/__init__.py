"""Labelled images in the VOC, YOLO and COCO formats. Start reading at `dataset.py`."""

from yolo_deploy.datasets.dataset import open_labels, read_labels, read_training_labels
from yolo_deploy.datasets.sample import Sample
from yolo_deploy.datasets.splits import DataSet

__all__ = ["DataSet", "Sample", "open_labels", "read_labels", "read_training_labels"]
