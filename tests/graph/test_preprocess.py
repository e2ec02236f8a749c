import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.frames import LIBRARIES, noise
from yolo_deploy.backends.torch_detector import Interpreter
from yolo_deploy.graph.detector import front
from yolo_deploy.images.preprocess import resample, to_network_input
from yolo_deploy.passes.onnx_file import session_of
from yolo_deploy.spec import reference
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Size, Spec

SIZES = st.builds(Size, st.integers(1, 90), st.integers(1, 90))


def in_interpreter(metadata, image):
    return Interpreter(front(metadata))(torch.tensor(image[None]))[0].numpy()


def in_onnxruntime(metadata, image):
    return session_of(front(metadata)).run(None, {"images": image[None]})[0]


def assert_as_numpy(run, source, target, **keys):
    image = noise(*source)
    dialect = Dialect(name="plain", divisor=1, pad_value=(9, 99, 199), **keys)
    spec = Spec(dialect=dialect, names=("a",), grid=1, size=target)
    (planes,) = run(Metadata(spec=spec, source_size=source), image)
    wanted = to_network_input(image, target, dialect, resample)
    np.testing.assert_array_equal(planes.transpose(1, 2, 0), wanted)


@pytest.mark.parametrize("method", LIBRARIES)
@given(source=SIZES, target=SIZES, letterbox=st.booleans(), floats=st.booleans())
def test_the_graph_resizes_exactly_as_numpy_does(method, source, target, letterbox, floats):
    keys = {"resize": method, "letterbox": letterbox, "float_resize": floats}
    assert_as_numpy(in_interpreter, source, target, **keys)


@pytest.mark.parametrize("run", [in_interpreter, in_onnxruntime])
@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("method", LIBRARIES)
def test_the_graph_pads_first_exactly_as_numpy_does(method, floats, run):
    keys = {"resize": method, "float_resize": floats, "letterbox": True, "pad_first": True}
    assert_as_numpy(run, Size(320, 181), Size(160, 128), **keys)
    assert_as_numpy(run, Size(51, 90), Size(64, 64), letterbox_rounding="down", **keys)
    assert_as_numpy(run, Size(9, 200), Size(20, 70), letterbox_align="top-left", **keys)


def test_grey_is_exactly_pillows_in_the_graph_and_in_the_reference():
    image = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    dialect = Dialect(name="grey", channels="grey", divisor=1, mean=(100,) * 3, std=(2,) * 3)
    spec = Spec(dialect=dialect, names=("a",), grid=1, size=Size(300, 300))
    wanted = (np.float32(Image.fromarray(image).convert("L"))[None, None] - 100) / 2
    (planes,) = Interpreter(front(Metadata(spec=spec)))(torch.tensor(image[None]))
    np.testing.assert_array_equal(planes, wanted)
    np.testing.assert_array_equal(reference.normalise(image[None], dialect), wanted)
