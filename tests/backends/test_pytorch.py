import subprocess
import sys

import pytest
import torch

from tests import swatches
from tests.helpers import run_checkpoint
from tests.swatches import assert_scene, scene
from yolo_deploy.networks.checkpoint import from_module

# PyTorch's settings cannot all be put back, so the application is a process of its own.
APPLICATION = """
import torch
from tests import swatches
from yolo_deploy.networks.checkpoint import from_module
from tests.helpers import run_checkpoint

backends, seen = torch.backends, []
operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
settings = lambda: [operation.fp32_precision for operation in operations]
checkpoint = from_module(swatches.Swatches(), swatches.OPTIONS)
checkpoint.network.register_forward_hook(lambda *_: seen.extend(settings()))
runner = run_checkpoint(checkpoint, "cpu")
assert backends.cudnn.allow_tf32  # the older setting can still be read
for change in (
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'; assert backends.cuda.matmul.fp32_precision == 'ieee'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(change)
    before = settings()
    swatches.assert_scene(runner.predict(swatches.scene(2)), 2)
    assert settings() == before
assert seen and set(seen) <= {"ieee", "none"}, seen
"""


def test_fp32_is_exact_whatever_the_application_has_set():
    subprocess.run([sys.executable, "-c", APPLICATION], check=True)


def test_autocast_around_a_call_changes_nothing():
    with run_checkpoint(from_module(swatches.Swatches(), swatches.OPTIONS), "cpu") as runner:
        with torch.autocast("cpu"):
            found = runner.predict(scene(2))
        assert found.to_dict() == runner.predict(scene(2)).to_dict()
        assert_scene(found, 2)


class ReadsBack(swatches.Swatches):
    def forward(self, images):
        return super().forward(images) * (1 + 0 * images.sum().item())


@pytest.mark.parametrize("capturable", [True, False])
def test_a_failed_capture_runs_eagerly_and_leaves_the_allocator_alone(
    standin_torch, recwarn, capturable
):
    module = swatches.Swatches() if capturable else ReadsBack()
    with run_checkpoint(from_module(module, swatches.OPTIONS), "cuda", "fp16") as runner:
        for seed, found in enumerate(runner.predict_batch([scene(seed) for seed in range(3)])):
            assert_scene(found, seed)
    warned = [each for each in recwarn if "without a CUDA graph" in str(each.message)]
    assert len(warned) == (not capturable)
    assert ("empty the cache" in standin_torch.calls) == capturable
