import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from yolo_deploy.backends.torch_detector import Interpreter
from yolo_deploy.graph.detector import front
from yolo_deploy.images.preprocess import resample, to_network_input
from yolo_deploy.spec import reference
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Size, Spec

SIZES = st.builds(Size, st.integers(1, 90), st.integers(1, 90))


@pytest.mark.parametrize("method", ["pillow", "opencv", "darknet"])
@given(source=SIZES, target=SIZES, letterbox=st.booleans())
def test_the_graph_resizes_exactly_as_numpy_does(method, source, target, letterbox):
    image = np.random.default_rng(0).integers(0, 256, (*source[::-1], 3), np.uint8)
    dialect = Dialect(
        name="plain", resize=method, divisor=1, letterbox=letterbox, pad_value=(9, 99, 199)
    )
    spec = Spec(dialect=dialect, names=("a",), grid=1, size=target)
    stage = Interpreter(front(Metadata(spec=spec, source_size=source)))
    (planes,) = stage(torch.tensor(image[None]))
    wanted = to_network_input(image, target, dialect, resample)
    np.testing.assert_array_equal(planes[0].permute(1, 2, 0), wanted)


def test_grey_is_exactly_pillows_in_the_graph_and_in_the_reference():
    image = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    dialect = Dialect(name="grey", channels="grey", divisor=1, mean=(100,) * 3, std=(2,) * 3)
    spec = Spec(dialect=dialect, names=("a",), grid=1, size=Size(300, 300))
    wanted = (np.float32(Image.fromarray(image).convert("L"))[None, None] - 100) / 2
    (planes,) = Interpreter(front(Metadata(spec=spec)))(torch.tensor(image[None]))
    np.testing.assert_array_equal(planes, wanted)
    np.testing.assert_array_equal(reference.normalise(image[None], dialect), wanted)
