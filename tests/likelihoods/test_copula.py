"""The pairwise copula's likelihood, against its definition in SciPy and against published fits."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import pymc_composite as pmc
from pymc_composite.likelihoods.margins.formulas import ODDS
from tests import copulas, reference
from tests.helpers import log_likelihood, snapshot


def pair_ratio(one, other, corr):
    """Compute f(y₁, y₂) / (f(y₁) f(y₂)). Each value is its (F(y⁻), F(y)), equal for a point."""
    (a1, b1), (a2, b2) = sorted(stats.norm.ppf([one, other]).tolist(), key=np.ptp)
    scale = np.sqrt(1 - corr**2)
    if a2 == b2:
        return stats.norm.pdf(b2, corr * b1, scale) / stats.norm.pdf(b2)

    def given(z):
        ends = (np.array([a2, b2]) - corr * z) / scale
        return np.ptp(special.ndtr(-ends if ends[0] > 0 else ends))

    if a1 == b1:
        return given(b1) / (special.ndtr(b2) - special.ndtr(a2))
    joint = integrate.quad(lambda z: given(z) * np.exp(-(z**2) / 2), a1, b1, epsabs=0)[0]
    return joint / np.sqrt(2 * np.pi) / (np.ptp(one) * np.ptp(other))


def described(frozen, y):
    """Give the log density of a value under a SciPy distribution, then F(y⁻) and F(y)."""
    if hasattr(frozen, "logpmf"):
        return frozen.logpmf(y), frozen.cdf(y - 1), frozen.cdf(y)
    return frozen.logpdf(y), frozen.cdf(y), frozen.cdf(y)


def by_definition(values, corr):
    """Compute the term of one group, from each value as `described` gives it."""
    seen = [i for i, value in enumerate(values) if not np.isnan(value[0])]
    pairs = itertools.combinations(seen, 2)
    ratios = [pair_ratio(values[i][1:], values[j][1:], corr(i, j)) for i, j in pairs]
    return sum(values[i][0] for i in seen) + np.log(ratios).sum() / max(len(seen) - 1, 1)


def with_zeros(frozen, psi, y):
    """Describe a value that is 0 with probability 1 - psi, and otherwise has this distribution."""
    logp, low, high = described(frozen, y)
    if y == 0:
        return np.log(1 - psi + psi * high), 0, 1 - psi + psi * high
    return np.log(psi) + logp, 1 - psi + psi * low, 1 - psi + psi * high


def censored(frozen, limit, y):
    return (frozen.logcdf(y), 0, frozen.cdf(y)) if y == limit else described(frozen, y)


def two_normals(t, y):
    parts = [described(stats.norm(mu, 1), y) for mu in (-t, t)]
    density, below = (np.dot([0.3, 0.7], x) for x in (np.exp(parts)[:, 0], np.array(parts)[:, 1]))
    return np.log(density), below, below


def ordered(t, y):
    edges = np.r_[0, special.expit(np.array([-1, 0.5, 2]) - t), 1]
    return np.log(np.diff(edges)[int(y)]), edges[int(y)], edges[int(y) + 1]


def plain(frozen):
    return lambda t, y: described(frozen(t), y)


# Each margin of one positive parameter t, the same in SciPy, and three values.
MARGINS = {
    "normal": (lambda t: pm.Normal.dist(t, 2), plain(lambda t: stats.norm(t, 2)), [0.3, 4, -1]),
    "bernoulli": (
        lambda t: pm.Bernoulli.dist(t / 4),
        plain(lambda t: stats.bernoulli(t / 4)),
        [0, 1, 1],
    ),
    "poisson": (pm.Poisson.dist, plain(stats.poisson), [0, 5, 2]),
    "negative binomial": (
        lambda t: pm.NegativeBinomial.dist(3, t),
        plain(lambda t: stats.nbinom(t, t / (t + 3))),
        [0, 9, 2],
    ),
    "binomial": (
        lambda t: pm.Binomial.dist(6, t / 4),
        plain(lambda t: stats.binom(6, t / 4)),
        [6, 0, 2],
    ),
    "gamma": (
        lambda t: pm.Gamma.dist(t, 2),
        plain(lambda t: stats.gamma(t, scale=0.5)),
        [0.1, 3, 1],
    ),
    "student": (lambda t: pm.StudentT.dist(3 * t), plain(lambda t: stats.t(3 * t)), [-4, 0.2, 1]),
    "gumbel": (lambda t: pm.Gumbel.dist(t, 1), plain(stats.gumbel_r), [0.5, 5, 2]),
    "ordinal": (lambda t: pm.OrderedLogistic.dist(t, np.array([-1, 0.5, 2])), ordered, [0, 3, 1]),
    "inflated": (
        lambda t: pm.ZeroInflatedPoisson.dist(0.7, t),
        lambda t, y: with_zeros(stats.poisson(t), 0.7, y),
        [0, 4, 1],
    ),
    "hurdle": (
        lambda t: pm.HurdleLogNormal.dist(0.7, t, 1),
        lambda t, y: with_zeros(stats.lognorm(1, scale=np.exp(t)), 0.7, y),
        [0, 9.5, 1.2],
    ),
    "censored": (
        lambda t: pm.Censored.dist(pm.Normal.dist(t, 2), 0, None),
        lambda t, y: censored(stats.norm(t, 2), 0, y),
        [0, 3.5, 0.4],
    ),
    "truncated": (
        lambda t: pm.TruncatedNormal.dist(t, 1, lower=0),
        plain(lambda t: stats.truncnorm(-t, np.inf, t)),
        [0.1, 3, 1],
    ),
    "mixture": (
        lambda t: pm.NormalMixture.dist([0.3, 0.7], pt.stack([-t, t]), 1),
        two_normals,
        [-2, 0.1, 3],
    ),
}


def value_and_gradient(model, mode=None):
    total, inputs = model.observedlogp, model.value_vars
    return pm.compile(inputs, [total, pt.stack(pt.grad(total, inputs))], mode=mode)


def assert_follows(function, wanted, at):
    value, gradient = function(*at)
    steps = 1e-5 * np.eye(len(at))
    slopes = [(wanted(*(at + step)) - wanted(*(at - step))) / 2e-5 for step in steps]
    assert value == pytest.approx(wanted(*at), abs=1e-5)
    np.testing.assert_allclose(gradient, slopes, atol=1e-4)


@pytest.mark.parametrize("mode", ["NUMBA", pytest.param("JAX", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MARGINS)
def test_each_margin_follows_the_definition(name, mode):
    margin, describe, values = MARGINS[name]
    table = np.array([values, values[::-1], [values[0], np.nan, values[0]]], float)
    with pm.Model() as model:
        t, corr = pm.Flat("t", initval=1), pm.Flat("corr")
        pmc.CompositePotential(
            "pool", pmc.pairwise_copula("y", table, margins=margin(t), corr=corr)
        )

    def wanted(t, corr):
        rows = ([(y,) if np.isnan(y) else describe(t, y) for y in row] for row in table)
        return sum(by_definition(row, lambda i, j: corr) for row in rows)

    function = value_and_gradient(model, mode)
    for at in [1.4, 0.6], [0.7, -0.4]:
        assert_follows(function, wanted, np.array(at))


def test_columns_of_every_kind_together():
    names = ["normal", "bernoulli", "poisson", "hurdle"]
    table = pd.DataFrame({name: MARGINS[name][2] for name in names})
    with pm.Model() as model:
        t, corr = pm.Flat("t", initval=1), pm.Flat("corr")
        margins = {name: MARGINS[name][0](t) for name in reversed(names)}
        clue = pmc.pairwise_copula("y", table, margins=margins, corr=lambda i, j: corr / (i + j))
        pmc.CompositePotential("pool", clue)

    def wanted(t, corr):
        rows = ([MARGINS[k][1](t, y) for k, y in row.items()] for _, row in table.iterrows())
        return sum(by_definition(row, lambda i, j: corr / (i + j)) for row in rows)

    assert_follows(value_and_gradient(model), wanted, np.array([1.3, 0.7]))


def visits(seed=0, rows=24):
    """Make counts in groups of unequal size, in no order, with two gaps."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"child": rng.choice(list("abcdefghij"), rows), "x": rng.normal(size=rows)})
    y = np.where(np.arange(rows) < 2, np.nan, rng.poisson(2, rows))
    return data.assign(y=y, week=rng.permutation(rows) / 6)


