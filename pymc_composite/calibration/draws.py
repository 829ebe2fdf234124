"""Check draws that already exist against the sandwich, or correct them without sampling again.

`check_calibration` compares each parameter's posterior centre and width with the estimate and its
sandwich error. `open_faced_sandwich` moves the draws about their mean by H⁻¹J^½H^½, which turns the
covariance H⁻¹ into H⁻¹JH⁻¹ (Shaby 2014).
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from scipy import special

from pymc_composite._density import label_draws, read_chains, with_chains
from pymc_composite._pymc.bambi import is_bambi, pymc_model
from pymc_composite._pymc.symbolic import is_log
from pymc_composite._pymc.types import Clusters
from pymc_composite.calibration.godambe import godambe
from pymc_composite.calibration.own_record import OwnRecord, reported_draws
from pymc_composite.calibration.record import read_calibration
from pymc_composite.calibration.sandwich import Analysis
from pymc_composite.errors import listing, warn
from pymc_composite.model.calibrated import calibration_of
from pymc_composite.model.record import OPEN_FACED, constants_of
from pymc_composite.model.scored import tempered_variables

# At this factor too narrow, a 95% interval covers 88% of the time.
MAX_FACTOR = 1.25
# At this many errors off centre, it covers 92% of the time.
MAX_SHIFT = 0.5
# How far the open-faced sandwich may depart from the calibrated posterior: in sds, and in width.
_MAX_PULL, _MAX_NARROWING = 1 / 3, 1.12
_CALIBRATE = "Use `pmc.calibrate`, which leaves the prior alone."
_KEPT_GROUPS = ("sample_stats", "observed_data", "prior", "prior_predictive")


@with_chains
def check_calibration(
    idata: xr.DataTree, model: pm.Model | None = None, *, clusters: Clusters = None, **options: Any
) -> pd.DataFrame:
    """Set each parameter's posterior centre and width beside the sandwich's.

    Parameters
    ----------
    idata : DataTree
        Posterior draws.
    model : Model, optional
        The model that was sampled, by default the enclosing one. A calibrated one brings its own
        sandwich errors. Draws that an earlier release calibrated are held to their own record.
    clusters, **options
        As for `godambe`.

    Returns
    -------
    DataFrame
        ``sd`` with its ``sd_mcse``, the sandwich's ``se``, and their ``ratio``. The draws'
        ``median``, the ``estimate``, and their ``shift`` in errors. They ``agree`` if the ratio is
        within a factor of 1.25 and the shift within 0.5, give or take Monte Carlo error and skew.
        A parameter that could not be calibrated never agrees. For a positive parameter of a
        calibrated model, the ratio is taken on the log scale.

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
    given, model = model, pymc_model(model)
    own = OwnRecord.of(idata, model)
    if (record := read_calibration(model)) is None:
        fit = godambe(given, clusters=clusters, **options)
    elif clusters is None and set(options) <= {"progressbar"}:
        fit = record.godambe
    else:
        raise ValueError("A calibrated model has its own sandwich errors. Leave out the options.")
    se = fit.se if record is None else record.sd
    if record and own and calibration_of(idata):
        se = own.sd(record)
    draws = reported_draws(fit.se.index, idata, model)
    chains = draws.reshape(idata["posterior"].sizes["chain"], -1, len(se))
    mcse = partial(array_stats.mcse, chains, chain_axis=0, draw_axis=1)
    table = pd.DataFrame({"sd": draws.std(axis=0, ddof=1), "sd_mcse": mcse(method="sd")}, se.index)
    median = np.median(draws, axis=0)
    table["se"], table["ratio"] = se, table["sd"] / se
    # Calibration widens a positive parameter's log, and a long tail would decide its own sd.
    logs = {rv.name for rv, t in model.rvs_to_transforms.items() if is_log(t)}
    logs |= {f"{rv.name}_stds" for rv in model.free_RVs}  # as `pm.LKJCholeskyCov` names its scales
    in_logs = np.array([record is not None and k.partition("[")[0] in logs for k in se.index], bool)
    table.loc[in_logs, "ratio"] = (
        np.log(draws[:, in_logs]).std(axis=0) * (fit.estimate / se)[in_logs]
    )
    table["median"], table["estimate"] = median, fit.estimate
    table["shift"] = (median - fit.estimate) / se
    # Draws that never move have no Monte Carlo error, and agree only with an error of 0.
    limit = MAX_FACTOR * np.exp(
        2 * np.hypot(table["sd_mcse"] / table["sd"], fit.se_mcse / se).fillna(0)
    )
    is_wrong_width = (table["ratio"] > limit) | (table["ratio"] < 1 / limit)
    # A skewed posterior's mode lies about twice as far from its median as its mean does.
    noise = 2 * (mcse(method="median") + abs(draws.mean(axis=0) - median)) / se
    is_shifted = (abs(table["shift"]) > MAX_SHIFT + noise.fillna(0)) & (se > 0)
    is_unchecked = table.index.isin(fit.not_calibrated)
    is_wrong_width, is_shifted = is_wrong_width & ~is_unchecked, is_shifted & ~is_unchecked
    table.loc[is_unchecked, ["se", "ratio", "shift"]] = np.nan
    table["agree"] = ~(is_wrong_width | is_shifted | is_unchecked)

    doubts = []
    if len(off := table.loc[is_wrong_width, "ratio"]):
        span = " to ".join(dict.fromkeys(f"{x:.2g}" for x in (off.min(), off.max())))
        doubts.append(
            f"The posterior sd of {listing(off.index)} is {span} times the sandwich error, beyond "
            f"a factor of {MAX_FACTOR}. Unless an informative prior explains that, the intervals "
            "do not cover as they claim"
            + (": use `pmc.calibrate(method='curvature')`." if not fit._has_effects else ".")
        )
    if len(off := abs(table.loc[is_shifted, "shift"])):
        doubts.append(
            f"The posterior median of {listing(off.index)} lies up to {off.max():.2g} errors from "
            f"the estimate, above {MAX_SHIFT}. Unless an informative prior explains that, check "
            "that the chains have converged."
        )
    if is_unchecked.any() and fit.doubts:
        doubts.append(
            f"{listing(table.index[is_unchecked])} could not be calibrated, so there is no "
            "sandwich error to compare with. Its `godambe.doubts` give the remedy."
        )
    if doubts:
        warn(" ".join(doubts))
    return table


