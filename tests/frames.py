"""Images in every memory layout, and each filter's own library as the oracle for their resize."""

import numpy as np
import torch
from PIL import Image


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def with_alpha(image):
    return np.dstack([image, image[::-1, :, 0]])


# How a producer stores an RGB image, the view that it hands over, and that view's colour order
LAYOUTS = {
    "packed": (lambda x: x, lambda x: x, "rgb"),
    "padded rows": (lambda x: np.pad(x, [(1, 2), (3, 4), (0, 0)]), lambda x: x[1:-2, 3:-4], "rgb"),
    "narrow crop": (lambda x: np.tile(x, (1, 3, 1)), lambda x: x[:, : x.shape[1] // 3], "rgb"),
    "bgr": (lambda x: x[..., ::-1].copy(), lambda x: x, "bgr"),
    "rgba": (with_alpha, lambda x: x, "rgb"),
    "bgra": (lambda x: with_alpha(x[..., ::-1]), lambda x: x, "bgr"),
    "bgra, sliced": (lambda x: with_alpha(x[..., ::-1]), lambda x: x[..., 2::-1], "rgb"),
    "argb, sliced": (
        lambda x: with_alpha(x)[..., [3, 0, 1, 2]].copy(),
        lambda x: x[..., 1:],
        "rgb",
    ),
    "planar": (lambda x: x.transpose(2, 0, 1).copy(), lambda x: x.transpose(1, 2, 0), "rgb"),
    "planar bgr": (
        lambda x: x.transpose(2, 0, 1)[::-1].copy(),
        lambda x: x.transpose(1, 2, 0),
        "bgr",
    ),
    "reversed channels": (lambda x: x[..., ::-1].copy(), lambda x: x[..., ::-1], "rgb"),
    "upside down": (lambda x: x[::-1, ::-1].copy(), lambda x: x[::-1, ::-1], "rgb"),
    "transposed": (lambda x: x.transpose(1, 0, 2).copy(), lambda x: x.transpose(1, 0, 2), "rgb"),
}


def in_pillow(image, size):
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def in_bicubic(image, size):
    return np.asarray(Image.fromarray(image).resize(size))


def in_opencv(image, size):
    import cv2  # which `make gpu-check` runs without

    return cv2.resize(image, size)


def in_floats(image, size, method):
    """Each filter in PyTorch, unrounded."""
    how = {
        "pillow": {"mode": "bilinear", "antialias": True},
        "pillow-bicubic": {"mode": "bicubic", "antialias": True},
        "opencv": {"mode": "bilinear"},
        "darknet": {"mode": "bilinear", "align_corners": True},
    }
    planes = torch.tensor(image).permute(2, 0, 1)[None].double()
    resized = torch.nn.functional.interpolate(planes, size[::-1], **how[method])
    return resized[0].permute(1, 2, 0).numpy()


LIBRARIES = {
    "pillow": in_pillow,
    "pillow-bicubic": in_bicubic,
    "opencv": in_opencv,
    "darknet": lambda image, size: in_floats(image, size, "darknet"),
}


def assert_the_librarys(resized, image, size, method):
    rounding = 0.51 if method == "darknet" else 0
    expected = LIBRARIES[method](image, tuple(size))
    assert resized.shape == expected.shape
    assert np.abs(resized - expected.astype(float)).max() <= rounding
