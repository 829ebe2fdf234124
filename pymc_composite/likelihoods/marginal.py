"""Composite likelihoods made of the marginal densities of pairs or of small blocks of sites.

The log-likelihood is Σ_b w_b log p(z_b | θ) over blocks b of sites, which avoids the joint density
of all sites. `pairwise_clue` takes any bivariate log density, and `block_clues` any multivariate
distribution. `pairwise_normal` writes out the bivariate normal, with no matrix to factorise. For
standardised values x and y with correlation ρ, its log density is

    -log(2π σ₁ σ₂) - log(1 - ρ²) / 2 - (x² - 2ρxy + y²) / (2 (1 - ρ²)).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import implicit_size_from_params, rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor.random.utils import normalize_size_param

from pymc_composite._data.tables import as_pandas
from pymc_composite._pymc.symbolic import as_tensor, current_shape, fixed_value
from pymc_composite._pymc.types import TensorLike
from pymc_composite._pymc.upstream import register_logprob, register_support_point
from pymc_composite.likelihoods.observations import Field
from pymc_composite.likelihoods.sites import coordinates_of_pairs
from pymc_composite.model.clue import Clue


def pairwise_clue(
    name: str,
    logp: Callable[[pt.TensorVariable, pt.TensorVariable], Any],
    observed: TensorLike,
    *,
    pairs: ArrayLike,
) -> Clue:
    """Make one clue for each pair of sites, from a bivariate log density.

    Like any `Clue.from_logp`, it cannot be simulated. For a PyMC distribution, use `block_clues`.

    Parameters
    ----------
    name : str
        The clue's name.
    logp : callable
        Takes the values at the first and at the second site of each pair, as tensors of shape
        (replicate, pair), and gives the log density in that shape.
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, site), or (site,). A missing value drops only the pairs that it is in.
    pairs : array_like
        Of shape (pair, 2): positions of sites, or a DataFrame's column labels.

    Returns
    -------
    Clue

    Examples
    --------
    Spins that tend to agree:

    >>> spins = [[1, 1, -1], [-1, -1, -1]]
    >>> with pm.Model():
    ...     pull = pm.Normal("pull")
    ...     logp = lambda a, b: pull * a * b - pm.math.log(4 * pm.math.cosh(pull))
    ...     pmc.pairwise_clue("spins", logp, spins, pairs=pmc.site_pairs(3))
    Clue('spins', clues=3, replicates=2)
    """
    field, coordinates = Field.read(name, observed), coordinates_of_pairs(pairs)
    pairs, filled = field.pairs(pairs), field.filled
    if isinstance(filled, pt.TensorConstant):
        ends = [pt.constant(np.take(filled.data, end, axis=1)) for end in pairs.T]
    else:
        ends = [filled[:, end] for end in pairs.T]
    terms, wanted = as_tensor(logp(*ends)), (field.shape[0], len(pairs))
    if current_shape(terms) != wanted:
        raise ValueError(
            f"The log density of clue {name!r} has shape {current_shape(terms)}. Give one value "
            f"per replicate and pair, of shape {wanted}, without summing."
        )
    clue = Clue.from_logp(name, terms, clue_axis=1)
    if field.gaps.any():
        clue.observed = np.where(field.gaps[:, pairs].any(axis=-1), np.nan, 0.0)
    return field.labelled(clue, pairs, coordinates)


def block_clues(
    name: str,
    dist: Callable[[np.ndarray], pt.TensorVariable],
    observed: TensorLike,
    *,
    blocks: Iterable[ArrayLike],
) -> list[Clue]:
    """Make one clue for each block of sites, which may overlap and differ in size.

    Forward draws are of each block on its own, and so are not draws of the whole field.

    Parameters
    ----------
    name : str
        The clue's name. Blocks of several sizes give a clue for each size, ``{name}_{size}``.
    dist : callable
        Takes the positions of the sites in the blocks of one size, of shape (block, size), and
        gives their unnamed multivariate distribution.
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, site), or (site,). A missing value drops only the blocks that it is in.
    blocks : sequence of sequences
        The sites in each block: positions, or a DataFrame's column labels.

    Returns
    -------
    list of Clue
        By increasing size. Within a size the blocks keep their order.

    Examples
    --------
    >>> def joint(sites):
    ...     lags = abs(sites[:, :, None] - sites[:, None, :])
    ...     return pm.MvNormal.dist(np.zeros(sites.shape), cov=0.5**lags)
    >>> pmc.block_clues("z", joint, np.ones((10, 7)), blocks=[[0, 1], [2, 3], [4, 5, 6]])
    [Clue('z_2', clues=2, replicates=10), Clue('z_3', clues=1, replicates=10)]
    """
    field, by_size = Field.read(name, observed), defaultdict(list)
    field.require_same_sites(blocks)
    for block in as_pandas(blocks):
        sites = field.positions(block, "The blocks")
        if sites.ndim != 1 or not 0 < len(sites) == len(set(sites)):
            raise ValueError(f"Each block must list distinct sites, at least one, not {block!r}.")
        by_size[len(sites)].append(sites)
    if not by_size:
        raise ValueError(f"Clue {name!r} has no blocks. Give at least one.")
    clues = []
    for size, members in sorted(by_size.items()):
        sites = np.array(members)
        own = name if len(by_size) == 1 else f"{name}_{size}"
        clue = Clue(own, dist(sites), field.values[:, sites], clue_axis=1)
        clues.append(field.labelled(clue, sites))
    return clues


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
    field, coordinates = Field.read(name, observed), coordinates_of_pairs(pairs)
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
