"""Compare several posteriors of the same parameters, with one row for each fit.

`plot_clues` sets each clue's posterior against the pool's, to show clues that disagree.
`plot_calibration` sets fits against the sandwich's interval, estimate ± z × standard error, which a
calibrated posterior should match.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import xarray_sel_iter
from arviz_base.labels import BaseLabeller
from arviz_base.validate import validate_ci_prob, validate_or_use_rcparam
from arviz_plots import PlotCollection
from arviz_plots.plots.utils import process_group_variables_coords
from arviz_stats.base import array_stats
from scipy import special

from pymc_composite.calibration.result import Godambe
from pymc_composite.errors import listing
from pymc_composite.plots.canvas import (
    AesByVisuals,
    Canvas,
    PlotOptions,
    Stats,
    Visuals,
    label_of,
    read_stats,
    shortened,
)

_VISUALS = ("dist", "credible_interval", "point_estimate", "ref_band")
_DENSITY_ROWS = 16  # with more rows than this, there is no room for densities


def plot_clues(
    posteriors: xr.DataTree,
    *,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping | None = None,
    ci_prob: float | None = None,
    ci_kind: str | None = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    stats: Stats = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each clue's own posterior below the pool's, so that a dissenting clue shows.

    The band is the pool's interval. A clue whose own interval misses it has a second colour.

    Parameters
    ----------
    posteriors : DataTree
        From `clue_posteriors`.
    var_names, filter_vars, coords, ci_prob, ci_kind : optional
        As for `arviz.plot_forest`.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``clue`` and ``panel``.
    visuals : mapping, optional
        Styles, or False to hide: ``dist``, ``credible_interval``, ``point_estimate``,
        ``ref_band``, ``title``, ``xlabel``, ``ticklabels``.
    stats : mapping, optional
        For ``dist``, ``credible_interval`` and ``point_estimate``: options of ArviZ's `kde`, of its
        `eti` or `hdi`, and of `median`. Or a Dataset of their results, with a row along ``clue``.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> with pm.Model():
    ...     dist = pm.Normal.dist(pm.Normal("mu"), 1)
    ...     _ = pmc.CompositePotential("pool", pmc.Clue("z", dist, [[0, 0, 4]] * 9, clue_axis=1))
    ...     plot = pmc.plot_clues(pmc.clue_posteriors(random_seed=0, progressbar=False))
    """
    if not (isinstance(posteriors, xr.DataTree) and "clue_posterior" in posteriors):
        raise TypeError("Give what `pmc.clue_posteriors` returns.")
    own = process_group_variables_coords(
        posteriors, "clue_posterior", var_names, filter_vars, coords
    )
    others = {dim: chosen for dim, chosen in (coords or {}).items() if dim != "own_clue"}
    pooled = process_group_variables_coords(posteriors, "posterior", var_names, filter_vars, others)
    if "own_clue" not in own.dims:
        own = own.expand_dims("own_clue")
    rows = ["(pool)", *label_of(labeller, "clue", own["own_clue"].values)]
    doubtful = ~posteriors["clue_stats"].to_dataset()["reliable"].sel(own_clue=own["own_clue"])
    rows = [
        f"{row} (in doubt)" if flag else row for row, flag in zip(rows, [0, *doubtful], strict=True)
    ]
    fits = [pooled, *(own.isel(own_clue=i) for i in range(len(rows) - 1))]
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    forest = _PosteriorRows(fits, "clue", rows, labeller, ci_prob, ci_kind, stats, options)
    for panel, intervals in enumerate(forest.intervals):
        low, high = intervals[0]
        dissent = (intervals[1:, 1] < low) | (intervals[1:, 0] > high)
        forest.draw(panel, ["B1", *np.where(dissent, "C1", "C0").tolist()], (low, high))
    return forest.canvas.collection


