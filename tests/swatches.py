"""A network with set weights whose right answer is known without running anything.

It reports each lit cell of a 4x4 grid: the class is the cell's colour, the score its brightness
and the box the cell itself.
"""

import numpy as np
import torch
from torch import nn

NAMES = ["red", "green", "blue"]
GRID, CELL = 4, 8
IMGSZ = GRID * CELL
OPTIONS = {"dialect": "aladdinpersson", "names": NAMES, "imgsz": IMGSZ}


class Swatches(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 3, CELL, CELL, bias=False), nn.BatchNorm2d(3), nn.Dropout(0.5)
        )
        self.middle = nn.Conv2d(3, 3, 1, bias=False)
        self.head = nn.Conv2d(3, 13, 1)
        eye = torch.eye(3)[..., None, None]
        with torch.no_grad():
            self.body[0].weight.copy_(eye.expand(3, 3, CELL, CELL) * gain / CELL**2)
            self.middle.weight.copy_(eye / gain)
            self.head.weight.zero_()
            self.head.weight[:3] = eye
            self.head.weight[3] = 1
            self.head.bias.copy_(torch.tensor([0, 0, 0] + [0, 0.5, 0.5, 1, 1] * 2))

    def forward(self, images):
        return self.head(self.middle(self.body(images)).relu()).permute(0, 2, 3, 1)


def lit_cells(seed):
    """(row, column, class, grey level), brightest first."""
    rng = np.random.default_rng(seed)
    cells = rng.choice(GRID * GRID, 1 + seed % 3, replace=False)
    return [(*divmod(cell, GRID), rng.integers(3), 250 - 50 * n) for n, cell in enumerate(cells)]


def scene(seed):
    image = np.zeros((GRID, GRID, 3), np.uint8)
    for row, column, colour, level in lit_cells(seed):
        image[row, column, colour] = level
    return image.repeat(CELL, 0).repeat(CELL, 1)


def assert_scene(found, seed):
    cells = lit_cells(seed)
    assert found.class_name.tolist() == [NAMES[colour] for _, _, colour, _ in cells]
    assert found.class_id.tolist() == [colour for _, _, colour, _ in cells]
    np.testing.assert_allclose(found.confidence, [cell[3] / 255 for cell in cells], atol=1e-2)
    corners = [[column, row, column + 1, row + 1] for row, column, _, _ in cells]
    np.testing.assert_allclose(found.xyxy, np.multiply(corners, CELL), atol=0.05)
