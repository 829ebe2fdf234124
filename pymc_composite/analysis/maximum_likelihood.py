"""The maximum composite likelihood estimate: the θ that maximises Σ_j w_j log p(z_j | θ).

Unlike `pm.find_MAP`, it takes from the priors only the range of each parameter. It also examines
the point that the optimiser reached, so that a ridge or a boundary is not reported as a peak.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pymc as pm

from pymc_composite._density import Maximum
from pymc_composite._pymc.bambi import potential_roles, pymc_model
from pymc_composite._pymc.types import Initvals, Potentials
from pymc_composite.calibration.curvature import maximum_of
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.errors import warn
from pymc_composite.model.same_data import data_digests


@dataclass(frozen=True, eq=False)
class MaximumLikelihood:
    """The highest point of a likelihood.

    Attributes
    ----------
    estimate : Series
        On the natural scale, labelled as `az.summary` labels its rows. It is ±inf for a parameter
        along which the likelihood rises without end.
    log_likelihood : float
        At the estimate, under the model's own weights.
    reliable : bool
        False if the point is on a boundary or was not reached.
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
    _data: dict | None = field(default=None, repr=False)  # a digest of each `pm.Data`
    _reached: pd.Series | None = field(default=None, repr=False)  # where the search stopped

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
    model : Model or bambi.Model, optional
        By default the enclosing one. It is not changed.
    potentials : {"prior", "likelihood"} or mapping, optional
        What each `pm.Potential` is. Needed if the model has any.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.

    Returns
    -------
    MaximumLikelihood

    Raises
    ------
    ValueError
        If the likelihood does not identify a parameter, so that its estimate would be arbitrary.

    Warns
    -----
    CompositeWarning
        If the maximum is on a boundary or was not reached.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Binomial("hits", 10, pm.Beta("p", 50, 50), observed=3)
    ...     print(pmc.maximum_likelihood().estimate["p"].round(6))
    0.3
    """
    inner = pymc_model(model)
    likelihood = Likelihood(inner, potential_roles(model, inner, potentials), initvals)
    best, _ = maximum_of(likelihood)
    if fault := best.fault(likelihood.names_of):
        if (cause := likelihood.fault_of(best)) != fault:
            raise ValueError(cause)
        if best.shape == "ridge":
            raise ValueError(
                f"{fault} If the search began where the likelihood is level, as it is at a length "
                "scale in the wrong units, give `initvals`."
            )
        warn(fault)
    reached = pd.Series(likelihood.natural(best.position[None])[0], likelihood.labels)
    estimate = reached + _infinite_limits(likelihood, best) if best.shape == "boundary" else reached
    doubts, data = (fault,) if fault else (), data_digests(likelihood.model)
    return MaximumLikelihood(estimate, best.value, not fault, doubts, data, reached)


def _infinite_limits(likelihood: Likelihood, best: Maximum) -> np.ndarray:
    """Return ±inf for each natural value that diverges towards the boundary, and 0 for the rest.

    Take two equal steps outward in the unconstrained space. A value that nears a finite limit
    changes much less in the second step than in the first.
    """
    outward = np.where(best.culprits, np.sign(best.position), 0)
    values = likelihood.natural(best.position + np.outer([0, 3, 6], outward))
    first, second = np.diff(values, axis=0)
    diverges = abs(second) > np.maximum(abs(first) / 2, 1e-9 * abs(values[0]))
    return np.where(diverges, np.copysign(np.inf, second), 0)
