"""Ready-made clues for data that are dependent across sites: pairs, blocks and conditionals."""

from pymc_composite.builders.blocks import block_clues
from pymc_composite.builders.conditional import Neighbourhood, conditional_clue, lattice_clue
from pymc_composite.builders.max_stable import pairwise_max_stable
from pymc_composite.builders.normal_pair import pairwise_normal
from pymc_composite.builders.ordinal import pairwise_ordinal
from pymc_composite.builders.pairs import site_pairs
from pymc_composite.builders.pairwise import pairwise_clue
from pymc_composite.builders.rectangle import bivariate_normal_logcdf

__all__ = [
    "Neighbourhood",
    "bivariate_normal_logcdf",
    "block_clues",
    "conditional_clue",
    "lattice_clue",
    "pairwise_clue",
    "pairwise_max_stable",
    "pairwise_normal",
    "pairwise_ordinal",
    "site_pairs",
]
