"""Labelled images as augmented training examples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from yolo_deploy.datasets import Sample
from yolo_deploy.images.read import read_picture
from yolo_deploy.spec.spec import Spec
from yolo_deploy.training.loss import encode


class Examples(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of uint8 `[H, W, 3]` pixels and their target. Difficult objects are left out."""

    def __init__(self, samples: Sequence[Sample], spec: Spec, *, augment: bool) -> None:
        self.samples, self.spec = samples, spec
        self.labels = [sample.class_ids(spec.names) for sample in samples]
        steps = [v2.ClampBoundingBoxes(), v2.Resize((spec.size.height, spec.size.width))]
        if augment:
            steps = [
                v2.RandomZoomOut(fill=(124, 116, 104), side_range=(1.0, 1.6), p=0.3),
                v2.RandomIoUCrop(min_scale=0.55, sampler_options=[0, 0.1, 0.3, 1], trials=10),
                *steps,
                v2.RandomHorizontalFlip(),
                v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.4),
            ]
        self.transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes()])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        sample, spec = self.samples[index], self.spec
        picture = read_picture(sample.image)
        boxes = tv_tensors.BoundingBoxes(
            sample.boxes[~sample.difficult].astype(np.float32),
            format="XYXY",
            canvas_size=(picture.height, picture.width),
        )
        labels = torch.from_numpy(self.labels[index][~sample.difficult])
        picture, moved = self.transform(picture, {"boxes": boxes, "labels": labels})
        fractions = moved["boxes"] / torch.tensor([*spec.size, *spec.size])
        target = encode(fractions, moved["labels"], spec.columns, len(spec.names))
        return torch.from_numpy(np.array(picture)), target
