"""Builds with the real tensorrt-rtx, which needs no GPU. No engine is run."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import nms
from yolo_deploy import InputError
from yolo_deploy.backends.tensor_rt import library
from yolo_deploy.export import to_engine, to_onnx
from yolo_deploy.export.engine import architectures

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/how-to/engine.md").read_text("utf-8")
NAMED = re.findall(r"\d+\.\d", re.search(r"`--architecture` makes.*: SM(.*)", PAGE)[1])


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """A convolution and a wide fully connected layer, with the resize in the graph."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.1), nn.Flatten(), nn.Linear(8192, 16)
    module = nn.Sequential(*layers, nn.Linear(16, 1470), nn.Sigmoid())
    path = tmp_path_factory.mktemp("engine") / "m.onnx"
    options = {"imgsz": 32, "source_size": (64, 48), "precision": "fp16", "max_batch": 2}
    to_onnx(module, path, dialect="motokimura", **options)
    return path


def test_the_docs_name_only_what_the_builder_has():
    assert "7.5" in NAMED
    assert set(NAMED) <= set(architectures(library("tensorrt-rtx")))


@pytest.mark.parametrize("architecture", NAMED)
def test_the_detector_builds_for_each_architecture(graph, tmp_path, architecture):
    both_profiles = architecture == "7.5"
    path = tmp_path / "m.engine"
    metadata = to_engine(graph, path, architecture=architecture, throughput=both_profiles)
    assert (metadata.engine.builder, metadata.engine.gpu) == ("tensorrt-rtx", f"SM {architecture}")


@pytest.mark.parametrize(
    ("dialect", "grid", "most"), [("motokimura", 7, 14), ("abeardear", 14, 30), ("darknet", 7, 24)]
)
def test_decode_and_nms_compiles_to_few_small_kernels(tmp_path, dialect, grid, most):
    nms.export(graph := tmp_path / "m.onnx", dialect, grid, boxes=2)
    to_engine(graph, plan := tmp_path / "m.engine", precision="fp16", architecture="8.9")
    assert 5 < nms.count_kernels(plan) <= most
    # A plan holds its kernels' source, which swells where they recompute tables at each look-up.
    assert plan.stat().st_size < 300_000 * most


def test_an_unknown_architecture_is_refused(graph, tmp_path):
    with pytest.raises(InputError, match=r"builds for 7\.5, .*not for '9\.0'"):
        to_engine(graph, tmp_path / "m.engine", architecture="9.0")
