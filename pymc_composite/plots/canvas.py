"""Panels whose rows have labels, drawn through whichever of ArviZ's backends is asked for."""

import html
import math
from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_base.labels import BaseLabeller
from arviz_base.validate import validate_dict_argument
from arviz_plots import PlotCollection
from arviz_plots.plots.utils import get_visual_kwargs

MAX_TICKS, MAX_CHARACTERS = 60, 40
_ROW_HEIGHT, CHARACTER_WIDTH, _PANEL_WIDTH = 0.24, 0.075, 2.9  # inches
_DOTS_PER_INCH = 100

type Visuals = Mapping[str, Mapping[str, Any] | bool] | None


class Canvas:
    """Panels side by side that share their rows. The first row is on top, at y = 0."""

    def __init__(
        self,
        panels: Sequence[str],
        rows: Sequence[str],
        known_visuals: Sequence[str],
        visuals: Visuals,
        plot_collection: PlotCollection | None,
        backend: str | None,
        pc_kwargs: Mapping[str, Any],
        *,
        panel_width: float = _PANEL_WIDTH,
        row_height: float = _ROW_HEIGHT,
        margin: float = 0.9,
    ) -> None:
        valid = (*known_visuals, "title", "xlabel", "ticklabels")
        self.visuals = validate_dict_argument(dict(visuals or {}), valid_keys=valid)
        self.y, rows = -np.arange(len(rows)), shortened(rows)
        if plot_collection is None:
            options = {"col_wrap": 3, **pc_kwargs}
            across = min(len(panels), options["col_wrap"])
            size = (
                0.6 + CHARACTER_WIDTH * max(map(len, rows)) + panel_width * across,
                (margin + row_height * min(len(rows), MAX_TICKS)) * math.ceil(len(panels) / across),
            )
            plot_collection = _collection(panels, size, backend, options)
        self.collection = plot_collection
        self.backend = import_module(f"arviz_plots.backend.{plot_collection.backend}")
        self.targets = [plot_collection.get_target("values", {"panel": p}) for p in panels]
        self._panels = list(panels)
        self._label_rows(rows)

    def draw(self, visual: str, shape: str, panel: int, *args: Any, **style: Any) -> None:
        """Call the backend's function `shape`, unless the user has switched `visual` off."""
        chosen = get_visual_kwargs(self.visuals, visual)
        if chosen is False:
            return
        artist = getattr(self.backend, shape)(*args, self.targets[panel], **style | chosen)
        viz = self.collection.viz
        if visual not in viz:
            empty = np.empty(len(self._panels), dtype=object)
            viz[visual] = xr.DataArray(empty, {"panel": self._panels}, "panel")
        stored = viz[visual].values  # a list of artists for each panel
        stored[panel] = [*(stored[panel] or []), artist]

    def segments(self, visual: str, panel: int, low: Any, high: Any, y: Any, **style: Any) -> None:
        """Draw level lines as one artist, however many there are."""
        low, high, y = np.broadcast_arrays(low, high, y)
        gap = np.full(len(y), np.nan)
        self.draw(
            visual, "line", panel, np.c_[low, high, gap].ravel(), np.c_[y, y, gap].ravel(), **style
        )

    def bars(
        self, visual: str, panel: int, values: np.ndarray, y: np.ndarray, **style: Any
    ) -> None:
        """Draw a bar from 0 to each value."""
        for value, at in zip(values, y, strict=True):
            edges = np.array([0.0, value]), np.full(2, at - 0.35), np.full(2, at + 0.35)
            self.draw(visual, "fill_between_y", panel, *edges, **style)

    def as_text(self, label: str) -> str:
        """Keep a user's label from being read as mathematics or as markup."""
        match self.collection.backend:
            case "matplotlib":
                return label.replace("$", r"\$")
            case "plotly":
                return html.escape(label, quote=False).replace("$", "&#36;")
            case "bokeh":  # which has no escape, but looks for delimiters only at the very start
                if label.startswith(("$$", r"\(", r"\[")):
                    return "\N{ZERO WIDTH SPACE}" + label
        return label

    def _label_rows(self, rows: list[str]) -> None:
        step = math.ceil(len(rows) / MAX_TICKS)
        ticks, labels = self.y[::step].tolist(), [self.as_text(row) for row in rows[::step]]
        for panel, name in enumerate(self._panels):
            first = self.collection.get_viz("col_index", "values", {"panel": name}) == 0
            self.draw("ticklabels", "yticks", panel, ticks, labels if first else [""] * len(ticks))
            self.backend.ylim((self.y[-1] - 0.7 * step, 0.7 * step), self.targets[panel])


def label_of(labeller: Any, dim: str, values: Sequence[Hashable]) -> list[str]:
    """Give the text of each coordinate value, as an ArviZ labeller would have it."""
    labeller = labeller or BaseLabeller()
    return [labeller.dim_coord_to_str(dim, value, i) for i, value in enumerate(values)]


def shortened(labels: Sequence[str], limit: int = MAX_CHARACTERS) -> list[str]:
    """Cut the middle out of long labels, but never so much that two of them look alike."""
    labels = [" ".join(label.splitlines()) for label in labels]
    while True:
        half = limit // 2
        short = [s if len(s) <= limit else f"{s[:half]}…{s[1 - half :]}" for s in labels]
        if len(set(short)) == len(set(labels)):
            return short
        limit += 10


def _collection(
    panels: Sequence[str], inches: tuple[float, float], backend: str | None, options: dict[str, Any]
) -> PlotCollection:
    backend = backend or rcParams["plot.backend"]
    figure: dict[str, Any] = {"figsize": inches, "layout": "constrained"}
    given = options.pop("figure_kwargs", {})
    if backend != "matplotlib":
        dots = tuple(int(_DOTS_PER_INCH * length) for length in inches)
        figure = {} if "figsize" in given else {"figsize": dots, "figsize_units": "dots"}
    data = xr.Dataset({"values": ("panel", np.zeros(len(panels)))}, {"panel": list(panels)})
    return PlotCollection.wrap(
        data, cols=["panel"], backend=backend, figure_kwargs=figure | given, **options
    )
