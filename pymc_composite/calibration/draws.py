"""Check and correct draws that already exist."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from scipy import linalg

from pymc_composite.calibration.godambe import analyse
from pymc_composite.distributions.calibrated import calibration_of
from pymc_composite.distributions.record import OPEN_FACED, constants_of
from pymc_composite.errors import listing, warn
from pymc_composite.evidence.given_draws import read_draws, variable_draws
from pymc_composite.likelihood import element_labels

# At this factor too narrow, a 95% interval covers 88% of the time.
MAX_FACTOR = 1.25
_KEPT_GROUPS = ("sample_stats", "observed_data", "prior", "prior_predictive")


def check_calibration(
    idata: xr.DataTree, model: pm.Model | None = None, *, clusters: Any = None, **options: Any
) -> pd.DataFrame:
    """Set each parameter's posterior standard deviation beside its sandwich error.

    Parameters
    ----------
    idata : DataTree
        Posterior draws.
    model : Model, optional
        The model that was sampled, by default the enclosing one. A calibrated one brings its own
        sandwich errors.
    clusters, **options
        As for `godambe`.

    Returns
    -------
    DataFrame
        ``sd`` with its ``sd_mcse``, the sandwich's ``se``, their ``ratio``, and whether they
        ``agree``: within a factor of 1.25, give or take two Monte Carlo errors.

    Warns
    -----
    CompositeWarning
        If any disagree.

    Examples
    --------
    >>> z = np.random.default_rng(0).normal(size=200)
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    ...     pmc.check_calibration(idata, progressbar=False)["agree"].tolist()
    [True]
    """
    model = pm.modelcontext(model).root
    free = {rv.name: rv for rv in model.free_RVs}
    values = variable_draws(idata, model, free)
    if not calibration_of(model):
        fit = analyse(model, clusters=clusters, **options).result
    elif not hasattr(model, "godambe"):
        raise ValueError(
            "This copy of a calibrated model has lost its sandwich errors. Pass the model that "
            "`pmc.calibrate` returned, or the plain one."
        )
    elif clusters is None and set(options) <= {"progressbar"}:
        fit = model.godambe
    else:
        raise ValueError("A calibrated model has its own sandwich errors. Leave out the options.")
    labels = element_labels(model, {name: v.shape[1:] for name, v in values.items()})
    draws = np.hstack([v.reshape(len(v), -1) for v in values.values()])
    draws = draws[:, labels.get_indexer(fit.se.index)]
    chains = draws.reshape(idata["posterior"].sizes["chain"], -1, len(fit.se))
    table = pd.DataFrame({"sd": draws.std(axis=0, ddof=1)}, fit.se.index)
    table["sd_mcse"] = array_stats.mcse(chains, chain_axis=0, draw_axis=1, method="sd")
    table["se"], table["ratio"] = fit.se, table["sd"] / fit.se
    noise = 2 * np.hypot(table["sd_mcse"] / table["sd"], fit.se_mcse / fit.se)
    # Draws that never move have no Monte Carlo error, and agree only with an error of 0.
    limit = MAX_FACTOR * np.exp(noise.fillna(0))
    table["agree"] = ~((table["ratio"] > limit) | (table["ratio"] < 1 / limit))
    if len(off := table.loc[~table["agree"], "ratio"]):
        span = " to ".join(dict.fromkeys(f"{x:.2g}" for x in (off.min(), off.max())))
        warn(
            f"The posterior sd of {listing(off.index)} is {span} times the sandwich error, beyond "
            f"a factor of {MAX_FACTOR}. Unless an informative prior explains that, the intervals "
            "do not cover as they claim: use `pmc.calibrate` with `method='curvature'`."
        )
    return table


def open_faced_sandwich(
    idata: xr.DataTree, model: pm.Model | None = None, *, clusters: Any = None, **options: Any
) -> xr.DataTree:
    """Stretch draws about their mean so that they have the sandwich's covariance.

    Nothing is sampled again. The map is linear in unconstrained space, so every value stays valid.
    It stretches the prior along with the likelihood, and so suits only weak priors.

    Parameters
    ----------
    idata : DataTree
        Draws of an uncalibrated model. It is not changed.
    model : Model, optional
        The model that was sampled, by default the enclosing one.
    clusters, **options
        As for `godambe`.

    Returns
    -------
    DataTree
        With deterministics computed anew, and without groups that were derived from the old draws.

    Warns
    -----
    CompositeWarning
        If the draws do not have the likelihood's own spread, as the method takes them to.

    References
    ----------
    Shaby (2014). The open-faced sandwich adjustment for MCMC using estimating functions. Journal
    of Computational and Graphical Statistics 23, 853-876.

    Examples
    --------
    >>> z = np.random.default_rng(0).normal(size=(50, 1)).repeat(4, axis=1)
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    ...     wider = pmc.open_faced_sandwich(idata, progressbar=False)
    >>> round(float(wider["posterior"]["mu"].std() / idata["posterior"]["mu"].std()), 2)
    1.82
    """
    model = pm.modelcontext(model).root
    if isinstance(idata, xr.DataTree) and calibration_of(idata):
        raise ValueError("These draws are calibrated already. Pass those of the plain model.")
    analysis = analyse(model, clusters=clusters, **options)
    likelihood, sandwich = analysis.likelihood, analysis.sandwich
    positions = read_draws(idata, model, likelihood.flat).positions[..., likelihood.active]
    rows = positions.reshape(-1, positions.shape[-1])
    centre = rows.mean(axis=0)
    _warn_of_other_spread(np.atleast_2d(np.cov(rows.T)), sandwich.naive_covariance, len(rows))
    moved = likelihood.constrain(centre + (rows - centre) @ sandwich.open_faced_map.T)

    old = idata["posterior"].to_dataset()
    posterior = old[[rv.name for rv in model.free_RVs]].transpose("chain", "draw", ...)
    for name, values in moved.items():
        dims = model.named_vars_to_dims.get(name) or posterior[name].dims[2:]
        dims = [dim or own for dim, own in zip(dims, posterior[name].dims[2:], strict=True)]
        coords = {d: list(model.coords[d]) for d in dims if model.coords.get(d) is not None}
        shape = positions.shape[:2] + values.shape[1:]
        posterior[name] = xr.DataArray(values.reshape(shape), coords, ["chain", "draw", *dims])
    if derived := [v.name for v in model.deterministics if v.name in old]:
        posterior = pm.compute_deterministics(
            posterior, var_names=derived, model=model, extend_dataset=True, progressbar=False
        )
    groups = {name: idata[name].to_dataset() for name in _KEPT_GROUPS if name in idata}
    constants = constants_of(idata).assign({OPEN_FACED: 1})
    return xr.DataTree.from_dict({"posterior": posterior, "constant_data": constants, **groups})


def _warn_of_other_spread(found: np.ndarray, expected: np.ndarray, count: int) -> None:
    ratios = np.sqrt(linalg.eigvalsh(found, expected))
    worst = ratios[abs(np.log(ratios)).argmax()]
    if abs(np.log(worst)) > np.log(MAX_FACTOR) + 2 * np.sqrt(len(ratios) / count):
        warn(
            f"In one direction the draws spread {worst:.2g} times as far as the likelihood's "
            f"curvature says, beyond a factor of {MAX_FACTOR}. The prior is informative or the "
            "posterior far from normal, so the corrected draws will be off too. Use "
            "`pmc.calibrate`, which leaves the prior alone."
        )
