"""After any transform of a model, its pool and calibration come along or the call is refused."""

import cloudpickle
import loky
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pymc.model.fgraph import clone_model
from pymc.model.transform.basic import prune_vars_detached_from_observed
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from scipy import stats

import pymc_composite as pmc
from pymc_composite.model.record import constants_of
from tests.helpers import QUICK, assert_moments, log_likelihood, sample

RNG = np.random.default_rng(0)
# The clues lie along the first axis, where a model that had lost its record would see replicates.
Z = RNG.normal(1, 1, 40) + RNG.normal(0, 0.2, (25, 40))
SE = Z.mean(axis=0).std(ddof=1) / np.sqrt(40)
SD = SE * stats.t.ppf(0.975, 39) / stats.norm.ppf(0.975)  # of the calibrated posterior
QUIET = {"progressbar": False}


def plain(prefix="", weights=None):
    with pm.Model() as model, pm.Model(prefix):
        pm.Normal("idle")
        dist = pm.Normal.dist(pm.Normal("mu", 0, 100), pm.Data("sd", 2.0))
        clue = pmc.Clue("z", dist, pm.Data("values", Z), clue_axis=0)
        pmc.CompositePotential("pool", clue, weights and weights())
    return model


def with_the_same_data(model):
    pm.set_data({"values": Z.copy()}, model=model)
    return model


TRANSFORMS = {
    "copy": lambda model: model.copy(),
    "clone": clone_model,
    "do": lambda model: pm.do(model, {"idle": 0.0}),
    "do and prune": lambda model: pm.do(model, {"idle": 0.0}, prune_vars=True),
    "prune": prune_vars_detached_from_observed,
    "observe": lambda model: pm.observe(model, {"z": Z}),
    "set_data": with_the_same_data,
    "freeze data": freeze_dims_and_data,
    "freeze model": freeze_model,
    "untransform": remove_value_transforms,
    "pickle": lambda model: cloudpickle.loads(cloudpickle.dumps(model)),
}
WEIGHTS = {
    "fixed": None,
    "data": lambda: pm.Data("w", np.full(25, 1 / 25)),
    "derived": lambda: pm.Data("w", np.full(25, 2 / 25)) / 2,
}


def at(model, mu):
    return log_likelihood(model, **{v.name: mu for v in model.value_vars})


def draws_for(model):
    """Exact draws, with the groups that a sampler would add."""
    mu = np.random.default_rng(1).normal(Z.mean(), SD, (2, 500))
    posterior = {v.name: (("chain", "draw"), mu) for v in model.free_RVs}
    posterior = pm.compute_deterministics(
        xr.Dataset(posterior, {"chain": [0, 1], "draw": range(500)}),
        model=model,
        extend_dataset=True,
        compile_kwargs={"mode": QUICK},
        **QUIET,
    )
    observed = xr.Dataset({"z": (("z_dim_0", "z_dim_1"), Z)})
    groups = {"observed_data": observed, "constant_data": constants_of(model)}
    return xr.DataTree.from_dict({"posterior": posterior, **groups})


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_pool_comes_along(transform, weights):
    model = TRANSFORMS[transform](plain(weights=WEIGHTS[weights]))
    assert pmc.calibrate(model, **QUIET).godambe.se["mu"] == pytest.approx(SE)
    idata = draws_for(model)
    assert pmc.loo(idata, model=model, **QUIET).n_data_points == 40
    assert pmc.clue_contributions(idata, model=model, **QUIET)["weight"].sum() == pytest.approx(1)


