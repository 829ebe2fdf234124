"""Columns of text as people and exports write them: numbers, and categories spelled loosely."""

import re
import unicodedata
from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pymc_composite.errors import listing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_CODE = re.compile(r"0\d+(\.\d+)?")  # such as a postcode, whose first 0 a number would lose
# With a unit, a bound, an accountant's sign, a decimal comma or groups of digits, as in "$1,200",
# "<0.5", "(12)" or "3,5%".
_DRESSED_NUMBER = re.compile(
    r"[-+(<>=~≤≥$€£¥]{0,2} ?(\d+|\d{1,3}([,.'\s]\d{3})+)([.,]\d+)? ?[-)%€]?"
)
_GAPS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null")
_FEW_VALUES, _CASES_PER_VALUE = 10, 10
# With more distinct values than this, and this share of them numbers, they are no categories.
_MANY_VALUES, _MOSTLY = 20, 0.9


def holds_numbers(name: Hashable, column: pd.Series) -> bool:
    """Tell whether a column with text in it is one of numbers.

    A few values that recur, such as "4", "6" and "8" cylinders, are left as categories, which fit
    them in any shape. So are codes such as "007".
    """
    present = column.dropna().to_numpy(dtype=object)
    if not all(isinstance(value, str | Real) for value in present):
        return False
    texts = [text for value in pd.unique(present) if (text := _tidy(value)).casefold() not in _GAPS]
    if any(map(_CODE.fullmatch, texts)):
        return False
    others = [text for text in texts if not _NUMBER.fullmatch(text)]
    if not others:
        return len(texts) > max(2, min(_FEW_VALUES, len(present) / _CASES_PER_VALUE))
    words = sum(not _DRESSED_NUMBER.fullmatch(text) for text in others)
    if len(texts) > _MANY_VALUES and words <= (1 - _MOSTLY) * len(texts):
        raise ValueError(
            f"Column {listing([name])} seems to hold numbers as text, but {listing(others, 3)} "
            "cannot be read as such. Convert it, with a decimal point and NaN for gaps, or name "
            "it 'categorical' in `families`."
        )
    return False


def with_numbers_read(name: Hashable, column: Any) -> Any:
    """Turn text that spells a number or a gap into a float, and refuse any other text."""
    if column.dtype.kind not in "OUT":
        return column
    values = np.asarray(column, dtype=object)
    if not any(isinstance(value, str) for value in values):
        return column
    numbers = np.fromiter(map(_as_number, values), object, len(values))
    if words := dict.fromkeys(value for value in numbers if isinstance(value, str)):
        raise TypeError(
            f"Column {listing([name])} must hold real numbers, but holds {listing(words, 3)}. "
            "Convert it, with a decimal point and NaN for gaps."
        )
    return numbers


def plain_spelling(level: Hashable) -> Hashable:
    """Set aside case, spacing, the encoding of accents, and whether a value is held as text."""
    if not isinstance(level, str | bool | np.bool_):
        return level
    text = _tidy(level)
    if _NUMBER.fullmatch(text) and not _CODE.fullmatch(text):
        return int(text) if text.isdecimal() else float(text)
    return "".join(text.casefold().split())


def _as_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = _tidy(value)
    return float(text) if _NUMBER.fullmatch(text) else np.nan if text.casefold() in _GAPS else value


def _tidy(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).replace("\N{MINUS SIGN}", "-").strip()
