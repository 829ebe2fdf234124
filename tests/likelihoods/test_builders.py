"""Pairs, blocks and conditionals, against plain loops over SciPy's densities."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse, stats
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests.helpers import QUICK, log_likelihood, logp_and_gradient

rng = np.random.default_rng(0)
Z = rng.normal(1, 2, (7, 5))
GAPPY = np.where([[(k, i) in [(0, 1), (3, 4)] for i in range(5)] for k in range(7)], np.nan, Z)
PAIRS, SD = pmc.site_pairs(5), np.linspace(1, 2, 5)
CORR = 0.8 ** np.diff(PAIRS)[:, 0]


def pool(clues):
    pmc.CompositePotential("pool", clues, weights=1, normalize=False)


def joint_cov(sites):
    return np.outer(SD[sites], SD[sites]) * 0.8 ** abs(np.subtract.outer(sites, sites))


def by_hand(z, groups, mean):
    errors = z - mean
    terms = [stats.multivariate_normal.logpdf(errors[:, g], cov=joint_cov(g)) for g in groups]
    return np.nansum(terms)


def assert_value_and_slope(model, truth):
    """Under a flat prior on `mu`, at 0.5."""
    value, slope = logp_and_gradient(model, QUICK, mu=0.5)
    assert value == pytest.approx(truth(0.5))
    assert slope[0] == pytest.approx((truth(0.501) - truth(0.499)) / 0.002, rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_pairs_match_a_search_of_all(seed):
    points = np.random.default_rng(seed).uniform(size=(30, 2))
    distance = cdist(points, points)
    rank = distance.argsort().argsort()
    close, near = distance <= 0.3, np.minimum(rank, rank.T) <= 4
    for rules, kept in [
        ({}, distance > 0),
        ({"max_distance": 0.3}, close),
        ({"nearest": 4}, near),
        ({"nearest": 4, "max_distance": 0.3}, near & close),
    ]:
        np.testing.assert_array_equal(
            pmc.site_pairs(points, **rules), np.argwhere(np.triu(kept, 1))
        )


def test_pairs_by_lag_and_of_sites_that_coincide():
    assert pmc.site_pairs([0.1, 0.2, 0.3, 0.5], lags=0.2).tolist() == [[0, 2], [2, 3]]
    grid = list(itertools.product(range(2), range(2)))
    assert pmc.site_pairs(grid, lags=[(1, 0), (1, -1)]).tolist() == [[0, 2], [1, 2], [1, 3]]
    assert len(pmc.site_pairs(0.1 * np.arange(20), max_distance=0.1)) == 19
    assert set(pmc.site_pairs(np.zeros(6), nearest=1).ravel()) == set(range(6))


@pytest.mark.parametrize(
    ("sites", "rules", "message"),
    [
        (100_000, {}, "limit"),
        ([0, np.nan], {}, "finite"),
        (5, {"max_distance": 0.5}, "No pair"),
        (5, {"nearest": 0}, "1 or more"),
        (5, {"lags": [0]}, "other than 0"),
    ],
)
def test_bad_sites(sites, rules, message):
    with pytest.raises(ValueError, match=message):
        pmc.site_pairs(sites, **rules)


@pytest.mark.parametrize("form", ["array", "gaps", "data", "one row", "mean by row", "far from 0"])
def test_pairwise_normal(form):
    z = {"gaps": GAPPY, "one row": Z[:1], "far from 0": GAPPY + 1e7}.get(form, Z)
    base = {"mean by row": np.arange(35).reshape(7, 5) / 9, "far from 0": 1e7}.get(form, 0)
    with pm.Model() as model:
        observed = pm.Data("data", z) if form == "data" else z.squeeze()
        mu = base + pm.Flat("mu")
        pool(pmc.pairwise_normal("z", observed, mu=mu, sigma=SD, corr=CORR, pairs=PAIRS))
    assert_value_and_slope(model, lambda mu: by_hand(z - base, PAIRS, mu))


def test_pairwise_normal_takes_labels_and_draws_each_pair():
    frame, sd = pd.DataFrame(Z, columns=list("abcde")), pd.Series(SD, list("abcde"))[::-1]
    with pm.Model() as model:
        mu, pairs = pm.Flat("mu"), [("a", "c"), ("e", "d")]
        clue = pmc.pairwise_normal("z", frame, mu=mu, sigma=sd, corr=[0.64, 0.8], pairs=pairs)
        pmc.CompositePotential("pool", clue, weights={"z[a-c]": 1.0})
    assert_value_and_slope(model, lambda mu: by_hand(Z, [[0, 2]], mu))
    draws = pm.draw(pm.do(model, {"mu": 3.0})["z"], 1000, random_seed=0)[:, :, 1].reshape(-1, 2)
    np.testing.assert_allclose(draws.mean(axis=0), 3, atol=4 * 2 / 7000**0.5)
    np.testing.assert_allclose(np.cov(draws.T), joint_cov([4, 3]), rtol=4 * (3 / 7000) ** 0.5)


def test_an_invalid_correlation_has_zero_density():
    with pm.Model() as model:
        pool(pmc.pairwise_normal("z", Z, mu=0, sigma=1, corr=pm.Flat("rho"), pairs=PAIRS))
    assert log_likelihood(model, rho=1.2) == -np.inf


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corr": np.ones(5)}, r"`corr`.*\(10,\)"),
        ({"mu": np.ones(7)}, r"`mu`.*\(5,\)"),
        ({"pairs": [[0, 5]]}, "from 0 to 4"),
        ({"pairs": [[0, -1]]}, "from 0 to 4"),
        ({"pairs": [[2, 2]]}, "itself"),
        ({"pairs": [0, 1]}, r"\(pairs, 2\)"),
        ({"observed": pd.DataFrame(Z, columns=[4, 3, 2, 1, 0])}, "positions or labels"),
    ],
)
def test_bad_pairwise_input(changes, message):
    arguments = {"observed": Z, "mu": 0, "sigma": 1, "corr": 0.5, "pairs": PAIRS} | changes
    with pytest.raises(ValueError, match=message):
        pmc.pairwise_normal("z", **arguments)


def test_any_bivariate_log_density_with_gaps():
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pool(pmc.pairwise_clue("z", lambda a, b: -((a - 2 * b - mu) ** 2), GAPPY, pairs=PAIRS))
    first, second = GAPPY[:, PAIRS[:, 0]], GAPPY[:, PAIRS[:, 1]]
    assert_value_and_slope(model, lambda mu: -np.nansum((first - 2 * second - mu) ** 2))


def test_blocks_of_several_sizes_with_gaps():
    blocks = [[0, 1, 2], [3, 4], [1, 3]]
    with pm.Model() as model:
        mu = pm.Flat("mu")

        def joint(sites):
            return pm.MvNormal.dist(mu + 0 * sites, np.array([joint_cov(s) for s in sites]))

        pool(pmc.block_clues("z", joint, GAPPY, blocks=blocks))
    assert_value_and_slope(model, lambda mu: by_hand(GAPPY, blocks, mu))


@pytest.mark.parametrize("border", ["given", "free", "wrap"])
@pytest.mark.parametrize("z", [Z, GAPPY], ids=["whole", "gaps"])
def test_lattice(border, z):
    trend = np.arange(35.0).reshape(7, 5) / 20
    with pm.Model() as model:
        mu = pm.Flat("mu")

        def given(around):
            excess = around.sums[0] - around.sums_of(mu * trend)[0]
            return pm.Normal.dist(around.own(trend) + 0.3 * excess + mu * around.sums[1])

        pool(pmc.lattice_clue("z", given, z, border=border))

    def truth(mu):
        mode = "wrap" if border == "wrap" else "constant"
        excess, plain = np.pad(z - mu * trend, 1, mode), np.pad(z, 1, mode)
        mean = trend + 0.3 * (excess[:-2] + excess[2:])[:, 1:-1]
        terms = stats.norm.logpdf(z, mean + mu * (plain[:, :-2] + plain[:, 2:])[1:-1])
        return np.nansum(terms[1:-1, 1:-1] if border == "given" else terms)

    assert_value_and_slope(model, truth)


@pytest.mark.parametrize("weighted", [False, True])
def test_graph_with_replicates_of_counts(weighted):
    edges, counts = [(0, 1), (1, 0), (1, 2), (1, 4)], np.round(abs(GAPPY))
    links = np.zeros((5, 5))
    links[tuple(np.transpose(edges))] = 0.5
    links = links if weighted else np.sign(links + links.T)
    with pm.Model() as model:
        mu = pm.Flat("mu")
        clue = pmc.conditional_clue(
            "z",
            lambda around: pm.Poisson.dist(1 + mu * around.sums[0]),
            counts,
            neighbours=sparse.csr_array(links) if weighted else edges,
        )
        pool(clue)
    sums = np.stack([counts[:, row > 0] @ row[row > 0] for row in links], axis=1)
    assert_value_and_slope(model, lambda mu: np.nansum(stats.poisson.logpmf(counts, 1 + mu * sums)))
    assert sorted(clue.neighbours.tolist()) == [[0, 1], [1, 2], [1, 4]]


def test_labelled_covariates_follow_the_observations():
    z = xr.DataArray(Z[:5], {"row": list("abcde"), "column": list("vwxyz")})
    trend = z.copy(data=np.arange(25.0).reshape(5, 5) / 10)
    for observed, covariate in (z, trend.T[::-1]), (z.to_pandas(), trend.to_pandas().iloc[::-1]):

        def given(around, covariate=covariate):
            return pm.Normal.dist(around.own(covariate))

        with pm.Model() as model:
            pool(pmc.lattice_clue("z", given, observed, border="free"))
        assert log_likelihood(model) == pytest.approx(stats.norm.logpdf(z, trend).sum())
    with pytest.raises(ValueError, match="Broadcast"):
        pmc.pairwise_normal("z", z, mu=trend[:, 0], sigma=1, corr=0.5, pairs=PAIRS)


def test_sites_in_another_order_than_the_models_are_refused():
    frame = pd.DataFrame(Z, columns=list("edcba"))
    with pm.Model(coords={"site": list("abcde")}):
        options = {"mu": pm.Flat("mu", dims="site"), "sigma": 1, "corr": 0.5, "pairs": PAIRS}
        with pytest.raises(ValueError, match="order of the model's 'site'"):
            pmc.pairwise_normal("z", frame, **options)
        pmc.pairwise_normal("z", frame.sort_index(axis=1), **options)


def test_pairs_of_other_sites_or_in_another_order_are_refused():
    frame = pd.DataFrame(Z, columns=list("edcba"))
    stations = pd.Series([0, 1, 3, 7, 15.0], frame.columns)
    builders = [
        lambda z, pairs: pmc.pairwise_normal("z", z, mu=0, sigma=1, corr=0.5, pairs=pairs),
        lambda z, pairs: pmc.pairwise_clue("z", lambda a, b: a * b, z, pairs=pairs),
        lambda z, pairs: pmc.block_clues("z", lambda _: pm.Normal.dist(), z, blocks=pairs),
        lambda z, pairs: pmc.conditional_clue("z", lambda _: pm.Normal.dist(), z, neighbours=pairs),
    ]
    for build in builders:
        build(frame, pmc.site_pairs(stations))
        for sites in stations.sort_index(), stations.rename(str.upper), stations.to_numpy()[1:]:
            pairs = pickle.loads(pickle.dumps(pmc.site_pairs(sites, nearest=2)))[1:]
            with pytest.raises(ValueError, match=r"sites\.loc\[observed\.columns\]"):
                build(frame, pairs)
    with pm.Model(coords={"site": frame.columns}), pytest.raises(ValueError, match="same order"):
        builders[0](pm.Data("data", Z[0], dims="site"), pmc.site_pairs(stations.sort_index()))


def test_pairs_of_sites_with_numbers_for_labels_are_positions():
    frame = pd.DataFrame(Z, columns=[4, 3, 2, 1, 0])
    pairs = pmc.site_pairs(pd.Series(np.arange(5), frame.columns))
    with pm.Model() as model:
        pool(pmc.pairwise_normal("z", frame, mu=0, sigma=SD, corr=CORR, pairs=pairs))
    assert log_likelihood(model) == pytest.approx(by_hand(Z, PAIRS, 0))


def test_many_sites_are_searched_a_patch_at_a_time():
    points = np.random.default_rng(0).integers(60, size=(1500, 2))
    distance = cdist(points, points)
    close = pmc.site_pairs(points, max_distance=2)
    np.testing.assert_array_equal(close, np.argwhere(np.triu(distance <= 2, 1)))
    beside = pmc.site_pairs(points, lags=[(0, 1), (1, 0)])
    np.testing.assert_array_equal(beside, np.argwhere(np.triu(distance == 1)))
    with pytest.raises(ValueError, match="limit"):
        pmc.site_pairs(np.arange(200_000), max_distance=1e5)
