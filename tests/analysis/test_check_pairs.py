"""Whether `check_pairs` finds each pair's own dependence, and marks only what a model misses."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_composite as pmc
from tests import reference

SITES = 5
PAIRS = pmc.site_pairs(SITES)


def normals(seed, rows=600, extra=0.0):
    """Draw columns with a correlation of 0.3, to which the first two add `extra`."""
    corr = 0.3 + 0.7 * np.eye(SITES)
    corr[[0, 1], [1, 0]] += extra
    return np.random.default_rng(seed).multivariate_normal(np.zeros(SITES), corr, rows)


def checked(model, clusters=None, **options):
    fit = pmc.godambe(model, clusters=clusters, progressbar=False)
    return pmc.check_pairs(fit, progressbar=False, **options)


def own_density(z, corr):
    rho = pm.Deterministic("rho", corr * np.ones(len(PAIRS)))

    def logp(x, y):
        gap = 1 - rho**2
        return -(x**2 - 2 * rho * x * y + y**2) / (2 * gap) - pm.math.log(gap) / 2

    return pmc.pairwise_clue("z", logp, z, pairs=PAIRS)


def long_copula(z, corr):
    groups = np.arange(z.size) // SITES
    return pmc.pairwise_copula("z", z.ravel(), margins=pm.Normal.dist(), corr=corr, groups=groups)


BUILDERS = {
    "normal": lambda z, corr: pmc.pairwise_normal("z", z, mu=0, sigma=1, corr=corr, pairs=PAIRS),
    "copula": lambda z, corr: pmc.pairwise_copula("z", z, margins=pm.Normal.dist(), corr=corr),
    "long": long_copula,
    "own": own_density,
}


def one_correlation(z, builder="normal"):
    with pm.Model() as model:
        pmc.CompositePotential("pool", BUILDERS[builder](z, pm.Uniform("corr", -1, 1)))
    return model


def in_closed_form(z):
    """Give each pair's own correlation, and the score test that it equals the common one."""
    x, y = z[:, PAIRS[:, 0]], z[:, PAIRS[:, 1]]

    def scores(r):
        return (r * (1 - r**2) + (1 + r**2) * x * y - r * (x**2 + y**2)) / (1 - r**2) ** 2

    common = optimize.brentq(lambda r: scores(r).sum(), -0.9, 0.9)
    alone = [optimize.brentq(lambda r, k=k: scores(r)[:, k].sum(), -0.9, 0.9) for k in range(10)]
    slopes = (scores(common + 1e-5) - scores(common - 1e-5)).sum(axis=0)
    left = scores(common) - np.outer(scores(common).sum(axis=1), slopes / slopes.sum())
    return common, alone, left.sum(axis=0) / np.linalg.norm(left, axis=0)


@pytest.mark.parametrize("builder", BUILDERS)
def test_each_builder_gives_the_score_test_in_closed_form(builder):
    z = normals(0, extra=0.25)
    table = checked(one_correlation(z, builder), dependence="rho" if builder == "own" else None)
    assert table.index[0] == (0, 1)
    assert table["misses"].iloc[0]
    table, (common, alone, statistic) = table.loc[list(map(tuple, PAIRS))], in_closed_form(z)
    np.testing.assert_allclose(table["model"], common, atol=1e-5)
    np.testing.assert_allclose(table["alone"], alone, atol=1e-5)
    # Far from the null, a score test depends a little on the scale of the shift.
    np.testing.assert_allclose(table["z"].iloc[0], statistic[0], rtol=0.1)
    np.testing.assert_allclose(table["z"].iloc[1:], statistic[1:], rtol=0.01)


@pytest.mark.slow
def test_a_right_model_is_seldom_marked():
    with pm.Model() as model:
        margin = pm.Bernoulli.dist(pm.Uniform("p"))
        y = pm.Data("y", 1 * (normals(0) > 0.5))
        clue = pmc.pairwise_copula("z", y, margins=margin, corr=pm.Uniform("corr", -1, 1))
        pmc.CompositePotential("pool", clue)
    tables = []
    for seed in range(30):
        pm.set_data({"y": 1 * (normals(seed) > 0.5)}, model)
        tables.append(checked(model))
    assert sum(table["misses"].any() for table in tables) <= stats.binom.ppf(0.999, 30, 0.05)
    assert pd.concat(tables)["z"].std() == pytest.approx(1, abs=4 / np.sqrt(2 * 270))


