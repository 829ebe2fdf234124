"""A Gaussian field under Vecchia's approximation, as a random variable."""

from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.tensor as pt

from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.likelihoods.fields.conditioning import Blocks
from pymc_composite.likelihoods.fields.covariance import at_lags, axis_scales
from pymc_composite.likelihoods.fields.operations import VecchiaDraws, VecchiaTerms
from pymc_composite.likelihoods.fields.repeats import Readings
from pymc_composite.model.sites_variable import SitesRV

_OTHER_GAPS = (
    "A site of this field is conditional on one that is now missing. Call `pmc.vecchia_normal` "
    "with these observations, so that it chooses other neighbours."
)


class FieldParameters(NamedTuple):
    """The parameters of a `VecchiaRV`, all tensors. Several sites may share one place."""

    mu: Any  # with as many axes as the variable has
    by_pair: Any  # the covariance at each of the `lags`
    variance: Any  # of the field without its noise
    noise: Any  # a variance, that broadcasts to (pattern, site)
    sets: Any  # these four are the `Blocks` of the places
    entries: Any
    order: Any
    lags: Any
    points: Any  # of the places
    place: Any  # of each site
    by_place: Any  # the sites, in the order of their places
    axis_scales: Any  # only `krige` needs these

    @classmethod
    def of(
        cls, mu: Any, cov: Any, noise: Any, points: np.ndarray, place: np.ndarray, blocks: Blocks
    ) -> Self:
        """Evaluate the kernel for these neighbours."""
        lags, by_place = pt.constant(blocks.lags), np.argsort(place, kind="stable")
        variance = at_lags(cov, pt.constant(np.zeros((points.shape[1], 1))))[0]
        layout = map(pt.constant, [blocks.sets, blocks.entries, blocks.order])
        places = map(pt.constant, [points, place, by_place.astype(np.int32)])
        scales = axis_scales(cov, points).max(axis=0)
        fields = [mu, at_lags(cov, lags), variance, noise, *layout, lags, *places, scales]
        return cls(*fields)

    @property
    def patterns(self) -> int:
        """The number of replicates that have neighbours of their own, or 1 if all share theirs."""
        return self.order.type.shape[0] // self.points.type.shape[0]

    @property
    def has_repeats(self) -> bool:
        """Whether any sites share a place."""
        return self.place.type.shape[0] > self.points.type.shape[0]

    def readings(self, is_present: Any) -> Readings:
        """Describe the readings that are present, of shape (pattern, site)."""
        return Readings(self.place, self.points.type.shape[0], self.noise, pt.as_tensor(is_present))

    def variances(self, noise: Any) -> pt.TensorVariable:
        """Give the variance in each cell. A negative noise makes it one that nothing can have."""
        total = pt.switch(noise < 0, -1.0, self.variance + noise)
        return pt.broadcast_to(total, (self.patterns, self.points.type.shape[0])).ravel()


class VecchiaRV(SitesRV):
    """Of shape (site,) or (replicate, site). Each term is conditional on earlier sites."""

    name = "vecchia_normal"
    _print_name = ("VecchiaNormal", "\\operatorname{VecchiaNormal}")

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw whole fields."""
        p = FieldParameters(*parameters)
        places, sites = p.points.type.shape[0], p.place.type.shape[0]
        shape = (replicates, sites)[-p.mu.ndim :]
        rng, normal = pt.random.normal(size=(*shape[:-1], places), rng=rng, return_next_rng=True)
        readings = p.readings(np.ones((1, sites), dtype=bool))
        variances = p.variances(readings.noise_of_means if p.has_repeats else p.noise)
        normal = normal.reshape((-1, p.order.type.shape[0]))
        fields = VecchiaDraws()(p.by_pair, variances, normal, p.sets, p.entries, p.order)
        if p.has_repeats:
            rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
            noise = pt.sqrt(p.noise) * noise.reshape((-1, sites))
            fields = noise + (fields.reshape((-1, places)) - readings.means(noise))[:, p.place]
        return rng, p.mu + fields.reshape(shape)

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Give each site's conditional log density."""
        p = FieldParameters(*parameters)
        value, sites = pt.atleast_Nd(value, n=p.mu.ndim), p.place.type.shape[0]
        residuals, is_present = (x.reshape((-1, sites)) for x in (value - p.mu, ~pt.isnan(value)))
        if p.has_repeats:
            terms = _terms_of_readings(p, residuals, is_present)
        else:
            terms = _terms_of_places(p, residuals, is_present, p.noise)
        return terms.reshape((*value.shape[:-1], sites), ndim=value.ndim)


def _terms_of_places(p: FieldParameters, residuals: Any, is_present: Any, noise: Any) -> Any:
    residuals, is_present = (
        x.reshape((-1, p.order.type.shape[0])) for x in (residuals, is_present)
    )
    present, sets = fixed_value(is_present), fixed_value(p.sets)
    if present is not None and sets is not None and not present.all():
        for row in np.unique(present, axis=0):
            used = np.append(row, True)[sets]
            if (used[:, -1] & ~used.all(axis=1)).any():
                raise ValueError(_OTHER_GAPS)
    weights = is_present.astype("float64")
    if p.has_repeats:  # one row may then stand for all the replicates
        weights = pt.broadcast_to(weights, tuple(residuals.shape))
    return VecchiaTerms()(p.by_pair, p.variances(noise), residuals, weights, p.sets, p.entries)[0]


def _terms_of_readings(p: FieldParameters, residuals: Any, is_present: Any) -> Any:
    places, sites = p.points.type.shape[0], p.place.type.shape[0]
    present = fixed_value(is_present)
    if present is None:  # `pm.Data` has no gaps
        present = np.ones((p.patterns, sites), dtype=bool)
    elif p.patterns == 1 and (present != present[0]).any():
        raise ValueError(_OTHER_GAPS)
    readings = p.readings(present[: p.patterns])
    means = readings.means(residuals)
    counts = pt.zeros((len(present), places))[:, p.place].inc(present.astype(float))
    of_means = _terms_of_places(p, means, counts > 0, readings.noise_of_means)
    return readings.terms(residuals, of_means.reshape((-1, places)), p.by_place)
