"""A fitted classifier as arrays and text, which netCDF holds and which run no code when opened.

The file leaves out whatever no prediction depends on, since it may describe private data. The
manual's page on saving gives the format, and every earlier version of it is read here.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.stored_labels import from_literal, survives, to_literal
from pymc_composite.errors import listing
from pymc_composite.learning.columns import Columns
from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.families import FAMILIES, Categorical
from pymc_composite.learning.groups import Groups
from pymc_composite.learning.novelty import Novelty
from pymc_composite.learning.relations import Relations
from pymc_composite.learning.shapes import Binning, ShapeClues
from pymc_composite.learning.variables import ColumnVariables
from pymc_composite.pooling.learned_weights import as_learned
from pymc_composite.pooling.null import choose_null

if TYPE_CHECKING:
    from pymc_composite.learning.classifier import CompositeClassifier

FORMAT, FORMAT_VERSION = "pymc_composite.CompositeClassifier", 3
_WEIGHT_ATTRS = {"ridge": float, "conditional": int, "shapes": int}
_VARIABLES = {
    **dict.fromkeys(["original", "sign"], "source"),
    **dict.fromkeys(["column", "level", "centre", "spread"], "variable"),
}
_RELATIONS = {
    "means": ("group", "class", "member"),
    "whitening": ("group", "class_or_shared", "residual", "member"),
    "cases": ("group", "class_or_shared"),
}


def to_stored(fitted: "CompositeClassifier") -> xr.DataTree:
    """Build the groups ``classifier``, ``parameters``, ``columns`` and those of added clues."""
    labels, weights = fitted.classes_.tolist(), fitted.weights_
    used = fitted._used_clues()[: len(fitted.families_)]
    main = xr.Dataset(
        {
            "label": ("class", _literals(labels, "class")),
            "prior": ("class", fitted.prior_),
            "name": ("clue", _literals(fitted._clues(), "column name")),
            "weights": (("clue", "rival")[: weights.ndim], weights.to_numpy()),
            "log_levels": ("test", fitted._novelty.log_levels),
        },
        attrs={
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "label_type": "T" if fitted.classes_.dtype.kind == "T" else fitted.classes_.dtype.str,
            "named_columns": int(hasattr(fitted, "feature_names_in_")),
            "null_position": choose_null(None, labels, weights),
            **{key: weights.attrs[key] for key in _WEIGHT_ATTRS if key in weights.attrs},
        },
    )
    groups = {
        "classifier": main,
        "parameters": xr.Dataset(attrs=_store_parameters(fitted)),
        "columns": _store_columns(fitted._columns, used),
    }
    if fitted._conditional is not None:
        groups["conditional"] = _store_conditional(fitted._conditional, used)
    if fitted._shapes is not None:
        groups["shapes"] = _store_shapes(fitted._shapes, used)
    return xr.DataTree.from_dict(groups).copy(deep=True)


def from_stored[T: "CompositeClassifier"](cls: type[T], tree: xr.DataTree) -> T:
    """Undo `to_stored`."""
    is_ours = isinstance(tree, xr.DataTree) and "classifier" in tree.children
    attrs = tree["classifier"].attrs if is_ours else {}
    if attrs.get("format") != FORMAT:
        raise ValueError(
            "This is not a saved `CompositeClassifier`. Pass what `to_datatree` gave, or open a "
            "file with `pmc.load`."
        )
    if attrs["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This classifier has format version {attrs['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade pymc-composite."
        )
    try:
        return _restore(cls, tree.compute().copy(deep=True))
    except LookupError as error:
        raise ValueError(
            f"This saved classifier is damaged or incomplete: {error}. Open the whole file as it "
            "was written, or save the classifier again."
        ) from error


def _restore[T: "CompositeClassifier"](cls: type[T], tree: Any) -> T:
    main = tree["classifier"]
    labels, clues, null = _read(main["label"]), _read(main["name"]), main.attrs["null_position"]
    attrs = {key: read(main.attrs[key]) for key, read in _WEIGHT_ATTRS.items() if key in main.attrs}
    classes = np.fromiter(labels, object).astype(main.attrs["label_type"])
    labels = classes.tolist()
    weights = as_learned(main["weights"].values, clues, labels, int(null), **attrs)
    parameters = {key: _read_parameter(text) for key, text in tree["parameters"].attrs.items()}
    # Version 1 kept every category, and shapes came with version 3.
    fitted = cls(weights, min_frequency=1, shapes=False).set_params(**parameters)
    fitted.classes_, fitted.prior_, fitted.weights_ = classes, main["prior"].values, weights
    fitted.null_ = labels[null] if weights.ndim == 2 else None
    fitted._novelty = Novelty(main["log_levels"].values)
    fitted._columns = columns = _restore_columns(tree["columns"], clues, len(labels))
    fitted.families_, fitted.n_features_in_ = columns.kinds, len(columns.clues)
    if main.attrs["named_columns"]:
        fitted.feature_names_in_ = np.array(list(columns.kinds), dtype=object)
    names, fitted._conditional, fitted._shapes = clues[len(columns.clues) :], None, None
    if "shapes" in attrs and (names or "shapes" in tree.children):
        last = len(names) - int(tree["shapes"].attrs["clues"])
        fitted._shapes, names = _restore_shapes(tree["shapes"], columns, names[last:]), names[:last]
    if names:
        conditional = _restore_conditional(tree["conditional"], columns, names)
        fitted._conditional = replace(conditional, linear=fitted._shapes is not None)
    return fitted


def _literals(labels: Iterable, what: str) -> np.ndarray:
    if lost := [label for label in labels if not survives(label)]:
        raise ValueError(
            f"The {what} {listing(lost, 3)} would come back from the file as text, and no longer "
            "match. Fit with text, numbers, times or tuples of these, or save with `pickle`."
        )
    return np.array([to_literal(label) for label in labels], dtype=str)


def _read(literals: xr.DataArray) -> list:
    return [from_literal(str(text)) for text in literals.values]


def _store_parameters(fitted: "CompositeClassifier") -> dict[str, str]:
    """Write each as a literal, tagged with its container. Given weights are in `weights_`."""
    parameters, stored = fitted.get_params(deep=False), {}
    if not isinstance(fitted.weights, str):
        del parameters["weights"]
    if not isinstance(fitted.prior, Mapping | list | tuple | None):
        parameters["prior"] = dict(zip(fitted.classes_.tolist(), fitted.prior_, strict=True))
    for key, value in parameters.items():
        tagged = "value", value
        if isinstance(value, Mapping | pd.Series):
            tagged = "mapping", tuple(value.items())
        elif np.iterable(value) and not isinstance(value, str | bytes | tuple):
            tagged = "list", tuple(np.asarray(value, dtype=object))
        stored[key] = str(_literals([tagged], f"parameter `{key}`,")[0])
    return stored


def _read_parameter(text: str) -> Any:
    tag, value = from_literal(text)
    return dict(value) if tag == "mapping" else list(value) if tag == "list" else value


def _store_columns(columns: Columns, used: np.ndarray) -> xr.Dataset:
    """Keep the sums of the `used` columns. The categories of them all lie end to end."""
    count, classes, varies = len(columns.clues), columns.classes, columns.varies & used
    rare = np.zeros((count, classes))
    centre, spread = np.full((2, count), np.nan)
    totals, sizes = np.full((count, 3, classes), np.nan), np.zeros(count, dtype=int)
    levels: list[Any] = []
    tables = [np.zeros((0, classes))]
    clues: list[Any] = columns.clues
    for i, clue in enumerate(clues):
        if varies[i] and isinstance(clue, Categorical):
            levels += clue.levels
            sizes[i] = len(clue.levels)
            tables.append(clue.table[: sizes[i]])
            rare[i] = clue.table[sizes[i] :].sum(axis=0)
        elif varies[i]:
            centre[i], spread[i], totals[i] = clue.centre, clue.spread, clue.totals
    stored = {
        "family": ("column", np.array(list(columns.kinds.values()), dtype=str)),
        "varies": ("column", varies),
        "centre": ("column", centre),
        "spread": ("column", spread),
        "totals": (("column", "power", "class"), totals),
        "categories": ("column", sizes),
        "rare": (("column", "class"), rare),
    }
    if levels:
        stored["level"] = ("category", _literals(levels, "category"))
        stored["counts"] = (("category", "class"), np.concatenate(tables))
    return xr.Dataset(stored, attrs={"smoothing": clues[0].smoothing})


def _restore_columns(stored: Any, names: list, classes: int) -> Columns:
    arrays = {key: array.values for key, array in stored.data_vars.items()}
    levels = _read(stored["level"]) if arrays["categories"].any() else []
    clues, ends = [], np.r_[0, arrays["categories"].cumsum()]
    for i, family in enumerate(arrays["family"]):
        clue: Any = object.__new__(FAMILIES[family])
        clue.name, clue.varies = names[i], bool(arrays["varies"][i])
        clue.smoothing = float(stored.attrs["smoothing"])
        if clue.varies and isinstance(clue, Categorical):
            clue.levels = {level: code for code, level in enumerate(levels[ends[i] : ends[i + 1]])}
            clue.table = arrays["counts"][ends[i] : ends[i + 1]]
            if "rare" in arrays and arrays["rare"][i].any():
                clue.table = np.vstack([clue.table, arrays["rare"][i]])
            clue.sizes, clue.overall = clue.table.sum(axis=0), clue.table.sum(axis=1)
        elif clue.varies:
            clue.centre, clue.spread = arrays["centre"][i], arrays["spread"][i]
            clue.totals = arrays["totals"][i]
        clues.append(clue)
    return Columns.of_clues(clues, classes)


def _store_conditional(clues: ConditionalClues, used: np.ndarray) -> xr.Dataset:
    """Write NaN for the variables of unused columns, and for the regressions that read them."""
    unused = ~used[clues.variables.column]
    centre, spread = np.where(unused, np.nan, [clues.variables.centre, clues.variables.spread])
    variables = replace(clues.variables, centre=centre, spread=spread)
    is_member = np.arange(clues.groups.members.shape[1]) < clues.groups.sizes[:, None]
    blank = np.logical_or.accumulate(unused[clues.groups.members] & is_member, axis=1)[:, None]
    relations = replace(
        clues.relations,
        means=np.where(blank, np.nan, clues.relations.means),
        whitening=np.where(blank[..., None], np.nan, clues.relations.whitening),
    )
    stored = {
        **{key: (dim, getattr(variables, key)) for key, dim in _VARIABLES.items()},
        **{key: (dims, getattr(relations, key)) for key, dims in _RELATIONS.items()},
        "members": (("group", "member"), clues.groups.members),
        "group_size": ("group", clues.groups.sizes),
    }
    return xr.Dataset(stored, attrs={"targets": clues.groups.targets})


def _restore_conditional(stored: Any, columns: Columns, names: list[str]) -> ConditionalClues:
    variables = ColumnVariables(**{key: stored[key].values for key in _VARIABLES})
    relations = Relations(**{key: stored[key].values for key in _RELATIONS})
    members, sizes = stored["members"].values, stored["group_size"].values
    groups = Groups(members, sizes, int(stored.attrs["targets"]))
    # Compiled loops follow these positions without checking them.
    count, classes, width = relations.means.shape
    if not (
        0 <= members.min() <= members.max() < len(variables.column)
        and 0 < groups.targets <= sizes.min() <= sizes.max() <= width
        and relations.whitening.shape == (count, columns.classes + 1, width, width)
        and classes == columns.classes
    ):
        raise IndexError("its conditional clues do not fit its columns")
    return ConditionalClues(columns, variables, groups, relations, names)


def _store_shapes(clues: ShapeClues, used: np.ndarray) -> xr.Dataset:
    """Keep the bins and tables of the `used` columns. Those of them all lie end to end."""
    binning = clues.binning
    edges = [edges if kept else edges[:0] for edges, kept in zip(binning.edges, used, strict=True)]
    pairs = zip(clues.tables, clues.reads(), strict=True)
    tables = [table if used[read].all() else table[:0] for table, read in pairs]
    stored: dict[str, Any] = {
        "original": ("column", binning.original),
        "sign": ("column", np.where(used, binning.sign, 1.0)),
        "limits": (("column", "end"), np.where(used[:, None], clues.limits, [-np.inf, np.inf])),
        "edge_count": ("column", [len(x) for x in edges]),
    }
    if tables:
        stored["terms"] = (("clue", "member"), clues.terms)
    if any(map(len, edges)):
        stored["edges"] = ("edge", np.concatenate(edges).astype(float))
    if any(map(len, tables)):
        stored["tables"] = (("cell", "class"), np.concatenate(tables))
    return xr.Dataset(stored, attrs={"clues": len(tables)})


def _restore_shapes(stored: Any, columns: Columns, names: list[str]) -> ShapeClues:
    """Read them. A clue of an unused column gets a table of NaN."""
    counts = stored["edge_count"].values
    edges = np.split(stored["edges"].values if counts.any() else np.zeros(0), counts.cumsum()[:-1])
    binning = Binning(columns, stored["original"].values, stored["sign"].values, edges)
    terms = stored["terms"].values if names else np.zeros((0, 2), dtype=int)
    cells = stored["tables"].values if "tables" in stored else np.zeros((0, columns.classes))
    tables, start = [], 0
    for first, second in terms:
        size = binning.size(first) * binning.size(second)
        if columns.varies[first] and (second < 0 or columns.varies[second]):
            tables.append(cells[start : start + size])
            start += size
        else:
            tables.append(np.full((size, columns.classes), np.nan))
    if cells.shape != (start, columns.classes):
        raise IndexError("its shape clues do not fit its columns")
    return ShapeClues(binning, terms, tables, stored["limits"].values, names)


def used_clues(
    weights: np.ndarray, conditional: ConditionalClues | None, shapes: ShapeClues | None
) -> np.ndarray:
    """Flag the clues that read only columns in use.

    A column is in use if its own clue has weight, or another clue that reads it does. The columns'
    own clues come first, so the first flags are also those of the columns.
    """
    weighted = weights.reshape(len(weights), -1).any(axis=1)
    reads, original = [], None
    if conditional is not None:
        column, original = conditional.variables.column, conditional.variables.original
        pairs = zip(conditional.targets, conditional.groups.parents(), strict=True)
        reads += [np.r_[target, column[parents]] for target, parents in pairs] * len(KINDS)
    if shapes is not None:
        reads, original = [*reads, *shapes.reads()], shapes.binning.original
    if original is None:
        return weighted
    used, of_others = np.split(weighted, [len(original)])
    for at in np.flatnonzero(of_others):
        used[reads[at]] = True
    used |= np.isin(original, original[used])  # copies stand in for each other
    return np.r_[used, np.array([used[columns].all() for columns in reads], dtype=bool)]
