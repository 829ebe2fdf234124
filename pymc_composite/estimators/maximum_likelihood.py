"""The maximum composite likelihood estimate."""

from dataclasses import dataclass, field

import pandas as pd
import pymc as pm

from pymc_composite._support.types import Initvals, Potentials
from pymc_composite.calibration.analysis import maximum_of
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.distributions.same_data import data_digests
from pymc_composite.errors import warn


@dataclass(frozen=True, eq=False)
class MaximumLikelihood:
    """The highest point of a likelihood.

    Attributes
    ----------
    estimate : Series
        On the natural scale, labelled as `az.summary` labels its rows.
    log_likelihood : float
        There, under the model's own weights.
    reliable : bool
        False if the point is on a boundary, is not unique or was not reached.
    doubts : tuple of str
        Which of these it is, with the remedy.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Poisson("z", pm.HalfFlat("rate"), observed=[1, 2, 6])
    ...     pmc.maximum_likelihood()
          estimate
    rate       3.0
    log-likelihood -6.3849
    """

    estimate: pd.Series
    log_likelihood: float
    reliable: bool
    doubts: tuple[str, ...]
    _data: dict | None = field(default=None, repr=False)  # what the `pm.Data` held

    def summary(self) -> pd.DataFrame:
        """Tabulate the estimate."""
        return self.estimate.to_frame("estimate")

    def __repr__(self) -> str:
        table = repr(self.summary())
        return "\n".join([table, f"log-likelihood {self.log_likelihood:.4f}", *self.doubts])


def maximum_likelihood(
    model: pm.Model | None = None, *, potentials: Potentials = None, initvals: Initvals = None
) -> MaximumLikelihood:
    """Maximise a model's likelihood, composite or not, over the range that its priors allow.

    Hyperparameters, which the likelihood does not involve, are left out. `godambe` adds errors.

    Parameters
    ----------
    model : Model, optional
        By default the enclosing one. It is not changed.
    potentials : {"prior", "likelihood"} or mapping, optional
        What each `pm.Potential` is. Needed if the model has any.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.

    Returns
    -------
    MaximumLikelihood

    Warns
    -----
    CompositeWarning
        If the maximum is on a boundary, is not unique or was not reached.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Binomial("hits", 10, pm.Beta("p", 50, 50), observed=3)
    ...     print(pmc.maximum_likelihood().estimate["p"].round(6))
    0.3
    """
    likelihood = Likelihood(pm.modelcontext(model).root, potentials, initvals)
    best, _ = maximum_of(likelihood)
    if fault := best.fault(likelihood.names_of):
        warn(fault)
    estimate = pd.Series(likelihood.natural(best.position[None])[0], likelihood.labels)
    doubts = (fault,) if fault else ()
    return MaximumLikelihood(
        estimate, best.value, not fault, doubts, data_digests(likelihood.model)
    )