def plot_calibration(
    fits: Mapping[Hashable, xr.DataTree] | Sequence[xr.DataTree],
    *,
    godambe: Godambe | None = None,
    var_names: str | Sequence[str] | None = None,
    filter_vars: str | None = None,
    coords: Mapping | None = None,
    ci_prob: float | None = None,
    ci_kind: str | None = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    stats: Stats = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot posteriors before and after calibration, over the sandwich's interval.

    Parameters
    ----------
    fits : mapping from label to DataTree, or a pair of them
        A pair is called before and after.
    godambe : Godambe, optional
        Such as ``calibrated.godambe``. Its normal interval is drawn as a band.
    var_names, filter_vars, coords, ci_prob, ci_kind : optional
        As for `arviz.plot_forest`.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``fit`` and ``panel``.
    visuals, stats : mapping, optional
        As for `plot_clues`.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> import arviz as az
    >>> draws = np.random.default_rng(0).normal(size=(4, 500))
    >>> before, after = (az.from_dict({"posterior": {"mu": sd * draws}}) for sd in (1, 3))
    >>> plot = pmc.plot_calibration([before, after])
    """
    named = dict(fits) if isinstance(fits, Mapping) else {}
    if isinstance(fits, list | tuple) and len(fits) == 2:
        named = {"before": fits[0], "after": fits[1]}
    trees = list(named.values())
    if not trees or not all(isinstance(t, xr.DataTree) and "posterior" in t for t in trees):
        raise TypeError("Give `[before, after]`, or a mapping from label to what `pm.sample` gave.")
    draws = [
        process_group_variables_coords(t, "posterior", var_names, filter_vars, coords)
        for t in trees
    ]
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    rows = label_of(labeller, "fit", list(named))
    forest = _PosteriorRows(draws, "fit", rows, labeller, ci_prob, ci_kind, stats, options)
    reach = special.ndtri(0.5 + forest.probability / 2) * np.array([-1, 1])
    for panel, key in enumerate(forest.keys):
        known = godambe is not None and key in godambe.se.dropna()
        band = godambe.estimate[key] + reach * godambe.se[key] if godambe and known else None
        forest.draw(
            panel, [f"C{i}" for i in range(len(trees))], band, "; grey: sandwich" if known else ""
        )
    return forest.canvas.collection


class _PosteriorRows:
    """A panel for each scalar parameter of the first fit, and a row for each fit."""

    def __init__(
        self,
        fits: Sequence[xr.Dataset],
        dim: str,
        rows: Sequence[str],
        labeller: Any,
        ci_prob: float | None,
        ci_kind: str | None,
        stats: Stats,
        options: PlotOptions,
    ) -> None:
        asked = {"prob": validate_ci_prob(ci_prob)}
        chosen = read_stats(stats, dist={}, credible_interval=asked, point_estimate={})
        self.probability = chosen["credible_interval"].get("prob", asked["prob"])
        if absent := [name for name in fits[0] if not all(name in fit for fit in fits)]:
            raise ValueError(f"Some fits lack {listing(absent)}. Choose others with `var_names`.")
        cells = list(xarray_sel_iter(fits[0], skip_dims={"chain", "draw"}))
        self.keys = [BaseLabeller().make_label_flat(*cell) for cell in cells]
        height: dict = {"row_height": 0.5} if len(rows) <= _DENSITY_ROWS else {}
        self.canvas = Canvas(self.keys, dim, rows, _VISUALS, options, **height)
        self.titles = shortened(
            [(labeller or BaseLabeller()).make_label_flat(*c) for c in cells], 30
        )
        self.draws = [
            [fit[name].sel(sel).to_numpy().ravel().astype(float) for fit in fits]
            for name, sel, _ in cells
        ]

        def statistic(key: str, function: Callable[..., Any]) -> list[list[Any]]:
            """Compute a statistic for each panel and row, or look it up if the user supplied it."""
            if not isinstance(given := chosen[key], xr.Dataset):
                return [[function(x, **given) for x in panel] for panel in self.draws]
            each = [given.sel({dim: row}) if dim in given.dims else given for row in rows]
            return [[x[name].sel(sel).to_numpy() for x in each] for name, sel, _ in cells]

        interval = getattr(array_stats, validate_or_use_rcparam(ci_kind, "stats.ci_kind"))
        self.intervals = np.array(statistic("credible_interval", interval))
        self.centres = statistic("point_estimate", np.median)
        self.densities = statistic("dist", _density) if height else None

    def draw(self, panel: int, colours: Sequence[str], band: Any, note: str = "") -> None:
        """Draw the median and interval of each fit, and its density if there is room."""
        canvas = self.canvas
        if band is not None:
            canvas.draw("ref_band", "vspan", panel, *band, color="B3", alpha=0.25)
        for row, colour in enumerate(colours):
            y = canvas.y[row] - (0.3 if self.densities else 0)
            style: dict = {"row": row, "color": colour}
            if self.densities and (curve := self.densities[panel][row]) is not None:
                x, density = curve
                shape = x, np.full_like(x, y), y + 0.8 * density / density.max(initial=0)
                canvas.draw("dist", "fill_between_y", panel, *shape, alpha=0.4, **style)
            ends, centre = self.intervals[panel, row], self.centres[panel][row]
            canvas.draw("credible_interval", "line", panel, ends, [y, y], width=2.5, **style)
            canvas.draw("point_estimate", "scatter", panel, [float(centre)], [y], size=30, **style)
        canvas.draw("title", "title", panel, canvas.as_text(self.titles[panel]), size=11)
        canvas.draw(
            "xlabel", "xlabel", panel, f"{100 * self.probability:g}% intervals{note}", size=9
        )


def _density(draws: np.ndarray, **options: Any) -> np.ndarray | None:
    """Estimate a density as (x, density), or return None if the draws are constant."""
    if not np.ptp(draws) > 0:
        return None
    x, density, _ = array_stats.kde(draws, **options)
    # A long thin tail would squeeze every other row.
    low, high = np.quantile(draws, [0.002, 0.998])
    return np.array([x, density])[:, (x >= low) & (x <= high)]
