"""A calibrated model differs from the user's only in its likelihood."""

import copy

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_model

import pymc_composite as pmc
from pymc_composite._pymc.copying import copy_model
from pymc_composite.model.potential import geometry_of, replicate_labels

Z = np.random.default_rng(0).normal(size=(40, 2))


def calibrate(model, **options):
    return pmc.calibrate(model, progressbar=False, **options)


def awkward():
    """`clone_model` would refuse this model, or change it."""
    with pm.Model("study", coords={"side": ["l", "r"]}, check_bounds=False) as model:
        sd = pm.HalfNormal("sd", initval=0.7)
        with pm.Model("inner"):
            mu = pm.Normal("mu", initval=pm.Data("start", 0.25))
        pm.Deterministic("twice", 2 * sd)
        pm.Deterministic("shifted", mu + np.ones((3, 2)), dims=(None, "side"))
        pm.Normal("z", mu, sd, observed=pm.Data("values", Z))
    model.note = "kept"
    return model


@pytest.mark.parametrize("make", [copy_model, calibrate, lambda m: copy.deepcopy(calibrate(m))])
def test_all_else_is_kept(make):
    model = awkward()
    before = model.logp().eval(model.initial_point(), mode="FAST_COMPILE")
    new = make(model)
    for kind in "free_RVs", "observed_RVs", "deterministics", "value_vars":
        assert [x.name for x in getattr(new, kind)] == [x.name for x in getattr(model, kind)]
    assert (new.name, new.check_bounds, new.note) == ("study", False, "kept")
    assert (new.coords, new.named_vars_to_dims) == (model.coords, model.named_vars_to_dims)
    assert new.sd is new["sd"] is not model["sd"]
    assert new["sd"].str_repr() == model["sd"].str_repr()
    assert new.initial_point() == model.initial_point()
    new.set_data("study::values", Z + 1)
    new.set_data("study::inner::start", 3.0)
    assert new.initial_point()["study::inner::mu"] == 3
    assert model.logp().eval(model.initial_point(), mode="FAST_COMPILE") == before


def test_pymc_still_cannot_make_this_copy():
    """Once it can, `copy_model` should be built on it."""
    model = awkward()
    with pytest.raises(NotImplementedError, match="initial_values"):
        clone_model(model)
    for rv in model.free_RVs:
        model.set_initval(rv, None)
    with pytest.raises(AssertionError):  # at the dim that is None
        clone_model(model)


def test_a_frozen_model_gives_one_that_is_not():
    with pm.Model() as model:
        pm.Normal("z", pm.Normal("mu"), observed=Z)
    with calibrate(freeze_model(model)) as new:
        pm.Normal("more", new["mu"])
    assert new.godambe.estimate["mu"] == pytest.approx(Z.mean())


def test_the_labels_and_the_places_of_clues_are_kept():
    table = pd.DataFrame(np.c_[Z, Z[::-1]], index=pd.date_range("2020", periods=40))
    with pm.Model() as model:
        pairs = pmc.site_pairs(np.arange(4.0)[:, None])
        clue = pmc.pairwise_normal("z", table, mu=pm.Flat("mu"), sigma=1, corr=0, pairs=pairs)
        pmc.CompositePotential("pool", clue)
    new = calibrate(model)
    assert replicate_labels(new, "z").equals(table.index)
    assert geometry_of(new, "z").site_count == 4


def test_a_potential_in_the_likelihood_beside_weighted_rows_with_effects():
    rng, group = np.random.default_rng(0), np.arange(120) // 6
    y, other = rng.normal(size=20)[group] + rng.normal(size=(2, 120))
    with pm.Model() as model:
        mean = pm.Normal("u", pm.Normal("mu"), pm.HalfNormal("tau"), shape=20)[group]
        clue = pmc.Clue("y", pm.Normal.dist(mean), y)
        pmc.CompositePotential("pool", clue, sample_weight=rng.uniform(1, 3, 120))
        pm.Potential("other", -((other - mean) ** 2) / 2)
    new = calibrate(model, clusters=group, potentials="likelihood")
    assert np.isfinite(new.logp().eval(new.initial_point(), mode="FAST_COMPILE"))
