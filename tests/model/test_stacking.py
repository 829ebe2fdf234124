"""Clues from a loop are scored as one. Each result must equal that of the separate clues."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.logprob.rewriting import construct_ir_fgraph
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph import rewrite_graph
from pytensor.graph.traversal import ancestors
from scipy import special, stats

import pymc_composite as pmc
from pymc_composite.model import stacking
from tests.helpers import QUICK, assert_moments, sample

COUNT, ROWS = 10, 6
RNG = np.random.default_rng(0)
Z, X = RNG.normal(size=(2, ROWS, COUNT))
COUNTS = RNG.integers(0, 3, (ROWS, COUNT)).astype(float)
WEIGHTS, SCALES = RNG.uniform(0.1, 1, (2, COUNT))
B = RNG.normal(0, 0.5, (COUNT, 3))
GAPS = np.where(RNG.random((ROWS, COUNT)) < 0.2, np.nan, 0)
PLAIN = pytensor.compile.mode.Mode("py", None)

# name: (PyMC's distribution of clue i, the same from SciPy, the observations)
LOOPS = {
    "one distribution": (
        lambda b, i: pm.Normal.dist(b.sum(), 2),
        lambda b, i: stats.norm(b.sum(), 2),
        Z,
    ),
    "indices and constants": (
        lambda b, i: pm.Normal.dist(b[i, 0] + b[-1 - i][1] * X[:, i], SCALES[i]),
        lambda b, i: stats.norm(b[i, 0] + b[-1 - i][1] * X[:, i], SCALES[i]),
        Z + GAPS,
    ),
    "slices and products": (
        lambda b, i: pm.StudentT.dist(4, mu=X[:, :2] @ b[i, 1:] + b[:4, i % 3].sum(), sigma=1),
        lambda b, i: stats.t(4, X[:, :2] @ b[i, 1:] + b[:4, i % 3].sum()),
        Z,
    ),
    "discrete with gaps": (
        lambda b, i: pm.Poisson.dist(pt.exp(b[i, i % 3])),
        lambda b, i: stats.poisson(np.exp(b[i, i % 3])),
        COUNTS + GAPS,
    ),
    "categorical": (
        lambda b, i: pm.Categorical.dist(pt.exp(b[i]) / pt.exp(b[i]).sum()),
        lambda b, i: stats.rv_discrete(values=(range(3), special.softmax(b[i]))),
        COUNTS + GAPS,
    ),
    "supports of their own": (
        lambda b, i: pm.Uniform.dist(10.0 * i - 5, 10.0 * i + 5 + pt.exp(b[i, 0])),
        lambda b, i: stats.uniform(10 * i - 5, 10 + np.exp(b[i, 0])),
        Z + GAPS + 10 * np.arange(COUNT),
    ),
    "one replicate": (
        lambda b, i: pm.Laplace.dist(b[i, 0], 1),
        lambda b, i: stats.laplace(b[i, 0]),
        Z[:1].T.reshape(COUNT),
    ),
}


def model_of(kinds, weights=1, **options):
    with pm.Model(coords={"clue": range(COUNT)}) as model:
        b = pm.Normal("b", shape=(model.dim_lengths["clue"], 3))
        clues = [
            pmc.Clue(f"{kind} {i}", LOOPS[kind][0](b, i), LOOPS[kind][2][..., i])
            for kind in kinds
            for i in range(COUNT)
        ]
        weights = weights() if callable(weights) else weights
        pmc.CompositePotential("pool", clues, weights, normalize=False, **options)
    return model


def terms_by_scipy(kinds, weights, b=B):
    terms = []
    for _, family, z in map(LOOPS.get, kinds):
        for i in range(COUNT):
            dist, own = family(b, i), z[..., i]
            logp = (dist.logpmf if hasattr(dist, "logpmf") else dist.logpdf)(np.nan_to_num(own))
            terms.append(np.where(np.isnan(own), 0, logp))
    return [w * x for w, x in zip(np.broadcast_to(weights, len(terms)), terms, strict=True)]


def stack_sizes(model):
    nodes = construct_ir_fgraph(model.rvs_to_values).apply_nodes
    return sorted(len(x.outputs) for x in nodes if isinstance(x.op, stacking.StackedClues))


def assert_scored_as(model, kinds, weights, by_row=1):
    """Compare each term, and then the sum and its gradient as a sampler would derive them."""
    clues = [model[f"{kind} {i}"] for kind in kinds for i in range(COUNT)]
    terms = model.logp(clues, sum=False)
    total = rewrite_graph(pt.add(*(x.sum() for x in terms)), ["canonicalize"], clone=True)
    (b,) = (x for x in ancestors([total]) if x.name == "b" and x.owner is None)
    with np.errstate(all="ignore"):
        found = pm.compile(model.value_vars, terms, mode=PLAIN)(B)
        value, gradient = pm.compile([b], [total, pt.grad(total, b)], mode=PLAIN)(B)
    for ours, theirs in zip(found, terms_by_scipy(kinds, weights), strict=True):
        assert_allclose(ours, theirs * by_row, rtol=1e-6, strict=True)

    def plain_sum(b):
        return sum((x * by_row).sum() for x in terms_by_scipy(kinds, weights, b))

    step = 1e-6 * np.random.default_rng(1).normal(size=B.shape)
    assert_allclose(value, plain_sum(B), rtol=1e-6)
    assert_allclose((gradient * step).sum(), (plain_sum(B + step) - plain_sum(B - step)) / 2, 1e-4)
    return total


def test_mixed_families_are_each_stacked_and_give_the_plain_sum():
    weights = np.random.default_rng(2).uniform(0.1, 1, COUNT * len(LOOPS))
    model = model_of(LOOPS, weights)
    assert stack_sizes(model) == [COUNT] * len(LOOPS)
    total = assert_scored_as(model, LOOPS, weights)
    assert len(total.owner.inputs) < 2 * len(LOOPS)  # and not one for each clue


def test_weights_in_data_can_change_to_zero():
    kinds = ["indices and constants"]
    model = model_of(kinds, lambda: pm.Data("w", WEIGHTS))
    pm.set_data({"w": (weights := WEIGHTS * (np.arange(COUNT) % 3))}, model=model)
    assert stack_sizes(model) == [COUNT]
    assert_scored_as(model, kinds, weights)
    assert_scored_as(freeze_dims_and_data(model), kinds, weights)


def test_weights_by_replicate():
    kinds, counts = ["supports of their own", "discrete with gaps"], np.array([1, 0, 2, 3, 1, 1])
    model = model_of(kinds, weights := np.tile(WEIGHTS, 2), counts=counts)
    assert stack_sizes(model) == [COUNT, COUNT]
    assert_scored_as(model, kinds, weights, counts)


def test_a_clue_that_drops_out_may_be_undefined():
    z = np.where(np.arange(COUNT) == 1, np.nan, Z)
    variances, weights = np.r_[-1, -1, SCALES[2:]], np.r_[0, WEIGHTS[1:]]
    with pm.Model() as model:
        s = pm.Normal("s")
        dists = [pm.Normal.dist(0, pt.sqrt(s * variance)) for variance in variances]
        clues = [pmc.Clue(f"z{i}", dist, z[:, i]) for i, dist in enumerate(dists)]
        pmc.CompositePotential("pool", clues, weights, normalize=False)
    assert stack_sizes(model) == [COUNT - 2]
    (s,), total = model.value_vars, model.observedlogp
    value, gradient = pm.compile([s], [total, pt.grad(total, s)], mode=PLAIN)(1.0)
    assert_allclose(value, (weights[2:] * stats.norm.logpdf(Z[:, 2:], 0, SCALES[2:] ** 0.5)).sum())
    assert_allclose(gradient, (weights[2:] * (Z[:, 2:] ** 2 / SCALES[2:] - 1) / 2).sum())


def test_clues_of_other_variables_or_slices_are_not_stacked():
    with pm.Model() as model:
        b = pm.Normal("b", shape=COUNT)
        means = [*(pm.Normal(f"a{i}") for i in range(COUNT)), *(b[i:].sum() for i in range(COUNT))]
        clues = [pmc.Clue(f"z{i}", pm.Normal.dist(mean), Z[:, 0]) for i, mean in enumerate(means)]
        pmc.CompositePotential("pool", clues)
    assert stack_sizes(model) == []


def test_copies_of_the_model_and_other_observations():
    kinds = ["indices and constants"]
    model, expected = model_of(kinds, WEIGHTS), terms_by_scipy(kinds, WEIGHTS)
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    assert stack_sizes(copy) == [COUNT]
    assert_scored_as(copy, kinds, WEIGHTS)

    def terms_of(new):
        terms = pm.compile(new.value_vars, new.logp(new.observed_RVs, sum=False), mode=PLAIN)(B)
        return {rv.name: x for rv, x in zip(new.observed_RVs, terms, strict=True)}

    names = [rv.name for rv in model.observed_RVs]
    without = terms_of(pm.do(model, {names[0]: Z[:, 0]}))
    assert_allclose([without.pop(name) for name in names[1:]], expected[1:])
    assert without == {}

    # Observations that can change stand beside constants with gaps.
    changing = pt.specify_shape(pytensor.shared(X[:, 0]), ROWS)
    for observed in X[:, 0], changing:
        found = terms_of(pm.observe(model, {names[0]: observed}))
        first = WEIGHTS[0] * LOOPS[kinds[0]][1](B, 0).logpdf(X[:, 0])
        assert_allclose([found[name] for name in names], [first, *expected[1:]])


def test_each_clue_keeps_its_name_its_data_its_terms_and_its_draws():
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=COUNT)
        clues = [pmc.Clue(f"z{i}", pm.Normal.dist(mu[i]), Z[:, i]) for i in range(COUNT)]
        pmc.CompositePotential("pool", clues, WEIGHTS, normalize=False)
    idata, options = sample(model, draws=300), {"progressbar": False}
    pm.compute_log_likelihood(idata, model=model, compile_kwargs={"mode": QUICK}, **options)
    draws = pm.sample_posterior_predictive(
        idata, model, random_seed=0, compile_kwargs={"mode": QUICK}, **options
    )["posterior_predictive"]
    for i, weight in enumerate(WEIGHTS):
        mu, precision = idata["posterior"]["mu"][..., i].to_numpy(), 1 + weight * ROWS
        assert_moments(mu, weight * Z[:, i].sum() / precision, 1 / precision)
        assert_array_equal(idata["observed_data"][f"z{i}"], Z[:, i])
        terms = weight * stats.norm.logpdf(Z[:, i], mu[..., None])
        assert_allclose(idata["log_likelihood"][f"z{i}"], terms)
        assert_moments(draws[f"z{i}"][..., 0] - mu, 0, 1)


def test_the_sandwich_of_a_weighted_mean():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        clues = [pmc.Clue(f"z{i}", pm.Normal.dist(mu + i), Z[:, i] + i) for i in range(COUNT)]
        pmc.CompositePotential("pool", clues, WEIGHTS, normalize=True)
    assert stack_sizes(model) == [COUNT]
    fit, means = pmc.godambe(model, small_sample="CR2", progressbar=False), Z @ WEIGHTS
    assert_allclose(fit.estimate, means.mean() / WEIGHTS.sum(), atol=1e-6)
    assert_allclose(fit.se, stats.sem(means) / WEIGHTS.sum(), rtol=1e-4)


# The arguments of each family, given a number between 0 and 1. All allow the values 0.5 or 1.
FAMILIES = {
    "Beta Gamma InverseGamma Wald Rice Cauchy Logistic Gumbel Moyal": lambda p: (1 + p, 2 - p),
    "LogNormal VonMises SkewNormal TruncatedNormal NegativeBinomial": lambda p: (p, 2 - p),
    "HalfNormal Exponential Bernoulli Geometric": lambda p: (p,),
    "Pareto": lambda p: (1 + p, p / 3),
    "Triangular": lambda p: (-p, 1 + p, p),
    "SkewStudentT": lambda p: (1 + p, 2 - p),
    "Binomial": lambda p: (3, p),
    "BetaBinomial": lambda p: (3, p, 2),
    "DiscreteUniform": lambda p: (0, pt.ceil(5 * p)),
    "HyperGeometric": lambda p: (20, 2 + pt.ceil(5 * p), 4),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"), [(name, f) for names, f in FAMILIES.items() for name in names.split()]
)
def test_each_family_gives_the_terms_of_its_separate_clues(name, arguments):
    family, shares = getattr(pm, name), np.linspace(0.1, 0.9, stacking.FEWEST_STACKED)
    z = [1 if issubclass(family, pm.Discrete) else 0.5, np.nan]
    with pm.Model() as model:
        dists = [family.dist(*arguments(pt.constant(p))) for p in shares]
        clues = [pmc.Clue(f"z{i}", dist, z) for i, dist in enumerate(dists)]
        pmc.CompositePotential("pool", clues, 1, normalize=False)
    assert stack_sizes(model) == [len(shares)]
    with np.errstate(all="ignore"):
        found = pm.compile([], model.logp(sum=False), mode=PLAIN)()
        separate = pm.compile([], [pm.logp(dist, z[0]) for dist in dists], mode=PLAIN)()
    assert_allclose(found, [[x, 0] for x in separate], rtol=1e-6)
