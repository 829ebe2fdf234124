"""A fit that an earlier release calibrated is read by its own record, and gives what it gave."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pymc_composite as pmc
from tests.saved.earlier_calibrations import CLUSTER, FITS, X, regression, sites

FOLDER = Path(__file__).parents[1] / "saved" / "calibrated-61b341c"
pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")


def then_and_now(name):
    idata = xr.load_datatree(FOLDER / f"{name}.nc")
    model = pmc.calibrate(FITS[name][0](), clusters=CLUSTER, progressbar=False)
    loo = pmc.loo(idata, model=model, pointwise=True, progressbar=False)
    return idata, model, np.loadtxt(FOLDER / f"{name}_loo.txt"), loo


@pytest.mark.parametrize("name", ["plain_sandwich", "few_clusters", "survey"])
def test_a_stretch(name):
    idata, model, (elpd, pareto_k), loo = then_and_now(name)
    if name == "few_clusters":  # whose record leaves out the shift of σ
        np.testing.assert_allclose(loo.elpd_i, elpd, rtol=0.03)
    else:
        np.testing.assert_allclose(loo.pareto_k, pareto_k, atol=1e-3)
    if name == "plain_sandwich":  # a survey's scores bore its weights unscaled
        np.testing.assert_allclose(loo.elpd_i, elpd, rtol=1e-4)
    table, se = pmc.check_calibration(idata, model), pd.read_csv(FOLDER / f"{name}_se.csv")["se"]
    assert table["agree"].all()
    np.testing.assert_allclose(table["se"], se, rtol=1e-4)


def test_a_power_of_unscaled_sample_weights():
    _, _, (_, pareto_k), loo = then_and_now("survey_magnitude")
    np.testing.assert_allclose(loo.pareto_k, pareto_k, atol=1e-3)


@pytest.mark.slow
def test_shared_effects_whose_record_has_no_directions():
    idata, model, (elpd, pareto_k), loo = then_and_now("shared_effects")
    is_sound = (pareto_k < 0.7) & (loo.pareto_k.to_numpy() < 0.7)
    assert is_sound.sum() > 3
    np.testing.assert_allclose(loo.elpd_i[is_sound], elpd[is_sound], rtol=0.04)
    # It is held to today's errors, by which its σ was too sure of itself.
    with pytest.warns(pmc.CompositeWarning, match="posterior sd of 'sigma'"):
        assert pmc.check_calibration(idata, model)["agree"]["b"]


@pytest.mark.parametrize("name", ["plain_sandwich", "few_clusters"])
def test_they_are_still_told_from_another_models(name):
    model = pmc.calibrate(regression(X[::-1]), clusters=CLUSTER, progressbar=False)
    with pytest.raises(ValueError, match="not this model's"):
        pmc.loo(xr.load_datatree(FOLDER / f"{name}.nc"), model=model, progressbar=False)


@pytest.mark.slow
def test_a_model_with_effects_is_told_from_another_too():
    idata = xr.load_datatree(FOLDER / "shared_effects.nc")
    with pytest.raises(ValueError, match="not this model's"):
        pmc.loo(idata, model=pmc.calibrate(sites(-X), clusters=CLUSTER, progressbar=False))
