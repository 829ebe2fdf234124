"""Places on the globe, as points between which straight lines measure distance."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_composite._support.arrays import as_floats
from pymc_composite._support.labels import aligned, row_labels

EARTH_RADIUS = 6371.0088  # the mean radius, in km


def sphere(longitude: Any, latitude: Any) -> pd.DataFrame:
    """Turn longitudes and latitudes into points in space, in km, to serve as `locations`.

    The distance between two points is the chord. That is within 0.1% of the distance along the
    surface up to 980 km, and keeps every kernel valid, which the latter does not.

    Parameters
    ----------
    longitude, latitude : array_like
        In degrees. Longitudes may run from -180 to 180 or from 0 to 360.

    Returns
    -------
    DataFrame
        The columns x, y and z, with any index that the input has.

    Examples
    --------
    >>> points = pmc.sphere([179.5, -179.5], [0, 0]).to_numpy()
    >>> round(float(np.linalg.norm(points[0] - points[1])))
    111
    """
    east, north = as_floats(longitude, "`longitude`"), as_floats(latitude, "`latitude`")
    if east.ndim != 1 or east.shape != north.shape:
        raise ValueError(
            f"`longitude` has shape {east.shape} and `latitude` {north.shape}. Give one of each "
            "for every site."
        )
    labels = row_labels(longitude)
    north = aligned(north, row_labels(latitude), labels, "`latitude`")
    if (abs(north) > 90).any() or (abs(east) > 360).any():
        raise ValueError(
            "A latitude lies beyond ±90, or a longitude beyond ±360. Give both in degrees, with "
            "the longitude first."
        )
    east, north = np.radians(east), np.radians(north)
    axes = {
        "x": np.cos(north) * np.cos(east),
        "y": np.cos(north) * np.sin(east),
        "z": np.sin(north),
    }
    return EARTH_RADIUS * pd.DataFrame(axes, row_labels(latitude) if labels is None else labels)
