"""Pairs of ordinal answers as a random variable: its density, and its draws."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.likelihoods.lookup import Lookup
from pymc_composite.likelihoods.rectangle import FAR, LogRectangle
from pymc_composite.model.missing import gap_mark
from pymc_composite.model.sites_variable import SitesRV, at_sites

_MISSING = gap_mark("int64")


class OrdinalPairRV(SitesRV):
    """Its parameters are the pairs, the thresholds, the means by item and the correlations."""

    name = "ordinal_pair"
    _print_name = ("OrdinalPair", "\\operatorname{OrdinalPair}")
    term_axes = 1

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Cut a pair of normals."""
        pairs, cuts, mu, corr = parameters
        size = (2, replicates, pairs.shape[0])
        rng, noise = pt.random.normal(size=size, rng=rng, return_next_rng=True)
        latent = noise[0], corr * noise[0] + pt.sqrt(1 - corr**2) * noise[1]
        answers = [
            ((at_sites(mu, pairs[:, end]) + x)[..., None] > cuts[pairs[:, end]]).sum(axis=-1)
            for end, x in enumerate(latent)
        ]
        return rng, pt.stack(answers, axis=-1).astype("int64")

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Score each cell of each pair's table once, if nothing else varies by replicate."""
        pairs, cuts, mu, corr = parameters
        value, cut_count = pt.atleast_Nd(value, n=3), cuts.type.shape[1]
        data, ends = fixed_value(value), fixed_value(pairs)
        if data is None or ends is None or not (mu.broadcastable[0] and corr.broadcastable[0]):
            return _terms(value, pairs, cuts, mu, corr)
        # In two more places: a missing answer, and one that the item does not have.
        shape = len(ends), cut_count + 3, cut_count + 3
        places = np.where(data == _MISSING, -1, np.where(data < 0, cut_count + 1, data)) + 1
        places = np.moveaxis(places.clip(max=cut_count + 2), -1, 0)
        keys = np.ravel_multi_index((np.arange(len(ends)), *places), shape)
        is_seen = np.bincount(keys.ravel(), minlength=np.prod(shape)) > 0
        pair, *both = np.unravel_index(np.flatnonzero(is_seen), shape)
        answers = np.stack(both, axis=-1)[None] - 1
        answers = pt.constant(np.where(answers < 0, _MISSING, answers))
        table = _terms(answers, pt.constant(ends[pair]), cuts, mu, at_sites(corr, pair))[0]
        cells = (np.cumsum(is_seen) - 1)[keys].astype("int32")
        return Lookup()(pt.specify_shape(table, len(pair)), cells)


def _terms(value: Any, pairs: Any, cuts: Any, mu: Any, corr: Any) -> pt.TensorVariable:
    """Give the log probability of answers of shape (replicate, pair, 2)."""
    items, cut_count = cuts.type.shape
    far = np.full((items, 1), FAR)
    # An answer that is out of range falls between the last two, which are equal.
    limits = pt.concatenate([-far, cuts, far, far], axis=1)
    is_disordered = (limits[:, 1:] < limits[:, :-1]).any(axis=1)
    limits = pt.switch(is_disordered[:, None], FAR, limits).ravel()
    answers = pt.switch((value < 0) | (value > cut_count), cut_count + 1, value)
    lower = pairs * (cut_count + 3) + answers
    sides = [
        limits[lower[..., end] + upper] - at_sites(mu, pairs[:, end])
        for end in (0, 1)
        for upper in (0, 1)
    ]
    is_missing = pt.eq(value[..., 0], _MISSING) | pt.eq(value[..., 1], _MISSING)
    return pt.switch(is_missing, 0, LogRectangle().of(*sides, corr))
