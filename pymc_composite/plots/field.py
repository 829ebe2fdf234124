"""Plot the posterior mean and standard deviation of a field, as maps or along a line.

Sites may be scattered, so a map is an image in which each pixel shows its nearest site. Nothing is
interpolated, and pixels far from every site stay blank.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from arviz_plots.plots.utils import get_visual_kwargs
from scipy.spatial import KDTree

from pymc_composite._data.places import in_degrees, sphere_axes
from pymc_composite.errors import listing
from pymc_composite.plots.canvas import (
    AesByVisuals,
    Panels,
    PlotOptions,
    Stats,
    Visuals,
    read_stats,
)

_PIXELS = 300  # along the longer side, for sites that are not on a grid
_COLOURS = {"mean": "viridis", "sd": "magma"}


def plot_field(
    draws: xr.DataArray,
    *,
    axes: Sequence[str] | None = None,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    aes_by_visuals: AesByVisuals = None,
    visuals: Visuals = None,
    stats: Stats = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Map the mean and the standard deviation of a field's draws, or draw them along a line.

    Each pixel shows its nearest site, and stays blank if none is near. One value for each site,
    such as the share of draws above a threshold, gives one panel.

    Parameters
    ----------
    draws : DataArray
        From `krige`, or any function of that, with one replicate selected.
    axes : sequence of str, optional
        One or two of the sites' coordinates. By default those that vary. Points from `sphere` have
        ``"longitude"`` and ``"latitude"``, and dates are drawn as days since the first. Others can
        be added with ``draws.assign_coords(height=("site", height))``.
    plot_collection, backend, aes_by_visuals, **pc_kwargs : optional
        As for ArviZ's plots. Aesthetics may be mapped to ``panel``.
    visuals : mapping, optional
        Styles, or False to hide: ``map``, ``line``, ``title``, ``xlabel``, ``ylabel``. The first
        takes ``cmap``, ``vmin`` and ``vmax`` on every backend.
    stats : mapping, optional
        For ``mean`` and ``sd``: options of the DataArray's `mean` and `std`.

    Returns
    -------
    PlotCollection

    Examples
    --------
    >>> import xarray as xr
    >>> x, y = np.random.default_rng(0).uniform(size=(2, 200))
    >>> values = np.random.default_rng(1).normal(x, y, (1, 50, 200))
    >>> coords = {"x": ("site", x), "y": ("site", y)}
    >>> plot = pmc.plot_field(xr.DataArray(values, coords, ("chain", "draw", "site")))
    """
    places = _places_of(draws, axes)
    names, points = list(places.columns), places.to_numpy(float)
    over = {"dim": [dim for dim in draws.dims if dim != "site"]}
    chosen = read_stats(stats, mean=over, sd=over)
    summaries = {"mean": draws.mean(**chosen["mean"]), "sd": draws.std(**chosen["sd"])}
    if draws.ndim == 1:  # a summary already, which has no spread
        summaries = {"value": draws}
    options = PlotOptions(plot_collection, backend, aes_by_visuals, visuals, pc_kwargs)
    extent = np.ptp(points, axis=0)
    # Axes whose ranges differ greatly probably have different units, so they get separate scales.
    is_to_scale = len(names) == 2 and extent.max() < 4 * extent.min()
    height = 3.4 * min(extent[1] / extent[0], 1.5) if is_to_scale else 2.4
    panels = Panels(list(summaries), ("map", "line", "ylabel"), options, (0, 4.9, height + 0.9))
    grid, nearest = _pixels(points) if len(names) == 2 else ([], np.argsort(points[:, 0]))
    for panel, (key, summary) in enumerate(summaries.items()):
        values = np.append(summary.to_numpy(), np.nan)[nearest]
        if not grid:
            panels.draw("line", "line", panel, points[nearest, 0], values, row=0, color="C0")
        elif (style := get_visual_kwargs(panels.visuals, "map")) is not False:
            colours = {
                "cmap": _COLOURS.get(key, _COLOURS["mean"]),
                "vmin": np.nanmin(values),
                "vmax": np.nanmax(values),
            }
            _draw_map(panels, panel, grid, values, is_to_scale, **colours | style)
        title = key if draws.name is None else f"{key} of {draws.name}"
        panels.draw("title", "title", panel, panels.as_text(title), size=11)
        for label, name in zip(("xlabel", "ylabel"), names, strict=False):
            panels.draw(label, label, panel, panels.as_text(name))
    return panels.collection


