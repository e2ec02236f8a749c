import itertools

import numpy as np
import pytest

from yolo_deploy.checks.matching import agreement, pair, selection_fault
from yolo_deploy.spec.fitting import decoded_spec
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.reference import Found
from yolo_deploy.spec.spec import Dialect, Size


@pytest.mark.parametrize("seed", range(20))
def test_no_two_rows_would_both_prefer_each_other(seed):
    rng = np.random.default_rng(seed)
    cost = rng.random(rng.integers(0, 7, 2))
    cost[rng.random(cost.shape) < 0.4] = np.inf
    pairs = pair(cost)
    of_row = {row: cost[row, column] for row, column in pairs.items()}
    of_column = {column: cost[row, column] for row, column in pairs.items()}
    assert len(of_column) == len(pairs)
    assert np.isfinite(list(of_row.values())).all()
    for row, column in itertools.product(*map(range, cost.shape)):
        assert cost[row, column] >= min(of_row.get(row, np.inf), of_column.get(column, np.inf))


def test_one_box_is_no_partner_for_two():
    twins = Found(np.array([[0, 0, 1, 1], [0, 0, 1, 0.9]]), np.array([0.9, 0.8]), np.zeros(2, int))
    counts = agreement([twins.rows(np.s_[:1])], [twins], conf=0.5)
    assert counts[1:] == (1, 1, 2, 1)


def test_without_nms_a_dropped_twin_is_no_close_call():
    metadata = Metadata(spec=decoded_spec(Dialect(name="rows"), ["a"], Size(8, 8), 2))
    rows = np.array([[0, 0, 1, 1, 0.9, 0], [0, 0, 1, 1, 0.8, 0]])
    both = Found(rows[:, :4], rows[:, 4], np.zeros(2, int))
    assert not selection_fault(rows.ravel(), both, metadata, (0.25, 1))
    assert selection_fault(rows.ravel(), both.rows(np.s_[:1]), metadata, (0.25, 1))
