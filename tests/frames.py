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


def in_opencv_area(image, size):
    import cv2

    shrinks = size[0] <= image.shape[1] and size[1] <= image.shape[0]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def in_floats(image, size, method):
    """Each filter in PyTorch, unrounded. Only OpenCV has the area filter."""
    if method == "opencv-area":
        return in_opencv_area(image.astype(np.float64), size)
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
    "opencv-area": in_opencv_area,
    "darknet": lambda image, size: in_floats(image, size, "darknet"),
}


def assert_the_librarys(resized, image, size, method):
    rounding = 0.51 if method == "darknet" else 0
    expected = LIBRARIES[method](image, tuple(size))
    assert resized.shape == expected.shape
    assert np.abs(resized - expected.astype(float)).max() <= rounding


# A size, a size to shrink it to, and the share of values that may be one grey level from OpenCV's
AREA_CASES = [
    ((1921, 1080), (448, 448), 0.002),
    ((640, 480), (448, 336), 0.02),
    ((101, 77), (32, 31), 0.002),
    ((449, 448), (448, 448), 0.002),
    ((2000, 9), (1999, 9), 0.005),
    ((64, 64), (32, 32), 0),
    ((96, 96), (32, 32), 0),
    ((128, 128), (32, 32), 0.04),
    ((64, 32), (32, 32), 0.3),
    ((1, 1), (1, 1), 0),
    ((3, 1), (1, 1), 0),
    ((20_000, 3), (70, 2), 0.02),
    ((3, 20_000), (2, 70), 0.02),
    ((999, 701), (1, 1), 1),
]


def assert_near_opencvs_areas(resized, image, share):
    errors = np.abs(resized - in_opencv_area(image, resized.shape[1::-1]).astype(int))
    assert errors.max() <= 1
    assert errors.mean() <= share
