"""The coordinates that an adjustment of shared effects reads, as functions of a position.

The sandwich is worked out with the scales of non-centred effects held at their means, so that z
stands for τz. This maps moves of z to moves of that product, and back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_composite._density import Kernel, in_place_of
from pymc_composite._pymc.symbolic import lowered, substitute
from pymc_composite.calibration.effects.joint import Joint
from pymc_composite.calibration.effects.matrices import pseudo_inverse
from pymc_composite.calibration.effects.roles import Roles
from pymc_composite.calibration.effects.stretch import AdjustedNames


@dataclass(frozen=True)
class Coordinates:
    """What all the data sets of one model share."""

    layout: AdjustedNames
    function: Callable  # of a position and the data

    @classmethod
    def of(cls, joint: Joint, point: np.ndarray, roles: Roles) -> Self:
        """Take for a scale each parameter whose every move the effects could make as well."""
        parts, likelihood = joint.flat.parts, list(joint.graphs.axes)
        variables = parts.free | parts.observed | parts.potentials
        scales = {
            name: effects
            for name, effects in roles.multiplied.items()
            if effects and set(effects).isdisjoint(roles.nested)
        }
        while True:
            scaled = [k for k in roles.parameters if any(k in each for each in scales.values())]
            plain = [k for k in roles.parameters if k not in scales and k not in scaled]
            layout = AdjustedNames(tuple(plain), tuple(roles.nested), tuple(scales), tuple(scaled))
            products = layout.products(variables, likelihood)
            found = cls(layout, _function(joint, layout, products))
            read = set(ancestors(products, blockers=parts.free.values()))
            if any(variables[name] in read for name in (*plain, *roles.nested)):
                unfit = set(scales)
            else:
                unfit = layout.bypasses(variables, likelihood) | found._unmatched(joint, point)
            if not unfit:
                return found
            scales = {k: v for k, v in scales.items() if unfit.isdisjoint([k, *v])}

    @property
    def names(self) -> list[str]:
        """The variables whose values the sandwich is worked out in."""
        return [*self.layout.parameters, *self.layout.scaled]

    def at(self, joint: Joint, position: np.ndarray) -> np.ndarray:
        """Give the coordinates, end to end."""
        return self.function(position, *joint.arguments)[0]

    def slopes(self, joint: Joint, position: np.ndarray, columns: np.ndarray) -> sparse.csc_array:
        """Differentiate along each of `columns`, and keep only the entries that move."""
        values, entries, here = [], [], self.at(joint, position)
        for column in columns:
            there = position.copy()
            there[column] += 1e-4
            change = self.at(joint, there) - here
            entries.append(np.flatnonzero(change))
            values.append(change[entries[-1]] / (there[column] - position[column]))
        starts = np.cumsum([0, *map(len, entries)])
        shape = len(here), len(columns)
        return sparse.csc_array((np.concatenate(values), np.concatenate(entries), starts), shape)

    def _unmatched(self, joint: Joint, point: np.ndarray) -> set[str]:
        """Name the scales that change the products in a way that the effects cannot."""
        if not self.layout.scales:
            return set()
        slopes = self.slopes(joint, point, joint.columns(self.layout.scaled))
        inverse, found = pseudo_inverse((slopes.T @ slopes).toarray()), set()
        for name in self.layout.scales:
            there, span = point.copy(), joint.flat.spans[name]
            there[span] += np.linspace(1e-3, 2e-3, len(span))
            change = self.at(joint, there) - self.at(joint, point)
            miss = change - slopes @ (inverse @ (slopes.T @ change))
            if np.linalg.norm(miss) > 0.01 * np.linalg.norm(change):
                found.add(name)
        return found


def _function(joint: Joint, layout: AdjustedNames, products: list) -> Callable:
    flat = joint.flat
    natural = {rv: in_place_of(rv, flat.natural[name]) for name, rv in flat.parts.free.items()}
    parts = [flat.position[joint.columns(layout.parameters)]]
    parts += [product.ravel() for product in lowered(substitute(products, natural))]
    return Kernel([flat.position, *flat.data_inputs], [pt.concatenate(parts)]).function()
