"""Read what a user asks of a `Godambe`: names of quantities, values to test, and contrasts.

A name is the label of one element, such as ``"b[1]"``, or that of a whole variable or
Deterministic. A table of contrasts has a row for each, and a column for each element in them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.labels import aligned, axis_labels, require_unique, row_labels
from pymc_composite._data.tables import as_floats, as_pandas
from pymc_composite.calibration.delta import Deterministics, Quantities, SamplingLaw
from pymc_composite.calibration.matrices import quadratic_forms
from pymc_composite.errors import listing


@dataclass(frozen=True)
class Catalogue:
    """All that a fit can report: its parameters and, unless it was pickled, Deterministics."""

    parameters: Quantities
    law: SamplingLaw
    deterministics: Deterministics | None
    effects: tuple[str, ...] = ()  # variables that were fitted, but have no errors

    def columns(self) -> dict[str, Any]:
        """Tabulate the parameters, as the attributes of a `Godambe`."""
        table, slopes = self.table(self.parameters), self.parameters.slopes
        mask = 0 * table["se"].to_numpy()
        covariance = slopes @ self.law.covariance @ slopes.T + mask + mask[:, None]
        found = {name: table[name].rename(None) for name in ("estimate", "se", "naive_se")}
        return found | {"covariance": pd.DataFrame(covariance, table.index, table.index)}

    def table(self, found: Quantities) -> pd.DataFrame:
        """Tabulate estimates, errors and degrees of freedom, with NaN for any that are lacking."""
        estimate, errors = self.law.reported(found), self.law.errors(found.slopes)
        naive = np.sqrt(quadratic_forms(found.slopes, self.law.naive))
        columns = {"estimate": estimate, "se": errors, "naive_se": naive, "df": found.df}
        table = pd.DataFrame(columns, found.labels)
        table.loc[np.isnan(errors), ["naive_se", "df"]] = np.nan
        return table

    def stored(self) -> Self:
        """Drop what needs the model, and thousands of Hessians: those leave ample freedom."""
        law, df = self.law, self.parameters.df
        if law.leverage and law.leverage.corrections.size > 10**5:
            law = replace(law, leverage=None, scales=None, design_df=float(df.min()))
        parameters = replace(self.parameters, evaluate=None)
        return replace(self, parameters=parameters, law=law, deterministics=None)

    def chosen(self, var_names: Any, contrasts: Any) -> Quantities:
        """Look up named quantities or contrasts. With neither, all the parameters are meant."""
        if var_names is not None and contrasts is not None:
            raise ValueError("Give `var_names` or `contrasts`, and not both.")
        if contrasts is not None:
            return self.contrasts(contrasts)
        if var_names is None:
            return self.parameters
        is_one = isinstance(var_names, str) or hasattr(var_names, "owner")
        return self._joined(map(self.named, [var_names] if is_one else var_names))

    def hypothesis(self, values: Any, contrasts: Any) -> tuple[Quantities, np.ndarray]:
        """Look up the quantities to test, and their values under the hypothesis."""
        if contrasts is not None:
            found = self.contrasts(contrasts)
            given = pd.Series(values) if isinstance(values, Mapping) else values
            return found, _values_of(0 if given is None else given, found.labels, "the contrasts")
        parts, wanted = [], []
        for key, given in dict({} if values is None else values).items():
            name = getattr(key, "name", key)
            parts.append(self.named(name))
            cells = [label[len(name) + 1 : -1] for label in parts[-1].labels]
            wanted.append(_values_of(given, cells, repr(name)))
        return self._joined(parts), np.concatenate(wanted)

    def named(self, key: Any) -> Quantities:
        """Look up one element, or every element of one variable or Deterministic."""
        name, found = str(getattr(key, "name", key)), self.parameters
        derived = self.deterministics.names if self.deterministics else []
        if not _matches(found.labels, name).size:
            if (whole := name if name in derived else name.partition("[")[0]) in self.effects:
                raise ValueError(
                    f"{whole!r} holds effects, for which this fit has no errors. Read them from "
                    "the draws of `pmc.calibrate`."
                )
            if self.deterministics and whole in derived:
                found = self.deterministics.quantities(whole, self.law)
        if (rows := _matches(found.labels, name)).size:
            return found.select(rows)
        others = f", or one of the Deterministics {listing(derived)}" if derived else ""
        lost = " A pickled result has no Deterministics." if self.deterministics is None else ""
        raise ValueError(
            f"{name!r} is unknown. Name a parameter, among {listing(found.labels)}{others}.{lost}"
        )

    def contrasts(self, table: Any) -> Quantities:
        """Form the contrasts of a table, an array, or one mapping from labels to weights."""
        if isinstance(table, Mapping):
            table = pd.Series(table, name="contrast")
        axes, weights = axis_labels(table), np.atleast_2d(as_floats(table, "`contrasts`"))
        if weights.ndim != 2 or not weights.size or not np.isfinite(weights).all():
            raise ValueError(
                "`contrasts` must have a row for each contrast, and no gaps. Give 0 for a "
                "parameter that a contrast leaves out."
            )
        found, columns = self.parameters, axes[-1]
        if columns is not None and columns.inferred_type == "string":
            require_unique(columns, "The columns of `contrasts`")
            found = self._joined(map(self.named, columns))
        if weights.shape[1] != len(found.labels):
            raise ValueError(
                f"`contrasts` has {weights.shape[1]} columns, for {listing(found.labels)}. Give "
                "one column for each element, or a table whose columns are their labels."
            )
        one = [getattr(as_pandas(table), "name", None) or "contrast"]
        index = axes[0] if len(axes) == 2 else one
        return found.combined(pd.DataFrame(weights, index), self.law)

    def _joined(self, parts: Iterable[Quantities]) -> Quantities:
        if not (found := list(parts)):
            raise ValueError(f"Name a parameter, among {listing(self.parameters.labels)}.")
        return Quantities.joined(found)


def _matches(labels: pd.Index, name: str) -> np.ndarray:
    """Find the element with this label, or the elements of the variable with this name."""
    return np.flatnonzero([k == name or k.startswith(f"{name}[") for k in labels])


def _values_of(given: Any, cells: Any, what: str) -> np.ndarray:
    """Expand a value to test to one for each of the `cells`, aligning any labels with them."""
    numbers = as_floats(given, f"The value of {what}")
    if isinstance(given, pd.Series | xr.DataArray) and numbers.ndim == 1:
        numbers = aligned(numbers, row_labels(given), cells, f"The value of {what}")
    if numbers.size not in (1, len(cells)) or not np.isfinite(numbers).all():
        raise ValueError(f"Give a finite value for {what}, or one for each of its {len(cells)}.")
    return np.resize(numbers, len(cells))
