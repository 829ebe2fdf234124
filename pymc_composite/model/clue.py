"""A clue: a feature of the data, with a likelihood of its own.

`Clue` holds a distribution and its observations, checked as far as they can be without a model.
Its log density has one term for each observation. One axis of those terms may list separate clues,
the first other axis lists independent replicates, and any further axes are summed. The functions at
the end apply that rule to arrays and tensors.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import RowGroups, axis_labels
from pymc_composite._data.tables import as_floats, table_axes
from pymc_composite._pymc.repairs import repaired_dist
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    is_discrete,
    is_random,
    random_ancestors,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite.model.distributions import SitesRV, given_logp


@dataclass(frozen=True, eq=False)
class Geometry:
    """The sites that each member of a clue, such as a pair, is made of, and where those lie."""

    groups: np.ndarray  # (member, site in it): positions among the sites
    site_count: int
    coordinates: pd.DataFrame | None  # (site, axis), with the user's column names and any dates
    labels: pd.Index | None = None  # of the sites

    def centres(self, coordinates: np.ndarray) -> np.ndarray:
        """Compute the mean of the coordinates of each member's sites."""
        return coordinates[self.groups].mean(axis=1)

    def typical_span(self) -> float:
        """Compute the median distance, in the list of members, from a site's first to its last."""
        members = np.repeat(np.arange(len(self.groups)), self.groups.shape[1])
        first, last = np.full(self.site_count, len(members)), np.full(self.site_count, -1)
        np.minimum.at(first, self.groups.ravel(), members)
        np.maximum.at(last, self.groups.ravel(), members)
        return float(np.median((last - first)[last >= 0]))


@dataclass(frozen=True, eq=False)
class ClueLayout:
    """What is known of a clue's axes beyond the model's coords. Its variable's Op keeps this."""

    replicates: pd.Index | None  # their labels, by which labelled `clusters` are lined up
    geometry: Geometry | None
    groups: RowGroups | None = None


