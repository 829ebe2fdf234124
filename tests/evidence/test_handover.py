"""The default method hands over to SMC, and a method that is named does not."""

import math
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.compile.ops import wrap_py
from scipy import integrate, stats
from scipy.special import logsumexp

import pymc_composite as pmc
from pymc_composite.evidence import methods
from pymc_composite.evidence.estimate import BATCHES, Estimate
from pymc_composite.evidence.methods import Referral
from tests.helpers import assert_within_errors

QUIET = {"random_seed": 0, "progressbar": False}
READINGS = np.array([3, 3.2, 2.8])


def assert_by_smc(found, truth, largest_error=0.05):
    assert (found.method, found.reliable) == ("smc", True)
    assert found.mcse < largest_error
    assert_within_errors(found.value, found.mcse, truth)


def power_of_m(power, readings=READINGS):
    return pmc.Clue("z", pm.Normal.dist(pm.Normal("m", 0, 3) ** power, 0.2), readings)


def by_quadrature(power, readings=READINGS, prior=stats.norm(0, 3).pdf):  # noqa: B008
    m = np.linspace(-6, 6, 60_001)
    likelihood = stats.norm.pdf(readings[:, None], m**power, 0.2).prod(axis=0)
    return np.log(integrate.trapezoid(prior(m) * likelihood, m))


def clusters(count):
    """Groups so far apart that each assignment of them to the components is a normal integral."""
    groups = np.random.default_rng(0).normal(
        12 * np.arange(count) - 6 * (count - 1), 1, (10, count)
    )
    each = stats.multivariate_normal(np.zeros(10), np.eye(10) + 20**2).logpdf(groups.T).sum()
    return groups.ravel(), each + np.log(math.factorial(count))


def test_a_mixture_of_three_normals_counts_all_six_labellings():
    y, truth = clusters(3)
    with pm.Model():
        pm.NormalMixture("y", np.ones(3) / 3, pm.Normal("mu", 0, 20, shape=3), 1, observed=y)
        found = pmc.log_evidence(**QUIET)
    assert_by_smc(found, truth - 30 * np.log(3))
    assert found.diagnostics["modes"] == 6
    assert "several modes" in found.diagnostics["handed_over"]


@pytest.mark.slow
def test_a_first_search_finds_few_of_24_labellings_and_smc_all():
    y, truth = clusters(4)
    with pm.Model():
        shares = pm.Dirichlet("shares", np.ones(4))
        pm.NormalMixture("y", shares, pm.Normal("mu", 0, 20, shape=4), 1, observed=y)
        found = pmc.log_evidence(**QUIET)
    orders = stats.multinomial.logpmf([10] * 4, 40, [0.25] * 4) + 40 * np.log(4)
    assert_by_smc(found, truth + stats.dirichlet_multinomial.logpmf([10] * 4, [1] * 4, 40) - orders)


@pytest.mark.slow
def test_too_many_modes_are_refused():
    with pm.Model(), pytest.raises(ValueError, match=r"over 256 modes.*ordered"):  # noqa: PT012
        pm.Normal("z", pm.Normal("m", 0, 3, shape=9) ** 2, 0.2, observed=np.full(9, 3.0))
        pmc.log_evidence(**QUIET)


@pytest.fixture(scope="module")
def odds():
    return pmc.hypothesis_odds(power_of_m, [1, 2], **QUIET)


def test_odds_weigh_both_roots(odds):
    truth = 1 / (1 + np.exp(by_quadrature(1) - by_quadrature(2)))
    assert truth == pytest.approx(0.446, abs=1e-3)
    assert odds.reliable.all()
    assert odds.summary()["method"].tolist() == ["null", "smc/bridge"]
    assert odds.probability_mcse[1] < 0.01
    assert_within_errors(odds.probability[1], odds.probability_mcse[1], truth)


def test_the_draws_of_smc_are_made_again_and_workers_agree(odds):
    with ThreadPoolExecutor(2) as threads:
        kept = pmc.hypothesis_odds(power_of_m, [1, 2], keep_draws=True, executor=threads, **QUIET)
    xr.testing.assert_equal(kept.log_bayes_factor, odds.log_bayes_factor)
    for power, tree in odds.submodel(2).items():
        xr.testing.assert_equal(tree, kept.submodel(2)[power])
    assert (kept.submodel(2)[2]["posterior"]["m"] > 0).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_processes_hand_over_too():
    thetas = [1.5, 2.5, 3.5]

    def clues(factor):
        return pmc.Clue("z", pm.Normal.dist(factor * pm.Normal("m", 0, 3) ** 2, 0.2), READINGS)

    alone, shared = (pmc.hypothesis_odds(clues, thetas, cores=n, **QUIET) for n in (1, 2))
    assert alone.summary()["method"].tolist() == ["null", "smc", "smc"]
    xr.testing.assert_identical(alone.to_datatree(), shared.to_datatree())


def test_a_target_error_is_met_by_smc(odds):
    target = float(odds.mcse[1]) / 2
    found = pmc.hypothesis_odds(power_of_m, [1, 2], target_mcse=target, **QUIET)
    assert found.mcse[1] < target
    truth = by_quadrature(2) - by_quadrature(1)
    assert_within_errors(found.log_bayes_factor[1], found.mcse[1], truth)


