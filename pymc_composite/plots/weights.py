"""Weights as bars, and a weight matrix as squares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from numpy.typing import ArrayLike

from pymc_composite._support.arrays import as_floats
from pymc_composite._support.labels import axis_labels
from pymc_composite._support.tables import as_pandas
from pymc_composite.odds import HypothesisOdds
from pymc_composite.plots.canvas import (
    CHARACTER_WIDTH,
    MAX_TICKS,
    Canvas,
    Visuals,
    label_of,
    shortened,
)
from pymc_composite.pooling import clue_and_hypothesis_last
from pymc_composite.weights import with_own_labels

_VISUALS = ("bar", "square")
MAX_CELLS = 10_000


def plot_weights(
    weights: ArrayLike | Mapping,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    visuals: Visuals = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot a weight vector as bars, or a matrix as squares whose areas are the weights.

    Negative weights have a second colour. The longer axis of a matrix runs down the page.

    Parameters
    ----------
    weights : array_like, mapping, Series, DataFrame, DataArray or HypothesisOdds
        Of shape (clue,) or (clue, hypothesis), with at most 10,000 entries.
    plot_collection, backend, labeller, **pc_kwargs : optional
        As for ArviZ's plots.
    visuals : mapping, optional
        Styles, or False to hide: ``bar``, ``square``, ``title``, ``xlabel``, ``ticklabels``.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> plot = pmc.plot_weights({"flu": {"temp": 1.0}, "cardiac": {"temp": 0.1, "pressure": 0.9}})
    """
    values, axes = _read(weights, labeller)
    shared = (_VISUALS, visuals, plot_collection, backend, pc_kwargs)
    if values.ndim == 1:
        canvas = Canvas(["weights"], axes["clue"], *shared, panel_width=4)
        for colour, chosen in {"C0": values > 0, "C1": values < 0}.items():
            canvas.bars("bar", 0, values[chosen], canvas.y[chosen], color=colour)
        canvas.draw("xlabel", "xlabel", 0, f"weight (they sum to {values.sum():.3g})")
        return canvas.collection

    down, across = "clue", "hypothesis"
    if values.shape[1] > values.shape[0]:
        values, down, across = values.T, across, down
    columns, cell = shortened(axes[across]), float(np.clip(4 / len(values), 0.2, 0.6))
    width, longest = cell * min(len(columns), MAX_TICKS), CHARACTER_WIDTH * max(map(len, columns))
    upright = longest > cell
    size: dict = {
        "panel_width": max(width, 2.0),
        "row_height": cell,
        "margin": 1 + longest * upright,
    }
    canvas = Canvas(["weights"], axes[down], *shared, **size)
    largest = abs(values).max()
    # The canvas may be wider than the matrix, and the squares should stay square.
    slack = (max(width, 2.0) / width - 1) * len(columns) / 2
    for row, x in np.argwhere(values):
        half = 0.45 * np.sqrt(abs(values[row, x]) / largest)
        edges = np.array([x - half, x + half]), np.full(2, -row - half), np.full(2, half - row)
        canvas.draw(
            "square", "fill_between_y", 0, *edges, color="C0" if values[row, x] > 0 else "C1"
        )
    step = -(-len(columns) // MAX_TICKS)
    ticks, labels = list(range(len(columns)))[::step], list(map(canvas.as_text, columns[::step]))
    canvas.draw("ticklabels", "xticks", 0, ticks, labels, rotation=90 * upright)
    canvas.backend.xlim((-0.7 - slack, len(columns) - 0.3 + slack), canvas.targets[0])
    canvas.draw("xlabel", "xlabel", 0, across)
    canvas.draw("title", "title", 0, f"area is weight, up to {largest:.3g}", size=11)
    return canvas.collection


def _read(weights: Any, labeller: Any) -> tuple[np.ndarray, dict[str, list[str]]]:
    if isinstance(weights, HypothesisOdds):
        weights = weights.weights.dropna("hypothesis", how="all")  # the null has no column
    elif isinstance(weights, Mapping):
        nested = any(np.iterable(entry) for entry in weights.values())
        weights = {key: as_pandas(entry) for key, entry in weights.items()}
        weights = pd.DataFrame(weights).fillna(0) if nested else pd.Series(weights)
    if isinstance(weights, xr.DataArray):
        weights = clue_and_hypothesis_last(with_own_labels(weights))
    values = as_floats(weights, "The weights")
    if values.ndim not in (1, 2) or not 0 < values.size <= MAX_CELLS:
        raise ValueError(
            f"The weights have shape {values.shape}. Give (clue,) or (clue, hypothesis), and "
            f"select some if there are over {MAX_CELLS:,}."
        )
    if not np.isfinite(values).all():
        raise ValueError("The weights must be finite. A clue that does not count has weight 0.")
    named = zip(("clue", "hypothesis"), axis_labels(weights), values.shape, strict=False)
    return values, {
        dim: label_of(labeller, dim, range(n) if own is None else own) for dim, own, n in named
    }
