"""`godambe`: the maximum of a composite likelihood, with its sandwich errors.

The estimate has the covariance H⁻¹JH⁻¹, whose inverse is the Godambe information (Varin, Reid and
Firth 2011). `godambe` reads the model and its dependence, has `analyse` estimate H and J in
unconstrained space, and carries them to the natural scale by the delta method.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm

from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Clusters, Initvals, Potentials, Seed
from pymc_composite.calibration.analyse import analyse
from pymc_composite.calibration.catalogue import Catalogue
from pymc_composite.calibration.comparison import checksum, total_weight
from pymc_composite.calibration.delta import Deterministics, Quantities, SamplingLaw
from pymc_composite.calibration.dependence import (
    Bandwidth,
    Crossed,
    Locations,
    Neighbours,
    Simulate,
    SmallSample,
    column_values,
    read_dependence,
)
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.sandwich import Analysis
from pymc_composite.calibration.scales import log_shifts
from pymc_composite.calibration.surveys import LonelyPSU, Population, ReplicateWeights
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing, warn
from pymc_composite.model.same_data import data_digests

_WITH_THE_PRIOR = "Where only a prior pins the parameters down, use `pmc.calibrate`."


def godambe(
    model: pm.Model | None = None,
    *,
    clusters: Clusters | Crossed = None,
    strata: Clusters = None,
    population: Population = None,
    lonely_psu: LonelyPSU = "refuse",
    replicates: ReplicateWeights | None = None,
    locations: Locations = None,
    bandwidth: Bandwidth = None,
    neighbours: Neighbours = None,
    window: int | tuple[int, ...] | None = None,
    grid: tuple[int, ...] | None = None,
    simulate: Simulate | None = None,
    simulations: int = 1000,
    small_sample: SmallSample | None = None,
    potentials: Potentials = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Godambe:
    """Maximise a composite likelihood, and compute sandwich errors and CLIC.

    Ordinary observed variables count as clues of weight 1, with replicates along their first axis.
    Priors play no part, except by the range that they allow.

    There may be more parameters than clusters. One that a single cluster informs, such as its own
    dummy, has NaN for an error and is listed as ``not_calibrated``. Fixed effects by index, as in
    ``a[firm]``, are absorbed if they lie within clusters or are very many, and get no rows.

    Give at most one of `clusters`, `replicates`, `bandwidth`, `neighbours`, `window` and
    `simulate`. All but the last speak of *units*: the model's replicates or, if there is only one,
    its clues.

    Parameters
    ----------
    model : Model or bambi.Model, optional
        By default the enclosing one. It is not changed. For a Bambi model, `clusters`, `strata`,
        `population` and `locations` may name columns of its data.
    clusters : sequence, Series, mapping or Crossed, optional
        A label for each unit; units with different labels are independent. By default each
        replicate is a cluster. If the variables have different rows, map each name to its labels.
        A Series is aligned with a labelled `Clue` or with coords. Without those it goes by
        position, and is refused if its index is not in order.
    strata : sequence or Series, optional
        The stratum of each unit, in a survey whose clusters were drawn within strata.
    population : float, array_like or Series, optional
        For each unit, the number of clusters (PSUs) in the population of its stratum. The errors
        are then those about that finite population. One number will do if there are no `strata`.
    lonely_psu : {"refuse", "adjust", "average", "certainty"}, default "refuse"
        What a stratum with one PSU adds to J. With ``"adjust"`` it is that PSU's squared score,
        which is cautious; with ``"average"``, as much as the other strata do on average; and with
        ``"certainty"``, nothing.
    replicates : ReplicateWeights, optional
        A survey's published replicate weights, in place of its design.
    locations : array_like, Series or DataFrame, optional
        The date or the coordinates of each unit, or of each site of a builder's clue. Lattices,
        pairs from `site_pairs` and replicates that are labelled by date know their own.
    bandwidth : float, Timedelta or sequence of these, optional
        The distance along each axis at which the weight of two units has fallen to 0.
    neighbours : array_like or sparse array, optional
        The pairs of units whose scores are correlated, such as ``clue.neighbours``.
    window : int or tuple of int, optional
        The longest lag between units that is counted, with Bartlett's falling weights.
        Replicates that are labelled by date go by date.
    grid : tuple of int, optional
        With `window`, the shape of the lattice in which the units lie. By default it is a line.
    simulate : callable, optional
        Takes the estimate, as arrays by name, and a NumPy generator. Gives new values for the
        model's `pm.Data`, by name, drawn with their true dependence.
    simulations : int, default 1000
        How many data sets to simulate.
    small_sample : {None, False, True, "CR2", "CR3"}, default None
        None corrects each cluster for its leverage, by CR2, wherever that and Student's t change an
        interval by more than 1%. Under any other dependence it takes the design's degrees of
        freedom, and under `strata` it corrects for leverage if an error grows by over 10%.
        ``"CR2"`` always corrects, and ``"CR3"``, the jackknife, does so twice over. False
        gives the plain sandwich with normal intervals, and True multiplies that J by n / (n - 1),
        for n clusters.
    potentials : {"prior", "likelihood"} or mapping, optional
        What each `pm.Potential` is. Needed if the model has any.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
    random_seed : int or Generator, optional
        For `simulate`.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    Godambe

    Raises
    ------
    ValueError
        If the optimum is on the boundary or was not reached, if H is singular, or if no parameter
        is informed by several clusters.

    Warns
    -----
    CompositeWarning
        If a crossed J had to be made positive, if fixed effects bias a coefficient, or if the plain
        sandwich is asked for and a parameter has under 10 degrees of freedom.

    Examples
    --------
    Copies of the data shrink the naive error, and leave the sandwich's as it was:

    >>> z = np.random.default_rng(0).normal(size=(50, 1)).repeat(4, axis=1)
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     fit = pmc.godambe(progressbar=False)
    >>> bool(np.isclose(fit.se["mu"], z[:, 0].std(ddof=1) / np.sqrt(50)))
    True
    """
    with interruptible(), staged_progress(progressbar) as report:
        units = Units.of(Likelihood.of(model, potentials, initvals, limit=None))
        dependence = read_dependence(
            units,
            small_sample,
            clusters=column_values(model, clusters),
            strata=column_values(model, strata),
            population=column_values(model, population),
            lonely_psu=lonely_psu,
            replicates=column_values(model, replicates),
            locations=column_values(model, locations),
            bandwidth=bandwidth,
            neighbours=neighbours,
            window=window,
            grid=grid,
            simulate=simulate,
            simulations=simulations,
        )
        analysis = analyse(units, dependence, small_sample, random_seed=random_seed, report=report)
        if isinstance(analysis, str):
            raise ValueError(f"{analysis} {_WITH_THE_PRIOR}")
        result = tabulated(analysis)
    if result.doubts:
        warn(" ".join(result.doubts))
    return result


def tabulated(analysis: Analysis) -> Godambe:
    """Carry an analysis to the parameters' natural scale, and label it."""
    likelihood, sandwich, forward = analysis.likelihood, analysis.sandwich, analysis.contrasts
    labels, spread, catalogue = likelihood.labels, analysis.variability, _catalogue(analysis)
    # A simplex has more natural values than coordinates, and then this is no true inverse.
    jacobian = likelihood.natural_basis(analysis.position, np.eye(len(sandwich.position)))
    scale = np.linalg.norm(jacobian, axis=0)
    back = np.linalg.solve(sandwich.basis, np.linalg.pinv(jacobian / scale) / scale[:, None]).T

    mcse = np.zeros(len(labels))
    if spread.jackknife is not None:
        errors = np.sqrt(((forward @ spread.jackknife) * forward).sum(axis=-1))
        mcse = errors.std(axis=0) * np.sqrt(len(errors) - 1)
    absorbed = f", with {listing(catalogue.effects)} absorbed" if catalogue.effects else ""
    return Godambe(
        **catalogue.columns(),
        se_mcse=pd.Series(mcse, labels),
        H=pd.DataFrame(back @ back.T, labels, labels),
        J=pd.DataFrame(back @ catalogue.law.covariance @ back.T, labels, labels),
        log_likelihood=analysis.best.value,
        penalty=sandwich.penalty,
        magnitude=sandwich.magnitude,
        source=f"{spread.count:.0f} {spread.source}{absorbed}",
        doubts=tuple(analysis.doubts()),
        small_sample=analysis.correction,
        not_calibrated=(*labels[~analysis.is_checked], *catalogue.effects),
        _total_weight=total_weight(likelihood, sandwich.position),
        _cluster_terms=spread.cluster_terms,
        _cluster_labels=spread.cluster_labels,
        _checksum=checksum(analysis.units),
        _weights={k: w for pool in likelihood.pools for k, w in pool.weights.items()},
        _analysis=analysis,
        _catalogue=catalogue,
        _data=data_digests(likelihood.model),
    )


