"""A rough fit of a latent field's model, made once before the field joins it.

It gives the length scales at which the neighbours are chosen, and the quadratic approximation of
the likelihood that sets the sampler's coordinates z. Two steps take turns. `approximation.py` fits
the quadratic at fixed parameters. Then the parameters maximise the model's own density at one fixed
standard normal z, which is close to their marginal posterior. The posterior that is later sampled
does not depend on the quadratic, so a poor one can only slow the sampler down.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable

from pymc_composite._density import FlatModel, Kernel, bfgs, without_parameter_checks
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import as_tensor, substitute, unchecked
from pymc_composite.likelihoods.fields.approximation import (
    ByPlace,
    FieldPrior,
    centre_shifts,
    fitted_quadratic,
)
from pymc_composite.likelihoods.fields.covariance import at_lags
from pymc_composite.likelihoods.fields.latent_variable import LatentField, PlaceOrder, Quadratic
from pymc_composite.likelihoods.fields.metric import FreeAxes, flattened
from pymc_composite.likelihoods.fields.neighbours import Blocks
from pymc_composite.likelihoods.fields.variable import FieldParameters

_ROUNDS = 8
_LEAST_GAIN = 1.0  # in the log density, for which another round is run
_TOLERANCE = 1e-2
_TERMS = "/terms"  # no variable has this name


class Fit(NamedTuple):
    """Where the rough fit has got to."""

    position: np.ndarray  # the parameters, unconstrained
    quadratic: Quadratic
    shifts: np.ndarray  # (place, parameter): see `centre_shifts`


class Climb(NamedTuple):
    """The end of one round."""

    fit: Fit
    value: float
    gain: float


@dataclass(frozen=True)
class LatentModel:
    """The part of the enclosing model that bears on a field, as functions of a position."""

    flat: FlatModel
    prior: FieldParameters  # in terms of the position, with any neighbours as inputs
    place: np.ndarray  # of each row

    @classmethod
    def of(
        cls,
        p: FieldParameters,
        cov: Any,
        field: Variable,
        observed: tuple[Variable, Variable],
        place: np.ndarray,
    ) -> Self:
        """Read the prior `p`, and the `observed` variable and its data, which depend on `field`."""
        lags = pt.matrix(shape=(p.points.type.shape[1], None), dtype="float64")
        graphs = {"mu": p.mu, "by_pair": at_lags(cov, lags), "variance": p.variance}
        graphs = {f"/{key}": x for key, x in (graphs | {"noise": p.noise}).items()}
        inputs = [field.type(), lags]
        example = np.zeros(field.type.shape), p.lags.data
        variable = substitute(observed[:1], {field: inputs[0]})[0]
        flat = flattened(
            graphs | {"/scales": p.axis_scales}, inputs, example, {_TERMS: (variable, observed[1])}
        )
        own = {key[1:]: flat.terms[key] for key in graphs}
        own |= {"axis_scales": flat.terms["/scales"], "sets": p.sets.type()}
        return cls(flat, p._replace(**own, entries=p.entries.type(), lags=lags), place)

    @cached_property
    def start(self) -> np.ndarray:
        """The model's initial point."""
        field, lags = self.flat.data_inputs
        return self.flat.start([np.zeros(field.type.shape), np.zeros((lags.type.shape[0], 1))])

    @cached_property
    def others(self) -> list[str]:
        """The parameters that the observations' distribution reads beside the field."""
        return self.flat.parameters_of([_TERMS])

    @property
    def columns(self) -> np.ndarray:
        """Where the `others` lie in a position."""
        return np.concatenate([np.empty(0, int), *(self.flat.spans[k] for k in self.others)])

    def terms(self, position: np.ndarray, field: np.ndarray) -> np.ndarray:
        """Compute the log-likelihood of each row."""
        return self._terms(position, field)[0].reshape(len(self.place), -1).sum(axis=1)

    def log_likelihood(self, position: np.ndarray) -> ByPlace:
        """Make the function from the field to the log-likelihood of each place."""
        return lambda field: np.bincount(self.place, self.terms(position, field))

    def mean(self, position: np.ndarray) -> np.ndarray:
        """Compute the prior mean of each place."""
        return self._mean_and_scales(position)[0] + np.zeros(self.prior.points.type.shape[0])

    def scales(self, position: np.ndarray) -> np.ndarray:
        """Compute 1 over the length scale of each axis."""
        return self._mean_and_scales(position)[1]

    def unfitted(self, position: np.ndarray) -> Fit:
        """Start from a field at its prior mean, which the data do not yet inform."""
        none = np.zeros_like(mean := self.mean(position))
        return Fit(position, Quadratic(mean, none, none), np.zeros((len(none), len(self.columns))))

    def with_quadratic(self, fit: Fit, blocks: Blocks) -> Fit:
        """Fit the quadratic anew, at the same parameters."""
        ordering, position = PlaceOrder.of(blocks), fit.position
        b, d = self._regressions(position, blocks.lags, blocks.sets, blocks.entries, ordering.lanes)
        if not np.isfinite(d).all():
            return fit
        prior = FieldPrior(self.mean(position), b, d, ordering)
        quadratic, width = fitted_quadratic(self.log_likelihood(position), prior, fit.quadratic)
        shifts = centre_shifts(self.log_likelihood, position, self.columns, quadratic.centre, width)
        return Fit(position, quadratic, shifts)

    def climb(self, fit: Fit, blocks: Blocks) -> Climb:
        """Fit the quadratic, and then the parameters."""
        fit = self.with_quadratic(fit, blocks)
        layout = blocks.lags, blocks.sets, blocks.entries, *PlaceOrder.of(blocks)
        z = np.random.default_rng(0).normal(size=len(fit.shifts))
        density = _Density(self._density, (*layout, *fit.quadratic, fit.shifts, fit.position, z))
        before, _ = density.with_gradient(fit.position)
        if not np.isfinite(before):
            return Climb(fit, -np.inf, 0.0)
        end = bfgs(density, fit.position, np.eye(len(fit.position)), _TOLERANCE)
        centre = fit.quadratic.centre + fit.shifts @ (end.position - fit.position)[self.columns]
        moved = Fit(end.position, fit.quadratic._replace(centre=centre), fit.shifts)
        return Climb(moved, end.value, end.value - before)

    def in_the_model(self, fit: Fit) -> Quadratic:
        """Write the quadratic with a centre that follows the enclosing model's variables."""
        if not self.others:
            return fit.quadratic
        model, values = pm.modelcontext(None).root, []
        for rv in (model.named_vars[name] for name in self.others):
            transform = model.rvs_to_transforms[rv]
            value = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
            values.append(as_tensor(value).ravel())
        moves = pt.concatenate(values) - fit.position[self.columns]
        moves = pt.switch(abs(moves) < np.inf, moves, 0)  # `pm.do` may set one on its bound
        return fit.quadratic._replace(centre=fit.quadratic.centre + pt.dot(fit.shifts, moves))

    @cached_property
    def _terms(self) -> Callable:
        inputs = [self.flat.position, self.flat.data_inputs[0]]
        return Kernel(inputs, unchecked([self.flat.terms[_TERMS]])).function()

    @cached_property
    def _mean_and_scales(self) -> Callable:
        return Kernel([self.flat.position], [self.prior.mu, self.prior.axis_scales]).function()

    @cached_property
    def _layout(self) -> tuple[list[Variable], PlaceOrder]:
        """The inputs that give the neighbours."""
        p, count = self.prior, self.prior.points.type.shape[0]
        shapes = (count,), (count,), (count, p.sets.type.shape[1] - 1), p.sets.type.shape[::2]
        order = PlaceOrder(*(pt.tensor(dtype="int32", shape=shape) for shape in shapes))
        return [p.lags, p.sets, p.entries], order

    @cached_property
    def _regressions(self) -> Callable:
        inputs, order = self._layout
        latent = LatentField.of(self.prior, order, Quadratic(0.0, 0.0, 0.0))
        return Kernel([self.flat.position, *inputs, order.lanes], [latent.b, latent.d]).function()

    @cached_property
    def _density(self) -> Callable:
        (layout, order), flat, by_place = self._layout, self.flat, self.flat.data_inputs[0].type
        given = Quadratic(*(by_place() for _ in Quadratic._fields))
        shifts, anchor, z = pt.dmatrix(), flat.position.type(), by_place()
        centre = given.centre + (shifts * (flat.position - anchor)[self.columns]).sum(axis=1)
        latent = LatentField.of(self.prior, order, given._replace(centre=centre))
        residuals = latent.residuals(z)
        field = pt.specify_shape(self.prior.mu + residuals, by_place.shape)
        (terms,) = substitute([flat.terms[_TERMS]], {flat.data_inputs[0]: field})
        total = flat.log_prior + terms.sum() + latent.logp(residuals) + latent.log_determinant(z)
        (total,) = rewrite_pregrad(without_parameter_checks([total]))
        inputs = [flat.position, *layout, *order, *given, shifts, anchor, z]
        gradient = pt.grad(total, flat.position, disconnected_inputs="ignore")
        return Kernel(inputs, [total, gradient]).function()


