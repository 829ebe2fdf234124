"""`SuperCompositeEvidence` as a PyMC distribution: what it shows, and what it draws."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import softmax

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, sample

THETAS, PRIOR = {"none": 0.0, "some": 1.0, "much": 3.0}, np.array([0.5, 0.3, 0.2])
MEANS = np.array(list(THETAS.values()))
Z = np.array([[0.9, 0.2], [0.1, np.nan], [1.4, 0.6], [0.3, 0.5]])
LABELS = ["none", "much", None, None]
FORMS = {
    "vector": {},
    "matrix": {"weights": [[0.9, 0.3], [0.1, 0.7]]},
    "per replicate": {"per_replicate": True, "observed": LABELS},
}
SILENT = {"random_seed": 0, "compile_kwargs": {"mode": QUICK}}


def clues(theta):
    bias = pm.Normal("bias", theta / 10 if clues.prior_varies else 0, 0.5)
    return pmc.Clue("z", pm.Normal.dist(theta + bias, 1), Z, dims=("row", "test"), clue_axis=1)


def build(form):
    clues.prior_varies = form != "per replicate"
    with pm.Model() as model:
        pmc.SuperCompositeEvidence(
            "level", clues, THETAS, prior=PRIOR, progressbar=False, **FORMS[form]
        )
    return model


def assert_mixture(draws, shares, means, variances):
    mean = shares @ means
    assert_moments(draws, mean, shares @ (variances + means**2) - mean**2)


@pytest.mark.parametrize("form", FORMS)
def test_diagram_repr_and_data(form):
    model = build(form)
    assert "bias ~ Normal(0, 0.5)" in model.str_repr()
    assert "bias -> z" in pm.model_to_graphviz(model).source
    assert not model.potentials
    with pytest.raises(ValueError, match="cannot be replaced"):
        pm.observe(model, {"z": np.ones((4, 2))}).logp()


@pytest.mark.parametrize("form", FORMS)
def test_prior_draws(form):
    drawn = pm.sample_prior_predictive(2000, build(form), **SILENT)
    np.testing.assert_array_equal(drawn["observed_data"]["z"], Z)
    z, means = drawn["prior_predictive"]["z"], MEANS * (1.1 if clues.prior_varies else 1)
    assert_mixture(z[..., 2, 0], PRIOR, means, 1.25)
    # One θ serves all of a replicate's clues, so their difference is free of it.
    assert_moments(z[..., 2, 0] - z[..., 2, 1], 0, 2)
    if form == "per replicate":
        assert_moments(z[..., 1, 1], 3, 1.25)
    else:
        theta = drawn["prior"]["level"]
        assert_mixture(theta, PRIOR, np.arange(3), 0)
        assert_moments(z[..., 0, 0] - means[theta], 0, 1.25)


def test_hypotheses_of_other_families_draw_from_their_own():
    def either(theta):
        rate = pm.Gamma("rate", 8, 4)
        own = pm.Poisson.dist(rate) if theta else pm.Binomial.dist(1, rate / (1 + rate) * 0 + 0.5)
        return [pmc.Clue("n", own, [1, 0, np.nan])]

    with pm.Model():
        pmc.SuperCompositeEvidence("kind", either, [0, 1], progressbar=False)
        drawn = pm.sample_prior_predictive(2000, **SILENT)
    assert_mixture(
        drawn["prior_predictive"]["n"][..., 2],
        np.full(2, 0.5),
        np.array([0.5, 2]),
        np.array([0.25, 2.5]),
    )


@pytest.mark.slow
def test_posterior_draws_take_theta_first():
    model = build("vector")
    idata = sample(model, draws=2000)
    z = pm.sample_posterior_predictive(idata, model, random_seed=0, progressbar=False)
    count, mean = np.isfinite(Z).sum() / 2, np.nanmean(Z)
    shares = softmax(
        np.log(PRIOR) + stats.norm.logpdf(mean, 1.1 * MEANS, np.sqrt(0.25 + 1 / count))
    )
    centres = (4 * 1.1 * MEANS + count * mean) / (4 + count)
    assert_mixture(z["posterior_predictive"]["z"][..., 1, 1], shares, centres, 1 + 1 / (4 + count))
    assert list(pmc.nuisance_draws(idata)["posterior"]) == ["bias"]
    with pytest.raises(ValueError, match="per_replicate=True"):
        pmc.loo(idata, model=model)


def test_what_would_be_wrong_is_refused():
    model = build("vector")
    with pytest.raises(ValueError, match="per_replicate=True"):
        pmc.calibrate(model)
    start = {"level_quantile": np.array(1001.0), "level_whitened": np.zeros(1)}
    with pytest.raises(ValueError, match="cannot be sampled from its prior"):
        model.compile_logp(mode=QUICK)(start)


@pytest.mark.parametrize("labelled", [200, 100])
def test_a_theta_per_replicate_can_be_calibrated(labelled):
    rng, truth = np.random.default_rng(0), np.arange(200) % 2
    z = np.repeat(rng.normal(12 * truth + 0.3, 1)[:, None], 3, axis=1)
    with pm.Model() as model:
        pmc.SuperCompositeEvidence(
            "kind",
            lambda j: pmc.Clue("z", pm.Normal.dist(12 * j + pm.Normal("bias"), 1), z, clue_axis=1),
            [0, 1],
            per_replicate=True,
            observed=[*truth[:labelled], *[None] * (200 - labelled)],
            prior=[1, 1],
            fit_weights=1,
            progressbar=False,
        )
    for form in model, model.copy():
        fit = pmc.calibrate(form, progressbar=False).godambe
        assert fit.se["bias"] == pytest.approx(np.std(z[:, 0] - 12 * truth) / 200**0.5)
