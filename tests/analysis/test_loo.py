"""`loo` works in blocks. Its results are those of `az.loo` on the whole array, in less memory."""

import dataclasses
import tracemalloc

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_composite as pmc
from pymc_composite.analysis import log_likelihood, loo
from pymc_composite.model.record import constants_of


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in log_likelihood, loo:
        monkeypatch.setattr(module, "BLOCK_SIZE", 1500)


def fit(rows, weights, *, stored, draws=250, outlier=0):
    """A pool for each weight, with no data in row 1. Returns the unweighted terms too."""
    rng, names = np.random.default_rng(0), ["a", "b"][: len(weights)]
    z, mu = rng.normal(size=(len(weights), rows)), rng.normal(0, 0.1, (2, draws))
    z[:, 1], z[:, 4] = np.nan, z[:, 4] + outlier
    with pm.Model(coords={"row": range(rows)}) as model:
        dist = pm.Normal.dist(pm.Flat("mu"), 1)
        for name, values, weight in zip(names, z, weights, strict=True):
            clue = pmc.Clue(name, dist, values, dims="row")
            pmc.CompositePotential(f"pool_{name}", clue, weight, normalize=False)
    terms = np.nan_to_num(stats.norm.logpdf(z[:, None, None], mu[..., None]))
    groups = {"posterior": {"mu": mu}, "observed_data": dict(zip(names, z, strict=True))}
    if stored:
        groups["log_likelihood"] = {
            name: weight * x for name, weight, x in zip(names, weights, terms, strict=True)
        }
    idata = az.from_dict(groups, dims={name: ["row"] for name in names})
    idata["constant_data"] = constants_of(model)
    return idata, {"model": None if stored else model, "progressbar": False}, terms


def by_arviz(fitted, scored, dim, labels, pointwise):
    def labelled(terms):
        groups = {"log_likelihood": {"replicates": terms}}
        return az.from_dict(groups, dims={"replicates": [dim]}, coords={dim: labels})

    log_f = labelled(fitted)["log_likelihood"]["replicates"]
    reff = float(np.exp(log_f).azstats.ess(method="mean", relative=True).mean())
    log_weights, k = log_f.azstats.psislw(r_eff=reff, dim=["chain", "draw"])
    log_weights = log_weights.transpose(*log_f.dims)
    return az.loo(labelled(scored), pointwise, reff=reff, log_weights=log_weights, pareto_k=k)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("weights", [[2], [2, 0.5]], ids=["one pass", "two passes"])
def test_every_field_is_that_of_arviz(weights, stored):
    idata, options, terms = fit(20, weights, stored=stored)
    fitted, scored = np.tensordot(weights, terms, 1), terms.sum(axis=0)
    rows, clusters = np.delete(np.arange(20), 1), np.arange(20) % 5
    pairs = [
        (
            pmc.loo(idata, pointwise=True, **options),
            by_arviz(fitted[..., rows], scored[..., rows], "row", rows, True),
        ),
        (
            pmc.loo(idata, clusters=clusters, pointwise=False, **options),
            by_arviz(*np.stack([fitted, scored]) @ np.eye(5)[clusters], "cluster", range(5), False),
        ),
    ]
    for found, wanted in pairs:
        assert type(found) is type(wanted)
        for field in dataclasses.fields(wanted):
            ours, theirs = getattr(found, field.name), getattr(wanted, field.name)
            if isinstance(theirs, xr.DataArray):
                xr.testing.assert_allclose(ours, theirs, rtol=1e-8)
            elif isinstance(theirs, float):
                assert ours == pytest.approx(theirs, rel=1e-8)
            else:
                assert ours == theirs
    assert pairs[0][0].elpd_i.name == pairs[0][1].elpd_i.name


def test_arviz_warns_once_of_an_outlier_in_any_block():
    idata, options, _ = fit(20, [1], stored=True, outlier=60)
    with pytest.warns(UserWarning, match="Pareto") as caught:
        found = pmc.loo(idata, pointwise=True, **options)
    assert (len(caught), found.warning, found.pareto_k.idxmax()) == (1, True, 4)


@pytest.mark.parametrize("weights", [[2], [2, 0.5]], ids=["one pass", "two passes"])
def test_the_peak_is_within_twice_the_pointwise_array(weights):
    pmc.loo(fit(5, weights, stored=True)[0])  # so that imports do not count
    idata, options, terms = fit(60, weights, stored=True, draws=2000)
    tracemalloc.start()
    try:
        pmc.loo(idata, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * terms[0].nbytes


def test_the_fit_is_checked_against_its_model_once(monkeypatch):
    idata, options, _ = fit(20, [2, 0.5], stored=False)
    calls, check = [], log_likelihood.OwnRecord.of
    monkeypatch.setattr(log_likelihood.OwnRecord, "of", lambda *x: calls.append(x) or check(*x))
    pmc.loo(idata, **options)
    assert len(calls) == 1


@pytest.mark.parametrize("function", [pmc.loo, pmc.clue_contributions])
def test_stored_terms_of_other_draws_are_refused(function):
    idata = fit(20, [1], stored=True)[0]
    idata["posterior"] = idata["posterior"].isel(draw=slice(100, None))
    with pytest.raises(ValueError, match="does not have the chains and draws of the posterior"):
        function(idata)
