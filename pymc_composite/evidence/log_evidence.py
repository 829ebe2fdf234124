"""`log_evidence`, the marginal likelihood of one model, and its result `Evidence`.

The evidence is Z = ∫ L(ψ) p(ψ) dψ, where L is the likelihood, composite or not, and p the prior
(equation 12). This module checks that the prior integrates to 1, flattens the model, and repeats an
estimator from `methods` with more draws until any target for the error is met.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_composite._density import (
    Chains,
    FlatModel,
    ModelParts,
    Objective,
    Program,
    find_mode,
    flatten,
    improper_priors,
    log_normaliser,
    mode_near,
    name_set,
    program_of,
    read_chains,
    read_initvals,
    require_whole_densities,
    resolve_seed,
)
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Initvals, Seed
from pymc_composite.errors import listing, warn
from pymc_composite.evidence.bridge import bridge_draws
from pymc_composite.evidence.custom_priors import require_normalised
from pymc_composite.evidence.estimate import APPROXIMATIONS, Estimate, Settings, mode_doubts
from pymc_composite.evidence.methods import Referral, estimate_fully, prepare, refer
from pymc_composite.model.calibrated import refuse_calibrated
from pymc_composite.model.latent import refuse_evidence
from pymc_composite.model.same_data import require_same_data


@dataclass(frozen=True)
class Evidence:
    """The log of a model's marginal likelihood.

    Attributes
    ----------
    value : float
        The natural log of the evidence.
    mcse : float
        Its Monte Carlo standard error: 0 if it is exact, NaN for an approximation.
    reliable : bool
        Whether the value can be trusted to that error. An approximation is never reliable.
    method : str
        The method that gave the value, after any fallback, or ``"exact"``.
    doubts : tuple of str
        Each reason for doubt, with its remedy.
    diagnostics : dict
        The figures behind the verdict, such as ``r_hat``, ``ess``, ``divergences``, ``pareto_k``.
        If SMC took over from the bridge, ``handed_over`` says why.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Poisson("count", 2, observed=0)
    ...     pmc.log_evidence()
    log evidence -2.0000 (exact)
    """

    value: float
    mcse: float
    reliable: bool
    method: str
    doubts: tuple[str, ...]
    diagnostics: dict[str, Any]

    def summary(self) -> pd.DataFrame:
        """Tabulate the value, its error and its verdict, in one row."""
        row = {name: getattr(self, name) for name in ("value", "mcse", "reliable", "method")}
        return pd.DataFrame(row, index=["log_evidence"])

    def __repr__(self) -> str:
        if self.method == "exact":
            return f"log evidence {self.value:.4f} (exact)"
        if self.method in APPROXIMATIONS:
            line = f"log evidence {self.value:.4f} ({self.method}: approximate, error unknown)"
        else:
            verdict = "reliable" if self.reliable else "NOT reliable"
            line = f"log evidence {self.value:.4f} ± {self.mcse:.2g} ({self.method}, {verdict})"
        return "\n".join([line, *self.doubts])


def log_evidence(
    model: pm.Model | None = None,
    *,
    idata: xr.DataTree | None = None,
    method: str | None = None,
    draws: int = 1000,
    tune: int = 300,
    chains: int = 4,
    target_mcse: float | None = None,
    max_draws: int = 256_000,
    max_iterations: int = 1000,
    allow_improper: str | Iterable[str] | None = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate the log marginal likelihood of a model, composite or not, with its error.

    Discrete variables are summed out. A `pm.Potential` counts as part of the likelihood.

    Parameters
    ----------
    model : Model, optional
        By default the enclosing one. It is not changed.
    idata : DataTree, optional
        Posterior draws of `model`, from any MCMC sampler, for the bridge to use.
    method : {"bridge", "importance", "smc", "laplace", "max"}, optional
        By default the bridge, which hands over to SMC if there are several modes or its estimate
        is in doubt. A method that is named does not. ``"bridge"`` is NUTS and then warped bridge
        sampling. ``"importance"`` is far quicker where the posterior is roughly normal, and falls
        back to the bridge where it is not. ``"smc"`` is sequential Monte Carlo. ``"laplace"`` and
        ``"max"``, the maximum log-likelihood, are approximations.
    draws, tune, chains : int
        The effort. Methods without chains use about ``draws * chains`` points.
    target_mcse : float, optional
        Start afresh with four times the draws until the error is this small.
    max_draws : int, default 256000
        The most draws, over all chains, that a run for `target_mcse` may take.
    max_iterations : int, default 1000
        The most steps that the bridge's iteration may take.
    allow_improper : str or sequence of str, optional
        Variables whose prior is taken as it stands, though it may not integrate to 1. The value
        can then be compared only with those of models that share these priors.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
    random_seed : int or Generator, optional
        Fixes the result.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    Evidence
        With ``value``, ``mcse`` and ``reliable``.

    Warns
    -----
    CompositeWarning
        If the estimate is in doubt, or `target_mcse` was not met.

    References
    ----------
    Meng and Schilling (2002). Warp bridge sampling. Journal of Computational and Graphical
    Statistics 11, 552-586.

    Examples
    --------
    Each count from 0 to 10 is equally likely beforehand, so the answer is log(1/11) = -2.398:

    >>> with pm.Model():
    ...     _ = pm.Binomial("successes", 10, pm.Beta("p", 1, 1), observed=3)
    ...     evidence = pmc.log_evidence(random_seed=0, progressbar=False)
    >>> round(evidence.value, 2), evidence.reliable
    (-2.4, True)
    """
    if not isinstance(model, pm.BaseModel | None):
        raise TypeError("The first argument is the model. Pass draws as `idata=`.")
    model = pm.modelcontext(model)
    allowed = name_set(allow_improper)
    settings = Settings(
        method=method,
        draws=draws,
        tune=tune,
        chains=chains,
        max_iterations=max_iterations,
        target_mcse=target_mcse,
        max_draws=max_draws,
        improper=bool(allowed),
        seed=resolve_seed(random_seed),
    )
    if idata is not None and method not in (None, "bridge"):
        raise ValueError(f"`method={method!r}` has no use for `idata`. Leave out one or the other.")

    with interruptible():
        parts = _checked_parts(model, allowed, method, read_initvals(initvals, model))
        with staged_progress(progressbar and bool(parts.free)) as report:
            result = _run(model, parts, idata, replace(settings, report=report))

    notes = ["The log evidence is in doubt.", *result.doubts] if result.doubts else []
    if target_mcse is not None and result.mcse > target_mcse:
        notes.append(settings.missed_target(result.mcse))
    if notes:
        warn(" ".join(notes))
    reliable = not result.doubts and result.method not in APPROXIMATIONS
    return Evidence(
        result.value, result.mcse, reliable, result.method, result.doubts, result.diagnostics
    )


