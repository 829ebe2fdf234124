"""The order of the sites, their neighbours, and the layout that the kernels read."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist

from pymc_composite.likelihoods.fields.neighbours import (
    Blocks,
    coarse_to_fine,
    conditioning_sets,
    nearest_earlier,
)


def scattered(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(rng.integers(2, 400), rng.integers(1, 6))) ** 3
    return points.round() if seed % 2 else points  # rounding makes sites coincide


@pytest.mark.parametrize("seed", range(8))
def test_neighbours_are_those_of_a_full_search(seed):
    points, first = scattered(seed), seed % 3
    distances = cdist(points, points)
    for i, found in enumerate(nearest_earlier(points, 7, first), first):
        assert_allclose(distances[i, found[found >= 0]], np.sort(distances[i, :i])[:7])
        assert len(set(found[found >= 0])) == min(i, 7)
        assert found.max() < i


@pytest.mark.parametrize("seed", range(8))
def test_the_order_does_not_depend_on_the_order_given(seed):
    points = scattered(seed)
    shuffled, order = np.random.default_rng(0).permutation(points), coarse_to_fine(points)
    assert sorted(order) == list(range(len(points)))
    assert_array_equal(points[order], shuffled[coarse_to_fine(shuffled)])


def test_early_sites_are_spread_out():
    points = np.random.default_rng(0).uniform(size=(20_000, 2))
    early = points[coarse_to_fine(points)[:256]]
    # A square grid of 256 has 0.0625, and a random choice about 0.003.
    assert pdist(early).min() > 0.02


@pytest.mark.parametrize("seed", range(4))
def test_each_entry_reads_the_lag_of_its_two_sites(seed):
    points = scattered(seed)
    stages = np.random.default_rng(seed).integers(1, 3, (2, len(points)))
    sets = conditioning_sets(points, stages, 5)
    blocks = Blocks.of(sets, points)
    cells, entries = (
        x.swapaxes(1, 2).reshape(-1, x.shape[1]) for x in (blocks.sets, blocks.entries)
    )
    assert_array_equal(cells[blocks.order], sets)
    one, other = (cells[:, i] for i in np.tril_indices(sets.shape[1], -1))
    is_pair = (one >= 0) & (other >= 0)
    assert_array_equal(entries >= 0, is_pair)
    ends = np.sort([one[is_pair] % len(points), other[is_pair] % len(points)], axis=0)
    assert_array_equal(abs(blocks.lags.T[entries[is_pair]]), abs(np.subtract(*points[ends])))
    assert blocks.lags.shape[1] == np.unique(ends, axis=1).shape[1]
