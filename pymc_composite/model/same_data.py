"""Check that a fit belongs to the model that comes with it.

Functions such as `loo` and `log_evidence` evaluate a model at a fit's draws, and would return a
plausible wrong number if the two did not match. So the stored data and weights are compared with
the model's. Where needed, so is the log density that the sampler recorded at a few draws, which
must equal the model's up to a constant.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_observations
from pymc.distributions.transforms import CircularTransform
from pytensor.compile.sharedvalue import SharedVariable

from pymc_composite._data.tables import as_floats
from pymc_composite._density import FlatModel, ModelParts, digest, draws_of, flatten
from pymc_composite._pymc.symbolic import interpreted, is_discrete
from pymc_composite.errors import listing
from pymc_composite.model.calibrated import calibration_of, other_observed
from pymc_composite.model.distributions import is_given_logp
from pymc_composite.model.latent import latent_fields
from pymc_composite.model.record import (
    CURVATURE,
    MAGNITUDE,
    OPEN_FACED,
    RULES,
    constants_of,
    read_records,
)

_DRAWS_CHECKED = 8
# Steps that follow NUTS in one iteration leave its `lp` out of date. These are their statistics.
_OF_OTHER_STEPS = {"accept", "nstep_in", "p_jump"}


def require_same_data(idata: xr.DataTree, model: pm.Model) -> None:
    """Refuse a model whose data or weights are not those that the draws were fitted to."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise TypeError("`idata` must be a DataTree with a `posterior`, as `pm.sample` returns.")
    for marker in (model[name] for name in (MAGNITUDE, CURVATURE) if name in model):
        if fault := other_observed(marker, {rv.name for rv in model.observed_RVs}):
            raise ValueError(fault)
    if calibration_of(idata) in (MAGNITUDE, CURVATURE) and not calibration_of(model):
        raise ValueError(
            "These draws are calibrated, and the model is not. Pass what `pmc.calibrate` returns."
        )
    observed = idata["observed_data"].data_vars if "observed_data" in idata else {}
    fitted = {**constants_of(idata).data_vars, **observed}
    for name in OPEN_FACED, MAGNITUDE, CURVATURE, RULES:
        fitted.pop(name, None)  # each is read from the fit itself
    present = {**constants_of(model).data_vars, **find_observations(model)}

    given_logps = {rv.name for rv in model.observed_RVs if is_given_logp(rv)}
    # Fits of format version 1 hold zeros for the clues of a `SuperCompositeEvidence`.
    mixtures = {
        k for pool in read_records(model) if f"{pool.name}_null" in present for k in pool.clue_axes
    }

    def is_same(name: Hashable) -> bool:
        then, now = (as_floats(values[name], str(name)).ravel() for values in (fitted, present))
        if name in mixtures and not then.any():
            return True
        if name in given_logps and then.shape == now.shape:
            # A checksum, which fits from before there was one lack.
            return not then.any() or np.allclose(then, now, rtol=1e-11, atol=0)
        return np.array_equal(then, now, equal_nan=True)

    changed = [name for name in fitted if name not in present or not is_same(name)]
    _refuse_changed(changed, "these draws were", "sampled")
    _refuse_unknown_variables(idata, model)


def require_own_draws(idata: xr.DataTree, model: pm.Model) -> bool:
    """Refuse draws whose recorded log density is not the model's. Say if that could be checked."""

    def flat() -> FlatModel:
        return flatten(ModelParts.of(model).frozen(), limit=None)

    return not calibration_of(idata) and require_log_density(idata, model, flat, 0.02)


