"""Pickle classifiers that hold instances of classes which have since moved to other modules.

``moved-classes-61b341c`` was written by running this file with that commit's `pymc_composite` on
the path. Commit e775117 names the same modules.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pymc_composite as pmc

CLUES = [("arm", 1), ("arm", 2), ("leg", 1)]  # netCDF cannot hold tuples
WEIGHTS = {"learned": "learned", "projection": pmc.Projection({"b": CLUES[0], "c": CLUES[2]})}


def cases():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=60)
    columns = pd.Index(CLUES, tupleize_cols=False)
    return pd.DataFrame(rng.normal(y[:, None], 1, (60, 3)), None, columns), np.array(list("abc"))[y]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    X, y = cases()
    for name, weights in WEIGHTS.items():
        fitted = pmc.CompositeClassifier(weights, null="a").fit(X, y)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(fitted))
        np.savetxt(folder / f"{name}_probabilities.txt", fitted.predict_proba(X))
