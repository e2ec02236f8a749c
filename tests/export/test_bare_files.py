"""Files from `torch.onnx.export` and `torch.export.save` as sources."""

import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import yolo_deploy
from tests.swatches import IMGSZ, OPTIONS, Swatches, assert_scene, scene
from yolo_deploy import InputError
from yolo_deploy.export import to_engine, to_onnx
from yolo_deploy.networks.checkpoint import open_network

onnx = pytest.importorskip("onnx")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

READING = {key: OPTIONS[key] for key in ("dialect", "names")}  # the size comes from the file
ANY_BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
ANY_SIZE = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 2: "h", 3: "w"}}}


class Then(Swatches):
    def __init__(self, step=lambda grid: grid):
        super().__init__()
        self.step = step

    def forward(self, images):
        return self.step(super().forward(images))


def flat():
    """With a fully connected layer of more than a few weights, after a `view` of the batch."""
    linear = nn.Linear(208, 208)
    linear.load_state_dict({"weight": torch.eye(208), "bias": torch.zeros(208)})
    return nn.Sequential(Then(lambda grid: grid.reshape(grid.size(0), -1)), linear)


def mixes():
    return Then(lambda grid: 2 * grid - grid.mean(0))


def write(path, module, batch=1, dtype=torch.float32, **options):
    example = (torch.rand(batch, 3, IMGSZ, IMGSZ, dtype=dtype),)
    if path.suffix == ".pt2":
        torch.export.save(torch.export.export(module.eval(), example, **options), path)
    else:
        torch.onnx.export(module.eval(), example, path, **{"dynamo": False} | options)
    return path


def assert_scenes(path, max_batch, **options):
    with yolo_deploy.load(path, **options) as runner:
        assert runner.metadata.max_batch == max_batch
        for seed, found in enumerate(runner.predict_batch([scene(n) for n in range(3)])):
            assert_scene(found, seed)


@pytest.mark.parametrize(
    ("build", "options", "max_batch"),
    [
        (flat, {}, 8),
        (flat, {"opset_version": 9, "keep_initializers_as_inputs": True}, 8),
        (flat, {"opset_version": 11, "do_constant_folding": False, **ANY_BATCH}, 8),
        (flat, {"opset_version": 13, "batch": 3, "output_names": ["images"]}, 8),
        (flat, {"dynamo": True, "external_data": True}, 8),
        (lambda: Then(torch.squeeze), {}, 1),
        (lambda: Then(lambda grid: grid.squeeze(0)), ANY_BATCH, 1),
        (lambda: Then(lambda grid: grid.reshape(-1, 13)), {}, 8),
        (mixes, ANY_BATCH, 1),
    ],
)
def test_a_bare_onnx_file_exports(tmp_path, caplog, build, options, max_batch):
    bare = write(tmp_path / "bare.onnx", build(), **options)
    metadata = to_onnx(bare, tmp_path / "m.onnx", **READING, max_det=7)
    assert metadata.parity.against == "bare.onnx"
    assert not metadata.parity.unverified_in
    assert ("The largest batch is 1" in caplog.text) == (max_batch == 1)
    assert_scenes(tmp_path / "m.onnx", max_batch)


def test_the_size_is_the_files_or_must_be_given(tmp_path):
    fixed, out = write(tmp_path / "fixed.onnx", Then()), tmp_path / "m.onnx"
    with pytest.raises(InputError, match="takes images of 32x32, not of 64x64"):
        to_onnx(fixed, out, **READING, imgsz=64)
    free = write(tmp_path / "free.onnx", Then(), **ANY_SIZE)
    with pytest.raises(InputError, match=r"any size.*`imgsz`"):
        to_onnx(free, out, **READING)
    assert to_onnx(free, out, **READING, imgsz=(64, 32)).spec.grid == (8, 4)


def test_nms_inside_an_onnx_file_is_named(tmp_path):
    model = onnx.load(bare := write(tmp_path / "bare.onnx", Then()))
    model.graph.node.append(onnx.helper.make_node("NonMaxSuppression", ["a", "b"], ["kept"]))
    onnx.save(model, bare)
    with pytest.raises(InputError, match="NMS inside"):
        to_onnx(bare, tmp_path / "m.onnx", **READING)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Then().half(), {"dtype": torch.float16}, "FP16"),
        (Then(lambda grid: (grid, grid + 1)), {}, "2 outputs"),
        (Then(lambda grid: grid[..., :6]), {}, "does not fit.*raw grid"),
        (mixes(), {}, "only one image.*`max_batch=1`"),
    ],
)
def test_an_unsuitable_onnx_file_is_explained(tmp_path, module, options, message):
    bare = write(tmp_path / "bare.onnx", module, **options)
    with pytest.raises(InputError, match=message):
        to_onnx(bare, tmp_path / "m.onnx", **READING, max_batch=2)


