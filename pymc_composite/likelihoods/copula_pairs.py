"""The groups of a copula, the pairs within them, and the correlation of each pair.

A *site* is a row of long data, or a column of a table. The likelihood needs the correlations of the
chosen pairs only. Joint draws need those of all the pairs in each group, so a user's function is
asked for both.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import (
    RowGroups,
    Rows,
    group_codes,
    in_order,
    is_shuffled,
    row_labels,
)
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    fixed_value,
    substitute,
    values_near_start,
)
from pymc_composite.errors import listing
from pymc_composite.likelihoods.copula_variable import all_pairs
from pymc_composite.likelihoods.observations import Field
from pymc_composite.likelihoods.sites import MAX_PAIRS
from pymc_composite.model.binding import filled_constants

MAX_GROUP = 2000  # values, for all their pairs and for joint draws
# Where the likelihood takes chosen pairs only, no more than this are set up for joint draws.
_MOST_FOR_DRAWS = 5_000_000

_BY_POSITION = (
    "It is called with two arrays of positions, so it should index arrays: use `.to_numpy()` on a "
    "table's columns."
)


def read_groups(field: Field, groups: Any, may_reorder: bool) -> RowGroups:
    """Read the group of each row of long data, and number the groups in their sorted order."""
    what = f"`groups` of clue {field.name!r}"
    if isinstance(groups, Variable) and (groups := fixed_value(groups)) is None:
        raise TypeError(
            f"{what} must be an array or a column, since the pairs are found once. To predict for "
            "other groups, build the model again with those, and pass it the same draws."
        )
    if not may_reorder and is_shuffled(row_labels(groups), field.sites):
        raise ValueError(
            f"{what} are not in the order of its observations, and the covariates in `margins` and "
            "`corr` have no labels, so they could follow either. Take all from one table."
        )
    rows = Rows(field.shape[1], "observations", field.sites, own_labels=True)
    given = np.asarray(groups) if field.sites is None and isinstance(groups, pd.Series) else groups
    codes, labels = group_codes([rows.take(given, what)], what, combine=True)
    try:
        order = labels.argsort()
    except TypeError:  # labels of several types
        order = labels.astype(str).argsort()
    return RowGroups(np.argsort(order)[codes], labels[order], field.sites)


@dataclass(frozen=True)
class Pairing:
    """The pairs of sites that enter the likelihood."""

    field: Field
    groups: RowGroups | None
    pairs: np.ndarray
    are_all: bool

    @classmethod
    def read(cls, field: Field, groups: RowGroups | None, pairs: Any) -> Self:
        """Check the given pairs, or list all of them."""
        codes = _codes(field, groups)
        if pairs is None:
            if fault := _too_many(field, groups, MAX_PAIRS // field.shape[0]):
                raise ValueError(
                    f"In clue {field.name!r}, {fault}. Give `pairs`, such as each value with its "
                    "nearest few, from `pmc.site_pairs`."
                )
            if not len(pairs := all_pairs(codes)):
                raise ValueError(
                    f"In clue {field.name!r}, no replicate has two values, so there is no "
                    "dependence to model. Use a plain `Clue`."
                )
            return cls(field, groups, pairs, are_all=True)
        pairs = np.array(field.pairs(pairs))
        faults = {
            "are in different groups": codes[pairs[:, 0]] != codes[pairs[:, 1]],
            "are paired twice": pd.Index(
                pairs.min(axis=1) * len(codes) + pairs.max(axis=1)
            ).duplicated(),
        }
        for fault, flags in faults.items():
            if flags.any():
                raise ValueError(
                    f"In clue {field.name!r}, {_named(field, pairs[flags.argmax()])} {fault}. Drop "
                    f"such pairs from `pairs`, which has {flags.sum()}."
                )
        return cls(field, groups, pairs, are_all=False)

    def correlations(self, corr: Any) -> tuple[pt.TensorVariable, pt.TensorVariable, str | None]:
        """Read the correlations of these pairs and of all pairs, with any bar to the latter."""
        corr = corr if callable(corr) else self._number_or_matrix(corr)
        chosen = self._of_pairs(corr, self.pairs)
        start = values_near_start(chosen)
        flags = (~(abs(start) < 1)).all(axis=0) & (len(start) > 0)
        if (flags := np.atleast_2d(flags).any(axis=0)).any():
            raise ValueError(
                f"In clue {self.field.name!r}, {_named(self.field, self.pairs[flags.argmax()])} "
                "have a correlation that is missing, or 1 or beyond, as two values at one time "
                "may. Keep `corr` inside (-1, 1), or drop one of the two."
            )
        (chosen,) = substitute([chosen], filled_constants([chosen]))
        if self.are_all:
            return chosen, chosen, None
        opening = f"Clue {self.field.name!r} has no joint draws"
        if fault := _too_many(self.field, self.groups, _MOST_FOR_DRAWS):
            return chosen, chosen, f"{opening}: {fault}. Build it with fewer values to draw those."
        try:
            every = self._of_pairs(corr, all_pairs(_codes(self.field, self.groups)))
        except (ValueError, LookupError):
            every = None
        if every is None or filled_constants([every]):
            reason = "those need the correlation of every pair. Make `corr` return it for any two."
            return chosen, chosen, f"{opening}: {reason}"
        return chosen, every, None

    def _number_or_matrix(self, corr: Any) -> Any:
        """Read one number as a tensor, and a matrix as a function of the pairs."""
        what, field = f"`corr` of clue {self.field.name!r}", self.field
        if not isinstance(corr, Variable):
            corr = in_order(corr, [field.replicates, field.site_order, field.site_order], (), what)
        corr, sites = as_tensor(corr), field.shape[1]
        if (shape := current_shape(corr)) in ((), (1,)):
            return corr.reshape(())
        if self.groups is not None and shape != (sites, sites):
            raise ValueError(
                f"{what} has shape {shape}, and the rows of long data have no place in it. Give a "
                "number or a function, such as `lambda i, j: matrix[visit[i], visit[j]]`."
            )
        if shape not in ((sites, sites), (field.shape[0], sites, sites)):
            raise ValueError(
                f"{what} has shape {shape}. Give a number, a matrix of shape {(sites, sites)}, or "
                "a function of two arrays of positions."
            )
        start = values_near_start(corr)
        if not np.allclose(start, start.mT) or not np.allclose(start.diagonal(0, -2, -1), 1):
            raise ValueError(
                f"{what} is no correlation matrix: it must be symmetric, with 1 on its diagonal. "
                "If it is a Cholesky factor L, give `L @ L.T`. If only its entries above the "
                "diagonal count, give `lambda i, j: matrix[i, j]`."
            )
        return lambda i, j: corr[..., i, j]

    def _of_pairs(self, corr: Any, pairs: np.ndarray) -> pt.TensorVariable:
        """Evaluate the correlations, with the axes that `CopulaRV` takes."""
        what, is_table = f"`corr` of clue {self.field.name!r}", self.groups is None
        try:
            found = as_tensor(corr(*pairs.T.copy()) if callable(corr) else corr).astype("float64")
        except (ValueError, LookupError) as error:
            error.add_note(f"This came from {what}. {_BY_POSITION}")
            raise
        shape, full = current_shape(found), (self.field.shape[0], len(pairs))[1 - is_table :]
        if len(shape) > len(full) or any(
            a not in (1, b) for a, b in zip(shape[::-1], full[::-1], strict=False)
        ):
            raise ValueError(
                f"{what} returned shape {shape} for {len(pairs)} pairs. {_BY_POSITION}"
            )
        found = pt.specify_broadcastable(found, *(i for i, n in enumerate(shape) if n == 1))
        return pt.atleast_Nd(found, n=len(full))


def _codes(field: Field, groups: RowGroups | None) -> np.ndarray:
    return np.zeros(field.shape[1], dtype=int) if groups is None else groups.codes


def _named(field: Field, pair: np.ndarray) -> str:
    return f"the {'rows' if len(field.labels) == 1 else 'columns'} {field.names(pair)}"


def _too_many(field: Field, groups: RowGroups | None, most: int) -> str | None:
    """Say why not all the pairs of sites can be listed, if they cannot."""
    sizes = np.bincount(_codes(field, groups))
    count = int((sizes * (sizes - 1) // 2).sum())
    if sizes.max() <= MAX_GROUP and count <= most:
        return None
    largest = (
        "each row" if groups is None else f"the group {listing([groups.labels[sizes.argmax()]])}"
    )
    rows = field.shape[0]
    return (
        f"{largest} has {sizes.max():,} values, and there are {count * rows:,} pairs in all. The "
        f"limits are {MAX_GROUP:,} and {round(most * rows, -6):,}"
    )
