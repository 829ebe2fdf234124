"""Labels and attributes that netCDF cannot hold, as text that is read back without running it."""

import ast
import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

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


def to_literal(label: Any) -> str:
    """Write a label as Python would, with one spelling for values that are equal."""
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
    """Undo `to_literal`. An object of the user's own stays as its description."""
    try:
        return _value(ast.parse(text, mode="eval").body)
    except (ValueError, SyntaxError, TypeError, LookupError, ArithmeticError):
        return text


def survives(label: Any) -> bool:
    """Tell whether a label comes back from its literal."""
    text = to_literal(label)
    found = from_literal(text)
    # Sets that are equal may list their members in different orders.
    return to_literal(found) == text or (isinstance(found, set | frozenset) and found == label)


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_value, node.elts))
    if isinstance(node, ast.List):
        return list(map(_value, node.elts))
    if isinstance(node, ast.Dict) and all(node.keys):
        return dict(
            zip(map(_value, filter(None, node.keys)), map(_value, node.values), strict=True)
        )
    if isinstance(node, ast.Call):
        options = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        return _CONSTRUCTORS[ast.unparse(node.func)](*map(_value, node.args), **options)
    name = ast.unparse(node)
    return _NAMES[name] if name in _NAMES else ast.literal_eval(node)