def visits_model(data, **arguments):
    week = np.asarray(data["week"])
    with pm.Model() as model:
        b, rho = pm.Flat("b"), pm.Flat("rho", initval=0.5)
        arguments = {
            "margins": pm.Poisson.dist(2 * pm.math.exp(b * np.asarray(data["x"]))),
            "corr": lambda i, j: rho ** abs(week[i] - week[j]),
            "groups": data["child"],
        } | arguments
        pmc.CompositePotential("pool", pmc.pairwise_copula("y", data["y"], **arguments))
    return model


def visits_by_definition(data, b, rho):
    total = 0
    for _, own in data.groupby("child"):
        values = np.transpose(described(stats.poisson(2 * np.exp(b * own["x"])), own["y"]))
        week = own["week"].to_numpy()
        total += by_definition(values, lambda i, j, w=week: rho ** abs(w[i] - w[j]))
    return total


FORMS = {
    "pandas": lambda data: data,
    "shuffled": lambda data: data.sample(frac=1, random_state=0),
    "polars": lambda data: pl.DataFrame(data.to_dict("list"), nan_to_null=True),
    "nullable": lambda data: data.astype({"y": "Int64", "child": "category"}),
    "lists": lambda data: data.to_dict("list"),
}


@pytest.mark.parametrize("form", FORMS)
def test_long_data_with_unequal_groups_and_gaps(form):
    data = visits()
    found = log_likelihood(visits_model(FORMS[form](data)), b=0.3, rho=0.6)
    assert found == pytest.approx(visits_by_definition(data, 0.3, 0.6), abs=1e-5)


