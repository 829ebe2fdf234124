"""`godambe`: the maximum of a composite likelihood, with its sandwich errors.

The estimate has the covariance H⁻¹JH⁻¹, whose inverse is the Godambe information (Varin, Reid and
Firth 2011). `godambe` reads the model and its dependence, has `sandwich.analyse` estimate H and J
in unconstrained space, and carries them to the natural scale by the delta method.
"""

import numpy as np
import pandas as pd
import pymc as pm

from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Clusters, Initvals, Potentials, Seed
from pymc_composite.calibration.comparison import checksum, total_weight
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
from pymc_composite.calibration.result import DegreesOfFreedom, Godambe
from pymc_composite.calibration.sandwich import Analysis, analyse
from pymc_composite.calibration.scales import log_shifts
from pymc_composite.calibration.units import Units
from pymc_composite.errors import warn
from pymc_composite.model.same_data import data_digests

_WITH_THE_PRIOR = "Where only a prior pins the parameters down, use `pmc.calibrate`."


def godambe(
    model: pm.Model | None = None,
    *,
    clusters: Clusters | Crossed = None,
    strata: Clusters = None,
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

    Give at most one of `clusters`, `bandwidth`, `neighbours`, `window` and `simulate`. All but the
    last speak of *units*: the replicates or, if there is only one, its clues.

    Parameters
    ----------
    model : Model or bambi.Model, optional
        By default the enclosing one. It is not changed. For a Bambi model, `clusters`, `strata`
        and `locations` may name columns of its data.
    clusters : sequence, Series, mapping or Crossed, optional
        A label for each unit; units with different labels are independent. By default each
        replicate is a cluster. If the variables have different rows, map each name to its labels.
        A Series is aligned with a labelled `Clue` or with coords. Without those it goes by
        position, and is refused if its index is not in order.
    strata : sequence or Series, optional
        The stratum of each unit, in a survey whose clusters were drawn within strata.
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
        If the optimum is on the boundary or was not reached, or if H or J is singular.

    Warns
    -----
    CompositeWarning
        If a crossed J had to be made positive, or if the plain sandwich is asked for and a
        parameter has under 10 degrees of freedom.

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
        units = Units.of(Likelihood.of(model, potentials, initvals))
        dependence = read_dependence(
            units,
            small_sample,
            clusters=column_values(model, clusters),
            strata=column_values(model, strata),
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
    labels, spread = likelihood.labels, sandwich.variability
    naive_se = np.linalg.norm(forward, axis=1)
    # A simplex has more natural values than coordinates, and then this is no true inverse.
    jacobian = likelihood.natural_basis(sandwich.position, np.eye(len(sandwich.position)))
    scale = np.linalg.norm(jacobian, axis=0)
    back = np.linalg.solve(sandwich.basis, np.linalg.pinv(jacobian / scale) / scale[:, None]).T

    def square(root: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(root @ root.T, labels, labels)

    mcse = np.zeros(len(labels))
    if spread.jackknife is not None:
        errors = np.sqrt(((forward @ spread.jackknife) * forward).sum(axis=-1))
        mcse = errors.std(axis=0) * np.sqrt(len(errors) - 1)
    degrees = None
    if analysis.uses_df:
        degrees = DegreesOfFreedom(
            analysis.df, analysis.own_leverage, forward, log_shifts(analysis)
        )
    return Godambe(
        estimate=pd.Series(likelihood.natural(sandwich.position[None])[0], labels),
        se=pd.Series(np.linalg.norm(forward @ sandwich.spread, axis=1), labels),
        naive_se=pd.Series(naive_se, labels),
        se_mcse=pd.Series(mcse, labels),
        covariance=square(forward @ sandwich.spread),
        H=square(back),
        J=square(back @ sandwich.spread),
        log_likelihood=analysis.best.value,
        penalty=sandwich.penalty,
        magnitude=sandwich.magnitude,
        source=f"{spread.count:.0f} {spread.source}",
        doubts=tuple(analysis.doubts()),
        small_sample=analysis.correction,
        _total_weight=total_weight(likelihood, sandwich.position),
        _cluster_terms=spread.cluster_terms,
        _cluster_labels=spread.cluster_labels,
        _checksum=checksum(analysis.units),
        _weights={k: w for pool in likelihood.pools for k, w in pool.weights.items()},
        _analysis=analysis,
        _degrees=degrees,
        _data=data_digests(likelihood.model),
    )
