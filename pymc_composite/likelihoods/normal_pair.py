"""The pairwise likelihood of a Gaussian field, with no matrix to factorise."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor.random.utils import normalize_size_param

from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite._pymc.types import TensorLike
from pymc_composite._pymc.upstream import register_logprob, register_support_point
from pymc_composite.likelihoods.field import Field
from pymc_composite.likelihoods.pairs import coordinates_behind
from pymc_composite.model.clue import Clue


def pairwise_normal(
    name: str,
    observed: TensorLike,
    *,
    mu: TensorLike,
    sigma: TensorLike,
    corr: TensorLike,
    pairs: ArrayLike,
) -> Clue:
    """Make a bivariate normal clue for each pair of sites.

    Forward draws are of each pair on its own. A site gets a different value in each of its pairs,
    so they are not draws of the field.

    Parameters
    ----------
    name : str
        The clue's name. Its observed variable has shape (replicate, pair, 2).
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, site), or (site,). A missing value drops only the pairs that it is in.
    mu, sigma : tensor_like
        Means and standard deviations: scalars, one per site, or of shape (replicate, site).
    corr : tensor_like
        The correlation of each pair, or one for all.
    pairs : array_like
        Of shape (pair, 2): positions of sites, or a DataFrame's column labels.

    Returns
    -------
    Clue

    Examples
    --------
    >>> x, z = np.arange(5.0), np.random.default_rng(0).normal(size=(20, 5))
    >>> pairs = pmc.site_pairs(x, max_distance=2)
    >>> with pm.Model():
    ...     corr = pm.math.exp(-np.diff(x[pairs])[:, 0] / pm.LogNormal("range"))
    ...     pmc.pairwise_normal("z", z, mu=0, sigma=1, corr=corr, pairs=pairs)
    Clue('z', clues=7, replicates=20)
    """
    field, coordinates = Field.read(name, observed), coordinates_behind(pairs)
    pairs = field.pairs(pairs)
    corr, ends = field.correlations(corr, pairs), []
    for value in field.by_site(mu, "mu"), field.by_site(sigma, "sigma"):
        level = not value.ndim or value.type.shape[-1] == 1
        ends += [value if level else value[..., end] for end in pairs.T]
    clue = Clue(name, NormalPairRV.rv_op(*ends, corr), field.values[:, pairs], clue_axis=1)
    return field.labelled(clue, pairs, coordinates)


class NormalPairRV(SymbolicRandomVariable):
    """A bivariate normal, by its two means, its two standard deviations and its correlation."""

    name = "normal_pair"
    extended_signature = "[rng],[size],(),(),(),(),()->[rng],(2)"
    _print_name = ("NormalPair", "\\operatorname{NormalPair}")

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> pt.TensorVariable:
        """Build the variable."""
        outer = normalize_rng_param(rng), normalize_size_param(size), *parameters
        rng, size, mu1, mu2, sd1, sd2, corr = inputs = [x.type() for x in outer]
        if rv_size_is_none(outer[1]):
            shape = implicit_size_from_params(*inputs[2:], ndims_params=[0] * 5)
        else:
            shape = size
        next_rng, noise = pt.random.normal(size=(2, *shape), rng=rng, return_next_rng=True)
        a, b = noise[0], noise[1]
        ends = mu1 + sd1 * a, mu2 + sd2 * (corr * a + pt.sqrt(1 - corr**2) * b)
        return cls(inputs=inputs, outputs=[next_rng, pt.stack(ends, axis=-1)])(*outer)


@register_support_point(NormalPairRV)
def _normal_pair_support_point(op: Any, rv: Any, *inputs: Any) -> Any:
    # A constant, so that the data stay constants once their gaps are filled with it.
    return pt.zeros(2)


@register_logprob(NormalPairRV)
def _normal_pair_logprob(
    op: Any, values: Any, rng: Any, size: Any, *parameters: Any, **_: Any
) -> Any:
    mu1, mu2, sd1, sd2, corr = parameters
    gap = (1 - corr) * (1 + corr)
    level = -pt.log(2 * np.pi * sd1 * sd2) - pt.log(gap) / 2
    # Checked here and not on the whole sum, whose gradient could then not be folded.
    level = check_parameters(level, sd1 > 0, sd2 > 0, gap > 0, msg="sigma > 0, -1 < corr < 1")
    xx, xy, yy = -0.5 / (gap * sd1**2), corr / (gap * sd1 * sd2), -0.5 / (gap * sd2**2)

    data = fixed_value(values[0])
    shared = all(p.ndim < 2 or p.broadcastable[0] for p in parameters)
    if data is None or data.ndim != 3 or len(data) == 1 or not shared:
        x, y = values[0][..., 0] - mu1, values[0][..., 1] - mu2
        return level + xx * x**2 + xy * x * y + yy * y**2

    # As a polynomial in the data, its gradient needs only sums over the replicates, which are
    # constants. Centring the data keeps the polynomial from cancelling.
    centre = data.sum(axis=0) / np.maximum((data != 0).sum(axis=0), 1)
    x, y = np.ascontiguousarray(np.moveaxis(data - centre, -1, 0))
    a, b = centre[:, 0] - mu1, centre[:, 1] - mu2
    level = level + xx * a**2 + xy * a * b + yy * b**2
    linear = (2 * xx * a + xy * b) * x + (2 * yy * b + xy * a) * y
    return level + linear + xx * (x * x) + xy * (x * y) + yy * (y * y)
