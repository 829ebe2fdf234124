"""Write labels as text that netCDF can store, and read them back.

netCDF holds an axis whose labels are all text, all numbers or all times without a zone
(`is_storable`). Any other label, such as a tuple, None or an interval, has two text forms:

- A *literal* is Python source, such as ``(0, 'x')``, from which the label can be rebuilt. Every
  saved result uses this form (`to_literal`, `from_literal`). Literals are parsed and never
  executed, so opening a file cannot run code.
- *Display text*, such as ``0, x``, is used for the coords of a model (`storable_labels`). Users
  read those in ArviZ's summaries, and may save the fit with plain `to_netcdf`.
"""

import ast
import datetime as dt
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from pymc_composite._data.tables import as_index

# The only calls and names that a literal may contain.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "Timestamp": pd.Timestamp,
    "Timedelta": pd.Timedelta,
    "Period": pd.Period,
    "Interval": pd.Interval,
    "datetime.date": dt.date,
    "datetime.time": dt.time,
    "Decimal": Decimal,
    "Fraction": Fraction,
    "frozenset": frozenset,
    "array": lambda items, dtype, shape: np.array(items, dtype).reshape(shape),
}
_NAMES = {"nan": np.nan, "inf": np.inf, "-inf": -np.inf, "NaT": pd.NaT, "NA": pd.NA}


def is_storable(labels: Iterable[Hashable]) -> bool:
    """Check whether an axis with these labels can be written to netCDF and read back unchanged."""
    index = as_index(labels)
    if index.inferred_type == "string":
        return all(isinstance(label, str) and "\0" not in label for label in index)
    return isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"


def storable_labels(labels: Iterable[Hashable]) -> list[Any]:
    """Convert labels to coords that netCDF can store.

    Storable labels are kept. Others become their display text, or their literals if two of them
    would have the same display text.
    """
    index = as_index(labels)
    if is_storable(index):
        return list(index)
    texts = list(map(as_text, index))
    distinct = len(set(texts)) == len(set(index)) and is_storable(texts)
    return texts if distinct else to_literals(index)


def as_text(label: Hashable) -> str:
    """Format a label as display text. The parts of a tuple are joined by commas."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def to_literal(label: Any) -> str:
    """Write a label as Python source. NumPy's scalars and times are spelled as their equals."""
    if isinstance(label, tuple):
        return f"({', '.join(map(to_literal, label))}{',' * (len(label) == 1)})"
    if isinstance(label, list):
        return f"[{', '.join(map(to_literal, label))}]"
    if isinstance(label, dict):
        return f"{{{', '.join(f'{to_literal(k)}: {to_literal(v)}' for k, v in label.items())}}}"
    if isinstance(label, np.ndarray):
        return f"array({to_literal(list(label.flat))}, {label.dtype.str!r}, {label.shape})"
    if label is pd.NA:
        return "NA"
    if isinstance(label, dt.datetime | np.datetime64) and not pd.isna(label):
        time = pd.Timestamp(label)
        named = str(time.tz) == getattr(time.tz, "key", getattr(time.tz, "zone", None))
        return f"Timestamp({str(time)!r}{f', tz={str(time.tz)!r}' if named else ''})"
    if isinstance(label, dt.timedelta | np.timedelta64):
        return repr(pd.Timedelta(label))
    return repr(label.item() if isinstance(label, np.generic) else label)


def from_literal(text: str) -> Any:
    """Parse a literal. Text that cannot be parsed, such as an object's repr, is left as it is."""
    try:
        return _evaluate(ast.parse(text, mode="eval").body)
    except (ValueError, SyntaxError, TypeError, LookupError, ArithmeticError):
        return text


def to_literals(labels: Iterable[Hashable]) -> list[str]:
    """Write each label of an axis as a literal."""
    return [to_literal(label) for label in labels]


def from_literals(texts: Iterable[Any], known: Iterable[Hashable] = ()) -> list[Any]:
    """Parse the labels of an axis, as written by `to_literals`.

    An instance of a user's class, such as an enum, cannot be rebuilt from its text. It is
    recovered if it is among the `known` labels, and otherwise stays text.
    """
    by_text = {to_literal(label): label for label in known}
    return [by_text[text] if text in by_text else from_literal(text) for text in map(str, texts)]


def survives(label: Any) -> bool:
    """Check whether `from_literal` can rebuild a label from its literal."""
    text = to_literal(label)
    found = from_literal(text)
    # Sets that are equal may list their members in different orders.
    return to_literal(found) == text or (isinstance(found, set | frozenset) and found == label)


def _evaluate(node: ast.expr) -> Any:
    """Extend `ast.literal_eval` by `_CONSTRUCTORS` and `_NAMES`."""
    if isinstance(node, ast.Tuple):
        return tuple(map(_evaluate, node.elts))
    if isinstance(node, ast.List):
        return list(map(_evaluate, node.elts))
    if isinstance(node, ast.Dict) and all(node.keys):
        return dict(
            zip(map(_evaluate, filter(None, node.keys)), map(_evaluate, node.values), strict=True)
        )
    if isinstance(node, ast.Call):
        options = {str(keyword.arg): _evaluate(keyword.value) for keyword in node.keywords}
        return _CONSTRUCTORS[ast.unparse(node.func)](*map(_evaluate, node.args), **options)
    name = ast.unparse(node)
    return _NAMES[name] if name in _NAMES else ast.literal_eval(node)
