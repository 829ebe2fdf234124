"""A Gaussian field under Vecchia's approximation, as a random variable.

Its log density is Σ_s log p(z_s | the neighbours of s), over the distinct places s.

Several readings may share one place. With independent noise they tell about the field only through
their mean, weighted by precision. So their density is that of the mean, times that of each later
reading given the mean of those before it. This change of variables has the determinant 1, and its
terms are independent. `Readings` carries it out.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.tensor as pt

from pymc_composite._numerics.elementary import LOG_PEAK
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.likelihoods.fields.covariance import at_lags, axis_scales
from pymc_composite.likelihoods.fields.factorisation import VecchiaDraws, VecchiaTerms
from pymc_composite.likelihoods.fields.neighbours import Blocks
from pymc_composite.model.distributions import SitesRV

_LEAST_NOISE = 1e-100  # keeps the precision of an exact reading finite

_OTHER_GAPS = (
    "A site of this field is conditional on one that is now missing. Call `pmc.vecchia_normal` "
    "with these observations, so that it chooses other neighbours."
)


def distinct_places(points: np.ndarray, alone: Any = False) -> tuple[np.ndarray, np.ndarray]:
    """Find the first site at each place, and the place of each site. Those `alone` share none."""
    own = np.where(alone, np.arange(len(points)), -1)
    keys = np.column_stack([own, points])
    order = np.lexsort(keys.T)
    is_new = np.r_[True, np.diff(keys[order], axis=0).any(axis=1)]
    leader = np.empty(len(points), dtype=np.int32)
    leader[order] = order[is_new][np.cumsum(is_new) - 1]
    is_first = leader == np.arange(len(points))
    return np.flatnonzero(is_first), (np.cumsum(is_first, dtype=np.int32) - 1)[leader]


def empty_places(gaps: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Flag, in each row of `gaps`, the places that have no reading."""
    empty = np.ones((len(gaps), place.max() + 1), dtype=bool)
    rows, sites = np.nonzero(~gaps)
    empty[rows, place[sites]] = False
    return empty


class Readings(NamedTuple):
    """How readings of shape (replicate, site) combine into the means of their places."""

    place: Any  # of each site
    places: int
    noise: Any  # of each reading; these two broadcast to (replicate, site)
    is_present: Any

    @property
    def noise_of_means(self) -> pt.TensorVariable:
        """The variance that noise gives to each place's mean, or 1 if it has no reading."""
        total = self._summed(self._precisions)
        return 1 / pt.switch(total > 0, total, 1.0)

    def means(self, values: Any) -> pt.TensorVariable:
        """Average the readings at each place."""
        return self._summed(self._shares * pt.switch(self.is_present, values, 0.0))

    def terms(self, values: Any, of_means: Any, by_place: Any) -> pt.TensorVariable:
        """Compute each reading's term. That of a place's first is the log density of its mean.

        `by_place` lists the sites in the order of their places.
        """
        offsets = pt.switch(self.is_present, values - self.means(values)[:, self.place], 0.0)
        is_first = self._before(self.is_present.astype("float64"), by_place) < 0.5
        share = pt.switch(is_first, 1.0, self._before(self._shares, by_place))
        errors = offsets - self._before(self._shares * offsets, by_place) / share
        variances = self._noise + self.noise_of_means[:, self.place] / share
        later = LOG_PEAK - (pt.log(variances) + errors**2 / variances) / 2
        terms = pt.switch(is_first, of_means[:, self.place], later)
        return pt.switch(self.is_present, pt.switch(self.noise < 0, -np.inf, terms), 0.0)

    @property
    def _noise(self) -> pt.TensorVariable:
        return pt.maximum(self.noise.astype("float64"), _LEAST_NOISE)

    @property
    def _precisions(self) -> pt.TensorVariable:
        return self.is_present / self._noise

    @property
    def _shares(self) -> pt.TensorVariable:
        return self._precisions * self.noise_of_means[:, self.place]

    def _summed(self, values: Any) -> pt.TensorVariable:
        rows = 1 if values.broadcastable[0] else values.shape[0]
        return pt.zeros((rows, self.places))[:, self.place].inc(values)

    def _before(self, values: Any, by_place: Any) -> pt.TensorVariable:
        """Sum the values of the earlier readings at the same place."""
        place = self.place[by_place]
        is_last = pt.neq(place, pt.join(0, place[1:], [-1]))
        # The running sum returns to 0 after each place, and so keeps its digits.
        steps = values[:, by_place] - is_last * self._summed(values)[:, place]
        return pt.zeros_like(steps)[:, by_place].set(steps.cumsum(axis=1) - steps)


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
        """Compute the variance in each cell, or -1, which has zero density, if the noise is < 0."""
        total = pt.switch(noise < 0, -1.0, self.variance + noise)
        return pt.broadcast_to(total, (self.patterns, self.points.type.shape[0])).ravel()


class VecchiaRV(SitesRV):
    """A field of shape (site,) or (replicate, site), with each term conditional on earlier sites.

    Its `labels` are the `axes` and the `kinds` of its `Sites`, to which `krige` matches new ones.
    """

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
        """Compute each site's conditional log density."""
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
