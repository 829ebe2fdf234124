"""A Gaussian field under Vecchia's approximation, as a random variable."""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_composite._support.symbolic import fixed_value
from pymc_composite.builders.variable import SitesRV
from pymc_composite.fields.operations import VecchiaDraws, VecchiaTerms


class FieldParameters(NamedTuple):
    """The parameters of a `VecchiaRV`, all tensors."""

    mu: Any  # with as many axes as the variable has
    by_pair: Any  # the covariance at each of the `lags`
    variance: Any  # of the field without its noise
    noise: Any  # a variance, that broadcasts to (pattern, site)
    sets: Any  # these four are the `Blocks`
    entries: Any
    order: Any
    lags: Any
    points: Any
    axis_scales: Any  # only `krige` needs these

    @property
    def variances(self) -> pt.TensorVariable:
        """The variance in each cell. A negative noise makes it one that nothing can have."""
        total = pt.switch(self.noise < 0, -1.0, self.variance + self.noise)
        count = self.points.type.shape[0]
        return pt.broadcast_to(total, (self.order.type.shape[0] // count, count)).ravel()


class VecchiaRV(SitesRV):
    """Of shape (site,) or (replicate, site). Each term is conditional on earlier sites."""

    name = "vecchia_normal"
    _print_name = ("VecchiaNormal", "\\operatorname{VecchiaNormal}")

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw whole fields."""
        p = FieldParameters(*parameters)
        shape = (replicates, p.points.type.shape[0])[-p.mu.ndim :]
        rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        noise = noise.reshape((-1, p.order.type.shape[0]))
        fields = VecchiaDraws()(p.by_pair, p.variances, noise, p.sets, p.entries, p.order)
        return rng, p.mu + fields.reshape(shape)

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Give each site's conditional log density."""
        p = FieldParameters(*parameters)
        value, by_cell = pt.atleast_Nd(value, n=p.mu.ndim), (-1, p.order.type.shape[0])
        residuals, is_present = (value - p.mu).reshape(by_cell), ~pt.isnan(value).reshape(by_cell)
        _require_same_gaps(fixed_value(is_present), fixed_value(p.sets))
        inputs = p.by_pair, p.variances, residuals, is_present.astype("float64"), p.sets, p.entries
        shape = (*value.shape[:-1], p.points.type.shape[0])
        return VecchiaTerms()(*inputs)[0].reshape(shape, ndim=value.ndim)


def _require_same_gaps(is_present: np.ndarray | None, sets: np.ndarray | None) -> None:
    if is_present is None or sets is None or is_present.all():
        return
    for row in np.unique(is_present, axis=0):
        present = np.append(row, True)[sets]
        if (present[:, -1] & ~present.all(axis=1)).any():
            raise ValueError(
                "A site of this field is conditional on one that is now missing. Call "
                "`pmc.vecchia_normal` with these observations, so that it chooses other neighbours."
            )
