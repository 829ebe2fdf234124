"""Which sites each member of a clue is made of, and where those lie."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Geometry:
    """What a builder knows of its clues' places."""

    groups: np.ndarray  # (member, site in it): positions among the sites
    site_count: int
    coordinates: pd.DataFrame | None  # (site, axis), with the user's column names and any dates

    def centres(self, coordinates: np.ndarray) -> np.ndarray:
        """Give each member the mean of its sites' coordinates."""
        return coordinates[self.groups].mean(axis=1)

    def typical_span(self) -> float:
        """Give the median distance, along the list of members, over which one site is in use."""
        members = np.repeat(np.arange(len(self.groups)), self.groups.shape[1])
        first, last = np.full(self.site_count, len(members)), np.full(self.site_count, -1)
        np.minimum.at(first, self.groups.ravel(), members)
        np.maximum.at(last, self.groups.ravel(), members)
        return float(np.median((last - first)[last >= 0]))
