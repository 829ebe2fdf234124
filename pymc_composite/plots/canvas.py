"""Lay out panels and draw in them, through any of ArviZ's plotting backends.

The plots must take ArviZ's usual arguments (`visuals`, `aes_by_visuals`, `stats`, `backend`) and
return its `PlotCollection`. `Panels` does that work once: it creates the collection, merges the
user's styles with ours, and stores the artists. `Canvas` adds labelled rows, as in a forest plot.
"""

import html
import math
from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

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

# The aesthetics that each of the backends' shapes takes unless `aes_by_visuals` says otherwise.
_AESTHETICS = {
    "fill_between_y": {"color", "alpha"},
    "line": {"color", "alpha", "linestyle", "width"},
    "scatter": {"color", "alpha", "marker", "size"},
}

type Visuals = Mapping[str, Mapping[str, Any] | bool] | None
type AesByVisuals = Mapping[str, Sequence[str]] | None
type Stats = Mapping[str, Mapping[str, Any] | xr.Dataset] | None


class PlotOptions(NamedTuple):
    """The arguments that all of ArviZ's plots take."""

    plot_collection: PlotCollection | None
    backend: str | None
    aes_by_visuals: AesByVisuals
    visuals: Visuals
    pc_kwargs: Mapping[str, Any]


class Panels:
    """A row of panels in a `PlotCollection`.

    `known_visuals` are the keys that the user's `visuals` may have. Aesthetics may be mapped to
    ``panel`` and to any of `dims`.
    """

    def __init__(
        self,
        panels: Sequence[str],
        known_visuals: Sequence[str],
        options: PlotOptions,
        inches: tuple[float, float, float],  # the left margin, and a panel's width and height
        dims: Mapping[str, Sequence[Hashable]] | None = None,
    ) -> None:
        valid = (*known_visuals, "title", "xlabel", "ticklabels")
        self.visuals = validate_dict_argument(dict(options.visuals or {}), valid_keys=valid)
        self._aes = validate_dict_argument(dict(options.aes_by_visuals or {}), valid_keys=valid)
        self._coords = {"panel": list(panels), **(dims or {})}
        self.collection = options.plot_collection or _collection(self._coords, inches, options)
        self.backend = import_module(f"arviz_plots.backend.{self.collection.backend}")
        self.targets = [self.collection.get_target("values", {"panel": p}) for p in panels]

    def draw(
        self, visual: str, shape: str, panel: int, *args: Any, row: int | None = None, **style: Any
    ) -> None:
        """Draw with the backend's function `shape`, unless the user has switched `visual` off.

        `style` is the default. Aesthetics that are mapped to the `panel` and `row` override it, and
        the user's `visuals` override both.
        """
        chosen = get_visual_kwargs(self.visuals, visual)
        if chosen is False:
            return
        place = zip(self._coords.items(), [panel] if row is None else [panel, row], strict=False)
        selection = {dim: labels[i] for (dim, labels), i in place}
        usual = () if row is None else self.collection.aes_set & _AESTHETICS.get(shape, set())
        mapped = self.collection.get_aes_kwargs(self._aes.get(visual, usual), "values", selection)
        if shape == "scatter" and self.collection.backend == "bokeh":
            style["size"] = 1.5 * style["size"] ** 0.5  # Bokeh takes a diameter, not an area
        artist = getattr(self.backend, shape)(*args, self.targets[panel], **style | mapped | chosen)
        self.keep(visual, panel, artist)

    def keep(self, visual: str, panel: int, artist: Any) -> None:
        """Store `artist` in the collection, which has a list for each visual and panel."""
        viz, panels = self.collection.viz, self._coords["panel"]
        if visual not in viz:
            viz[visual] = xr.DataArray(
                np.empty(len(panels), dtype=object), {"panel": panels}, "panel"
            )
        stored = viz[visual].values
        stored[panel] = [*(stored[panel] or []), artist]

    def as_text(self, label: str) -> str:
        """Escape a user's label, so that the backend does not read it as mathematics or HTML."""
        match self.collection.backend:
            case "matplotlib":
                return label.replace("$", r"\$")
            case "plotly":
                return html.escape(label, quote=False).replace("$", "&#36;")
            case "bokeh":  # which has no escape, but looks for delimiters only at the very start
                if label.startswith(("$$", r"\(", r"\[")):
                    return "\N{ZERO WIDTH SPACE}" + label
        return label