def test_a_gap_is_harmless_where_other_values_lie_outside_its_support():
    y, trials = np.array([9, np.nan, 1]), np.array([10, 2, 3])
    with pm.Model() as model:
        margin = pm.Binomial.dist(trials, pm.Flat("p", initval=0.5))
        clue = pmc.pairwise_copula("y", y, margins=margin, corr=pm.Flat("c"), groups=[0, 0, 0])
        pmc.CompositePotential("pool", clue)

    def wanted(p, corr):
        return by_definition(np.transpose(described(stats.binom(trials, p), y)), lambda i, j: corr)

    assert_follows(value_and_gradient(model), wanted, np.array([0.6, 0.3]))


def test_no_correlation_gives_the_plain_likelihood():
    data = visits(1)
    plain = np.nansum(stats.poisson.logpmf(data["y"], 2 * np.exp(0.3 * data["x"])))
    assert log_likelihood(visits_model(data, corr=0), b=0.3, rho=0.5) == pytest.approx(plain)


def test_a_given_pair_has_the_weight_of_its_busier_value():
    y, frozen = [1, 4, 0, 2], stats.poisson(2)
    with pm.Model() as model:
        arguments = {"margins": pm.Poisson.dist(2), "pairs": [[0, 1], [1, 2]], "groups": [0] * 4}
        pmc.CompositePotential("pool", pmc.pairwise_copula("y", y, corr=pm.Flat("c"), **arguments))
    ends = [described(frozen, value)[1:] for value in y]
    ratios = pair_ratio(ends[0], ends[1], 0.5) * pair_ratio(ends[1], ends[2], 0.5)
    wanted = frozen.logpmf(y).sum() + np.log(ratios) / 2
    assert log_likelihood(model, c=0.5) == pytest.approx(wanted)


@pytest.mark.parametrize("name", ["poisson", "negative binomial", "inflated"])
def test_a_count_far_in_the_tail_keeps_its_value_and_gradient(name):
    with pm.Model() as model:
        margin = MARGINS[name][0](pm.Flat("t", initval=1))
        table = [[900, 0], [2000, 1500], [1, 700]]
        clue = pmc.pairwise_copula("y", table, margins=margin, corr=pm.Flat("corr"))
        pmc.CompositePotential("pool", clue)
    function, plain = value_and_gradient(model), pm.logp(MARGINS[name][0](1.5), table).sum().eval()
    assert function(1.5, 0)[0] == pytest.approx(plain, rel=1e-6)
    for corr in -0.5, 0.5:
        slope = (function(1.5001, corr)[0] - function(1.4999, corr)[0]) / 2e-4
        assert function(1.5, corr)[1][0] == pytest.approx(slope, rel=1e-3)