@pytest.mark.parametrize("method", ["curvature", "magnitude"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_calibration_comes_along(transform, method):
    model = TRANSFORMS[transform](pmc.calibrate(plain(), method=method, **QUIET))
    assert at(model, Z.mean()) - at(model, Z.mean() + SD) == pytest.approx(0.5)
    assert pmc.check_calibration(draws_for(model), model)["se"].item() == pytest.approx(SD)
    for verb in pmc.log_evidence, pmc.calibrate:
        with pytest.raises(ValueError, match="is calibrated"):
            verb(model)


def with_new(name, value):
    def change(model):
        pm.set_data({name: value}, model=model)
        return model

    return change


CHANGES = {
    "observe": lambda model: pm.observe(model, {"z": Z + 5}),
    "set the observations": with_new("values", Z + 5),
    "set a parameter": with_new("sd", 3.0),
    "do the observations": lambda model: pm.do(model, {"values": Z + 5}),
    "do a parameter": lambda model: pm.do(model, {"sd": 3.0}),
    "set and freeze": lambda model: freeze_dims_and_data(with_new("sd", 3.0)(model)),
    "copy and set": lambda model: with_new("sd", 3.0)(model.copy()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_data_void_a_calibration(change):
    model = CHANGES[change](pmc.calibrate(plain(), **QUIET))
    with pytest.raises(ValueError, match="Calibrate it again"):
        model.logp()  # before any sampler has it


@pytest.mark.parametrize("change", CHANGES)
def test_other_data_void_the_draws(change):
    model = plain()
    idata = draws_for(model)
    with pytest.raises(ValueError, match="not what these draws were fitted to"):
        pmc.loo(idata, model=CHANGES[change](model), **QUIET)


def two_clues():
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 10))
        pmc.CompositePotential("pool", [pmc.Clue(k, dist, Z[i]) for i, k in enumerate("ab")])
    return model


def test_fixing_a_parameter_gives_the_calibrated_conditional():
    model = pmc.calibrate(two_clues(), **QUIET)
    wanted = log_likelihood(model, mu=1.2, sigma_log__=0.1)
    assert at(pm.do(model, {"sigma": np.exp(0.1)}), 1.2) == pytest.approx(wanted)


def with_one_more(model):
    with model:
        pm.Normal("c", model["mu"], observed=Z[2])
    return model


OTHER_OBSERVED = {
    "a": lambda model: pm.do(model, {"a": Z[0]}),
    "b": lambda model: pm.do(model, {"b": Z[1]}, prune_vars=True),
    "c": with_one_more,
    "sigma": lambda model: pm.observe(model, {"sigma": 1.0}),
}


@pytest.mark.parametrize("name", OTHER_OBSERVED)
def test_fixing_or_adding_an_observed_variable_voids_a_calibration(name):
    model = OTHER_OBSERVED[name](pmc.calibrate(two_clues(), **QUIET))
    for use in model.logp, lambda: pmc.check_calibration(draws_for(model), model):
        with pytest.raises(ValueError, match=f"'{name}' came or went"):
            use()


@pytest.mark.parametrize("sampler", ["nutpie", "pymc", "numpyro"])
def test_every_sampler_names_the_cause(sampler):
    model = OTHER_OBSERVED["a"](pmc.calibrate(two_clues(), **QUIET))
    with pytest.raises(ValueError, match="'a' came or went"):
        sample(model, nuts_sampler=sampler)
    with pytest.raises(ValueError, match="Calibrate it again"):
        sample(CHANGES["set a parameter"](pmc.calibrate(plain(), **QUIET)), nuts_sampler=sampler)
    with pytest.raises(ValueError, match="weights"):
        sample(with_new("w", np.ones(25))(plain(weights=WEIGHTS["data"])), nuts_sampler=sampler)


def test_a_free_variable_may_be_added_for_predictions():
    model = pmc.calibrate(plain(), **QUIET)
    before = at(model, 1.0)
    with model:
        pm.HalfNormal("new", model["mu"] ** 2)
    assert at(model, 1.0) == before


def test_a_calibrated_models_data_are_no_constants_of_its_graphs():
    """Numba writes constants into its cache on disk."""
    model = pmc.calibrate(plain(), **QUIET)
    roots = graph_inputs([model.logp(), model["z"]])
    assert not [x for x in roots if isinstance(x, Constant) and np.isin(Z[0, :3], x.data).any()]


def test_a_pool_that_has_lost_a_clue_keeps_the_other():
    fit = pmc.godambe(pm.do(two_clues(), {"b": Z[1]}, prune_vars=True), **QUIET)
    assert fit.se["mu"] == pytest.approx(Z[0].std(ddof=1) / np.sqrt(40))


def test_nesting():
    assert pmc.calibrate(plain("inner"), **QUIET).godambe.se["inner::mu"] == pytest.approx(SE)


def test_a_copy_keeps_its_sandwich_errors():
    assert pmc.calibrate(plain(), **QUIET).copy().godambe.se["mu"] == pytest.approx(SE)


def in_another_process(pickled):
    model, calibrated = cloudpickle.loads(pickled)
    fall = at(calibrated, Z.mean()) - at(calibrated, Z.mean() + SD)
    return pmc.godambe(model, **QUIET).se["mu"], calibrated.godambe.se["mu"], fall


@pytest.mark.slow
def test_a_spawned_process():
    pickled = cloudpickle.dumps((plain(), pmc.calibrate(plain(), **QUIET)))
    with loky.ProcessPoolExecutor(1) as executor:
        found = executor.submit(in_another_process, pickled).result()
    assert found == pytest.approx((SE, SE, 0.5))


@pytest.mark.slow
def test_jax():
    model = pmc.calibrate(plain(), **QUIET)
    idata = sample(model, nuts_sampler="numpyro")
    assert_moments(idata["posterior"]["mu"], Z.mean(), SD**2)
    assert pmc.loo(idata, model=model, **QUIET).n_data_points == 40
    logp = model.compile_logp(vars=model.observed_RVs, mode="JAX")
    point = {"mu": np.array(Z.mean()), "idle": np.array(0.0)}
    assert logp(point) == pytest.approx(stats.norm.logpdf(Z, Z.mean(), 2).sum() / 25)
    pm.set_data({"sd": 3.0}, model=model)
    assert np.isnan(logp(point))
