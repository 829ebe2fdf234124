"""Every distribution that PyMC exports integrates to 1 here, as a prior and as a clue."""

import itertools

import numpy as np
import pymc as pm
import pytest
from scipy.special import logsumexp

import pymc_composite as pmc
from tests.helpers import QUICK, assert_within_errors, log_likelihood

COV = np.array([[1.5, 0.4], [0.4, 0.7]])
CHAIN = np.eye(3, k=1, dtype=int) + np.eye(3, k=-1, dtype=int)
START = {"init_dist": lambda: pm.Normal.dist(0.2, 0.7), "steps": 2}
START_2D = {"init_dist": lambda: pm.MvNormal.dist([0, 1], COV), "steps": 1}

# The arguments of each. No scale is 1, at which a constant that was dropped could vanish.
CONTINUOUS = {
    "AR": {"rho": [0.5], "sigma": 0.6, **START},
    "AsymmetricLaplace": {"kappa": 1.4, "mu": 0.3, "b": 2},
    "Beta": {"alpha": 2, "beta": 3},
    "CAR": {"mu": np.zeros(3), "W": CHAIN, "alpha": 0.8, "tau": 2},
    "Cauchy": {"alpha": 0.3, "beta": 2},
    "ChiSquared": {"nu": 3},
    "Dirichlet": {"a": [2, 3, 4]},
    "EulerMaruyama": {"dt": 0.3, "sde_fn": lambda x, k: (-k * x, 0.7), "sde_pars": [0.5], **START},
    "ExGaussian": {"mu": 0.3, "sigma": 0.7, "nu": 1.2},
    "Exponential": {"lam": 2},
    "GARCH11": {"omega": 0.6, "alpha_1": 0.2, "beta_1": 0.3, "initial_vol": 0.7, "steps": 2},
    "Gamma": {"alpha": 3, "beta": 2},
    "GaussianRandomWalk": {"mu": 0.1, "sigma": 0.6, **START},
    "Gumbel": {"mu": 0.3, "beta": 2},
    "HalfCauchy": {"beta": 2},
    "HalfNormal": {"sigma": 2},
    "HalfStudentT": {"nu": 4, "sigma": 2},
    "Interpolated": {"x_points": np.arange(4.0), "pdf_points": np.array([0.0, 3, 2, 0])},
    "InverseGamma": {"alpha": 3, "beta": 2},
    "KroneckerNormal": {"mu": np.zeros(4), "covs": [COV, 2 * COV], "sigma": 0.3},
    "Kumaraswamy": {"a": 2, "b": 3},
    "LKJCholeskyCov": {"eta": 2, "n": 3, "sd_dist": lambda: pm.Gamma.dist(4, 2, shape=3)},
    "LKJCorr": {"n": 3, "eta": 2},
    "Laplace": {"mu": 0.3, "b": 2},
    "LogNormal": {"mu": 0.3, "sigma": 0.7},
    "Logistic": {"mu": 0.3, "s": 2},
    "LogitNormal": {"mu": 0.3, "sigma": 0.7},
    "MatrixNormal": {"mu": np.zeros((2, 2)), "rowcov": COV, "colcov": 2 * COV},
    "Mixture": {"w": [0.3, 0.7], "comp_dists": lambda: pm.Gamma.dist([3, 4], 2)},
    "Moyal": {"mu": 0.3, "sigma": 2},
    "MvGaussianRandomWalk": {"mu": np.zeros(2), "cov": COV, **START_2D},
    "MvNormal": {"mu": np.zeros(2), "cov": COV},
    "MvStudentT": {"nu": 6, "mu": np.zeros(2), "scale": COV},
    "MvStudentTRandomWalk": {"nu": 9, "mu": np.zeros(2), "scale": COV, **START_2D},
    "Normal": {"mu": 0.3, "sigma": 2},
    "NormalMixture": {"w": [0.3, 0.7], "mu": [0, 1], "sigma": [0.7, 0.9]},
    "Pareto": {"alpha": 3, "m": 2},
    "RandomWalk": {"innovation_dist": lambda: pm.Logistic.dist(0, 0.6), **START},
    "Rice": {"nu": 2, "sigma": 0.7},
    "SkewNormal": {"alpha": 2, "mu": 0.3, "sigma": 0.7},
    "SkewStudentT": {"a": 4, "b": 6, "mu": 0.3, "sigma": 2},
    "StickBreakingWeights": {"alpha": 2.0, "K": 2},
    "StudentT": {"nu": 5, "mu": 0.3, "sigma": 2},
    "Triangular": {"lower": -1, "upper": 2, "c": 0.5},
    "Truncated": {"dist": lambda: pm.Logistic.dist(0.3, 2), "lower": -1, "upper": 4},
    "TruncatedNormal": {"mu": 0.3, "sigma": 2, "lower": -1},
    "Uniform": {"lower": -1, "upper": 2},
    "VonMises": {"mu": 0.3, "kappa": 2},
    "Wald": {"mu": 2, "lam": 3},
    "Weibull": {"alpha": 2, "beta": 3},
    "Wishart": {"nu": 5, "V": COV},
    "ZeroSumNormal": {"sigma": 2, "shape": 3},
}
FINITE = {
    "Bernoulli": {"p": 0.3},
    "BetaBinomial": {"alpha": 2, "beta": 3, "n": 5},
    "Binomial": {"n": 5, "p": 0.3},
    "Categorical": {"p": [0.2, 0.3, 0.5]},
    "DirichletMultinomial": {"n": 4, "a": [2, 3]},
    "DiscreteUniform": {"lower": 2, "upper": 6},
    "HyperGeometric": {"N": 10, "k": 4, "n": 5},
    "Multinomial": {"n": 4, "p": [0.3, 0.7]},
    "OrderedLogistic": {"eta": 0.3, "cutpoints": [-1.0, 1.0]},
    "OrderedMultinomial": {"eta": 0.3, "cutpoints": [-1.0, 1.0], "n": 3},
    "OrderedProbit": {"eta": 0.3, "cutpoints": [-1.0, 1.0]},
    "ZeroInflatedBinomial": {"psi": 0.6, "n": 5, "p": 0.3},
}
# Infinitely many point masses, which no prior can be summed over.
COUNTS = {
    "DiscreteWeibull": {"q": 0.7, "beta": 1.5},
    "Geometric": {"p": 0.4},
    "HurdleNegativeBinomial": {"psi": 0.6, "mu": 2, "alpha": 3},
    "HurdlePoisson": {"psi": 0.6, "mu": 2},
    "NegativeBinomial": {"mu": 2, "alpha": 3},
    "Poisson": {"mu": 2},
    "ZeroInflatedNegativeBinomial": {"psi": 0.6, "mu": 2, "alpha": 3},
    "ZeroInflatedPoisson": {"psi": 0.6, "mu": 2},
}
POINT_MASS = {
    "Censored": {"dist": lambda: pm.Normal.dist(0.3, 2), "lower": 0, "upper": None},
    "DiracDelta": {"c": 0.5},
    "HurdleGamma": {"psi": 0.6, "alpha": 3, "beta": 2},
    "HurdleLogNormal": {"psi": 0.6, "mu": 0.3, "sigma": 0.7},
}
IMPROPER = {"Flat": {}, "HalfFlat": {}, "ICAR": {"W": CHAIN}}
NOT_SWEPT = {
    *("Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"),  # base classes
    *("DensityDist", "Lognormal", "WishartBartlett"),  # other names for those above
    *("CustomDist", "Simulator"),  # the user's own, as in `tests/evidence/test_priors.py`
    "PolyaGamma",  # its density is another package's
}
GROUPS = CONTINUOUS, FINITE, COUNTS, POINT_MASS, IMPROPER
ARGUMENTS = {name: arguments for group in GROUPS for name, arguments in group.items()}


