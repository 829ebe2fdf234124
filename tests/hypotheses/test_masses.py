"""A probability may not be weighed against a density."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_composite as pmc

COUNTS = np.array([0, 2, 5])


def odds_between(null, rival, values=COUNTS):
    def clues(make):
        return pmc.Clue("z", make(), values)

    found = pmc.hypothesis_odds(clues, {"null": null, "rival": rival}, progressbar=False)
    return found.log_bayes_factor.values[1]


def poisson():
    return pm.Poisson.dist(2)


def normal():
    return pm.Normal.dist(2, 2)


def rounded():
    return pm.CustomDist.dist(
        2.0, dist=lambda mu, size: pm.math.round(pm.Normal.dist(mu, size=size))
    )


def censored(upper=5):
    return pm.Censored.dist(normal(), None, upper)


def hurdle():
    return pm.HurdleGamma.dist(0.5, 2, 1)


@pytest.mark.parametrize("rival", [poisson, rounded, censored, hurdle])
def test_a_mass_against_a_density_is_refused(rival):
    with pytest.raises(ValueError, match=r"'z' is discrete under one.*units"):
        odds_between(normal, rival)


@pytest.mark.parametrize("per_replicate", [False, True])
def test_and_inside_a_model(per_replicate):
    with pm.Model() as model, pytest.raises(ValueError, match="discrete under one"):
        pmc.SuperCompositeEvidence(
            "family",
            lambda make: pmc.Clue("z", make(), COUNTS),
            {"normal": normal, "poisson": poisson},
            per_replicate=per_replicate,
        )
    assert not model.named_vars


def test_the_remedy_of_rounding_works():
    masses = stats.norm.cdf(COUNTS + 0.5, 2) - stats.norm.cdf(COUNTS - 0.5, 2)
    truth = (np.log(masses) - stats.poisson.logpmf(COUNTS, 2)).sum()
    assert odds_between(poisson, rounded) == pytest.approx(truth)


def test_a_mass_that_no_observation_meets_is_no_fault():
    assert odds_between(normal, lambda: censored(6)) == pytest.approx(0)
    values = np.array([1.0, np.nan, 2.5])
    truth = np.nansum(stats.gamma.logpdf(values, 2) + np.log(0.5) - stats.norm.logpdf(values, 2, 2))
    assert odds_between(normal, hurdle, values) == pytest.approx(truth)
