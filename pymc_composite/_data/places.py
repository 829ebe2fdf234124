"""Convert longitudes, latitudes and dates to coordinates in which distance is Euclidean.

Spatial kernels and neighbour searches measure straight-line distance. `sphere` therefore maps
longitude λ and latitude φ to the point R (cos φ cos λ, cos φ sin λ, sin φ), where R is the Earth's
radius, and `in_days` maps dates to numbers of days. `require_planar` refuses raw degrees where
treating them as a plane would distort distances badly.

The *seam* is the meridian where longitudes wrap around: ±180°, or 0° if they run from 0 to 360.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import cosdg, sindg

from pymc_composite._data.labels import aligned, row_labels
from pymc_composite._data.tables import as_floats, as_pandas
from pymc_composite.errors import listing

EARTH_RADIUS = 6371.0088  # the mean radius, in km

_LONGITUDE, _LATITUDE = {"lon", "lons", "long", "lng", "longitude"}, {"lat", "lats", "latitude"}
# Degrees may be treated as a plane only within all three of these limits.
_MAX_LATITUDE = 60
_MAX_LONGITUDE_SPAN = 30
_MAX_STRETCH = 1.2  # the longest degree of longitude in the region, over the shortest

_NEAR_SEAM = 5  # degrees


def sphere(longitude: ArrayLike, latitude: ArrayLike) -> pd.DataFrame:
    """Turn longitudes and latitudes into points in space, in km, to serve as `locations`.

    The distance between two points is the chord. That is within 0.1% of the distance along the
    surface up to 980 km, and keeps every kernel valid, which the latter does not.

    Parameters
    ----------
    longitude, latitude : array_like
        In degrees, one for each site or one for all. Longitudes may run from -180 to 180 or from
        0 to 360.

    Returns
    -------
    DataFrame
        The columns x, y and z, with any index that the input has. A kernel needs all three. For
        space and time, add a column of dates with ``.assign(date=...)``.

    Examples
    --------
    >>> points = pmc.sphere([179.5, -179.5], [0, 0]).to_numpy()
    >>> round(float(np.linalg.norm(points[0] - points[1])))
    111
    """
    east, north = as_floats(longitude, "`longitude`"), as_floats(latitude, "`latitude`")
    if max(east.ndim, north.ndim) > 1 or (east.ndim and north.ndim and east.shape != north.shape):
        raise ValueError(
            f"`longitude` has shape {east.shape} and `latitude` {north.shape}. Give one of each "
            "for every site, and flatten a grid with `.ravel()`."
        )
    labels, own = row_labels(longitude), row_labels(latitude)
    north = aligned(north, own, labels, "`latitude`")
    east, north = np.broadcast_arrays(np.atleast_1d(east), north)
    names = [str(getattr(x, "name", "")) for x in (longitude, latitude)]
    if _is_named(names[0], _LATITUDE) and _is_named(names[1], _LONGITUDE):
        raise ValueError(f"`longitude` is the column {names[0]!r}. Give the longitude first.")
    if (abs(north) > 90).any() or (abs(east) > 360).any():
        raise ValueError(
            "A latitude lies beyond ±90, or a longitude beyond ±360. Give both in degrees, with "
            "the longitude first."
        )
    # One place has exactly one point, on the seam and at the poles too.
    east = np.round(east % 360, 10) % 360
    axes = {"x": cosdg(north) * cosdg(east), "y": cosdg(north) * sindg(east), "z": sindg(north)}
    return EARTH_RADIUS * pd.DataFrame(axes, own if labels is None else labels) + 0.0


def sphere_axes(points: np.ndarray) -> list[int]:
    """Find three adjacent columns of `points` that came from `sphere`. The list may be empty."""
    some = points[:: max(len(points) // 100, 1)]
    for first in range(points.shape[1] - 2):
        if np.allclose(np.linalg.norm(some[:, first : first + 3], axis=1), EARTH_RADIUS, 1e-5):
            return [first, first + 1, first + 2]
    return []


def in_degrees(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Undo `sphere`. Longitudes continue past 180 if that keeps neighbouring sites together."""
    x, y, z = points.T
    east, north = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]).round(8)
    east[east == -180] = 180
    distinct = np.unique(east)
    gaps = np.diff(distinct, prepend=distinct[-1] - 360)
    if gaps.max() > 1.5 * gaps[0]:
        east[east < distinct[gaps.argmax()]] += 360
    return east, north


