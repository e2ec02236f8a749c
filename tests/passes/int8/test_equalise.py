import numpy as np

from tests.graphs import output_of
from yolo_deploy.passes.int8.equalise import equalise
from yolo_deploy.passes.onnx_file import read_part


def test_equalising_leaves_the_output_alone(bundled_onnx):
    network = read_part(bundled_onnx, ["network_input"], ["network_output"])
    planes = np.random.default_rng(0).standard_normal((3, 1, 3, 224, 224), np.float32)
    evened = equalise(network, planes[:2])
    np.testing.assert_allclose(
        output_of(evened, planes[2]), output_of(network, planes[2]), atol=1e-3
    )
    first, changed = (next(iter(x)).inputs[1].const_value.numpy() for x in (network, evened))
    assert np.abs(changed / first).max() > 1.5