@dataclass(frozen=True)
class _Density:
    """A function and its gradient, bound to their data, as `bfgs` takes them."""

    function: Callable
    arguments: tuple

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda point: self.with_gradient(point)[0], -1, points)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.function(point, *self.arguments)
        return float(value), gradient


@np.errstate(all="ignore")
def first_fit(
    model: LatentModel,
    blocks: Blocks,
    axes: FreeAxes | None,
    blocks_of: Callable[[np.ndarray], Blocks],
    report: Report,
) -> tuple[Fit, Blocks]:
    """Fit the model. If there are free `axes`, choose the neighbours again as they change."""
    fits = [model.unfitted(model.start)]
    if axes is not None:
        blocks = blocks_of(axes.unit * (stretch := axes.even))
        fits.append(model.unfitted(axes.start_in_units(model.scales, model.start)))
    for done in range(_ROUNDS if model.start.size else 0):
        report("Fitting the field roughly", done / _ROUNDS)
        end = max((model.climb(fit, blocks) for fit in fits), key=lambda end: end.value)
        fits, has_settled = [end.fit], True
        if axes is not None:
            before = stretch
            stretch, has_settled = axes.restretched(model.scales(end.fit.position), before)
            blocks = blocks if (stretch == before).all() else blocks_of(axes.unit * stretch)
        if has_settled and end.gain < _LEAST_GAIN:
            break
    return model.with_quadratic(fits[0], blocks), blocks
