"""Finding the dialect of a network, from its own detections or from labelled images.

`search` holds the procedure. `detections` and `labels` are the two kinds of evidence that it uses.
"""

from yolo_deploy.identification.detections import identify_from_detections
from yolo_deploy.identification.labels import identify_from_labels
from yolo_deploy.identification.search import Identification

__all__ = ["Identification", "identify_from_detections", "identify_from_labels"]
