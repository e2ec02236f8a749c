import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import yolo_deploy

JOB = Path(__file__).parents[2] / "runtimes" / "ray_folder.py"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # stops the probes for a cloud
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        for name, value in {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }.items():
            monkeypatch.setenv(name, value)
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "object_store_memory": 200_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            yield
        finally:
            cluster.shutdown()


@pytest.mark.usefixtures("cluster")
def test_every_image_comes_out_once_with_the_runners_detections(model, images, tmp_path):
    folder = shutil.copytree(images[0].parent, tmp_path / "images")
    (folder / "broken.jpg").write_bytes(b"junk")
    # Three workers of one CPU cannot fit on one node, and leave one CPU for writing.
    command = [sys.executable, JOB, model, folder, tmp_path / "out", "--workers", "3"]
    subprocess.run(command, check=True, timeout=600)

    rows = sorted(
        pyarrow.parquet.read_table(tmp_path / "out").to_pylist(), key=lambda row: row["path"]
    )
    assert [row["path"] for row in rows] == sorted(map(str, folder.iterdir()))
    assert "not an image" in rows.pop()["error"]
    runner = yolo_deploy.load(model)
    for row in rows:
        found = runner.predict(row["path"])
        assert (row["error"], row["class_name"]) == (None, found.class_name.tolist())
        np.testing.assert_allclose(np.reshape(row["xyxy"], (-1, 4)), found.xyxy, atol=1e-2)
        np.testing.assert_allclose(row["confidence"], found.confidence, atol=1e-5)
    assert sum(len(row["xyxy"]) for row in rows) > len(rows) / 2
