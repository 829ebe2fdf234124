"""A latent Gaussian field as a free random variable, and the coordinates in which it is sampled.

The variable holds the residuals, which are the field less its mean. Predictions under other
covariates can then keep those as they were drawn.

Their prior is Vecchia's: each place is normal given its earlier neighbours. NUTS would crawl on the
field's own values where the data are weak, and on the prior's standard normal values where they are
strong, since the field and its parameters can then only move together. So the variable has a
transform, which is the map of `sweeps.py`. Its z is nearly standard normal under the posterior,
whatever the mean and the kernel are. Forward draws do not involve the transform.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pymc_composite._numerics.elementary import LOG_PEAK
from pymc_composite._pymc.upstream import register_support_point
from pymc_composite.likelihoods.fields.neighbours import LANES, Blocks
from pymc_composite.likelihoods.fields.operations import ConditionalMeans, Regressions, Sweeps
from pymc_composite.likelihoods.fields.variable import FieldParameters
from pymc_composite.model.latent import LatentRV

# Each place's variance is raised by this share, as smooth kernels are singular to rounding error.
LATENT_JITTER = 1e-6


class PlaceOrder(NamedTuple):
    """The order in which the places are drawn. A turn is a place's position in it."""

    places: Any  # at each turn
    turns: Any  # of each place
    neighbours: Any  # (turn, neighbour): their turns, or 0 where there are too few
    lanes: Any  # (block, lane): the turn of each conditioning set, or -1

    @classmethod
    def of(cls, blocks: Blocks) -> Self:
        """Read the order from the conditioning sets."""
        sets = blocks.sets.swapaxes(1, 2).reshape(-1, blocks.sets.shape[1])
        places = sets[blocks.order, -1]
        turns = np.append(np.argsort(places), -1).astype(np.int32)
        neighbours = turns[sets[blocks.order, :-1]].clip(min=0)
        return cls(places, turns[:-1], neighbours, turns[sets[:, -1]].reshape(-1, LANES))


class Quadratic(NamedTuple):
    """The log-likelihood of each place, approximated as a quadratic in the field's value there."""

    centre: Any
    slope: Any  # at the centre
    precision: Any  # minus the second derivative


class LatentField(NamedTuple):
    """The tensors that define the prior of the residuals, and their transform."""

    b: Any  # these two go by turn
    d: Any
    places: Any  # these three are of the `PlaceOrder`
    turns: Any
    neighbours: Any
    start: Any  # these three are the `Quadratic`, with the mean taken from its centre
    slope: Any
    precision: Any

    @classmethod
    def of(cls, p: FieldParameters, order: PlaceOrder, quadratic: Quadratic) -> Self:
        """Regress each place on its neighbours."""
        variances = p.variances(p.noise + LATENT_JITTER * p.variance)
        b, d, *_ = Regressions()(p.by_pair, variances, p.sets, p.entries, order.lanes)
        return cls(*map(pt.as_tensor, (b, d, *order[:3], quadratic.centre - p.mu, *quadratic[1:])))

    def logp(self, residuals: Any) -> pt.TensorVariable:
        """Compute the log density of the prior."""
        by_turn = residuals[self.places]
        errors = by_turn - ConditionalMeans()(self.b, by_turn, self.neighbours)
        total = (LOG_PEAK - (pt.log(self.d) + errors**2 / self.d) / 2).sum()
        return pt.switch(pt.isnan(total), -np.inf, total)  # the kernel is no valid covariance

    def from_prior(self, z: Any) -> pt.TensorVariable:
        """Turn standard normal values into a draw of the prior."""
        none = pt.zeros_like(self.d)
        return Sweeps()(self.b, self.d, none, none, none, z, self.neighbours)[0][self.turns]

    def residuals(self, z: Any) -> pt.TensorVariable:
        """Compute the residuals at the sampler's coordinates."""
        return self.start + self._swept(z)[0][self.turns]

    def log_determinant(self, z: Any) -> pt.TensorVariable:
        """Compute the log of the determinant of the map from z to the residuals."""
        total = -pt.log(1 / self.d + self._swept(z)[1]).sum() / 2
        return pt.switch(pt.isnan(total), -np.inf, total)

    def coordinates(self, residuals: Any) -> pt.TensorVariable:
        """Compute the z that gives these residuals."""
        move = (residuals - self.start)[self.places]
        _, known, h = self._swept(pt.zeros_like(self.d))
        k, mean = 1 / (1 + self.d * known), ConditionalMeans()(self.b, move, self.neighbours)
        return (move - k * (mean + self.d * h)) / pt.sqrt(k * self.d)

    def _swept(self, z: Any) -> list[pt.TensorVariable]:
        by_turn = (x[self.places] for x in (self.start, self.slope, self.precision))
        return Sweeps()(self.b, self.d, *by_turn, z, self.neighbours)


def _field_in(parameters: tuple) -> LatentField:
    return LatentField(*parameters[-len(LatentField._fields) :])


class LatentFieldRV(LatentRV):
    """The residuals of a field, with one value for each place.

    Its parameters are `FieldParameters`, which only `krige` reads, and then a `LatentField`. Its
    `labels` are those of a `VecchiaRV`.
    """

    name = "vecchia_latent"
    term_axes = 1
    _print_name = ("VecchiaLatent", "\\operatorname{VecchiaLatent}")

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw from the prior."""
        latent = _field_in(parameters)
        rng, z = pt.random.normal(size=latent.turns.type.shape, rng=rng, return_next_rng=True)
        return rng, latent.from_prior(z)

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Compute the log density of the whole field."""
        return _field_in(parameters).logp(value)


@register_support_point(LatentFieldRV)
def _latent_support_point(op: LatentFieldRV, rv: Any, *inputs: Any) -> Any:
    latent = _field_in(inputs)
    return latent.residuals(pt.zeros_like(latent.d))


class FieldTransform(Transform):
    """The transform of a `LatentFieldRV`, from the residuals to z."""

    name = "z"
    ndim_supp = 1

    def forward(self, value: pt.TensorVariable, *inputs: Any) -> pt.TensorVariable:
        """Compute z."""
        return _field_in(inputs).coordinates(value)

    def backward(self, value: pt.TensorVariable, *inputs: Any) -> pt.TensorVariable:
        """Compute the residuals."""
        return _field_in(inputs).residuals(value)

    def log_jac_det(self, value: pt.TensorVariable, *inputs: Any) -> pt.TensorVariable:
        """Compute the log determinant of `backward`."""
        return _field_in(inputs).log_determinant(value)
