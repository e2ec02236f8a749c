"""Each interval against SciPy's, and against how often it holds the true value."""

import numpy as np
import pytest
from scipy import stats

from yolo_deploy.intervals import bootstrap, median_of, ratio_of, share_of


@pytest.mark.parametrize("count", [10, 11, 17, 20, 35, 100, 999])
def test_a_medians_ends_have_the_ranks_of_the_sign_test(count):
    found = median_of(np.random.default_rng(0).permutation(count) + 1.0)
    assert (found.value, found.low + found.high) == ((count + 1) / 2, count + 1)
    covered = 1 - 2 * stats.binom.cdf([found.low - 1, found.low + 1], count, 0.5)
    assert covered[0] >= 0.95 > covered[1]


def test_a_ratio_cancels_drift_and_holds_the_truth_in_skewed_noise():
    rng, held, widths = np.random.default_rng(0), 0, []
    for _ in range(400):
        drift = rng.uniform(1, 10, 30)
        slow, fast = (cost * drift * (1 + rng.exponential(0.05, 30)) for cost in (1.25, 1))
        found = ratio_of(slow, fast)
        held += found.low <= 1.25 <= found.high
        widths.append(found.high / found.low)
    assert held >= 0.93 * 400
    assert max(widths) < 1.15


def test_a_bias_widens_a_ratio_that_no_round_doubts():
    found = ratio_of([2.0] * 10, [1.0] * 10, bias=0.25)
    assert (found.low, found.value, found.high) == pytest.approx((1.6, 2, 2.5))


@pytest.mark.parametrize(("part", "whole"), [(0, 5), (3, 3), (45, 50), (900, 1000)])
def test_a_share_has_wilsons_interval(part, whole):
    found = share_of(part, whole)
    assert (found.low, found.high) == pytest.approx(
        tuple(stats.binomtest(part, whole).proportion_ci(method="wilson"))
    )


def test_the_bootstrap_of_a_mean_is_scipys():
    values = np.random.default_rng(0).exponential(1, 200)
    (found,) = bootstrap(lambda draws: draws @ values[:, None] / 200, 200)
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert (found.value, found.low, found.high) == pytest.approx((values.mean(), *theirs), abs=0.02)
