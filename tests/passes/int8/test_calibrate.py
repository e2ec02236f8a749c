import numpy as np
import pytest

import yolo_deploy
from yolo_deploy.passes.int8.calibrate import least_error_params


def test_a_range_that_is_not_finite_is_an_error():
    with pytest.raises(yolo_deploy.InputError, match="not finite"):
        least_error_params([np.float32([1, np.nan])], symmetric=False)


@pytest.mark.parametrize("symmetric", [False, True])
def test_one_outlier_does_not_stretch_a_range(symmetric):
    values = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    values[0] = 12
    params = least_error_params([values], symmetric=symmetric)
    step = 24 / 255 if symmetric else np.ptp(values) / 255
    full_range = np.round(values / step) * step
    assert (params.fake_quantize(values) - values).std() < 0.95 * (full_range - values).std()
