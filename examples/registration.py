"""
Registering two images
======================

Align a photograph with a shifted copy whose intensities were remapped and made noisy.

Each pair of pixels is a clue, the relation between their intensities is ψ, and the shift is θ.
The noise is smooth, so neighbouring clues repeat each other.

With weights of 1 the posterior is certain, because it takes the noise for 1,600 independent pieces.
With weights that sum to 1 it has the information of a single pixel. In between, counting each grain
of the noise once, it shows that level edges fix the vertical shift better than the horizontal.

Photograph: "china.jpg" by danielbuechele, as scikit-learn ships it, cropped and blurred.
It is under `CC BY 2.0 <https://creativecommons.org/licenses/by/2.0/>`_.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy import ndimage
from sklearn.datasets import load_sample_image

import pymc_composite as pmc

SIDE, REACH, CORNER, SHIFT, GRAIN = 40, 4, (110, 170), (2, -1), 2.0
SHIFTS = [(dy, dx) for dy in range(-REACH, REACH + 1) for dx in range(-REACH, REACH + 1)]
PHOTOGRAPH = ndimage.gaussian_filter(load_sample_image("china.jpg").mean(axis=2) / 255, 2)
WEIGHTS = {
    "every pixel counts fully": 1.0,
    # The noise's correlations sum to this area, so that many pixels are worth one.
    "one count per grain of noise": 1 / (4 * np.pi * GRAIN**2),
    "weights sum to 1": 1 / SIDE**2,
}


def patch(shift):
    top, left = np.add(CORNER, shift)
    return PHOTOGRAPH[top : top + SIDE, left : left + SIDE]


def distorted_copy(seed):
    """Map mid greys to light and both extremes to dark, which defeats plain correlation."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), GRAIN)
    return np.sin(np.pi * patch(SHIFT)) + 0.2 * noise / noise.std()


def register(copy, weight):
    def clues(shift):
        basis = np.polynomial.legendre.legvander(2 * patch(shift).ravel() - 1, 3)
        relation = pm.Normal("relation", 0, 1, shape=4)
        dist = pm.Normal.dist(basis @ relation, pm.LogNormal("sigma", np.log(0.3), 0.3))
        return pmc.Clue("pixels", dist, copy.ravel(), clue_axis=0)

    odds = pmc.hypothesis_odds(
        clues,
        SHIFTS,
        null=(0, 0),
        weights=weight,
        normalize=False,
        method="importance",
        cores=1,
        random_seed=0,
    )
    return odds.summary()


def describe(table):
    ranked = table["probability"].sort_values(ascending=False)
    credible = ranked.index[: np.searchsorted(ranked.cumsum(), 0.95) + 1]
    return {
        "best shift": ranked.index[0],
        "p(true shift)": table["probability"].iloc[SHIFTS.index(SHIFT)],
        "its mcse": table["probability_mcse"].iloc[SHIFTS.index(SHIFT)],
        "shifts in the 95% set": len(credible),
        "holds the truth": SHIFT in list(credible),
    }


def draw(copy, tables):
    figure, axes = plt.subplots(1, 5, figsize=(13, 3.1), layout="constrained")
    for ax, name, image in zip(axes, ["photograph", "copy"], [patch((0, 0)), copy], strict=False):
        ax.imshow(image, cmap="gray")
        ax.set(title=name, xticks=[], yticks=[])
    edge = REACH + 0.5
    for ax, (name, table) in zip(axes[2:], tables.items(), strict=True):
        p = table["probability"].to_numpy().reshape(2 * REACH + 1, -1)
        image = ax.imshow(p, extent=(-edge, edge, edge, -edge), cmap="Blues", vmin=0)
        ax.plot(*SHIFT[::-1], "x", color="C1")
        ax.set(title=name, xlabel="shift in pixels (× is true)")
        figure.colorbar(image, shrink=0.7)
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/registration.png", dpi=80)


def main():
    copy = distorted_copy(seed=0)
    tables = {name: register(copy, weight) for name, weight in WEIGHTS.items()}
    summary = pd.DataFrame.from_dict({k: describe(t) for k, t in tables.items()}, orient="index")
    print(summary.to_string(float_format="{:.2g}".format))
    draw(copy, tables)
    return summary


if __name__ == "__main__":
    main()
