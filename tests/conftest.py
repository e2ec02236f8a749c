import functools
import importlib.util
from pathlib import Path

import pytest
import torch

import yolo_deploy
from tests import swatches
from tests.browser import page  # noqa: F401
from tests.every_backend import backend, built_engines, open_runner  # noqa: F401
from tests.helpers import Result, write_scenes
from tests.measure.clock import machine  # noqa: F401
from tests.standin.fixture import standin, standin_onnxruntime, standin_torch  # noqa: F401
from yolo_deploy.runner.doctor import gpu_names


def pytest_collection_modifyitems(items):
    if not gpu_names():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def pytest_configure():
    if importlib.util.find_spec("hypothesis"):  # `make gpu-check` runs without it
        import hypothesis

        hypothesis.settings.register_profile(
            "seeded", derandomize=True, deadline=None, database=None, max_examples=40
        )
        hypothesis.settings.load_profile("seeded")


@pytest.fixture
def cli(capsys):
    """Run a command and expect it to end well or, given `fails`, with that text on stderr."""
    from yolo_deploy.cli.app import run

    def call(*arguments, fails=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run([str(argument) for argument in arguments])
        result = Result(ending.value.code, *capsys.readouterr())
        assert bool(result.status) == bool(fails), result.err
        assert (fails or "") in result.err
        return result

    return call


@pytest.fixture(scope="session")
def swatch_checkpoint(tmp_path_factory):
    """The arguments that name the swatch network's checkpoint on a command line."""
    folder = tmp_path_factory.mktemp("checkpoint")
    torch.save(swatches.Swatches().state_dict(), folder / "swatches.pt")
    (folder / "names.txt").write_text("\n".join(swatches.NAMES))
    return [
        *(folder / "swatches.pt", "--model", f"{swatches.__file__}:Swatches"),
        *("--dialect", "aladdinpersson", "--names", folder / "names.txt"),
        *("--imgsz", swatches.IMGSZ),
    ]


@pytest.fixture(scope="session")
def export_swatches(tmp_path_factory):
    """Tracing is slow, so each form is exported once. Tests must not change the file."""

    @functools.cache
    def export(gain=1.0, **options):
        for module in ("onnxruntime", "onnxscript"):
            pytest.importorskip(module)
        path = tmp_path_factory.mktemp("onnx") / "swatches.onnx"
        yolo_deploy.export.to_onnx(swatches.Swatches(gain), path, **swatches.OPTIONS, **options)
        return path

    return export


@pytest.fixture(scope="session")
def swatch_onnx(export_swatches):
    return export_swatches()


@pytest.fixture(scope="session")
def bundled_onnx(tmp_path_factory):
    from yolo_deploy.export import export_file

    for module in ("onnxruntime", "onnxscript", "timm"):
        pytest.importorskip(module)
    path = tmp_path_factory.mktemp("bundled") / "bundled.onnx"
    export_file(yolo_deploy.BUNDLED, path)
    return path


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A folder of labelled swatch scenes."""
    return write_scenes(tmp_path_factory.mktemp("voc"), 48)


@pytest.fixture(scope="session")
def photos():
    """Real photos that ship with scikit-image, by the class that each shows."""
    folder = Path(pytest.importorskip("skimage").__file__).with_name("data")
    files = {"person": "astronaut.png", "cat": "chelsea.png", "motorbike": "motorcycle_left.png"}
    return {name: folder / file for name, file in files.items()}
