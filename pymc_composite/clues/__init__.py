"""Clues: features of the data, each with a likelihood of its own."""

from pymc_composite.clues.binding import BoundClue, bind_clues, clue_index, clue_list
from pymc_composite.clues.clue import Clue

__all__ = ["BoundClue", "Clue", "bind_clues", "clue_index", "clue_list"]
