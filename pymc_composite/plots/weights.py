"""Plot a weight vector as bars, or a weight matrix as a Hinton diagram.

In a Hinton diagram each entry is a square whose area is its magnitude and whose colour is its sign,
so the zeros of a sparse matrix are left blank.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.labels import BaseLabeller
from arviz_plots import PlotCollection
from numpy.typing import ArrayLike

from pymc_composite._data.labels import axis_labels
from pymc_composite._data.tables import as_floats, as_pandas
from pymc_composite.hypotheses.odds.result import HypothesisOdds
from pymc_composite.plots.canvas import (
    CHARACTER_WIDTH,
    MAX_TICKS,
    AesByVisuals,
    Canvas,
    PlotOptions,
    Stats,
    Visuals,
    label_of,
    read_stats,
    shortened,
)
from pymc_composite.pooling.arrays import clue_and_hypothesis_last
from pymc_composite.pooling.learned_weights import with_own_labels

_VISUALS = ("bar", "square", "value", "scale")
MAX_CELLS = 10_000
_MOST_WRITTEN = 200  # more printed values than this would not be legible


def plot_weights(
    weights: ArrayLike | Mapping,
    *,
    null: Hashable = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: BaseLabeller | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    stats: Stats = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot a weight vector as bars, or a matrix as squares whose areas are the weights.

    Negative weights have a second colour. The longer axis of a matrix runs down the page. Up to 200
    weights are written out as well.

    Parameters
    ----------
    weights : array_like, mapping, Series, DataFrame, DataArray or HypothesisOdds
        Of shape (clue,) or (clue, hypothesis), with at most 10,000 entries.
    null : label, optional
        What a matrix judges each hypothesis against, for the title. Odds and learned weights
        supply their own.
    plot_collection, backend, labeller, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``clue`` and ``panel``.
    visuals : mapping, optional
        Styles, or False to hide: ``bar``, ``square``, ``value``, ``scale``, ``title``, ``xlabel``,
        ``ticklabels``.
    stats : mapping, optional
        ``{"value": {"round_to": 2}}`` is the number of significant digits that are written.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> plot = pmc.plot_weights({"flu": {"temp": 1.0}, "cardiac": {"temp": 0.1, "pressure": 0.9}})
    """
    values, axes = _read(weights, labeller)
    digits = read_stats(stats, value={"round_to": 2})["value"]["round_to"]
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    if values.ndim == 1:
        return _bars(values, axes["clue"], digits, options).collection
    nulls = [null] if null is not None else _own_null(weights)
    canvas = _squares(values, axes, digits, options)
    low, high = (f"{x:.3g}" for x in np.sort(values.sum(axis=0))[[0, -1]])
    title = f"each hypothesis's weights sum to {low}" + ("" if low == high else f"–{high}")
    for name in shortened(label_of(labeller, "hypothesis", nulls), 30):
        title = f"against the null, {name}\n{title}"
    canvas.draw("title", "title", 0, canvas.as_text(title), size=10)
    return canvas.collection


def _bars(values: np.ndarray, clues: list[str], digits: int, options: PlotOptions) -> Canvas:
    canvas = Canvas(["weights"], "clue", clues, _VISUALS, options, panel_width=4)
    for colour, chosen in {"C0": values > 0, "C1": values < 0}.items():
        canvas.bars("bar", 0, values[chosen], canvas.y[chosen], color=colour)
    low, high = values.min(initial=0), values.max(initial=0)
    if len(values) <= MAX_TICKS:
        for value, y in zip(values, canvas.y, strict=True):
            text = f" {_written(value, digits)}"
            canvas.draw("value", "text", 0, max(value, 0), y, text, horizontal_align="left", size=9)
    room = (high - low or 1) / 8
    canvas.backend.xlim((low - room / 5, high + room), canvas.targets[0])
    canvas.draw("xlabel", "xlabel", 0, f"weight (they sum to {values.sum():.3g})")
    return canvas


def _squares(values: np.ndarray, axes: dict, digits: int, options: PlotOptions) -> Canvas:
    down, across = "clue", "hypothesis"
    if values.shape[1] > values.shape[0]:
        values, down, across = values.T, across, down
    columns, is_written = shortened(axes[across]), values.size <= _MOST_WRITTEN
    cell = float(np.clip(4 / len(values), 0.4 if is_written else 0.2, 0.6))  # inches
    step, longest = -(-len(columns) // MAX_TICKS), CHARACTER_WIDTH * max(map(len, columns))
    # The scale stands to the right. The panel may be wider still, and the squares must stay square.
    key, upright = len(columns) + 0.5 * step, longest > cell
    width = max(cell * (key / step + 1.2) + 0.5, 3.0)
    size: dict = {"panel_width": width, "row_height": cell, "margin": 1.1 + longest * upright}
    canvas = Canvas(["weights"], down, axes[down], _VISUALS, options, **size)
    canvas.backend.xlim((-0.7, width / cell * step - 0.7), canvas.targets[0])
    largest = abs(values).max() or 1

    def square(visual: str, x: float, y: float, value: float, **style: Any) -> None:
        half = 0.45 * np.sqrt(abs(value) / largest)
        edges = np.array([x - half, x + half]), np.full(2, y - half), np.full(2, y + half)
        canvas.draw(visual, "fill_between_y", 0, *edges, **style)

    for row, x in np.argwhere(values):
        value, alpha = values[row, x], 0.45 if is_written else 1.0
        square("square", x, -row, value, row=row, color="C0" if value > 0 else "C1", alpha=alpha)
        if is_written:
            canvas.draw("value", "text", 0, x, -row, _written(value, digits), size=8)
    for row, share in zip(range(0, len(values), step), (1, 1 / 4, 1 / 16), strict=False):
        square("scale", key, -row, value := float(f"{share * largest:.1g}"), color="B3")
        canvas.draw(
            "scale", "text", 0, key + 0.6, -row, f"{value:g}", horizontal_align="left", size=8
        )
    ticks, labels = list(range(len(columns)))[::step], list(map(canvas.as_text, columns[::step]))
    canvas.draw("ticklabels", "xticks", 0, ticks, labels, rotation=90 * upright)
    canvas.draw("xlabel", "xlabel", 0, f"{across} (area is weight)")
    return canvas


def _written(value: float, digits: int) -> str:
    return f"{float(f'{value:.{digits}g}'):g}"


def _own_null(weights: Any) -> list[Hashable]:
    """Read the null that the weights record, as a list of one label or of none."""
    if isinstance(weights, HypothesisOdds):
        return [weights.null]
    attrs = with_own_labels(weights).attrs if isinstance(weights, xr.DataArray) else {}
    return [attrs["null"]] if "null" in attrs else []


def _read(weights: Any, labeller: Any) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Convert any input of `plot_weights` to an array and the text of its labels, by dim."""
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
