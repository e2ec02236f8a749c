"""PyTorch: networks, checkpoints, and the Detector that becomes the graph."""
