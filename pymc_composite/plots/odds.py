"""Plot the log odds and the probabilities of hypotheses, with their Monte Carlo errors.

Both are shown because probabilities near 0 all look alike, while log odds still rank them.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection

from pymc_composite._data.tables import as_pandas
from pymc_composite.hypotheses.joint.summary import hypothesis_summary
from pymc_composite.hypotheses.odds.result import HypothesisOdds
from pymc_composite.plots.canvas import (
    AesByVisuals,
    Canvas,
    PlotOptions,
    Stats,
    Visuals,
    label_of,
    read_stats,
)

_VISUALS = ("point_estimate", "doubtful", "error_bar", "bar", "ref_line", "note")


def plot_odds(
    odds: HypothesisOdds | xr.DataTree | pd.DataFrame,
    *,
    sort: bool = False,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    stats: Stats = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each hypothesis's log odds against the null, and its probability, with ±2 errors.

    A value that is approximate or in doubt is a hollow circle. One that is infinite or that failed
    is written out.

    Parameters
    ----------
    odds : HypothesisOdds, DataTree or DataFrame
        What `hypothesis_odds` gives, the draws of a `SuperCompositeEvidence`, or the summary of
        either.
    sort : bool, default False
        Put the most probable on top.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``hypothesis`` and ``panel``.
    visuals : mapping, optional
        Styles, or False to hide: ``point_estimate``, ``doubtful``, ``error_bar``, ``bar``,
        ``ref_line``, ``note``, ``xlabel``, ``ticklabels``.
    stats : mapping, optional
        ``{"error_bar": {"errors": 2}}`` is the reach of the bars, in Monte Carlo errors.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, 1), [0.8, 1.4])
    >>> plot = pmc.plot_odds(pmc.hypothesis_odds(clues, [0, 1, 2], progressbar=False))
    """
    table = _read(odds)
    if sort:
        table = table.sort_values("probability", ascending=False, kind="stable")
    rows = label_of(labeller, "hypothesis", table.index)
    panels = ["log odds", "probability"]
    reach = read_stats(stats, error_bar={"errors": 2})["error_bar"]["errors"]
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(panels, "hypothesis", rows, _VISUALS, options)
    column = "log_bayes_factor" if "log_bayes_factor" in table else "log_odds"
    value, error, p, p_error = table[
        [column, "mcse", "probability", "probability_mcse"]
    ].T.to_numpy()
    y, finite, trusted = canvas.y, np.isfinite(value), table["reliable"].to_numpy(bool)

    canvas.draw("ref_line", "vline", 0, 0, color="B3", width=1)
    canvas.segments(
        "error_bar", 0, value - reach * error, value + reach * error, y, color="B1", width=1.5
    )
    sure, unsure = finite & trusted, finite & ~trusted
    canvas.points("point_estimate", 0, value[sure], y[sure], color="C0", size=25)
    hollow: dict = {"facecolor": "B0", "edgecolor": "C1", "size": 25}
    canvas.draw("doubtful", "scatter", 0, value[unsure], y[unsure], **hollow)
    middle = (value[finite].max(initial=0) + value[finite].min(initial=0)) / 2
    for x, at in zip(value[~finite], y[~finite], strict=True):
        note = "failed" if np.isnan(x) else "ruled out" if x < 0 else "infinite"
        canvas.draw("note", "text", 0, middle, at, note, color="B2")
    name = "log Bayes factor" if column == "log_bayes_factor" else "log odds"
    key = "\nhollow: approximate or in doubt" if unsure.any() else ""
    canvas.draw("xlabel", "xlabel", 0, f"{name} against the null{key}")

    seen = p > np.nanmax(p, initial=0) / 1000
    canvas.bars("bar", 1, p[seen], y[seen], color="C0")
    low, high = np.clip([p - reach * p_error, p + reach * p_error], 0, 1)
    canvas.segments("error_bar", 1, low, high, y, color="B1", width=1.5)
    canvas.backend.xlim((0, 1.05 * (np.nanmax([p, high], initial=0) or 1)), canvas.targets[1])
    canvas.draw(
        "xlabel", "xlabel", 1, "probability (unknown)" if np.isnan(p).all() else "probability"
    )
    return canvas.collection


def _read(odds: Any) -> pd.DataFrame:
    """Convert any input of `plot_odds` to a summary table with one row per hypothesis."""
    if isinstance(odds, xr.DataTree):
        odds = HypothesisOdds.from_datatree(odds) if "odds" in odds else hypothesis_summary(odds)
    table = odds.summary() if isinstance(odds, HypothesisOdds) else as_pandas(odds)
    needed = {"probability", "probability_mcse", "reliable"}
    if not (isinstance(table, pd.DataFrame) and needed <= set(table) and len(table)):
        raise TypeError("Give what `hypothesis_odds` or `hypothesis_summary` returns.")
    if table.index.nlevels > 1:
        raise ValueError(
            "Each replicate has its own odds. Choose one: `pmc.hypothesis_summary(idata).loc[k]`."
        )
    return table.rename(columns={"log_odds_mcse": "mcse"})
