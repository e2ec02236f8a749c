"""A call finds what its image held when it was given, whatever becomes of the image later."""

import io
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.runner.blocking_backend import PATIENCE, HeldBackend
from tests.swatches import assert_scene, scene
from yolo_deploy import InputError

COUNT = 12


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HeldBackend().runner() as runner:
        yield runner


def bmp(seed):
    Image.fromarray(scene(seed)).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def camera(kind):
    """Yield each scene in the same buffer or file, and spoil that at the end."""
    array, encoded, path = scene(0).copy(), bytearray(bmp(0)), Path("shot.bmp")
    for seed in range(COUNT):
        array[...], encoded[:] = scene(seed), bmp(seed)
        path.write_bytes(encoded)
        with Image.open(path) as lazy:
            yield {
                "path": path,
                "text": str(path),
                "lazy": lazy,
                "array": array,
                "tensor": torch.from_numpy(array),
                "bytearray": encoded,
                "memoryview": memoryview(encoded),
            }[kind]
    array[...] = 0
    path.unlink()


def submitted(runner, images):
    futures = [runner.submit(image) for image in images]
    return [future.exception(PATIENCE) or future.result() for future in futures]


def streamed(runner, images):
    return list(runner.stream(images, errors="yield"))


def batched(runner, images):
    try:
        return runner.predict_batch(images)
    except InputError as error:
        return [error]


def assert_scenes(results):
    for seed, found in zip(range(COUNT), results, strict=True):
        assert_scene(found, seed)


CALLS = pytest.mark.parametrize("call", [submitted, streamed, batched])


@CALLS
@pytest.mark.parametrize(
    "kind", ["path", "text", "lazy", "array", "tensor", "bytearray", "memoryview"]
)
def test_a_source_may_reuse_its_file_or_buffer(runner, call, kind):
    assert_scenes(call(runner, camera(kind)))


@pytest.mark.parametrize("call", [submitted, streamed])
def test_a_file_that_is_too_large_to_copy_may_be_reused(runner, monkeypatch, call):
    monkeypatch.setattr("yolo_deploy.runner.runner.LARGEST_COPIED_FILE", 10)
    assert_scenes(call(runner, camera("path")))


@CALLS
def test_a_relative_path_survives_a_change_of_folder(runner, call):
    def wandering():
        for seed in range(COUNT):
            Path("shot.bmp").write_bytes(bmp(seed))
            yield "shot.bmp"
            os.mkdir("below")
            os.chdir("below")

    assert_scenes(call(runner, wandering()))


def test_a_streams_list_is_relative_to_the_folder_of_the_call(runner):
    for seed in range(COUNT):
        Path(f"{seed}.bmp").write_bytes(bmp(seed))
    stream = runner.stream([f"{seed}.bmp" for seed in range(COUNT)])
    os.chdir("..")
    assert_scenes(stream)


@CALLS
@pytest.mark.parametrize("name", ["junk.jpg", "missing.jpg", ".", "nul\0", "http://a:secret@b/c"])
def test_a_bad_file_fails_as_it_does_in_predict(runner, call, name):
    Path("junk.jpg").write_bytes(b"junk")
    with pytest.raises(InputError) as expected:
        runner.predict(name)
    (error,) = call(runner, iter([name]))
    # Python 3.13 has other words for a null character in `stat` than in `open`.
    message = str(error).replace("stat: embedded null character in path", "embedded null byte")
    assert (type(error), message) == (InputError, str(expected.value))


@CALLS
@pytest.mark.parametrize("kind", ["path", "lazy", "array", "tensor", "bytearray"])
def test_max_pixels_holds_in_every_call(tmp_path, monkeypatch, call, kind):
    monkeypatch.chdir(tmp_path)
    with HeldBackend().runner(max_pixels=32 * 32 - 1) as runner:
        errors = call(runner, camera(kind))
    assert all("32x32, and `max_pixels` is 1,023" in str(error) for error in errors)


@CALLS
def test_a_long_list_of_paths_is_never_all_in_memory(tmp_path, call):
    size = 200_000
    (path := tmp_path / "padded.bmp").write_bytes(bmp(1).ljust(size, b"\0"))
    with HeldBackend().runner() as runner:
        tracemalloc.start()
        try:
            results = call(runner, iter([path] * 200))
            assert tracemalloc.get_traced_memory()[1] < 50 * size
        finally:
            tracemalloc.stop()
    np.testing.assert_equal(results[-1].to_dict(), results[0].to_dict())
    assert_scene(results[-1], 1)