class Canvas(Panels):
    """Panels that share their rows, which lie along `dim`. The first row is on top, at y = 0."""

    def __init__(
        self,
        panels: Sequence[str],
        dim: str,
        rows: Sequence[str],
        known_visuals: Sequence[str],
        options: PlotOptions,
        *,
        panel_width: float = _PANEL_WIDTH,
        row_height: float = _ROW_HEIGHT,
        margin: float = 0.9,
    ) -> None:
        self.y, short = -np.arange(len(rows)), shortened(rows)
        left = 0.6 + CHARACTER_WIDTH * max(map(len, short))
        inches = left, panel_width, margin + row_height * min(len(rows), MAX_TICKS)
        labels = rows if len(set(rows)) == len(rows) else range(len(rows))
        super().__init__(panels, known_visuals, options, inches, {dim: list(labels)})
        self._label_rows(short)

    def points(self, visual: str, panel: int, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
        """Draw a point in each of the rows at `y`."""
        for own, row in self._artists_for(y):
            self.draw(visual, "scatter", panel, x[own], y[own], row=row, **style)

    def segments(self, visual: str, panel: int, low: Any, high: Any, y: Any, **style: Any) -> None:
        """Draw a horizontal line from `low` to `high` in each of the rows at `y`."""
        low, high, y, gap = np.broadcast_arrays(low, high, y, np.nan)
        for own, row in self._artists_for(y):
            ends = np.c_[low, high, gap][own].ravel(), np.c_[y, y, gap][own].ravel()
            self.draw(visual, "line", panel, *ends, row=row, **style)

    def bars(
        self, visual: str, panel: int, values: np.ndarray, y: np.ndarray, **style: Any
    ) -> None:
        """Draw a bar from 0 to each value."""
        for value, at in zip(values, y, strict=True):
            edges = np.array([0.0, value]), np.full(2, at - 0.35), np.full(2, at + 0.35)
            self.draw(visual, "fill_between_y", panel, *edges, row=-at, **style)

    def _artists_for(self, y: np.ndarray) -> list[tuple[slice, int | None]]:
        """Group the rows into artists: one for all, or one each if aesthetics are mapped."""
        if not self.collection.aes_set:
            return [(slice(None), None)]
        return [(slice(i, i + 1), -at) for i, at in enumerate(y)]

    def _label_rows(self, rows: list[str]) -> None:
        step = math.ceil(len(rows) / MAX_TICKS)
        ticks, labels = self.y[::step].tolist(), [self.as_text(row) for row in rows[::step]]
        for panel, name in enumerate(self._coords["panel"]):
            first = self.collection.get_viz("col_index", "values", {"panel": name}) == 0
            self.draw("ticklabels", "yticks", panel, ticks, labels if first else [""] * len(ticks))
            self.backend.ylim((self.y[-1] - 0.7 * step, 0.7 * step), self.targets[panel])


def label_of(labeller: Any, dim: str, values: Sequence[Hashable]) -> list[str]:
    """Format each coordinate value with an ArviZ labeller."""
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


def read_stats(stats: Stats, **defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the user's `stats` with the default options. A Dataset of results is kept as it is."""
    given = validate_dict_argument(dict(stats or {}), valid_keys=list(defaults))
    return {
        key: own if isinstance(own := given.get(key, {}), xr.Dataset) else {**usual, **own}
        for key, usual in defaults.items()
    }


def _collection(
    coords: Mapping[str, Sequence], inches: tuple[float, float, float], options: PlotOptions
) -> PlotCollection:
    """Create a `PlotCollection` of empty panels, sized to fit their labels."""
    backend = options.backend or rcParams["plot.backend"]
    layout, count = {"col_wrap": 3, **options.pc_kwargs}, len(coords["panel"])
    across = min(count, layout["col_wrap"])
    size = inches[0] + inches[1] * across, inches[2] * math.ceil(count / across)
    figure: dict[str, Any] = {"figsize": size, "layout": "constrained"}
    given = layout.pop("figure_kwargs", {})
    if backend != "matplotlib":
        dots = tuple(int(_DOTS_PER_INCH * length) for length in size)
        figure = {} if "figsize" in given else {"figsize": dots, "figsize_units": "dots"}
    zeros = np.zeros([len(labels) for labels in coords.values()])
    data = xr.Dataset({"values": (list(coords), zeros)}, coords)
    collection = PlotCollection.wrap(
        data, cols=["panel"], backend=backend, figure_kwargs=figure | given, **layout
    )
    if backend == "plotly":  # its default margins would fill a short figure
        collection.viz["figure"].item().update_layout(margin={"t": 45, "b": 45, "l": 45, "r": 45})
    return collection
