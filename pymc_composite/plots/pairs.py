"""Plot each pair's own dependence against the model's, so that what it misses leaves the line."""

from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_composite.plots.canvas import AesByVisuals, Panels, PlotOptions, Visuals, shortened

_VISUALS = ("point_estimate", "missed", "error_bar", "ref_line", "note", "ylabel")
_MOST_NAMED = 5


def plot_pairs(
    table: pd.DataFrame,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each pair's own dependence against what the model gives it.

    A pair that the model misses has another colour, and a bar of ±2 errors. The five worst are
    named.

    Parameters
    ----------
    table : DataFrame
        From `check_pairs`, or some of its rows.
    plot_collection, backend, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots.
    visuals : mapping, optional
        Styles, or False to hide: ``point_estimate``, ``missed``, ``error_bar``, ``ref_line``,
        ``note``, ``xlabel``, ``ylabel``.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> z = (rng.normal(size=(200, 4)) + rng.normal(size=(200, 1))) / np.sqrt(2)
    >>> with pm.Model():
    ...     corr, pairs = pm.Uniform("corr", -1, 1), pmc.site_pairs(4)
    ...     clue = pmc.pairwise_normal("z", z, mu=0, sigma=1, corr=corr, pairs=pairs)
    ...     _ = pmc.CompositePotential("pool", clue)
    ...     table = pmc.check_pairs(pmc.godambe(progressbar=False), progressbar=False)
    >>> plot = pmc.plot_pairs(table)
    """
    needed = {"alone", "model", "se", "z", "misses"}
    if not (isinstance(table, pd.DataFrame) and needed <= set(table) and len(table)):
        raise TypeError("Give what `pmc.check_pairs` returns.")
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    panels = Panels(["pairs"], _VISUALS, options, (0.8, 4.4, 4.2))
    fitting = table[~table["misses"]]
    missed = table[table["misses"]].sort_values("z", key=abs, ascending=False)
    x, y, reach = missed["model"].to_numpy(), missed["alone"].to_numpy(), 2 * missed["se"]

    ends = np.quantile(table[["alone", "model"]], [0, 1])
    panels.draw("ref_line", "line", 0, ends, ends, color="B3", width=1)
    points = fitting["model"].to_numpy(), fitting["alone"].to_numpy()
    panels.draw("point_estimate", "scatter", 0, *points, color="C0", size=16)
    gaps = np.full(len(x), np.nan)
    bars = np.c_[x, x, gaps].ravel(), np.c_[y - reach, y + reach, gaps].ravel()
    panels.draw("error_bar", "line", 0, *bars, color="C1", width=1)
    panels.draw("missed", "scatter", 0, x, y, color="C1", size=16)
    names = [", ".join(map(str, k)) if isinstance(k, tuple) else str(k) for k in missed.index]
    for name, *place in zip(shortened(names[:_MOST_NAMED]), x, y, strict=False):
        panels.draw("note", "text", 0, *place, f" {panels.as_text(name)}", horizontal_align="left")
    measure = panels.as_text(str(table.columns.name or "dependence"))
    panels.draw("xlabel", "xlabel", 0, f"{measure} under the model")
    panels.draw("ylabel", "ylabel", 0, f"{measure} of the pair alone")
    return panels.collection
