import json
import os
import subprocess
import sys

import pytest

from tests.runner.blocking_backend import MODEL
from yolo_deploy import cores


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "20000 100000"}, [1]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_are_read_from_either_kind_of_cgroup(tmp_path, membership, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cores.cgroup_quotas(tmp_path)) == quotas


CONFINED = """
import json, os, pathlib, sys
core = min(os.sched_getaffinity(0))
if sys.argv[2] == "mask":
    os.sched_setaffinity(0, [core])
import yolo_deploy
from yolo_deploy import cores
from yolo_deploy.backends.base import RunOptions
from yolo_deploy.backends.onnx_runtime import OnnxRuntimeBackend
from yolo_deploy.backends.open_vino import OpenVinoBackend
from yolo_deploy.spec.artifacts import read_metadata
if sys.argv[2] == "quota":
    cores.cgroup_quotas = lambda: [1]
path = pathlib.Path(sys.argv[1])
one, other = (backend(path, read_metadata(path), RunOptions("cpu", "fp32"))
              for backend in (OnnxRuntimeBackend, OpenVinoBackend))
runners = yolo_deploy.Runner(one), yolo_deploy.Runner(other)
masks = {tuple(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")}
threads = [
    one.session.get_session_options().intra_op_num_threads,
    other.requests[0][0].get_compiled_model().get_property("INFERENCE_NUM_THREADS"),
]
print(json.dumps([threads, masks == {tuple(os.sched_getaffinity(0))}]))
"""


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs Linux, 2 cores")
@pytest.mark.parametrize("limit", ["mask", "quota"])
def test_a_confined_process_has_one_thread_a_core_and_pins_none(limit):
    output = subprocess.check_output([sys.executable, "-c", CONFINED, MODEL, limit])
    assert json.loads(output) == [[1, 1], True]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_pytorch_is_held_to_the_quota_too(monkeypatch):
    import torch

    from tests import swatches
    from yolo_deploy.backends.base import RunOptions
    from yolo_deploy.networks.checkpoint import from_module
    from yolo_deploy.runner.load import open_model
    from yolo_deploy.spec.metadata import Metadata

    chosen = []
    monkeypatch.setattr(cores, "cgroup_quotas", lambda: [1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    checkpoint = from_module(swatches.Swatches(), swatches.OPTIONS)
    open_model(checkpoint, Metadata(spec=checkpoint.spec), RunOptions(device="cpu")).close()
    assert chosen == [1]
