"""The adjustment of a model that needs its prior: a power, and a linear map of the predictors."""

from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.penalised.design import Design
from pymc_composite.calibration.penalised.directions import Directions
from pymc_composite.calibration.penalised.expansion import Expansion
from pymc_composite.calibration.penalised.predictors import LINKS, parameters_of


class PredictorStretch(NamedTuple):
    """The likelihood is raised to `power`, and read at predictors that have moved.

    With d their offset from `centre`, they move by ``growth * d + (read @ d) @ write``, and by a
    sparse product of the same form along the own directions. A part that is None does nothing.
    Each is an array or, to serve many data sets with one graph, a tensor.
    """

    links: tuple[tuple[str, tuple[str, ...]], ...]  # of each observed variable's predictors
    power: Any
    centre: Any
    read: Any
    write: Any
    growth: Any = None
    own_entries: Any = None  # (2, count): of the predictors, and the direction of each
    own_values: Any = None  # (2, count): read, and written

    @classmethod
    def of(cls, links: tuple, expansion: Expansion, design: Design, directions: Directions) -> Self:
        """Give every direction the curvature 1 / J, about the likelihood's own highest point."""
        power, slopes = directions.power, design.slopes
        step = directions.inverse @ (design.rows.T @ expansion.residuals)
        growth = (power * directions.common) ** -0.5 - 1 if directions.rest_count else 0.0
        gains = (power * directions.ratios) ** -0.5 - 1 - growth
        read = expansion.roots.T @ (design.rows @ directions.special)
        write = slopes @ (directions.special * gains)
        dense = (np.ascontiguousarray(x.T) for x in (read, write))
        stretch = cls(links, np.array(power), expansion.centre + slopes @ step, *dense)
        if abs(growth) > 1e-9:
            stretch = stretch._replace(growth=np.array(growth))
        if not directions.own.shape[1] or abs(gain := power**-0.5 - 1 - growth) < 1e-9:
            return stretch
        own = sparse.coo_array(expansion.roots.T @ directions.own)
        picked = slopes[own.row].tocoo()
        products = picked.data * directions.own_columns[picked.col, own.col[picked.row]]
        values = np.array([own.data, gain * np.bincount(picked.row, products, own.nnz)])
        return stretch._replace(own_entries=np.array(own.coords, dtype=np.int64), own_values=values)

    def replacements(self, new: pm.Model, likelihood: Likelihood) -> dict[str, dict]:
        """Give, for each observed variable of `new`, where its parameters are to be read."""
        free, found = set(new.free_RVs), []
        for name, links in self.links:
            parameters = parameters_of(name, new[name], free, new.observed_RVs)
            found += [(name, p.variable, LINKS[k]) for p, k in zip(parameters, links, strict=True)]
        predictors = [link(variable) for _, variable, (link, _) in found]
        moves = self._moves(pt.concatenate([x.ravel() for x in predictors]) - self.centre)
        moved: dict[str, dict] = {}
        start: Any = 0
        for (name, variable, (_, inverse)), x in zip(found, predictors, strict=True):
            move = pt.specify_shape(
                moves[start : start + x.size].reshape(x.shape, ndim=x.ndim), x.type.shape
            )
            moved.setdefault(name, {})[variable] = inverse(x + move).astype(variable.dtype)
            start = start + x.size
        return moved

    def _moves(self, offsets: Variable) -> Variable:
        moves = pt.dot(pt.dot(self.read, offsets), self.write)
        if self.growth is not None:
            moves = moves + self.growth * offsets
        if self.own_entries is not None:
            (entry, direction), (read, write) = (
                (x[0], x[1]) for x in (self.own_entries, self.own_values)
            )
            along = pt.zeros(direction.max() + 1)[direction].inc(read * offsets[entry])
            moves = moves[entry].inc(write * along[direction])
        return moves