def _catalogue(analysis: Analysis) -> Catalogue:
    """Describe the parameters, and the law from which any function of them gets its error."""
    likelihood, absorbed, size = analysis.likelihood, analysis.absorbed, len(analysis.position)
    law = SamplingLaw(analysis.completed(analysis.corrected, 0), np.eye(size), analysis.unchecked)
    if absorbed and absorbed.aliased_count:
        law = replace(law, aliased=analysis.mostly_past(size - absorbed.aliased_count))
    count = len(likelihood.labels)
    df, shifts = np.full(count, np.inf), np.full(count, np.nan)
    if analysis.uses_df:
        df, shifts, leverage = analysis.df, log_shifts(analysis), analysis.own_leverage
        # With no leverage to go by, a new quantity gets the fewest that any parameter has.
        law = replace(law, design_df=np.inf if leverage else analysis.fewest_df, leverage=leverage)
        if analysis.variability.df is None:
            among_scales = np.eye(analysis.checked) - analysis.mean_axes @ analysis.mean_axes.T
            to_leverage, scales = (
                np.eye(size, analysis.checked),
                analysis.completed(among_scales, 0),
            )
            law = replace(law, to_leverage=to_leverage, scales=scales)
    parameters = Quantities(
        likelihood.labels,
        likelihood.natural(analysis.position[None])[0],
        analysis.contrasts,
        df,
        shifts,
        np.zeros(count, bool),
        likelihood.natural,
    )
    derived = Deterministics(
        likelihood, likelihood.names, likelihood.active, analysis.position, analysis.best.basis
    )
    return Catalogue(parameters, law, derived, tuple(absorbed.names) if absorbed else ())