@pytest.mark.filterwarnings("ignore:J rests on 59 independent clusters")
@pytest.mark.parametrize("name", ["ohio", "epilepsy", "births"])
def test_fits_equal_the_reference(name):
    wanted = reference.answers("copulas")[name]
    fit = pmc.godambe(getattr(copulas, name)(), small_sample=False, progressbar=False)
    assert fit.log_likelihood == pytest.approx(wanted["log_likelihood"], abs=2e-4)
    np.testing.assert_allclose(fit.estimate, wanted["estimate"], atol=1e-4)
    # The reference has its derivatives from finite differences.
    np.testing.assert_allclose(fit.se, wanted["se"], rtol=2e-3)


DATA = visits().set_axis(np.arange(24) + 100)
REFUSALS = [
    ({"margins": pm.SkewNormal.dist(1)}, "skewnormal.*no `logcdf`"),
    ({"margins": pm.Bernoulli.dist(0.5)}, r"in row 10\d is impossible"),
    ({"margins": pm.Poisson.dist(np.ones(3))}, "`margins` of clue 'y'"),
    ({"margins": [pm.Poisson.dist(1)] * 2}, "lists 2 distributions"),
    ({"groups": None}, "with the `groups` of the rows"),
    ({"groups": DATA["child"][:5]}, "`groups` of clue 'y'"),
    ({"groups": DATA["child"][::-1]}, "not in the order of its observations"),
    ({"groups": np.arange(24)}, "no replicate has two values"),
    ({"corr": 1.0}, r"the rows 1\d\d.*1 or beyond"),
    ({"corr": np.eye(3)}, "no place in it"),
    ({"corr": lambda i, j: np.zeros(2)}, r"returned shape \(2,\)"),
    ({"groups": np.arange(24) // 2, "pairs": [[1, 2]]}, "101.*102.* are in different groups"),
    ({"groups": np.arange(24) // 2, "pairs": [[2, 3], [3, 2]]}, "twice"),
]


@pytest.mark.parametrize(("given", "message"), REFUSALS)
def test_bad_input_is_refused_and_leaves_the_model_alone(given, message):
    with pm.Model() as model:
        margin = pm.Poisson.dist(pm.math.exp(pm.Normal("b") * DATA["x"].to_numpy()))
        before, usual = snapshot(model), {"margins": margin, "corr": 0.3, "groups": DATA["child"]}
        with pytest.raises((ValueError, TypeError), match=message):
            pmc.pairwise_copula("y", DATA["y"], **usual | given)
        assert snapshot(model) == before


def test_a_group_too_large_for_all_its_pairs_is_named():
    groups = np.repeat(["small", "vast"], [2, 50_000])
    with pytest.raises(ValueError, match="the group 'vast' has 50,000 values"):
        pmc.pairwise_copula(
            "y", groups == "vast", margins=pm.Poisson.dist(1), corr=0, groups=groups
        )


def test_the_tails_of_counts_keep_their_digits():
    rng = np.random.default_rng(0)
    mean, size = np.exp(rng.uniform([-4, -2], [6, 5], (2000, 2)).T)
    count, p = rng.poisson(mean * rng.lognormal(size=2000)), size / (size + mean)
    families = [(pm.Poisson, stats.poisson, [mean]), (pm.NegativeBinomial, stats.nbinom, [size, p])]
    for ours, theirs, parameters in families:
        found = ODDS[ours.rv_type](pt.as_tensor(1.0 * count), *parameters).eval()
        below, above = theirs.cdf(count, *parameters), theirs.sf(count, *parameters)
        known = np.minimum(below, above) > 1e-250
        wanted = np.log(below[known]) - np.log(above[known])
        np.testing.assert_allclose(found[known], wanted, atol=1e-7, rtol=1e-7)
