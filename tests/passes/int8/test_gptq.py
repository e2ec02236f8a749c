import numpy as np

from yolo_deploy.passes.int8.gptq import channel_scales, gptq


def test_gptq_beats_plain_rounding_on_new_inputs():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((8, 40))
    fitted, fresh = np.float32(
        rng.standard_normal((2, 2000, 8)) @ mixing + 0.1 * rng.standard_normal((2, 2000, 40))
    )
    weights = rng.standard_normal((16, 40), np.float32)
    scales = channel_scales(weights, 63)
    plain = np.round(weights / scales[:, None]) * scales[:, None]
    ours = gptq(weights, fitted[None], scales, 63).dequantize()
    assert (fresh @ (ours - weights).T).std() < 0.6 * (fresh @ (plain - weights).T).std()