def test_clusters_of_copied_rows_add_no_evidence():
    z = normals(1, rows=200)
    copied = checked(one_correlation(z.repeat(3, axis=0)), clusters=np.arange(600) // 3)
    np.testing.assert_allclose(copied["z"], checked(one_correlation(z))["z"], rtol=0.01)


def test_a_pair_with_a_parameter_of_its_own_is_never_marked():
    with pm.Model() as model:
        corr = pm.Uniform("corr", -1, 1, shape=2)[1 * (PAIRS.sum(axis=1) == 1)]
        pmc.CompositePotential("pool", BUILDERS["normal"](normals(0, extra=0.25), corr))
    table = checked(model)
    assert table.loc[(0, 1), "z"] == 0
    assert not table["misses"].any()


def test_pairs_of_one_label_are_checked_together():
    lags = abs(np.subtract.outer(range(SITES), range(SITES)))
    z = np.random.default_rng(0).multivariate_normal(np.zeros(SITES), 0.7**lags, 600)
    table = checked(one_correlation(z, "long"), by=lambda i, j: j - i).sort_index()
    np.testing.assert_allclose(table["alone"], 0.7 ** np.arange(1, 5), atol=4 / 600**0.5)
    assert table["misses"][[1, 4]].all()


def test_two_factors_miss_pairs_of_ten_personality_items():
    answers, pairs = reference.personality_answers().loc[:, "A1":"C5"], pmc.site_pairs(10)
    first, second = pairs.T
    with pm.Model() as model:
        signs = np.array([-1, 1, 1, 1, 1, 1, 1, 1, -1, -1])
        loading = pm.Uniform("loading", -1, 1, shape=10, initval=0.4 * signs)
        among = pm.math.where(first // 5 == second // 5, 1, pm.Uniform("between", -1, 1))
        ordered = pm.distributions.transforms.ordered
        cuts = pm.Normal("cuts", np.linspace(-1.5, 1.5, 5), 1, shape=(10, 5), transform=ordered)
        corr = loading[first] * loading[second] * among
        clue = pmc.pairwise_ordinal("answers", answers, thresholds=cuts, corr=corr, pairs=pairs)
        pmc.CompositePotential("pool", clue)
    table = checked(model)
    assert table["misses"].sum() >= 5
    assert table.loc[("C1", "C2"), "z"] > 4

    axes = pmc.plot_pairs(table, backend="matplotlib").viz["figure"].item().axes[0]
    missed = table.loc[table["misses"], ["model", "alone"]]
    np.testing.assert_allclose(axes.collections[-1].get_offsets(), missed)
    assert axes.texts[0].get_text().strip() == ", ".join(table.index[0])


@pytest.mark.slow
def test_maxima_are_measured_by_their_extremal_coefficients():
    maxima, xy = (x[..., :8] if i == 0 else x[:8] for i, x in enumerate(reference.swiss_rainfall()))
    pairs = pmc.site_pairs(xy)
    distance = np.linalg.norm(xy[pairs[:, 1]] - xy[pairs[:, 0]], axis=1)
    with pm.Model() as model:
        gamma = (distance / pm.LogNormal("range", 3)) ** 0.7
        pmc.CompositePotential(
            "pool", pmc.pairwise_max_stable("rain", maxima, pairs=pairs, semivariogram=gamma)
        )
    table = checked(model).loc[list(map(tuple, pairs))]
    # The F-madogram estimates the same coefficients with no model.
    gaps = abs(np.diff(np.exp(-1 / maxima[:, pairs]))).mean(axis=0)[:, 0] / 2
    assert table.columns.name == "extremal coefficient"
    assert (abs(table["alone"] - (1 + 2 * gaps) / (1 - 2 * gaps)) / table["se"]).mean() < 1


def test_the_pairs_of_one_field_go_by_tenths():
    rng = np.random.default_rng(0)
    series = np.convolve(rng.normal(size=3003), np.full(4, 0.5), "valid")
    pairs = pmc.site_pairs(np.arange(3000.0)[:, None], max_distance=5)
    with pm.Model() as model:
        corr = pm.Uniform("rho") ** (pairs[:, 1] - pairs[:, 0])
        clue = pmc.pairwise_normal("z", series, mu=0, sigma=1, corr=corr, pairs=pairs)
        pmc.CompositePotential("pool", clue)
    fit = pmc.godambe(model, window=50, progressbar=False)
    table = pmc.check_pairs(fit, progressbar=False).sort_values("model")
    # A moving average has no correlation past its window, where the model has some.
    np.testing.assert_allclose(table["alone"], [0, 0, 0.25, 0.5, 0.75], atol=0.12)
    assert table["misses"].iloc[[0, -1]].all()


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="name that as `dependence`"):
        checked(one_correlation(normals(0), "own"))
    with pytest.raises(ValueError, match="labels each of the 10 pairs"):
        checked(one_correlation(normals(0)), by=lambda i, j: [1, 2])
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=normals(0)[:, 0])
    with pytest.raises(ValueError, match="no pairwise clue"):
        checked(model)
    with pytest.raises(TypeError, match=r"what `pmc\.godambe"):
        pmc.check_pairs(model)