def test_cases_whose_training_data_leave_two_modes():
    def clues(shift, case):
        m = pm.Normal("m", 0, 3)
        pm.Normal("training", m**2, 0.2, observed=READINGS)
        return pmc.Clue("z", pm.Normal.dist(shift * m, 1), case)

    def exact(shift, case):
        return by_quadrature(2, prior=lambda m: stats.norm.pdf([m / 3, case - shift * m]).prod(0))

    found = pmc.hypothesis_odds(clues, [0.0, 1.0], cases=[0.3, -1.0], **QUIET)
    assert found.reliable.all()
    truth = [exact(1, case) - exact(0, case) for case in (0.3, -1.0)]
    assert_within_errors(found.log_bayes_factor[:, 1], found.mcse[:, 1], truth)


def test_a_named_bridge_stays_the_bridge():
    with pytest.warns(pmc.CompositeWarning, match="several modes"):
        found = pmc.hypothesis_odds(power_of_m, [1, 2], method="bridge", **QUIET)
    assert found.summary().loc[2, ["method", "reliable"]].tolist() == ["bridge", False]


def test_given_draws_of_one_mode():
    draws = np.random.default_rng(0).normal(3**0.5, 0.2 / 6, (2, 500))
    with pm.Model():
        pmc.CompositePotential("pool", power_of_m(2))
        found = pmc.log_evidence(idata=az.from_dict({"posterior": {"m": draws}}), **QUIET)
    assert_by_smc(found, by_quadrature(2))


def test_a_flat_prior_with_two_modes():
    with pm.Model():
        pm.Normal("z", (pm.Flat("m") - 0.5) ** 2, 0.2, observed=READINGS)
        found = pmc.log_evidence(allow_improper="m", **QUIET)
    assert_by_smc(found, by_quadrature(2, prior=np.ones_like))


@pytest.mark.slow
def test_a_funnel_is_not_passed_off_as_settled_by_smc():
    with pm.Model():
        effects = pm.Normal("effects", 0, pm.HalfCauchy("tau", 5), shape=3)
        pm.Normal("y", effects, 10, observed=[8, -3, 7])
        with pytest.warns(pmc.CompositeWarning, match="non-centre.*SMC was not tried.*funnel"):
            assert pmc.log_evidence(**QUIET).method == "bridge"
        with pytest.warns(pmc.CompositeWarning, match="funnel"):
            assert not pmc.log_evidence(method="smc", **QUIET).reliable


@pytest.mark.slow
def test_smc_reaches_a_hierarchy_whose_spread_is_far_out_in_its_prior():
    y = np.random.default_rng(0).normal(0, 28, 25)
    with pm.Model():
        pm.Normal("y", pm.HalfCauchy("tau", 5) * pm.Normal("effects", shape=25), 13, observed=y)
        found = pmc.log_evidence(max_iterations=1, **QUIET)
    tau = np.linspace(0, 100, 2001)
    joint = stats.halfcauchy.pdf(tau, 0, 5) * stats.norm.pdf(y[:, None], 0, np.hypot(tau, 13)).prod(
        0
    )
    assert_by_smc(found, np.log(integrate.trapezoid(joint, tau)), largest_error=0.15)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_density_with_no_gradient():
    opaque = wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.asarray(2 * x))
    with pm.Model():
        pm.Normal("z", opaque(pm.Normal("m")), 1, observed=1.0)
        assert_by_smc(pmc.log_evidence(**QUIET), stats.norm.logpdf(1, 0, 5**0.5))


def test_a_written_prior_with_two_modes_is_accepted():
    def logp(value):
        return pt.logsumexp(pm.logp(pm.Normal.dist([-2, 4], 0.5), value)) - np.log(2)

    with pm.Model():
        pm.Normal("z", pm.CustomDist("m", logp=logp), 2, observed=1.0)
        found = pmc.log_evidence(**QUIET)
    truth = logsumexp(stats.norm.logpdf(1, [-2, 4], 4.25**0.5)) - np.log(2)
    assert_by_smc(found, truth)


def test_two_modes_among_too_many_parameters_are_refused():
    with pm.Model():
        pmc.CompositePotential("pool", power_of_m(2))
        pm.Normal("others", shape=70)
        with pytest.raises(ValueError, match=r"several modes.*71 parameters.*ordered"):
            pmc.log_evidence(**QUIET)


@pytest.mark.parametrize(
    ("declare", "allowed", "reason"),
    [
        (lambda: pm.Normal("m", shape=40), None, "with 40 parameters"),
        (lambda: pm.Flat("m"), "m", "may be infinite"),
    ],
)
def test_where_smc_cannot_help_the_bridge_keeps_its_doubt(declare, allowed, reason):
    with pm.Model():
        pm.Normal("z", declare().sum(), observed=1.0)
        with pytest.warns(pmc.CompositeWarning, match=f"did not converge.*{reason}"):
            found = pmc.log_evidence(max_iterations=1, allow_improper=allowed, **QUIET)
    assert (found.method, found.reliable) == ("bridge", False)


@pytest.mark.parametrize(
    ("value", "doubts", "method", "reliable"),
    [
        (0.1, (), "smc", True),
        (-3, (), "bridge", False),
        (0.1, ("Rough.",), "bridge", False),
        (3, ("Rough.",), "smc", False),
    ],
)
def test_the_choice_between_two_estimates(value, doubts, method, reliable, monkeypatch):
    batches = np.resize([0.3, -0.3], BATCHES)
    monkeypatch.setattr(methods, "smc", lambda *_: Estimate(value, batches, "smc", doubts))
    bridged = Estimate(0.0, batches, "bridge", ("Divergences.",))
    found = methods.hand_over(None, None, Referral("Divergences.", None, bridged))
    assert (found.method, not found.doubts) == (method, reliable)
