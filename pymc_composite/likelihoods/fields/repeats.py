"""Several readings at one place, which a field takes as one site.

Readings y with independent noise tell about the field only through their mean, weighted by
precision. So their density is that of the mean, times that of each later reading given the mean of
those before it. The change of variables has the determinant 1, and its terms are independent.
"""

from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_composite._numerics.elementary import LOG_PEAK

_LEAST_NOISE = 1e-100  # keeps the precision of an exact reading finite


def distinct_places(points: np.ndarray, alone: Any = False) -> tuple[np.ndarray, np.ndarray]:
    """Give the first site at each place, and the place of each site. Some may stay `alone`."""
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
        """Give a place's first reading the log density of its mean, and the others their own.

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
