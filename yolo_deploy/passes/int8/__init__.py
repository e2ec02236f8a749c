"""Post-training INT8 quantization, calibrated on the user's images. Start at quantize.py."""