def require_planar(table: Any, what: str) -> None:
    """Refuse longitudes and latitudes whose planar distances would be badly wrong.

    They are recognised by their column names, or else by values that approach the seam from both
    sides. Columns that are not numbers, such as dates, are ignored.
    """
    table = as_pandas(table)
    if hasattr(table, "to_pandas") and np.ndim(table) == 2:  # a DataArray
        table = table.to_pandas()
    if np.ndim(table) != 2:
        return
    columns = [
        (str(name), x[np.isfinite(x)])
        for name, column in pd.DataFrame(table).infer_objects().items()
        if column.dtype.kind in "iuf" and np.isfinite(x := as_floats(column, what)).any()
    ]
    for i, (one, east) in enumerate(columns):
        for other, north in columns[:i] + columns[i + 1 :]:
            if abs(east).max() > 360 or abs(north).max() > 90:
                continue
            if _is_named(one, _LONGITUDE) and _is_named(other, _LATITUDE):
                fault, escape = _distortion(east, north), "rename the columns"
            else:
                fault, escape = _seam_distortion(east, north), "add 1000 to the first of them"
            if fault:
                raise ValueError(
                    f"{what}: the columns {listing([one, other])} look like longitude and "
                    f"latitude. {fault}, so distances between them as in a plane would be wrong. "
                    f"Pass `pmc.sphere(longitude, latitude)`, which gives three axes in km. If "
                    f"they are not degrees, {escape}."
                )


def _is_named(name: str, words: set[str]) -> bool:
    """Check whether a name such as ``lon_deg`` or ``decimalLongitude`` has one of `words`."""
    return not words.isdisjoint(x.lower() for x in re.findall("[A-Z]?[a-z]+|[A-Z]+", name))


def _distortion(east: np.ndarray, north: np.ndarray) -> str | None:
    """Explain why these degrees cannot be treated as a plane, or return None if they can."""
    if not np.ptp(east):  # along one meridian
        return None
    highest, lowest = abs(north).max(), abs(np.clip(0, north.min(), north.max()))
    if np.ptp(east) > 180:
        return f"The longitudes run from {east.min():g} to {east.max():g}, and wrap around"
    if highest > _MAX_LATITUDE:
        return f"At latitude {highest:g}, a degree of longitude is under half as long as the other"
    if np.ptp(east) > _MAX_LONGITUDE_SPAN or cosdg(lowest) > _MAX_STRETCH * cosdg(highest):
        return f"They span {np.ptp(east):.0f} by {np.ptp(north):.0f} degrees of a curved surface"
    return None


def _seam_distortion(east: np.ndarray, north: np.ndarray) -> str | None:
    """Apply `_distortion` to unnamed columns that straddle the seam or cover the globe."""
    low, high = east.min(), east.max()
    if not any(0 <= low - x < _NEAR_SEAM and 0 <= x + 360 - high < _NEAR_SEAM for x in (-180, 0)):
        return None
    is_global = north.min() < -45 and north.max() > 45
    is_cut = len(east) > 20 and np.diff(np.sort(east)).max() > 180
    return _distortion(east, north) if is_global or is_cut else None


def time_kind(column: pd.Series) -> str | None:
    """Classify a column as "dates", "dates with a zone" or "durations", or else None."""
    times = as_times(column)
    if times is None or isinstance(times, pd.TimedeltaIndex):
        return None if times is None else "durations"
    return "dates" if times.tz is None else "dates with a zone"


def in_days(column: pd.Series, *, by_calendar: bool = False) -> np.ndarray:
    """Convert durations to days, and dates to days since the start of 1970 in UTC.

    With `by_calendar`, readings that are all taken at one local time stay whole days apart, even
    across a change to or from daylight saving time.
    """
    times = as_times(column)
    if isinstance(times, pd.DatetimeIndex):
        local = times.tz_localize(None)
        is_daily = by_calendar and (local - local.normalize()).nunique() == 1
        times = local if is_daily or times.tz is None else times.tz_convert(None)
        return (times.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return np.asarray(times) / np.timedelta64(1, "D")


def as_times(column: pd.Series) -> Any:
    """Convert dates, periods or durations to a pandas index of times. Other columns give None."""
    if column.dtype.kind in "biuf":
        return None
    is_native = column.dtype.kind in "Mm" and not isinstance(column.dtype, pd.ArrowDtype)
    is_native |= isinstance(column.dtype, pd.PeriodDtype)
    index = pd.Index(column if is_native else column.tolist(), tupleize_cols=False)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        return index
    if pd.api.types.infer_dtype(index.dropna()) not in ("date", "datetime", "datetime64"):
        return None
    zoned = {getattr(x, "tzinfo", None) is not None for x in index.dropna()}
    if len(zoned) > 1:
        raise ValueError("Some of the dates have a time zone and some have none. Give all one.")
    return pd.to_datetime(index, utc=zoned.pop())
