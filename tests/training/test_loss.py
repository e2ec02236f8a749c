import pytest
import torch

from yolo_deploy.training.loss import encode, yolo_loss


def test_the_cell_of_the_centre_owns_the_largest_object():
    boxes = torch.tensor([[0.5, 0.0, 1.0, 0.32], [0.7, 0.1, 0.8, 0.2]])
    target = encode(boxes, torch.tensor([1, 0]), grid=2, classes=2)
    assert target[0, 1].tolist() == pytest.approx([0.5, 0.32, 0.5**0.5, 0.32**0.5, 1, 0, 1])
    assert target.count_nonzero() == 6
    assert not encode(boxes[:0], torch.tensor([], dtype=torch.long), 2, 2).any()


def test_worked_example():
    # One object of 0.25 x 0.25 in the middle of the first of four cells, and two boxes a cell.
    target = encode(torch.tensor([[0.125, 0.125, 0.375, 0.375]]), torch.tensor([0]), 2, 2)[None]
    boxes, classes = torch.zeros(1, 2, 2, 2, 5), torch.full((1, 2, 2, 2), 0.3)
    boxes[0, 0, 0, 0] = torch.tensor([0.5, 0.5, 0.1, 0.1, 0.9])  # IoU 0.0016
    boxes[0, 0, 0, 1] = torch.tensor([0.55, 0.5, 0.4, 0.5, 0.5])  # 0.16 x 0.25, inside: IoU 0.64
    boxes[0, 1, 1, 0, 4] = 0.2
    boxes.requires_grad_()
    expected = (
        5 * (0.05**2 + 0.1**2)  # the second box is responsible: its x and its √w
        + (0.5 - 0.64) ** 2
        + 0.5 * (0.9**2 + 0.2**2)
        + (0.7**2 + 0.3**2)
    )
    loss = yolo_loss(boxes, classes, target)
    assert loss.item() == pytest.approx(expected)
    doubled = (torch.cat([part, part]) for part in (boxes, classes, target))
    assert yolo_loss(*doubled).item() == pytest.approx(expected)
    loss.backward()  # the IoU is a target, so no gradient reaches √w through it
    assert boxes.grad[0, 0, 0, 1].tolist() == pytest.approx([0.5, 0, -1, 0, -0.28], abs=1e-5)
