import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.replace import vectorize_graph

from pymc_composite._pymc.upstream import contiguous


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_values_slopes_and_batches_are_those_of_the_identity(mode):
    x, rows, given = pt.vector(), pt.matrix(), np.arange(6.0).reshape(3, 2)
    total = (contiguous(x) ** 2).sum()
    outputs = vectorize_graph([total, pt.grad(total, x)], {x: rows})
    values, slopes = pytensor.function([rows], outputs, mode=mode)(given)
    assert_allclose(values, (given**2).sum(axis=1))
    assert_allclose(slopes, 2 * given)