@with_chains
def open_faced_sandwich(
    idata: xr.DataTree, model: pm.Model | None = None, *, clusters: Clusters = None, **options: Any
) -> xr.DataTree:
    """Stretch draws about their mean so that they have the sandwich's covariance.

    Nothing is sampled again. The map is linear in unconstrained space, so every value stays valid.
    It stretches the prior along with the likelihood, so a prior that would matter is refused.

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

    Raises
    ------
    ValueError
        If the prior is informative or hierarchical, or if the draws do not have the likelihood's
        own spread. `calibrate` serves then.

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
    1.89
    """
    if is_bambi(model):
        raise TypeError(f"The draws of a Bambi model cannot be corrected afterwards. {_CALIBRATE}")
    model = pm.modelcontext(model).root
    if isinstance(idata, xr.DataTree) and calibration_of(idata):
        raise ValueError("These draws are calibrated already. Pass those of the plain model.")
    if tempered_variables(model):
        raise ValueError(f"These draws are tempered in their shared parameters. {_CALIBRATE}")
    OwnRecord.of(idata, model)  # refuses another model's draws
    analysis = godambe(model, clusters=clusters, **options)._live
    if not analysis.is_full_rank:
        raise ValueError(f"The clusters do not inform every parameter. {_CALIBRATE}")
    likelihood = analysis.likelihood
    sandwich = analysis.widened
    rows = read_chains(idata, model, likelihood.flat).rows[:, likelihood.active]
    centre = rows.mean(axis=0)
    _require_likelihoods_spread(np.linalg.solve(sandwich.basis, (rows - centre).T))
    _require_weak_prior(analysis, rows)
    moved = likelihood.constrain(centre + (rows - centre) @ sandwich.open_faced_map.T)

    old = idata["posterior"].to_dataset()
    posterior = old[[rv.name for rv in model.free_RVs]].transpose("chain", "draw", ...)
    dims = {name: posterior[name].dims[2:] for name in moved} | dict(model.named_vars_to_dims)
    labelled = label_draws(moved, old.sizes["chain"], model.coords, dims)
    posterior.update(
        labelled.drop_vars(set(labelled.coords) - {k for k, v in model.coords.items() if v})
    )
    if derived := [v.name for v in model.deterministics if v.name in old]:
        posterior = pm.compute_deterministics(
            posterior, var_names=derived, model=model, extend_dataset=True, progressbar=False
        )
    groups = {name: idata[name].to_dataset() for name in _KEPT_GROUPS if name in idata}
    constants = constants_of(idata).assign({OPEN_FACED: 1})
    return xr.DataTree.from_dict({"posterior": posterior, "constant_data": constants, **groups})


def _require_likelihoods_spread(whitened: np.ndarray) -> None:
    """Refuse draws whose covariance is not about H⁻¹, which the correction assumes."""
    count = whitened.shape[1]
    ratios = np.linalg.svdvals(whitened) / np.sqrt(count - 1)
    worst = ratios[abs(np.log(ratios)).argmax()]
    if abs(np.log(worst)) > np.log(MAX_FACTOR) + 2 * np.sqrt(len(ratios) / count):
        raise ValueError(
            f"In one direction the draws spread {worst:.2g} times as far as the likelihood's "
            f"curvature says, beyond a factor of {MAX_FACTOR}. The prior is informative or the "
            f"posterior far from normal, so the corrected draws would be off too. {_CALIBRATE}"
        )


@np.errstate(all="ignore")
def _require_weak_prior(analysis: Analysis, rows: np.ndarray) -> None:
    """Compare the corrected draws with the calibrated posterior, by importance sampling.

    Draws that are stretched about the maximum follow the adjusted likelihood, times the prior at
    the place that they came from. So the ratio of the prior at both places weighs them exactly.
    """
    likelihood, peak = analysis.likelihood, analysis.best.position
    stretch = analysis.widened.open_faced_map
    if likelihood.is_hierarchical:
        raise ValueError(f"A hierarchical prior cannot be corrected afterwards. {_CALIBRATE}")
    corrected = rows.mean(axis=0) + (rows - rows.mean(axis=0)) @ stretch.T
    exact, log_prior = peak + (rows - peak) @ stretch.T, likelihood.density().log_prior
    weights = special.softmax(log_prior(exact) - log_prior(rows))
    mean = weights @ exact
    sd = np.sqrt(weights @ (exact - mean) ** 2)
    shift, ratio = abs(corrected.mean(axis=0) - mean) / sd, corrected.std(axis=0) / sd
    if (off := ~((shift < _MAX_PULL) & (abs(np.log(ratio)) < np.log(_MAX_NARROWING)))).any():
        raise ValueError(
            f"The prior of {likelihood.names_of(off)} is too strong beside the sandwich's errors: "
            "stretching it along with the likelihood would give the wrong centre or width. "
            f"{_CALIBRATE}"
        )
