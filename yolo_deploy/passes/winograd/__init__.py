"""Winograd's algorithm for 3x3 convolutions, from ordinary operators. See docs/optimizing.md."""
