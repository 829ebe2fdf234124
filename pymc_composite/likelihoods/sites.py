"""The coordinates of sites, as users hold them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import axis_labels
from pymc_composite._data.places import in_days, time_kind
from pymc_composite._data.tables import as_floats, as_pandas, unmasked
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.errors import listing


@dataclass(frozen=True)
class Sites:
    """Points of shape (site, axis), with any labels that they came with. Times count in days."""

    points: np.ndarray
    labels: pd.Index | None
    axes: pd.Index | None
    kinds: tuple[str, ...]  # what each axis held: "numbers", or a `time_kind`
    table: pd.DataFrame  # the points as they were given, with dates still as dates

    @classmethod
    def read(cls, locations: Any, what: str, *, by_calendar: bool = False) -> Self:
        """Take a vector to be sites on a line. `by_calendar` is as for `in_days`."""
        if isinstance(locations, Variable) and (locations := fixed_value(locations)) is None:
            raise TypeError(
                f"{what} must be an array or a table, since the neighbours are found once. To "
                "predict at other sites, use `pmc.krige`."
            )
        table = _as_table(locations, what)
        kinds, columns = [], []
        for _, column in table.items():
            kinds.append(time_kind(column) or "numbers")
            if kinds[-1] != "numbers":
                columns.append(in_days(column, by_calendar=by_calendar))
            elif pd.api.types.infer_dtype(column) == "string":
                raise TypeError(
                    f"{what} hold text, such as {listing(column.iloc[:2])}. Give numbers or dates: "
                    "`pd.to_numeric` and `pd.to_datetime` convert them."
                )
            else:
                columns.append(as_floats(column, what))
        points = np.column_stack(columns)
        is_bare = isinstance(locations, list | tuple)
        labels, axes, *_ = (*axis_labels(points if is_bare else locations), None)
        if len(lost := np.flatnonzero(~np.isfinite(points).all(axis=1))):
            names = listing(lost if labels is None else labels[lost])
            raise ValueError(
                f"{what} are missing or infinite at {names}. Give every site a place, or drop it."
            )
        return cls(points, labels, axes, tuple(kinds), table)


def _as_table(locations: Any, what: str) -> pd.DataFrame:
    """Copy the locations into columns that each keep their own type."""
    given = unmasked(as_pandas(locations))
    if isinstance(given, pd.MultiIndex):
        given = given.to_frame(index=False)
    elif not isinstance(given, pd.DataFrame | pd.Series | pd.Index):
        try:
            given = np.asarray(given)
        except ValueError as error:
            raise ValueError(f"{what} must have as many coordinates for every site.") from error
    if given.ndim not in (1, 2) or not given.size:
        raise ValueError(f"{what} have shape {given.shape}. Give shape (site, coordinate).")
    _, axes, *_ = (*axis_labels(given if isinstance(locations, list | tuple) else locations), None)
    table = pd.DataFrame(given, copy=True).reset_index(drop=True)
    return table if axes is None else table.set_axis(axes, axis=1)
