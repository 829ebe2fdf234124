"""Joint draws against enumeration, and pools of tensors."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats
from scipy.special import softmax

import pymc_composite as pmc
from tests.helpers import QUICK, sample

STAY = np.log([[0.9, 0.1], [0.1, 0.9]])


@pytest.mark.parametrize("seed", range(4))
def test_draws_of_a_loopy_graph_match_enumeration(seed):
    rng, graph, sizes = np.random.default_rng(seed), pmc.FactorGraph(), [2, 3, 2, 3]
    for name, size in zip("abcd", sizes, strict=True):
        graph.add_variable(name, size)
    logs = np.zeros(sizes)
    for scope in (0, 1), (1, 2), (0, 2, 3), (1, 3):
        table = rng.normal(size=[sizes[i] for i in scope])
        table.flat[0] = -np.inf
        graph.add_factor(["abcd"[i] for i in scope], table)
        logs = logs + table.reshape([n if i in scope else 1 for i, n in enumerate(sizes)])
    draws, wanted = graph.sample(20_000, {"c": 1}, random_seed=seed), softmax(logs[:, :, 1]).ravel()
    counts = np.bincount(np.ravel_multi_index([draws[k] for k in "abd"], (2, 3, 3)), minlength=18)
    assert (draws["c"] == 1).all()
    assert not counts[wanted == 0].any()
    assert stats.chisquare(counts[wanted > 0], 20_000 * wanted[wanted > 0]).pvalue > 1e-4


def chain(table, *weights, length=4, **options):
    graph = pmc.FactorGraph()
    days = graph.add_variables("day", length, 2)
    graph.add_factors([days[:-1], days[1:]], STAY)
    graph.add_pool(days, table, *weights, **options)
    return graph


def test_a_pool_of_tensors_has_the_partition_of_enumeration():
    table, w = np.random.default_rng(0).normal(size=(4, 2, 2)), pt.vector(shape=(2,))
    found = (
        chain(pt.as_tensor(table), w, normalize=False)
        .log_partition()
        .eval({w: [0.3, 2]}, mode=QUICK)
    )
    paths = np.array(list(itertools.product(range(2), repeat=4)))
    logs = STAY[paths[:, :-1], paths[:, 1:]].sum(axis=1) + ([0.3, 2] @ table)[range(4), paths].sum(
        axis=1
    )
    assert found == pytest.approx(np.logaddexp.reduce(logs))


def test_learning_through_tempered_clues_is_refused():
    with pm.Model():
        readings = pm.Data("readings", np.ones((4, 3, 1)))
        table = pm.logp(pm.Normal.dist(pm.Normal("means", shape=2)), readings)
        for given, weights, normalize in [
            (table, None, None),
            ([table[day] for day in range(4)], None, None),
            (table, 1, True),
            (table, {0: 0.5, 2: 0.5}, None),
            (table, [[1], [0], [0]], None),  # the null's own density would be left out
            (table, pm.Dirichlet("weights", np.ones(3)), None),
            (table[:, :1], 0.5, False),
        ]:
            with pytest.raises(ValueError, match="graph of its own"):
                chain(given, weights, normalize=normalize)
        chain(table, 1, normalize=False)
        chain(table, {0: 1, 2: 1}, normalize=False)
        chain(table, pm.Data("chosen", [0.0, 2.0, 0.0]), normalize=True)
        chain(table[:, :1])


@pytest.mark.parametrize("mode", [QUICK, pytest.param("JAX", marks=pytest.mark.slow)])
def test_the_derivatives_of_the_log_partition_are_the_moments_of_enumeration(mode):
    table = np.random.default_rng(0).normal(size=(4, 1, 2))
    table[1, 0, 0] = -np.inf
    paths = np.array(list(itertools.product(range(2), repeat=4)))
    logs = STAY[paths[:, :-1], paths[:, 1:]].sum(axis=1) + table[range(4), 0, paths].sum(axis=1)
    field = pt.vector(shape=(4,))
    graph = chain(table)
    graph.add_factors(["day"], field[:, None] * np.arange(2))
    value = graph.log_partition()
    slope = pt.grad(value, field)
    function = pytensor.function([field], [value, slope, pt.grad(slope[0], field)], mode=mode)
    value, slope, curvature = function(np.zeros(4))
    assert value == pytest.approx(np.logaddexp.reduce(logs))
    assert np.array(slope) == pytest.approx(softmax(logs) @ paths)
    covariance = np.cov(paths.T, aweights=softmax(logs), ddof=0)
    assert np.array(curvature) == pytest.approx(covariance[0])


@pytest.mark.slow
def test_nuts_learns_the_means_through_a_graph_for_each_clue():
    rng = np.random.default_rng(0)
    z = rng.normal(1.5 * (np.cumsum(rng.random(400) < 0.1) % 2)[:, None], 1, (400, 4))
    with pm.Model() as model:
        low, gap = pm.Normal("low"), pm.HalfNormal("gap", 2)
        means = pm.Deterministic("means", pt.stack([low, low + gap]))
        table = pm.logp(pm.Normal.dist(means), z[..., None])
        graphs = [chain(table[:, i, None], length=400) for i in range(4)]
        pm.Potential("clues", sum(graph.log_partition() for graph in graphs) / 4)
    found = sample(model)["posterior"]["means"].mean(["chain", "draw"])
    assert found.values == pytest.approx([0, 1.5], abs=0.2)  # 4 errors


@pytest.mark.slow
def test_a_graph_for_each_clue_learns_what_tempered_clues_cannot():
    rng, count, truth = np.random.default_rng(0), 20_000, [0, 1.5]
    states = np.cumsum(rng.random(count) < 0.1) % 2
    z = rng.normal(1.5 * states[:, None], 1, (count, 4))

    def log_partition(table):
        return chain(table, length=count).propagate().log_partition

    def best(score):
        def loss(means):
            return -score(stats.norm.logpdf(z[..., None], means)) / count

        return optimize.minimize(loss, [0.3, 1.2], tol=1e-4).x

    apart = best(lambda table: np.mean([log_partition(table[:, [i]]) for i in range(4)]))
    assert apart == pytest.approx(truth, abs=0.05)  # 4 errors
    assert np.ptp(best(log_partition)) < np.ptp(truth) - 0.1  # 6 errors
