"""Training a YOLOv1 on a folder in PASCAL VOC layout."""
