"""One epoch of training: seeded, and in mixed precision."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import normalize

from yolo_deploy.datasets import Sample
from yolo_deploy.errors import InputError, option
from yolo_deploy.images.preprocess import resize
from yolo_deploy.images.read import read_picture
from yolo_deploy.spec import reference
from yolo_deploy.spec.spec import Spec
from yolo_deploy.spec.tolerances import LOW_CONF
from yolo_deploy.training.data import Examples
from yolo_deploy.training.finetune import parameter_groups
from yolo_deploy.training.loss import yolo_loss

WARM_UP = 0.04  # of all steps
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 10.0


class Hyperparameters(msgspec.Struct, frozen=True, kw_only=True):
    """How a network is trained."""

    epochs: int
    batch: int
    lr: float
    seed: int = 0
    pretrained: bool = True  # whether the backbone starts from weights that have learnt
    augment: bool = True


class Trainer:
    """A network with its optimiser and its batches."""

    def __init__(
        self,
        network: nn.Module,
        spec: Spec,
        settings: Hyperparameters,
        samples: Sequence[Sample],
        device: torch.device,
    ) -> None:
        self.network, self.spec, self.settings, self.device = network, spec, settings, device
        groups = parameter_groups(self.network, self.spec, pretrained=settings.pretrained)
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=WEIGHT_DECAY)
        self.steps_taken = 0
        self.scaler = torch.GradScaler(device.type, enabled=device.type == "cuda")
        self.batches = DataLoader(
            Examples(samples, self.spec, augment=settings.augment),
            min(settings.batch, len(samples)),
            shuffle=True,
            drop_last=True,
            num_workers=min(8, os.cpu_count() or 1) if device.type == "cuda" else 0,
        )

    def run_epoch(self, number: int, on_step: Callable[[int, int], None]) -> float:
        """Return the mean loss. `on_step` gets the steps done and the steps of all epochs."""
        # A seed for each epoch makes a resumed run equal an unbroken one.
        torch.manual_seed(self.settings.seed * 100_003 + number)
        self.network.train()
        steps = len(self.batches) * self.settings.epochs
        losses = []
        for step, (images, target) in enumerate(self.batches, len(self.batches) * (number - 1)):
            warming = min((step + 1) / (WARM_UP * steps), 1)
            cooling = (1 + math.cos(math.pi * step / steps)) / 2
            for group in self.optimizer.param_groups:
                group["lr"] = self.settings.lr * group["share"] * warming * cooling
            losses.append(self._step(images.to(self.device), target.to(self.device)))
            on_step(step + 1, steps)
        loss = float(torch.stack(losses).mean())
        if not math.isfinite(loss):
            raise InputError(f"the loss was not finite in epoch {number}; lower {option('lr')}")
        return loss

    def _step(self, images: Tensor, target: Tensor) -> Tensor:
        # A CPU without BF16 instructions would emulate them, far more slowly than FP32.
        mixed = self.device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        with torch.autocast(self.device.type, enabled=mixed):
            output = self.network(self._normalise(images))
        cells = output.float().reshape(*target.shape[:3], -1)
        boxes, classes = cells.tensor_split([5 * self.spec.dialect.boxes], dim=-1)
        loss = yolo_loss(boxes.sigmoid().unflatten(-1, (-1, 5)), classes, target)
        self.optimizer.zero_grad()
        torch.autograd.backward(self.scaler.scale(loss))
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.steps_taken += 1
        return loss.detach()

    @torch.no_grad()
    def detect(self, sample: Sample) -> reference.Found:
        """The detections in a sample's image, in pixels, with the weights as they are now."""
        picture, dialect = read_picture(sample.image), self.spec.dialect
        pixels = torch.tensor(resize(picture, self.spec.size, dialect.resize), device=self.device)
        output = self.network.eval()(self._normalise(pixels[None])).cpu().numpy()
        return reference.detect(output, self.spec, LOW_CONF, dialect.iou).in_pixels(picture.size)

    def _normalise(self, images: Tensor) -> Tensor:
        """uint8 `[N, H, W, 3]` to the network's input."""
        dialect = self.spec.dialect
        planes = images.permute(0, 3, 1, 2) / dialect.divisor
        normalised: Tensor = normalize(planes, list(dialect.mean), list(dialect.std))
        return normalised

    def state(self) -> dict[str, Any]:
        """All that `restore` needs to go on from here."""
        return {name: part.state_dict() for name, part in self._parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a `state`."""
        for name, part in self._parts().items():
            if state[name]:  # a run on the CPU has no loss scale
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "scaler": self.scaler}
