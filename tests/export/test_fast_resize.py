"""Which files get the fast resize, what their check says of it, and when `optimize` chooses it."""

import numpy as np
import pytest

import yolo_deploy
from tests.frames import in_pillow, noise
from tests.graphs import edited
from tests.helpers import DATA
from tests.swatches import scene
from yolo_deploy.export import optimize, to_engine
from yolo_deploy.images import preprocess
from yolo_deploy.spec.artifacts import read_metadata

pytestmark = pytest.mark.slow

FRAME = noise(333, 101)
PHOTOS = [in_pillow(scene(seed), (333, 101)) | noise(333, 101, seed) // 16 for seed in range(8)]


def grey_levels_from_pillow(path):
    with yolo_deploy.load(path, device="cpu") as runner:
        size = runner.spec.size
        frames = [noise(333 + seed, 101, seed) for seed in range(8)]
        resized = np.array([runner.prepare(frame).pixels for frame in frames], int)
    return np.abs(resized - [in_pillow(frame, size) for frame in frames]).max()


@pytest.mark.parametrize(
    ("flags", "fast"),
    [
        ([], False),
        (["--fast-resize"], True),
        (["--precision", "fp16"], True),
        (["--precision", "fp16", "--no-fast-resize"], False),
    ],
)
def test_the_flag_and_the_precision_decide(cli, swatch_onnx, tmp_path, flags, fast):
    printed = cli("export", swatch_onnx, "-o", path := tmp_path / "m.onnx", *flags).out
    assert ("The fast resize" in printed.partition("Not checked")[2]) is fast
    assert read_metadata(path).fast_resize is fast
    assert grey_levels_from_pillow(path) == int(fast)
    assert ("fast on a CPU" in cli("inspect", path).out) is fast


@pytest.mark.parametrize("version", [1, 2])
def test_stored_files_keep_the_exact_resize(version):
    for path in (DATA / f"format-{version}").glob("*.onnx"):
        metadata = read_metadata(path)
        assert not metadata.fast_resize
        if metadata.has_fast_resize and not metadata.spec.dialect.letterbox:
            assert grey_levels_from_pillow(path) == 0


def test_an_engine_keeps_the_choice_of_an_fp16_file(standin, export_swatches, tmp_path):
    exact = export_swatches(precision="fp16", fast_resize=False)
    assert not to_engine(exact, tmp_path / "exact.engine").fast_resize
    assert to_engine(export_swatches(), tmp_path / "fast.engine").fast_resize
    with yolo_deploy.load(tmp_path / "fast.engine") as runner:  # the GPU's resize is always exact
        expected = runner.predict(in_pillow(FRAME, (32, 32))).confidence
        np.testing.assert_array_equal(runner.predict(FRAME).confidence, expected)


def test_the_check_measures_it_on_photos_and_claims_nothing_without(export_swatches, monkeypatch):
    assert read_metadata(export_swatches(fast_resize=True)).parity.resize_error is None
    export = export_swatches.__wrapped__
    assert read_metadata(export(fast_resize=True, images=PHOTOS)).parity.resize_error == 1

    monkeypatch.setattr(preprocess, "_simd", lambda *both: preprocess._pillow(*both, "pillow") // 2)
    with pytest.raises(yolo_deploy.InputError, match=r"the fast resize is \d+ grey levels"):
        export(fast_resize=True, images=PHOTOS)


@pytest.mark.usefixtures("no_fresh_processes")
@pytest.mark.parametrize(("share", "chosen"), [(0.5, True), (0.99, False)])
def test_optimize_tries_it_on_the_photos_at_their_own_size(swatch_onnx, tmp_path, share, chosen):
    shapes = set()

    def timer(runners, images, batch):
        shapes.update(image.shape for image in images)
        return [[share if runner.metadata.fast_resize else 1] * 10 for runner in runners]

    path = tmp_path / "m.onnx"
    result = optimize(swatch_onnx, path, images=PHOTOS, device="cpu", timer=timer)
    last = result.candidates[-1]
    assert shapes == {PHOTOS[0].shape}
    assert (last.passes[-1], last.chosen, last.agreement) == ("fast-resize", chosen, 1)
    assert last.speedup == pytest.approx(1 / share)
    assert ("noise, which was up to 3%" in (last.passed_over or "")) is not chosen
    assert grey_levels_from_pillow(path) == int(chosen)
    assert read_metadata(path).parity.resize_error == (1 if chosen else None)


@pytest.mark.usefixtures("no_fresh_processes")
def test_optimize_keeps_it_and_can_be_told_not_to_try(swatch_onnx, tmp_path):
    source = edited(swatch_onnx, tmp_path / "source.onnx", fast_resize=True)
    options = {"device": "cpu", "timer": lambda runners, *_: [[1] * 10 for _ in runners]}
    assert optimize(source, tmp_path / "kept.onnx", **options).metadata.fast_resize
    result = optimize(source, tmp_path / "m.onnx", images=PHOTOS, fast_resize=False, **options)
    assert not result.metadata.fast_resize
    assert not any("fast-resize" in each.passes for each in result.candidates)