def require_log_density(
    idata: xr.DataTree,
    model: pm.Model,
    flattened: Callable[[], FlatModel],
    tolerance: float,
    power: float = 1.0,
    read_at: Callable[[FlatModel, np.ndarray], np.ndarray] = lambda flat, positions: positions,
) -> bool:
    """Check at a few draws that the model's log density is the sampler's, up to a constant.

    The likelihood is raised to `power`, and read where `read_at` moves the draws.
    """
    recorded = _recorded_log_density(idata)
    is_circular = any(isinstance(x, CircularTransform) for x in model.rvs_to_transforms.values())
    # A `SuperCompositeEvidence` and a latent field have coordinates of their own, which depend on
    # the release.
    has_hypotheses = any(f"{pool.name}_null" in model for pool in read_records(model))
    has_own = has_hypotheses or latent_fields(model)
    if recorded is None or is_circular or has_own or any(map(is_discrete, model.free_RVs)):
        return False
    some = {
        "draw": np.unique(np.linspace(0, recorded.sizes["draw"] - 1, _DRAWS_CHECKED, dtype=int))
    }
    some["chain"], flat = np.array([0]), flattened()
    chosen = xr.DataTree.from_dict({"posterior": idata["posterior"].to_dataset().isel(some)})
    then = recorded.isel(some).to_numpy().ravel()
    positions = positions_of(chosen, model, flat)
    likelihood = sum(terms.sum() for terms in flat.terms.values())
    evaluate = interpreted([flat.position], [flat.log_prior, likelihood])
    pairs = zip(positions, read_at(flat, positions), strict=True)
    now = [evaluate(at)[0] + power * evaluate(read)[1] for at, read in pairs]
    gap = min(np.std(now - then), np.std(now + then))  # NumPyro's has the other sign
    if not gap <= tolerance + 1e-7 * abs(then).max():
        raise ValueError(
            "These draws are not this model's: the log density that the sampler recorded at them "
            f"departs from the model's by {gap:.2g}, beyond any constant. Pass the model "
            "that was sampled. If you changed the draws yourself, delete `sample_stats`."
        )
    return True


def positions_of(idata: xr.DataTree, model: pm.Model, flat: FlatModel) -> np.ndarray:
    """Bring the draws into the unconstrained space, as rows."""
    draws = draws_of(idata, model, model.free_RVs)
    return flat.unconstrain(dict(zip(flat.parts.free, draws, strict=True)))


def _recorded_log_density(idata: xr.DataTree) -> xr.DataArray | None:
    stats = idata["sample_stats"].to_dataset() if "sample_stats" in idata else xr.Dataset()
    name = "logp" if "logp" in stats else "lp"  # nutpie's, and the other samplers'
    if not {name, "energy"} <= set(stats) or _OF_OTHER_STEPS & set(stats):
        return None
    recorded, posterior = stats[name], idata["posterior"].to_dataset()
    if set(recorded.dims) != {"chain", "draw"} or not set(recorded.dims) <= set(posterior.dims):
        return None
    is_in_step = all(np.array_equal(recorded[dim], posterior[dim]) for dim in recorded.dims)
    return recorded if is_in_step else None


def _refuse_unknown_variables(idata: xr.DataTree, model: pm.Model) -> None:
    """Refuse variables that the model lacks, unless the draws can be shown to be its own."""
    # A model nested in the sampled one has the same data, and finds all its variables here.
    known = {*model.root.named_vars, *(value.name for value in model.root.value_vars)}
    # Fits of format version 1 also hold the sampler's own coordinates of ψ.
    names = [k for k in idata["posterior"].data_vars if not str(k).endswith("_whitened")]
    foreign = [name for name in names if name not in known]
    if not foreign or require_own_draws(idata, model):
        return
    # `open_faced_sandwich` has checked the draws that it corrected.
    if not (has_same_adjustment(idata, model) or calibration_of(idata) == OPEN_FACED):
        raise ValueError(
            f"The draws hold {listing(foreign)}, which the model does not. Pass the model that was "
            "sampled. If you added that after sampling, drop it from the posterior."
        )


def has_same_adjustment(idata: xr.DataTree, model: pm.Model, tolerance: float = 1e-4) -> bool:
    """Tell whether the draws and the model have the same calibration."""
    name = calibration_of(idata)
    if name is None or name != calibration_of(model):
        return False
    then, now = constants_of(idata)[name].to_numpy(), model[name].data
    # It is computed, so its last digits may differ between releases and machines.
    return then.shape == now.shape and np.allclose(then, now, tolerance, 1e-6 * abs(then).max())


def data_digests(model: pm.Model) -> dict[str, Hashable]:
    """Compute a checksum of each `pm.Data`, by which an estimate can tell that it has changed."""
    return {x.name: digest(x.get_value()) for x in model.data_vars if isinstance(x, SharedVariable)}


def require_same_digests(fitted: dict[str, Hashable], model: pm.Model) -> None:
    """Refuse a model whose `pm.Data` have changed since an estimate was made."""
    present = data_digests(model)
    changed = [name for name, then in fitted.items() if present.get(name) != then]
    _refuse_changed(changed, "this estimate was", "fitted")


def _refuse_changed(changed: Sequence[Hashable], what: str, verb: str) -> None:
    if changed:
        raise ValueError(
            f"The model's {listing(changed)} is not what {what} fitted to. Pass the "
            f"model that was {verb}, and undo any `pm.set_data` since."
        )
