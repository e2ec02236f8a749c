"""Accuracy, latency and memory. These see a Runner, and no backend."""