def test_running_a_bare_file_says_what_to_do(tmp_path, cli):
    bare = write(tmp_path / "bare.onnx", Then())
    for options in ({}, READING):
        with pytest.raises(InputError, match=r"bare network.*yolo-deploy export .*--dialect"):
            yolo_deploy.load(bare, **options)
    cli("export", bare, "-o", tmp_path / "m.onnx", fails="needs --dialect")
    cli("export", bare, "-o", tmp_path / "m.onnx", "--dialect", "x", "--cfg", "c", fails="no --cfg")


def test_verify_compares_with_the_original_file(tmp_path, cli, swatch_onnx):
    cli("verify", swatch_onnx, "--against", write(tmp_path / "same.onnx", Then()))
    cli("verify", swatch_onnx, "--against", write(tmp_path / "same.pt2", Then()))
    other = write(tmp_path / "other.onnx", Then(lambda grid: grid * 0.9))
    cli("verify", swatch_onnx, "--against", other, fails="parity failed")


def test_a_bare_onnx_file_needs_no_pytorch(tmp_path):
    write(tmp_path / "bare.onnx", flat())
    code = (
        "import sys; sys.modules.update(torch=None, onnxscript=None); import yolo_deploy\n"
        f"yolo_deploy.export.to_onnx({str(tmp_path / 'bare.onnx')!r}, "
        f"{str(tmp_path / 'm.onnx')!r}, precision='fp16', **{READING})"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_scenes(tmp_path / "m.onnx", 8)


@pytest.mark.parametrize(("build", "max_batch"), [(flat, 8), (mixes, 1)])
def test_int8_applies_to_a_bare_file(tmp_path, build, max_batch):
    bare, images = write(tmp_path / "bare.onnx", build()), [scene(n) for n in range(80)]
    to_onnx(bare, tmp_path / "m.onnx", **READING, precision="int8", images=images)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert yolo_deploy.load(tmp_path / "m.onnx").metadata.max_batch == max_batch


def test_an_engine_builds_from_a_bare_file_for_one_image(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    bare = write(tmp_path / "bare.onnx", mixes())
    options = {"builder": "tensorrt-rtx", "architecture": "8.9"}
    assert to_engine(bare, tmp_path / "m.engine", **READING, **options).max_batch == 1


# torch.export


@pytest.mark.parametrize(("build", "max_batch"), [(flat, 8), (mixes, 1)])
def test_a_pt2_file_exports(tmp_path, build, max_batch):
    program = write(tmp_path / "net.pt2", build())
    assert_scenes(program, max_batch, **READING)
    to_onnx(program, tmp_path / "m.onnx", **READING)
    assert_scenes(tmp_path / "m.onnx", max_batch)


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8)
        self.scale = torch.rand(8, 1, 1)  # no buffer

    def forward(self, images):
        with torch.no_grad():
            x = self.norm(self.first(images)) * self.scale
        left, right = nn.functional.interpolate(x, scale_factor=2.0).chunk(2, 1)
        x = torch.cat([right.relu(), left.clamp(max=float("inf"))], 1).max(1, True).values
        x = x.float().contiguous() + torch.arange(30, device=x.device)
        return x[:, :, [0, 2]].view(x.shape[0], -1).squeeze()


@pytest.mark.parametrize(
    "options", [{}, {"batch": 3}, {"batch": 2, "dynamic_shapes": [{0: torch.export.Dim.AUTO}]}]
)
def test_a_pt2_file_computes_what_its_module_does(tmp_path, options):
    module, images = Varied(), torch.rand(4, 3, IMGSZ, IMGSZ)
    network = open_network(write(tmp_path / "net.pt2", module, **options), {})
    assert not network.batch_fault
    np.testing.assert_allclose(network.run(images.numpy()), module(images), atol=1e-5)


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_a_pt2_file_runs_no_code_that_it_names(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    def pickled_inputs(name, content):
        return pickle.dumps(Touch()) if "sample_inputs" in name else content

    def pickled_weights(name, content):
        if not name.endswith("weights_config.json"):
            return pickle.dumps(Touch()) if "/weights/" in name else content
        entries = json.loads(content)["config"]
        return json.dumps({"config": {k: v | {"use_pickle": True} for k, v in entries.items()}})

    def other_function(name, content):
        return content.replace(b"torch.ops.aten.relu.default", b"torch.load")

    path = write(tmp_path / "net.pt2", Then())
    assert_scenes(rewritten(path, pickled_inputs), 8, **READING)
    for change, message in [(other_function, "calls torch.load"), (pickled_weights, "is pickled")]:
        with pytest.raises(InputError, match=message):
            yolo_deploy.load(rewritten(path, change), **READING)
    assert not (tmp_path / "ran").exists()


def test_a_pt2_file_in_training_mode_is_refused(tmp_path):
    program = torch.export.export(Swatches(), (torch.rand(2, 3, IMGSZ, IMGSZ),))
    torch.export.save(program, tmp_path / "net.pt2")
    with pytest.raises(InputError, match="training mode"):
        yolo_deploy.load(tmp_path / "net.pt2", **READING)
