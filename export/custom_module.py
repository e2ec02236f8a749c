r"""Export your own module with your own dialect.

    python export/custom_module.py OUT.onnx [WEIGHTS.pt]

The command line does the same with:

    yolo-deploy export WEIGHTS.pt --model export/custom_module.py:Pets \
        --dialect export/pets.toml -o OUT.onnx
"""

import itertools
import sys
from pathlib import Path

import torch
from torch import nn

import yolo_deploy


class Pets(nn.Sequential):
    """160 px in, and `[N, 17, 5, 5]` out: three boxes and two classes in each of 5x5 cells."""

    def __init__(self) -> None:
        super().__init__()
        for channels, filters in itertools.pairwise([3, 16, 32, 64, 64, 64]):
            self.extend([nn.Conv2d(channels, filters, 3, 2, 1), nn.BatchNorm2d(filters), nn.SiLU()])
        self.append(nn.Conv2d(64, 3 * 5 + 2, 1))


def main(output: str, weights: str | None = None) -> None:
    module = Pets()
    if weights:
        module.load_state_dict(torch.load(weights, weights_only=True))
    metadata = yolo_deploy.export.to_onnx(
        module, output, dialect=Path(__file__).with_name("pets.toml")
    )
    print(f"Wrote {output}: {metadata.spec}")


if __name__ == "__main__":
    main(*sys.argv[1:])