def arguments(family):
    given = ARGUMENTS[family].items()
    return {k: v() if callable(v) and k != "sde_fn" else v for k, v in given}


def evidence(**options):
    return pmc.log_evidence(random_seed=0, progressbar=False, **options)


def test_every_distribution_has_a_place():
    assert sorted([*itertools.chain(*GROUPS), *NOT_SWEPT]) == sorted(pm.distributions.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("family", CONTINUOUS)
def test_a_continuous_prior_integrates_to_1(family):
    with pm.Model():
        getattr(pm, family)("x", **arguments(family))
        found = evidence(method="importance")
    assert found.reliable
    assert found.mcse < 0.02
    assert_within_errors(found.value, found.mcse, 0, errors=4.5, slack=1e-4)


@pytest.mark.parametrize("family", FINITE)
def test_a_finite_prior_sums_to_1(family):
    with pm.Model():
        getattr(pm, family)("x", **arguments(family))
        assert evidence().value == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(
    ("group", "cause"),
    [(COUNTS, "finite range"), (POINT_MASS, "point mass"), (IMPROPER, "improper")],
)
def test_any_other_prior_is_refused_by_name(group, cause):
    for family in group:
        with pm.Model():
            getattr(pm, family)("x", **arguments(family))
            with pytest.raises(ValueError, match=f"'x'.*{cause}"):
                evidence()


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in CONTINUOUS if name != "LKJCholeskyCov"])
def test_a_continuous_clue_has_the_density_that_integrates_to_1(family):
    with pm.Model() as as_prior:
        value = pm.draw(getattr(pm, family)("x", **arguments(family)), random_seed=0, mode=QUICK)
    with pm.Model():
        pmc.CompositePotential("pool", pmc.Clue("x", dist(family), value))
        as_clue = evidence().value
    assert np.isfinite(as_clue)
    assert as_clue == pytest.approx(pmc.log_evidence(pm.observe(as_prior, {"x": value})).value)


def dist(family):
    return getattr(pm, family).dist(**arguments(family))


@pytest.mark.parametrize("family", FINITE | COUNTS)
def test_a_discrete_clue_sums_to_1(family):
    clue, values = dist(family), np.arange(80)
    if clue.ndim:
        values = np.array(list(itertools.product(range(5), repeat=clue.type.shape[0])))
    with pm.Model() as model:
        pmc.CompositePotential("pool", pmc.Clue("x", clue, values))
    terms = model.compile_logp(sum=False, mode=QUICK)({})[0]
    assert logsumexp(terms) == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("family", ["Censored", "HurdleGamma", "HurdleLogNormal"])
def test_a_clue_with_a_point_mass_at_0_integrates_to_1(family):
    def model_of(values):
        with pm.Model() as model:
            pmc.CompositePotential("pool", pmc.Clue("x", dist(family), values))
        return model

    grid = np.geomspace(1e-8, 100, 20_001)
    density = np.exp(model_of(grid).compile_logp(sum=False, mode=QUICK)({})[0])
    total = np.exp(log_likelihood(model_of(0.0))) + np.trapezoid(density, grid)
    assert total == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("family", IMPROPER)
def test_an_improper_clue_has_no_evidence(family):
    with pm.Model():
        pmc.CompositePotential("pool", pmc.Clue("x", dist(family), [0.5, 0.1, 0.2]))
        with pytest.raises(ValueError, match=r"'x' is improper"):
            evidence()
