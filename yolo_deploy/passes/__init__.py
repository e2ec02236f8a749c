"""Passes over a network's ONNX graph. Each returns a new graph and leaves the old one unchanged."""
