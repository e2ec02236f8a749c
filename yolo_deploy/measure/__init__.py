"""Parity, accuracy and latency. These see a Runner's stages and outputs, and no backend."""
