"""Finding the dialect of a network, from its own detections or from labelled images."""

from yolo_deploy.identify.from_detections import Match, identify_from_detections
from yolo_deploy.identify.from_labels import Identity, identify_from_labels

__all__ = ["Identity", "Match", "identify_from_detections", "identify_from_labels"]
