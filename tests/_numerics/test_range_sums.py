"""Sums over ranges, against a dense matrix."""

import numpy as np
import pytest
from scipy.special import logsumexp

from pymc_composite._numerics.range_sums import sum_over_rows, sum_over_times


@pytest.mark.parametrize("count", [1, 15, 16, 17, 48, 64, 257, 700])
@pytest.mark.parametrize("logs", [False, True])
def test_small_sums_keep_their_digits_beside_large_ones(count, logs):
    rng = np.random.default_rng(count)
    ranges = np.sort(rng.integers(count + 1, size=(300, 2)), axis=1).astype(np.int32)
    ranges[:30, 0] = 0
    covers = (ranges[:, :1] <= np.arange(count)) & (np.arange(count) < ranges[:, 1:])
    by_row, by_time = (rng.uniform(-1, 1, n) * (5000 if logs else 300) for n in (300, count))
    over_rows = logsumexp(np.where(covers.T, by_row, -np.inf), axis=1)
    over_times = logsumexp(np.where(covers, by_time, -np.inf), axis=1)
    as_given = (lambda x: x) if logs else np.exp
    found = sum_over_rows(as_given(by_row), ranges, count, logs)
    np.testing.assert_allclose(found, as_given(over_rows), rtol=1e-12)
    found = sum_over_times(as_given(by_time), ranges, logs)
    np.testing.assert_allclose(found, as_given(over_times), rtol=1e-12)
