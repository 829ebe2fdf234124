"""
Return levels of rain
=====================

How much rain falls once in a hundred years? Twenty stations share their storms.

A fit that takes the pairs of stations as independent believes it has seen thousands of years.
The data are simulated from Smith's model, so the truth is known.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_composite as pmc

YEARS, WIDTH, LOC, EASTWARD, SCALE, SHAPE = 50, 25.0, 40.0, 0.1, 10.0, 0.1
PERIODS = np.array([2, 5, 10, 20, 50, 100, 200])

rng = np.random.default_rng(0)
stations = rng.uniform(-50, 50, (20, 2))  # in km
# Each year's maximum is that of many round storms, of falling size.
centres = rng.uniform(-150, 150, (YEARS, 2000, 1, 2))
sizes = 300**2 / rng.exponential(size=(YEARS, 2000, 1)).cumsum(axis=1)
frechet = (sizes * stats.norm.pdf(stations, centres, WIDTH).prod(axis=-1)).max(axis=1)
rain = LOC + EASTWARD * stations[:, 0] + SCALE * (frechet**SHAPE - 1) / SHAPE


def return_levels(loc, scale, shape):
    """Give the rain at the centre of the region that is passed once in each period."""
    return stats.genextreme.isf(1 / PERIODS[:, None], -shape, loc, scale)


def main():
    pairs = pmc.site_pairs(stations)
    distance = np.linalg.norm(stations[pairs[:, 0]] - stations[pairs[:, 1]], axis=1)
    with pm.Model() as model:
        clue = pmc.pairwise_max_stable(
            "rain",
            rain,
            pairs=pairs,
            semivariogram=(distance / pm.LogNormal("width", np.log(30), 1)) ** 2 / 2,
            loc=pm.Normal("loc", 40, 20) + pm.Normal("eastward", 0, 0.2) * stations[:, 0],
            scale=pm.LogNormal("scale", np.log(10), 0.5),
            shape=pm.Normal("shape", 0, 0.2),
        )
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)

    truth, century = return_levels(LOC, SCALE, SHAPE)[:, 0], {}
    _, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    for label, each in {"calibrated": pmc.calibrate(model), "weights 1": model}.items():
        idata = pm.sample(500, model=each, chains=2, random_seed=0, quiet=True)
        draws = idata["posterior"].to_dataset().to_dataframe()
        levels = return_levels(*draws[["loc", "scale", "shape"]].to_numpy().T)
        low, high = np.quantile(levels, [0.025, 0.975], axis=1)
        ax.fill_between(PERIODS, low, high, alpha=0.4, label=f"{label}, 95%")
        century[label] = {"low": low[-2], "truth": truth[-2], "high": high[-2]}
    ax.plot(PERIODS, truth, color="black", label="truth")
    ax.set(xscale="log", xlabel="return period, years", ylabel="daily rain, mm")
    ax.legend()
    print(f"The 100-year rain, in mm\n{(table := pd.DataFrame(century).T).round(1)}")
    return table


if __name__ == "__main__":
    main()