def _checked_parts(
    model: pm.Model, allowed: set[str], method: str | None, initvals: dict
) -> ModelParts:
    refuse_calibrated(
        model,
        "The adjustment was fitted to its own data and rescales its likelihood, so its evidence "
        "cannot be compared with another model's. Compare by `pmc.compare_clic` or `pmc.loo`, or "
        "scale the weights of every plain model by one common factor.",
    )
    refuse_evidence(model)
    names = [rv.name for rv in model.free_RVs]
    if unknown := sorted(allowed - set(names)):
        raise ValueError(
            f"`allow_improper` names {listing(unknown)}, but the free variables are "
            f"{listing(names)}."
        )
    if method == "max":
        return ModelParts.of(model, initvals=initvals)
    parts = ModelParts.of(model, log_normaliser(model, allowed), initvals)
    require_whole_densities(parts.observed, model)
    require_normalised(parts, allowed)
    informed = set(ancestors([*parts.observed.values(), *parts.potentials.values()]))
    if idle := [name for name in improper_priors(parts.free) if parts.free[name] not in informed]:
        raise ValueError(
            f"The prior of {listing(idle)} is improper and no data bear on it, so the evidence is "
            "infinite. Give it a proper prior, or remove it."
        )
    return parts


def _run(
    model: pm.Model, parts: ModelParts, idata: xr.DataTree | None, settings: Settings
) -> Estimate:
    flat = flatten(parts.frozen())
    program = program_of(Objective.of(flat, likelihood_only=settings.method == "max"))
    density = cache(partial(prepare, program, flat, flat.start(()), ()))
    first, longer = None, settings.next_round()
    if idata is not None and flat.shapes:
        require_same_data(idata, model)
        given = read_chains(idata, model, flat)
        first = _bridge_given(program, flat, given, settings)
        size = given.positions[..., 0].size
        longer = replace(settings, draws=max(size // settings.chains, settings.draws)).next_round()
    result = estimate_fully(density, settings, first)
    while result.mcse > (settings.target_mcse or np.inf) and longer is not None:
        result = estimate_fully(density, longer, Referral.again(result))
        longer = longer.next_round()
    return result


@np.errstate(all="ignore")
def _bridge_given(
    program: Program, flat: FlatModel, given: Chains, settings: Settings
) -> Estimate | Referral:
    """Bridge, and look for a mode that the draws may have missed however well the chains agree."""
    starts, mode = given.positions[:, 0], None
    result = bridge_draws(program.density(starts[0], gradient=False), settings, given)
    with suppress(ValueError):  # no gradient to climb by, or nowhere to climb from
        density = program.density(flat.start(()))
        own = mode_near(density, starts[0], settings.rng("mode"), settings.chains)
        result = replace(result, doubts=(*mode_doubts(own), *result.doubts))
        if result.doubts and settings.method is None:
            mode = find_mode(density, settings.rng("mode"), settings.chains, also_from=starts)
    return result if settings.method else refer(result, mode, starts.shape[1], settings)
