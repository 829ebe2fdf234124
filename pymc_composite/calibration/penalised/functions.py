"""The model as functions: from parameters to predictors, and from predictors to the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_composite._support.repairs import repaired
from pymc_composite._support.symbolic import interpreted, lowered, substitute, unchecked
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.penalised.predictors import (
    LINKS,
    OutOfReachError,
    Parameter,
    parameters_of,
)
from pymc_composite.clues.missing import missing_terms
from pymc_composite.distributions.weighted import unweighted
from pymc_composite.engine import Kernel, flatten, in_place_of, without_parameter_checks
from pymc_composite.errors import listing


@dataclass(frozen=True)
class Response:
    """One observed variable. Its functions end with the position and the slots' values."""

    name: str
    links: tuple[str, ...]
    cores: tuple[int, ...]
    logp: Callable  # of the values and each predictor, with no weights
    draw: Callable  # of each predictor
    data: Callable  # gives the observations, and then each term's weight: 0 if it is missing


class PredictorFunctions:
    """Here a position holds the natural values, in which each effect touches only its own rows."""

    def __init__(self, likelihood: Likelihood) -> None:
        parts = likelihood.flat.parts
        if potentials := [name for name in likelihood.terms if name in parts.potentials]:
            raise OutOfReachError(f"{listing(potentials)} is a potential")
        parts = replace(parts, transforms=dict.fromkeys(parts.transforms), deterministics={})
        self.likelihood, self.parts = likelihood, parts
        self.flat = flatten(parts, likelihood.slots, likelihood.data.current)
        self._inputs = [self.flat.position, *likelihood.slots]
        self._known = {rv: in_place_of(rv, self.flat.natural[k]) for k, rv in parts.free.items()}
        self._known |= {rv: parts.data[name] for name, rv in parts.observed.items()}
        graphs: list[Variable] = []
        self.responses: list[Response] = []
        for name, rv in parts.observed.items():
            (dist,) = repaired([unweighted(rv)[0]], blockers=list(self._known.keys() - {rv}))
            own = parameters_of(name, dist, set(parts.free.values()), list(parts.observed.values()))
            if own:
                links = [self._link(name, dist, parameter) for parameter in own]
                graphs += [LINKS[link][0](p.variable) for link, p in zip(links, own, strict=True)]
                self.responses.append(self._response(name, dist, own, links))
        self.predictors = self._function([], graphs)

    @cached_property
    def prior_gradient(self) -> Callable:
        """The gradient of the log prior, with any potentials, heeding no constraint."""
        potentials = [self.flat.terms[name].sum() for name in self.parts.potentials]
        total = rewrite_pregrad(unchecked([sum(potentials, self.flat.log_prior)]))[0]
        return self._function(
            [], [pt.grad(total, self.flat.position, disconnected_inputs="ignore")]
        )

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        """The free variables on which each one's prior depends."""
        free = self.parts.free
        above = {name: set(ancestors(rv.owner.inputs)) for name, rv in free.items()}
        return {name: {k for k, rv in free.items() if rv in above[name]} for name in free}

    def positions(self, rows: np.ndarray, arguments: Sequence[np.ndarray]) -> np.ndarray:
        """Give the natural values of rows in the model's unconstrained space."""
        values = self._unconstrained.constrain(rows, arguments)
        return np.hstack([values[name].reshape(len(rows), -1) for name in self.flat.shapes])

    @cached_property
    def _unconstrained(self) -> Any:
        flat = self.likelihood.flat
        return replace(flat, parts=replace(flat.parts, deterministics={}))

    def _lower(self, graphs: list, replacements: dict | None = None) -> list:
        # An observed variable stands for its data, except as the very graph that is asked for.
        known = {rv: value for rv, value in self._known.items() if rv not in graphs}
        return lowered(substitute(graphs, known | (replacements or {})))

    def _function(self, first: list, graphs: list) -> Callable:
        return Kernel([*first, *self._inputs], self._lower(graphs)).function()

    def _value(self, name: str) -> tuple[Variable, Any]:
        """Give the observations, and 1 for each term that has them."""
        value = self.parts.data[name]
        missing = missing_terms(value, self.parts.observed[name].owner.op.ndim_supp)
        return value, 1.0 if missing is None else 1.0 - missing

    def _link(self, name: str, dist: Variable, parameter: Parameter) -> str:
        """Choose by trying which values the distribution accepts."""
        if parameter.is_linear:
            return "identity"
        (now,) = self._lower([parameter.variable + 0])
        trial = parameter.variable.type()
        (probed,) = self._lower([dist], {parameter.variable: trial})
        value, present = self._value(name)
        logp = without_parameter_checks([pm.logp(probed, value)])[0]
        valid = self._function(
            [trial], [pt.any((abs(logp) < np.inf) & (pt.as_tensor(present) > 0))]
        )
        arguments = self.likelihood.data.current
        at = self.positions(self.likelihood.whole_start[None], arguments)[0], *arguments
        (values,) = self._function([], [now])(*at)
        is_shares = parameter.core and (values >= 0).all() and np.allclose(values.sum(axis=-1), 1)
        for link, constant in {"identity": -0.5, "log": 1.5, "logit": 0.4}.items():
            if valid(np.full_like(values, constant), *at)[0]:
                return link
            if is_shares:
                return "log share"
        raise OutOfReachError(f"a parameter of {name!r} is tied, as a covariance matrix is")

    def _response(
        self, name: str, dist: Variable, own: list[Parameter], links: list[str]
    ) -> Response:
        inputs = [p.variable.type() for p in own]
        given = {p.variable: LINKS[k][1](x) for p, k, x in zip(own, links, inputs, strict=True)}
        (free,) = self._lower([dist], given)
        observed, present = self._value(name)
        value = pt.tensor(dtype=observed.dtype, shape=observed.type.shape)
        weights = pt.mul(present, 1.0, *unweighted(self.parts.observed[name])[1])
        return Response(
            name,
            tuple(links),
            tuple(p.core for p in own),
            self._function([value, *inputs], without_parameter_checks([pm.logp(free, value)])),
            interpreted([*inputs, *self._inputs], [free]),
            self._function([], [observed.copy(), weights]),
        )