def _places_of(draws: Any, axes: Sequence[str] | None) -> pd.DataFrame:
    """Choose the one or two coordinates to plot, as columns named by their axis titles."""
    if not isinstance(draws, xr.DataArray) or "site" not in draws.dims:
        raise TypeError("Give what `pmc.krige` returns.")
    if others := [dim for dim in draws.dims if dim not in ("chain", "draw", "sample", "site")]:
        raise ValueError(f"Choose one field to show, with `draws.isel({others[0]}=0)`.")
    known = {str(k): x for k, x in draws.coords.items() if x.dims == ("site",) and k != "site"}
    places = pd.DataFrame({k: x.to_numpy() for k, x in known.items()})
    labels = {k: x.attrs.get("long_name", k) for k, x in known.items()}
    keys = {label: k for k, label in labels.items()}
    names = [] if axes is None else [axes] if isinstance(axes, str) else list(axes)
    names, numbers = [keys.get(name, name) for name in names], places.select_dtypes(float)
    globe = list(numbers.columns[sphere_axes(numbers.to_numpy())])
    if globe and not set(globe) & set(names):
        degrees = dict(
            zip(("longitude", "latitude"), in_degrees(places[globe].to_numpy()), strict=True)
        )
        places = pd.DataFrame(degrees | dict(places.drop(columns=globe).items()))
    varying = [str(k) for k, x in places.items() if x.nunique() > 1]
    names = varying if axes is None else names
    if len(names) not in (1, 2) or not set(names) <= set(varying):
        raise ValueError(
            f"The sites vary in {listing(varying) or 'no coordinate'}. Give one or two of those as "
            "`axes`, or select the sites of one slice."
        )
    if len(places[names].drop_duplicates()) < len(places.drop_duplicates()):
        raise ValueError(
            f"Sites at one place in {listing(names)} differ in another coordinate, so they would "
            "hide each other. Select the sites of one slice."
        )
    columns, titles = [], []
    for name in names:
        column, title = places[name], labels.get(name, name)
        if column.dtype.kind == "M":
            start = column.min().normalize()
            column, title = (column - start) / pd.Timedelta(days=1), f"days since {start.date()}"
        columns.append(column.to_numpy(float))
        titles.append(title)
    return pd.DataFrame(np.column_stack(columns), columns=titles)


def _pixels(points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Compute the pixel centres on each axis, and the site that each pixel shows (-1 for none)."""
    low, extent = points.min(axis=0), np.ptp(points, axis=0)
    unit = (points - low) / extent
    distinct = [np.unique(axis.round(6)) for axis in unit.T]
    counts = [round(1 / np.median(np.diff(values))) + 1 for values in distinct]
    steps = unit * (np.array(counts) - 1)
    is_grid = np.prod(counts) <= 10 * len(points) and abs(steps - steps.round()).max() < 0.1
    centres = [np.linspace(0, 1, count if is_grid else _PIXELS) for count in counts]
    tree, pixels = KDTree(unit), np.stack(np.meshgrid(*centres), axis=-1)
    distances, nearest = tree.query(pixels)
    places = np.unique(unit, axis=0)
    reach = 0.9 / max(counts) if is_grid else 3 * np.median(KDTree(places).query(places, [2])[0])
    grid = [start + length * x for start, length, x in zip(low, extent, centres, strict=True)]
    return grid, np.where(distances <= max(reach, 1 / _PIXELS / 2), nearest, -1)


def _draw_map(
    panels: Panels,
    panel: int,
    grid: list[np.ndarray],
    values: np.ndarray,
    is_to_scale: bool,
    *,
    cmap: Any,
    vmin: float,
    vmax: float,
    **style: Any,
) -> None:
    """Draw an image with a colour bar. ArviZ has no call for this, so each backend has a case."""
    import matplotlib  # slow to import

    target = panels.targets[panel]
    artist: Any = values
    palette = list(
        map(matplotlib.colors.to_hex, matplotlib.colormaps.get_cmap(cmap)(np.linspace(0, 1, 256)))
    )
    (left, right), (bottom, top) = (
        x[[0, -1]] + np.array([-0.5, 0.5]) * (x[1] - x[0]) for x in grid
    )
    match panels.collection.backend:
        case "matplotlib":
            place = {
                "extent": (left, right, bottom, top),
                "aspect": "equal" if is_to_scale else "auto",
            }
            artist = target.imshow(
                values, cmap, vmin=vmin, vmax=vmax, origin="lower", **place, **style
            )
            target.figure.colorbar(artist, ax=target, shrink=0.85)
        case "plotly":
            across, up = (
                next(select()).domain for select in (target.select_xaxes, target.select_yaxes)
            )
            end = across[0] + 0.85 * (across[1] - across[0])
            target.update_xaxes(domain=(across[0], end))
            bar = {"x": end, "y": np.mean(up), "len": up[1] - up[0], "thickness": 12}
            colours = {"colorscale": palette, "zmin": vmin, "zmax": vmax, "colorbar": bar}
            artist = target.add_heatmap(x=grid[0], y=grid[1], z=values, **colours, **style).data[-1]
        case "bokeh":
            place = {"x": left, "y": bottom, "dw": right - left, "dh": top - bottom}
            artist = target.image(image=[values], palette=palette, **place, **style)
            artist.glyph.color_mapper.update(low=vmin, high=vmax, nan_color=(0, 0, 0, 0))
            target.add_layout(artist.construct_color_bar(width=12), "right")
    panels.keep("map", panel, artist)
