import struct

import numpy as np
import pytest
import torch
from PIL import Image

import yolo_deploy
from tests.helpers import DATA, assert_same_rows
from yolo_deploy import YoloDeployError
from yolo_deploy.networks.darknet import read_darknet

pytestmark = pytest.mark.slow

NETWORKS = DATA / "golden" / "darknet-networks"
CFG = (NETWORKS / "local.cfg").read_text()
WEIGHTS = (NETWORKS / "local.weights").read_bytes()


def read(folder, cfg=CFG, weights=WEIGHTS):
    (folder / "n.cfg").write_text(cfg, "utf-8")
    (folder / "n.weights").write_bytes(weights)
    return read_darknet(folder / "n.weights", folder / "n.cfg").network.eval()


@pytest.mark.parametrize("name", ["connected", "local"])
def test_the_export_matches_darknet_itself(cli, tmp_path, name):
    pair = NETWORKS / f"{name}.weights", "--cfg", NETWORKS / f"{name}.cfg"
    cli("export", *pair, "-o", tmp_path / "m.onnx")
    cli("export", tmp_path / "m.onnx", "-o", tmp_path / "m.engine", "--builder", "tensorrt-rtx")
    cli("verify", tmp_path / "m.onnx", "--against", *pair)
    expected, image = np.load(NETWORKS / f"{name}.npz"), Image.open(NETWORKS / "image.png")
    thresholds = expected["conf"].item(), expected["iou"].item()
    with yolo_deploy.load(tmp_path / "m.onnx") as runner:
        output = runner.infer([np.asarray(image)], thresholds).network_output
        found = runner.predict(image, *thresholds)
    np.testing.assert_allclose(output.ravel(), expected["output"].ravel(), atol=1e-4)
    rows = np.column_stack([found.class_id, found.confidence, found.xyxy / 64])
    assert_same_rows(rows, expected["detections"][:, -6:], atol=1e-4)


def test_a_cfg_as_people_save_it_and_an_old_header(tmp_path):
    images = torch.rand(1, 3, 64, 64)
    messy = "\ufeff# mine\n" + CFG.replace("=", " = ").replace("\n", " \r\n; note\n")
    old = struct.pack("<4i", 0, 1, 0, 7) + WEIGHTS[20:]
    torch.testing.assert_close(read(tmp_path, messy, old)(images), read(tmp_path)(images))


def test_crop_odd_pooling_and_transposed_weights(tmp_path):
    cfg = """[net]\nwidth=5\nheight=5\n[crop]\ncrop_width=3\ncrop_height=3\n[maxpool]\nstride=2
        [connected]\noutput=6\nactivation=linear\n[detection]\nside=1"""
    rng = np.random.default_rng(0)
    image, bias, matrix = (rng.random(shape, np.float32) for shape in [(3, 5, 5), 6, (12, 6)])
    weights = struct.pack("<4i", 0, 1001, 0, 0) + bias.tobytes() + matrix.tobytes()
    crop, halves = 2 * image[:, 1:4, 1:4] - 1, (slice(0, 2), slice(2, 3))
    pooled = [plane[rows, columns].max() for plane in crop for rows in halves for columns in halves]
    output = read(tmp_path, cfg, weights)(torch.from_numpy(image[None]))
    np.testing.assert_allclose(output.detach()[0], pooled @ matrix + bias, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": WEIGHTS[:-4]}, "wrong length: 218,416 bytes.*needs 218,420"),
        ({"weights": WEIGHTS + bytes(4)}, "wrong length"),
        ({"weights": WEIGHTS[:5]}, "too short"),
        ({"cfg": CFG.replace("[dropout]", "[route]")}, r"line \d+: the section \[route\] is not"),
        ({"cfg": CFG.replace("leaky", "mish")}, "activation=mish"),
        ({"cfg": CFG.replace("filters=8", "filters=8\nxnor=1")}, "xnor=1 is not supported"),
        ({"cfg": CFG.replace("filters=8", "filters=eight")}, "whole number for `filters`"),
        ({"cfg": CFG.replace("num=3", "num=2")}, "needs 208 values, and gets 288"),
    ],
)
def test_a_bad_pair_says_what_is_wrong(tmp_path, change, message):
    with pytest.raises(YoloDeployError, match=message):
        read(tmp_path, **change)
