"""The names that docstring examples take for granted."""

import matplotlib
import numpy as np
import pymc as pm
import pytest

import pymc_composite as pmc

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace):
    doctest_namespace.update(np=np, pm=pm, pmc=pmc)
