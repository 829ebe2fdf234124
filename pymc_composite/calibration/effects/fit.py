"""The calibration of a model with effects, and the `Godambe` that reports it.

Both routes end in an `EffectsFit`, in unconstrained space. `tabulated_effects` carries it to the
natural scale by the delta method. Unlike a plain sandwich, its estimate and errors include the
prior, since such a likelihood may have no maximum without it.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_composite._density import FlatModel, element_labels
from pymc_composite._pymc.bambi import uncentred
from pymc_composite._pymc.symbolic import interpreted
from pymc_composite.calibration.adjustment import EffectsAdjustment
from pymc_composite.calibration.catalogue import Catalogue
from pymc_composite.calibration.delta import Deterministics, Quantities, SamplingLaw
from pymc_composite.calibration.leverage import Leverage
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.matrices import pseudo_inverse, quadratic_forms
from pymc_composite.calibration.result import Godambe, doubt_of_unchecked
from pymc_composite.model.same_data import data_digests


@dataclass(frozen=True)
class EffectsFit:
    """The adjustment, and a normal approximation of the posterior that it gives.

    Moves of the `reported` variables are measured along `axes`, and so are the covariances.
    """

    adjustment: EffectsAdjustment
    reported: list[str]
    position: np.ndarray  # the centre of the calibrated posterior
    axes: np.ndarray  # (coordinate of a position, axis)
    covariance: np.ndarray  # with the sandwich in place of the likelihood's own
    widened: np.ndarray  # the same, widened so that normal intervals of 95% are t intervals
    naive: np.ndarray  # with no calibration
    unchecked: np.ndarray  # the part of `covariance` that rests on the model alone
    spreads: list[str]  # the sds and correlations of the nested effects
    # Each cluster's share of H in a basis of its own, and a map of contrasts into that basis.
    leverage: tuple[Leverage, np.ndarray] | None
    df: float  # of the design, for whatever has none by `leverage`
    correction: str | None
    uncalibrated: list[str]  # whole variables
    magnitude: float
    log_likelihood: float
    source: str
    doubts: tuple[str, ...]


_MAX_DERIVED = 50


def tabulated_effects(
    fit: EffectsFit, likelihood: Likelihood
) -> tuple[Godambe, pd.Series, np.ndarray]:
    """Label the fit on the natural scale.

    With it come the sds that the posterior should have, and their ratios to the plain ones.
    """
    flat, model = likelihood.flat, likelihood.model
    natural = uncentred(flat.natural, model)
    names = [*fit.reported, *_derived(flat, fit)]
    graphs = [natural[name] for name in names]
    row = pt.concatenate([pt.zeros(0), *(graph.ravel() for graph in graphs)])
    evaluate = interpreted([flat.position, *flat.data_inputs], [row, *graphs])

    def values(position: np.ndarray) -> list[np.ndarray]:
        return evaluate(position, *likelihood.data.current)

    estimate, *each = values(fit.position)
    labels = element_labels(model, {k: x.shape for k, x in zip(names, each, strict=True)})
    steps = 1e-3 * np.sqrt(np.diag(fit.naive))
    changes = [
        values(fit.position + m)[0] - values(fit.position - m)[0] for m in (fit.axes * steps).T
    ]
    contrasts = np.transpose(changes) / (2 * steps)
    owners = np.repeat(names, [x.size for x in each])
    # A correlation matrix has a fixed diagonal, and each of its other entries twice.
    is_first = ~pd.DataFrame(np.c_[estimate.round(12), contrasts.round(6)]).duplicated().to_numpy()
    kept = np.isin(owners, fit.reported) | (
        is_first & (abs(contrasts * steps).max(axis=1, initial=0) > 1e-12)
    )
    labels, estimate, contrasts = labels[kept], estimate[kept], contrasts[kept]

    leverage, to_leverage = fit.leverage or (None, None)
    law = SamplingLaw(
        fit.covariance,
        fit.naive,
        (fit.unchecked - fit.covariance / 2,),
        design_df=float(fit.df),
        leverage=leverage,
        to_leverage=to_leverage,
    )
    no_shifts, no_turns = np.full(len(labels), np.nan), np.zeros(len(labels), bool)
    parameters = Quantities(
        labels, estimate, contrasts, law.df(contrasts), no_shifts, no_turns, None
    )
    everything = np.arange(len(fit.position))
    derived = Deterministics(likelihood, fit.reported, everything, fit.position, fit.axes)
    catalogue = Catalogue(parameters, law, derived, tuple(fit.uncalibrated))
    is_unchecked, covariance = law.is_unchecked(contrasts), contrasts @ fit.covariance @ contrasts.T
    doubts = fit.doubts
    if is_unchecked.any():
        doubts += (doubt_of_unchecked(labels[is_unchecked]),)
    curvature = pseudo_inverse(contrasts @ fit.naive @ contrasts.T)
    variability = curvature @ covariance @ curvature
    result = Godambe(
        **catalogue.columns(),
        se_mcse=pd.Series(0.0, labels),
        H=pd.DataFrame(curvature, labels, labels),
        J=pd.DataFrame(variability, labels, labels),
        log_likelihood=fit.log_likelihood,
        penalty=float(np.trace(curvature @ covariance)),
        magnitude=fit.magnitude,
        source=fit.source,
        doubts=doubts,
        _total_weight=np.nan,
        _cluster_terms=None,
        _cluster_labels=None,
        small_sample=fit.correction,
        not_calibrated=(*labels[is_unchecked], *fit.uncalibrated),
        _data=data_digests(model),
        _catalogue=catalogue,
        _has_effects=True,
    )
    sd, naive = (np.sqrt(quadratic_forms(contrasts, x)) for x in (fit.widened, fit.naive))
    return result, pd.Series(sd, labels), sd / naive


def _derived(flat: FlatModel, fit: EffectsFit) -> list[str]:
    """Name the deterministics of the nested effects' spread alone, such as their correlations."""
    free, found = flat.parts.free, []
    for name, graph in flat.parts.deterministics.items():
        above = set(ancestors([graph], blockers=free.values()))
        inputs = {k for k, rv in free.items() if rv in above}
        size = sum(len(flat.spans[k]) for k in inputs)
        if name in flat.natural and inputs <= set(fit.spreads) and 0 < size <= _MAX_DERIVED:
            # One that is spread over the rows of the data is no parameter.
            shape = graph.type.shape
            found += [name] if np.prod([n or 1 for n in shape]) <= 2 * size else []
    return found
