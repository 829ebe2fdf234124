"""Plot survival curves: the posterior median of each case as steps, in a pointwise band."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from arviz_plots.plots.utils import get_visual_kwargs

from pymc_composite._data.intervals import interval_probability
from pymc_composite.plots.canvas import (
    AesByVisuals,
    Panels,
    PlotOptions,
    Visuals,
    label_of,
    shortened,
)

_MAX_CASES = 10  # the colours in a cycle


def plot_survival(
    curves: xr.DataArray,
    *,
    ci_prob: float | None = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each case's median survival curve as steps, with its equal-tailed pointwise band.

    Parameters
    ----------
    curves : DataArray
        From `survival_curves`, or any function of that, such as ``1 - curves`` or a mean over the
        cases. It may have up to ten cases. Durations are drawn in days, and dates as days since
        the first.
    ci_prob : float, optional
        The probability of the bands. The default is ArviZ's.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``case``, as the colour is by default.
    visuals : mapping, optional
        Styles, or False to hide: ``line``, ``credible_interval``, ``legend``, ``xlabel``,
        ``ylabel``.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> import xarray as xr
    >>> rate, time = np.random.default_rng(0).gamma([20, 40], 0.02, (1, 50, 2)), np.arange(9) / 2
    >>> coords = {"case": ["treated", "control"], "time": time}
    >>> dims = ("chain", "draw", "case", "time")
    >>> plot = pmc.plot_survival(xr.DataArray(np.exp(-rate[..., None] * time), coords, dims))
    """
    curves, ci_prob = _by_case(curves), interval_probability(ci_prob)
    time, title = _time_axis(curves["time"].to_numpy())
    cases = shortened(label_of(labeller, "case", list(curves["case"].to_numpy())))
    cases = cases if len(set(cases)) == len(cases) else [f"{i}: {x}" for i, x in enumerate(cases)]
    pc_kwargs = pc_kwargs | {"aes": {"color": ["case"], **pc_kwargs.get("aes", {})}}
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    known = ("line", "credible_interval", "legend", "ylabel")
    panels = Panels(["survival"], known, options, (1.6, 5.2, 3.8), {"case": cases})

    levels = [(1 - ci_prob) / 2, 0.5, (1 + ci_prob) / 2]
    for row, draws in enumerate(curves.to_numpy()):
        is_known = ~np.isnan(draws).any(axis=tuple(range(draws.ndim - 1)))
        draws = draws.reshape(-1, len(time))[:, is_known]
        # Each value holds until the next time.
        x = np.repeat(time[is_known], 2)[1:]
        low, middle, high = np.repeat(np.quantile(draws, levels, axis=0), 2, axis=1)[:, :-1]
        panels.draw("credible_interval", "fill_between_y", 0, x, low, high, row=row, alpha=0.25)
        panels.draw("line", "line", 0, x, middle, row=row)
    panels.draw("xlabel", "xlabel", 0, title)
    name = panels.as_text(str(curves.name or "survival"))
    panels.draw("ylabel", "ylabel", 0, f"{name}, with its {100 * ci_prob:.3g}% band")
    style = get_visual_kwargs(panels.visuals, "legend")
    if style is not False and len(cases) > 1 and panels.collection.aes_set:
        panels.collection.add_legend("case", **style)
    return panels.collection


def _by_case(curves: Any) -> xr.DataArray:
    """Check the curves, and put the cases first and the times last, in order."""
    if not isinstance(curves, xr.DataArray) or "time" not in curves.indexes:
        raise TypeError("Give what `pmc.survival_curves` returns.")
    others = set(curves.dims) - {"case", "time"}
    if not others or not others <= {"chain", "draw", "sample"}:
        raise ValueError(
            f"The curves have the dims {curves.dims}. Keep their draws, for the bands, and no "
            "other dim but `case` and `time`."
        )
    curves = curves if "case" in curves.dims else curves.expand_dims("case")
    if curves.sizes["case"] > _MAX_CASES:
        raise ValueError(
            f"There are {curves.sizes['case']} cases, and a plot takes {_MAX_CASES}. Choose some "
            'with `curves.isel(case=...)`, or average them with `curves.mean("case")`.'
        )
    if curves.sizes["time"] < 2:
        raise ValueError("A curve needs two times or more. Leave out `survival_curves(times=...)`.")
    return curves.sortby("time").transpose("case", ..., "time")


def _time_axis(time: np.ndarray) -> tuple[np.ndarray, str]:
    """Convert the times to numbers, and name their axis."""
    if time.dtype.kind == "M":
        start = pd.Timestamp(time[0]).normalize()
        return (time - start.to_numpy()) / np.timedelta64(1, "D"), f"days since {start.date()}"
    if time.dtype.kind == "m":
        return time / np.timedelta64(1, "D"), "days"
    return time.astype(float), "time"
