"""Each clue's own posterior, against the conjugate formula."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_composite as pmc


def pooled_model():
    rng = np.random.default_rng(0)
    a, b = rng.normal([0, 2, 4], size=(12, 3)), rng.normal(size=12)
    a[:4, 1] = np.nan
    with pm.Model() as model:
        mu = pm.Normal("mu")
        pm.Normal("outside", mu, 1, observed=[1.0])
        clues = [
            pmc.Clue("a", pm.Normal.dist(mu, 1), a, clue_axis=1),
            pmc.Clue("b", pm.Normal.dist(mu, 1), b),
        ]
        pmc.CompositePotential("pool", clues, weights=pm.Data("w", [0.5, 0.25, 0, 0.25]))
    return model, np.c_[a, b]


@pytest.mark.slow
def test_each_posterior_is_conjugate_whatever_the_weights():
    model, z = pooled_model()
    found = pmc.clue_posteriors(model, random_seed=0, progressbar=False)
    fits = [found["clue_posterior"]["mu"].isel(own_clue=i) for i in range(4)]
    weights = [[0.5, 0.25, 0, 0.25], *np.eye(4)]
    for draws, w in zip([found["posterior"]["mu"], *fits], weights, strict=True):
        precision = 2 + np.isfinite(z).sum(axis=0) @ w
        mean = (1 + np.nansum(z, axis=0) @ w) / precision
        assert abs(draws.mean() - mean) < 4 * az.mcse(draws)
        assert abs(draws.std() - precision**-0.5) < 4 * az.mcse(draws, method="sd")
    assert found["clue_stats"]["reliable"].all()


@pytest.mark.parametrize(
    ("options", "message"), [({"name": "other"}, "one of the pools"), ({"clues": ["c"]}, "among")]
)
def test_unknown_names_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pmc.clue_posteriors(pooled_model()[0], **options)