class Clue:
    """A feature of the data, with a likelihood of its own.

    Of the axes of the elementwise log density, `clue_axis` lists separate clues, the first other
    axis lists independent replicates, and any further axes are summed.

    Parameters
    ----------
    name : str
        The name of the observed variable that the clue becomes.
    dist : TensorVariable
        An unnamed PyMC distribution, made with ``.dist()``. Its parameters may involve other
        features, which makes the clue conditional (equation 11).
    observed : array_like, column, table, DataArray or pm.Data
        The feature's values. A term with a missing value (NaN, None, NA, null or masked) drops
        out, and nothing is imputed.
    dims : str or sequence of str, optional
        A name for each axis of `observed`; a DataArray or `pm.Data` brings its own. Labelled
        data are put in the order of the model's coords.
    clue_axis : int or str, optional
        The axis, by position or name, whose entries are separate clues with a weight each.

    Examples
    --------
    One clue with three replicates, then two clues with three replicates each:

    >>> pmc.Clue("temp", pm.Normal.dist(37, 0.5), [36.8, 37.4, 37.1])
    Clue('temp', clues=1, replicates=3)
    >>> pmc.Clue("visits", pm.Poisson.dist(4), [[3, 5], [0, 2], [7, 6]], clue_axis=1)
    Clue('visits', clues=2, replicates=3)
    """

    # Pairs of members that are conditional on each other, where a builder knows them.
    neighbours: np.ndarray | None = None
    geometry: Geometry | None = None
    # For long data whose log density has a term for each group of rows, and not for each row.
    groups: RowGroups | None = None

    def __init__(
        self,
        name: str,
        dist: pt.TensorVariable,
        observed: TensorLike,
        *,
        dims: str | Sequence[str] | None = None,
        clue_axis: int | str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(
                f"A clue's name must be a non-empty string, without '/' so that netCDF can store "
                f"it, not {name!r}."
            )
        self.name = name
        self.dist = self._unnamed_distribution(dist)
        self.dims = (dims,) if isinstance(dims, str) else None if dims is None else tuple(dims)
        if isinstance(observed, xr.DataArray):
            observed = self._adopt_dims(observed)
        if isinstance(observed, Variable):
            self.observed, values = self._symbolic_observations(observed)
        else:
            self.observed = values = as_floats(observed, f"The observations of clue {name!r}")
        self.shape: tuple[int, ...] = values.shape
        self.labels = axis_labels(values if isinstance(observed, Variable | list) else observed)
        self._check_values(values)
        self._check_shapes()
        self.clue_axis = self._find_clue_axis(clue_axis, observed)

    @classmethod
    def from_logp(
        cls,
        name: str,
        logp: pt.TensorVariable,
        *,
        dims: str | Sequence[str] | None = None,
        clue_axis: int | str | None = None,
    ) -> Self:
        """Make a clue from an elementwise log density, for a model that PyMC has no name for.

        Such a clue cannot be simulated: its predictive draws are NaN, and its entry in
        ``observed_data`` is a placeholder: zeros, or a checksum of its `pm.Data`.

        Parameters
        ----------
        name : str
            The name of the observed variable that the clue becomes.
        logp : TensorVariable
            The log density of each observation, not summed. Keep its normalising constant if the
            model is to be compared with another.
        dims, clue_axis : optional
            As for `Clue`, for the axes of `logp`.

        Returns
        -------
        Clue

        Examples
        --------
        >>> z = np.array([0.3, -1.2, 0.8])
        >>> with pm.Model():
        ...     mu = pm.Normal("mu")
        ...     pmc.Clue.from_logp("laplace", -abs(z - mu) - np.log(2))
        Clue('laplace', clues=1, replicates=3)
        """
        if not isinstance(logp, Variable):
            logp = as_floats(logp, f"The log density of clue {name!r}")
        return cls(name, *given_logp(as_tensor(logp)), dims=dims, clue_axis=clue_axis)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the elementwise log density."""
        if self.groups:
            return (len(self.groups.labels),)
        return self.shape[: len(self.shape) - self.dist.owner.op.ndim_supp]

    def __repr__(self) -> str:
        sizes = list(self.batch_shape)
        clues = 1 if self.clue_axis is None else sizes.pop(self.clue_axis)
        return f"Clue({self.name!r}, clues={clues}, replicates={sizes[0] if sizes else 1})"

    def _unnamed_distribution(self, dist: Any) -> pt.TensorVariable:
        if isinstance(dist, Variable) and dist.name is not None:
            raise ValueError(
                f"Clue {self.name!r} was given the model variable {dist.name!r} as its `dist`. "
                "Pass an unnamed distribution, made with `.dist()`: `pm.Normal.dist(mu, 1)`."
            )
        if not (isinstance(dist, pt.TensorVariable) and is_random(dist)):
            raise TypeError(
                f"The `dist` of clue {self.name!r} must be a PyMC distribution made with "
                "`.dist()`, such as `pm.Normal.dist(mu, 1)`. For a log density, use "
                "`Clue.from_logp`."
            )
        return repaired_dist(dist)

    def _adopt_dims(self, observed: xr.DataArray) -> xr.DataArray:
        own = tuple(map(str, observed.dims))
        if self.dims is None:
            self.dims = None if all(re.fullmatch(r"dim_\d+", dim) for dim in own) else own
        elif sorted(self.dims) == sorted(own):
            return observed.transpose(*self.dims)
        elif any(dim in own and own.index(dim) != i for i, dim in enumerate(self.dims)):
            raise ValueError(
                f"Clue {self.name!r} has dims {self.dims}, but its observations have {own}. "
                "Rename the DataArray's dims to match, or leave `dims` out."
            )
        return observed

    def _symbolic_observations(self, observed: Variable) -> tuple[Any, np.ndarray]:
        if random_ancestors([observed]):
            raise ValueError(
                f"The observations of clue {self.name!r} are random. Pass data or `pm.Data`."
            )
        model = pm.Model.get_context(error_if_none=False)
        own = model.named_vars_to_dims.get(observed.name) if model is not None else None
        if own and None not in own:
            if self.dims not in (None, tuple(own)) and set(own) & set(self.dims or ()):
                raise ValueError(
                    f"Clue {self.name!r} has dims {self.dims}, but its `pm.Data` has {tuple(own)}. "
                    "Leave `dims` out."
                )
            self.dims = self.dims or tuple(own)
        tensor = as_tensor(observed)
        values = current_value(tensor).astype(float)
        if isinstance(tensor, pt.TensorConstant):
            return values, values
        if np.isnan(values).any():
            raise ValueError(
                f"The observations of clue {self.name!r} are a tensor with missing values. Pass "
                "them as an array instead."
            )
        return tensor, values

    def _check_values(self, values: np.ndarray) -> None:
        present = values[~np.isnan(values)]
        if values.size == 0:
            raise ValueError(f"Clue {self.name!r} has no data. Give it some, or leave it out.")
        if np.isinf(present).any():
            raise ValueError(
                f"Clue {self.name!r} has an infinite observation. Use NaN for a missing one, and "
                "`pm.Censored` for one beyond a limit."
            )
        if is_discrete(self.dist):
            fractions = present[(present != np.round(present)) | (abs(present) > 2**53)]
            if fractions.size:
                raise ValueError(
                    f"Clue {self.name!r} is discrete, but has the observation {fractions[0]}. Give "
                    "whole numbers (integers up to 2**53), or use a continuous distribution."
                )

    def _check_shapes(self) -> None:
        dist_shape = current_shape(self.dist)
        pairs = list(zip(dist_shape[::-1], self.shape[::-1], strict=False))
        support = self.dist.owner.op.ndim_supp
        fits = all(a == b or (a == 1 and i >= support) for i, (a, b) in enumerate(pairs))
        if not fits or len(dist_shape) > len(self.shape):
            raise ValueError(
                f"Clue {self.name!r} has a distribution of shape {dist_shape} but observations of "
                f"shape {self.shape}. Each observation must be scored exactly once: reshape the "
                "parameters so that they broadcast to the observations."
            )
        if self.dims is not None and not (
            len(set(self.dims)) == len(self.dims) == len(self.shape)
            and all(isinstance(dim, str) for dim in self.dims)
        ):
            raise ValueError(
                f"Clue {self.name!r} has dims {self.dims} but observations of shape {self.shape}. "
                "Give each axis a name of its own."
            )

    def _find_clue_axis(self, clue_axis: int | str | None, observed: Any) -> int | None:
        if clue_axis is None:
            return None
        ndim = len(self.batch_shape)
        names: list[Any] = list(self.dims or ())
        if not names:
            names = [None if axis is None else axis.name for axis in table_axes(observed) or ()]
        if isinstance(clue_axis, str) and clue_axis in names[:ndim]:
            return names.index(clue_axis)
        if np.issubdtype(type(clue_axis), np.integer) and -ndim <= int(clue_axis) < ndim:
            return int(clue_axis) % ndim
        raise ValueError(
            f"Clue {self.name!r} has `clue_axis={clue_axis!r}`, but its elementwise log density "
            f"has shape {self.batch_shape} and dims {tuple(names[:ndim])}. Give the position of "
            "one of those axes, or its name in `dims`."
        )


def present_terms(clue: Clue, observed: Any) -> np.ndarray:
    """Flag the terms of the log density that have the observations that they need."""
    if not isinstance(observed, np.ndarray):
        return np.ones(clue.batch_shape, dtype=bool)
    if clue.groups:
        return np.bincount(clue.groups.codes, ~np.isnan(observed)) > 0
    seen, op = ~np.isnan(observed).reshape((*clue.batch_shape, -1)), clue.dist.owner.op
    needs_all = not isinstance(op, SitesRV) or op.needs_whole_terms
    return np.asarray(seen.all(axis=-1) if needs_all else seen.any(axis=-1))


def replicate_axis(ndim: int, clue_axis: int | None) -> int | None:
    """Find the first axis that does not list clues, or None if there is a single replicate."""
    return next((axis for axis in range(ndim) if axis != clue_axis), None)


def by_replicate_and_clue(terms: Any, clue_axis: int | None, leading: int = 0) -> Any:
    """Reduce an array or tensor to ``(..., replicate, clue)``, keeping its `leading` axes."""
    ndim = terms.ndim - leading
    rows = replicate_axis(ndim, clue_axis)
    kept = [leading + axis for axis in (rows, clue_axis) if axis is not None]
    summed = [axis for axis in range(leading, terms.ndim) if axis not in kept]
    terms = terms.transpose([*range(leading), *kept, *summed])
    if summed:
        terms = terms.sum(axis=tuple(range(terms.ndim - len(summed), terms.ndim)))
    if clue_axis is None:
        terms = terms[..., None]
    return terms[..., None, :] if rows is None else terms


def along_clue_axis(weights: Any, ndim: int, clue_axis: int | None) -> Any:
    """Shape one clue's weight vector so that it broadcasts against its log density."""
    if clue_axis is None:
        return weights[0]
    return weights[tuple(slice(None) if axis == clue_axis else None for axis in range(ndim))]
