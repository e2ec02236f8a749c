"""Modules and checkpoints as PyTorch's own tools leave them, and code that assumes a GPU."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import yolo_deploy
from tests.swatches import OPTIONS, Swatches
from yolo_deploy.errors import InputError
from yolo_deploy.networks.checkpoint import from_module, module_network, open_network
from yolo_deploy.networks.user_module import describe_error

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

IMAGES = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def plain():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ConvTranspose2d(6, 6, 1), nn.Conv2d(6, 30, 3))


TOOLS = {
    "old weight norm": nn.utils.weight_norm,
    "old weight norm of all axes": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "weight norm": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "old spectral norm": nn.utils.spectral_norm,
    "spectral norm": parametrizations.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
    "pruned twice": lambda x: [prune.random_unstructured(x, "bias", 0.3) for _ in range(2)],
    "both": lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.2),
    "own": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
}


def changed(tool):
    module = plain()
    for layer in module:
        TOOLS[tool](layer)
    return module


def trained(tool):
    """After a step of training, the weight that a hook left on the layer is out of date."""
    torch.manual_seed(0)
    module = changed(tool)
    module(IMAGES).square().mean().backward()
    torch.optim.SGD(module.parameters(), 0.05).step()
    return module


def assert_computes(network, module):
    module.eval()(IMAGES)  # weight norm sees a pruned tensor's new value only in the next call
    wanted = module(IMAGES).detach().flatten(1)
    np.testing.assert_allclose(network.run(IMAGES.numpy()), wanted, rtol=1e-4, atol=1e-5)
    assert network.module.state_dict().keys() == plain().state_dict().keys()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_module_gets_constant_weights_and_is_left_as_it_was(tool):
    module = trained(tool)
    state = {key: value.clone() for key, value in module.state_dict().items()}
    hooks, random_state = dict(module[0]._forward_pre_hooks), torch.get_rng_state()
    network = module_network(module, {"imgsz": 8})
    assert module.training
    assert module[0]._forward_pre_hooks == hooks
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)
    assert_computes(network, module)


@pytest.mark.parametrize("builds_plain", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_checkpoint_fits_the_plain_network_and_the_changed_one(tool, builds_plain, tmp_path):
    module = trained(tool)
    torch.save({"net": nn.DataParallel(module).state_dict()}, tmp_path / "w.pt")
    options = {"model": plain if builds_plain else lambda: changed(tool), "imgsz": 8}
    if tool == "own" and builds_plain:
        with pytest.raises(InputError, match="parametrization, but not its code"):
            open_network(tmp_path / "w.pt", options)
    else:
        assert_computes(open_network(tmp_path / "w.pt", options), module)


def test_a_mask_stays_off_a_layer_that_shares_the_weight():
    module = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 30, 1))
    module[1].weight = module[0].weight
    prune.l1_unstructured(module[0], "weight", 0.5)
    assert_computes(module_network(module, {"imgsz": 8}), module)


def test_what_cannot_be_copied_is_no_obstacle():
    module = plain()
    module.last = {"outputs": [module(IMAGES)], "lock": threading.Lock()}
    module[0].batches = (batch for batch in IMAGES)
    assert_computes(module_network(module, {"imgsz": 8}), module)


def test_a_copy_cannot_train_the_callers_batch_norm():
    outside = [module := nn.Sequential(nn.Conv2d(3, 30, 1), nn.BatchNorm2d(30))]
    module.forward = lambda images: outside[0][1](outside[0][0](images))
    with pytest.raises(InputError, match="from outside the module"):
        module_network(module, {"imgsz": 8})
    assert not module[1].num_batches_tracked
    assert not module_network(module.eval(), {"imgsz": 8}).batch_fault


class WithClosures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last, self.features = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 30, 3), {}
        self.body.register_forward_hook(lambda _, inputs, output: self.features.update(x=output))
        self.head = lambda features: self.last(features)

    def forward(self, images):
        self.body(images)
        return self.head(self.features["x"])


def test_lambdas_and_hooks_use_the_copys_layers(tmp_path):
    module = WithClosures()
    module(torch.zeros_like(IMAGES))
    torch.save(module.state_dict(), path := tmp_path / "a.pt")
    from_file = open_network(path, {"model": WithClosures, "imgsz": 8})
    for network in (module_network(module, {"imgsz": 8}), from_file):
        torch.testing.assert_close(network.module(IMAGES), module(IMAGES))


def test_exported_weights_are_constants(tmp_path):
    onnx = pytest.importorskip("onnx")
    module = Swatches()
    parametrizations.weight_norm(module.body[0])
    prune.l1_unstructured(module.head, "weight", 0.1)
    yolo_deploy.export.to_onnx(module, tmp_path / "m.onnx", **OPTIONS)
    graph = onnx.load(tmp_path / "m.onnx").graph
    weights = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    assert len(weights) == 3
    assert weights <= {each.name for each in graph.initializer}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_named():
    with pytest.raises(InputError, match="is TorchScript"):
        from_module(torch.jit.trace(plain(), IMAGES), OPTIONS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the code works on a GPU")
@pytest.mark.parametrize(
    "line", ["torch.ones(1).cuda()", "torch.ones(1).to('cuda')", "torch.ones(1, device='cuda:0')"]
)
@pytest.mark.parametrize("place", ["top", "init", "forward"])
def test_code_that_assumes_a_gpu_is_named(tmp_path, place, line):
    lines = dict.fromkeys(["top", "init", "forward"], "pass") | {place: line}
    (tmp_path / "net.py").write_text(
        "import torch\n{top}\nclass Net(torch.nn.Conv2d):\n"
        "  def __init__(self):\n    super().__init__(3, 30, 1)\n    {init}\n"
        "  def forward(self, x):\n    {forward}\n    return x\n".format(**lines)
    )
    torch.save(nn.Conv2d(3, 30, 1).state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"net.py, line \d.*assumes a GPU") as caught:
        open_network(tmp_path / "w.pt", {"model": f"{tmp_path}/net.py:Net"})
    assert "imgsz" not in str(caught.value)


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("Attempting to deserialize object on a CUDA device but", "map_location"),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu!", "x.device"),
        (
            "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be "
            "the same",
            "x.device",
        ),
    ],
)
def test_errors_from_a_machine_with_a_gpu_get_advice(message, advice):
    assert advice in describe_error(RuntimeError(message))
