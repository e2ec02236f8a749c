"""Triton and Ray listen on every interface, and Ray calls out, so these run only in isolation."""

import os
import socket
from pathlib import Path

import pytest
import skimage
from PIL import Image


def pytest_sessionstart():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("run these with `make test-scale`, in a network namespace with only loopback")


@pytest.fixture(scope="session")
def model():
    return Path(os.environ["MODEL"]).absolute()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Crops of real photos, no two alike."""
    folder, photos = (
        tmp_path_factory.mktemp("images"),
        [skimage.data.astronaut(), skimage.data.chelsea()],
    )
    for index in range(96):
        Image.fromarray(photos[index % 2][index // 2 :, index // 3 :]).save(
            folder / f"{index:02}.jpg"
        )
    return sorted(folder.iterdir())
