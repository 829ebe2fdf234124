"""`save` and `load`, which write a result to a netCDF file and restore it as the same type.

Each result is converted to a DataTree, whose root gets a header with the format version, the
result's type and its name. `_data.encoding` then replaces whatever netCDF cannot hold, and
`_data.files` writes the bytes atomically with a checksum. Loading reverses these steps.
"""

import os
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import xarray as xr

from pymc_composite._data.encoding import decode, encode
from pymc_composite._data.files import find_damage, netcdf_with_checksum, replace_file
from pymc_composite._data.memory import require_memory
from pymc_composite.errors import describe_error
from pymc_composite.hypotheses.odds.result import HypothesisOdds
from pymc_composite.hypotheses.odds.table import FORMAT as ODDS_FORMAT
from pymc_composite.learning.storage import FORMAT as CLASSIFIER_FORMAT
from pymc_composite.pooling.learned_weights import is_learned, reopened_weights, stored_weights
from pymc_composite.saving.older_files import register_former_modules, xarray_type

if TYPE_CHECKING:
    from pymc_composite.learning.classifier import CompositeClassifier

FORMAT_VERSION = 1
# The header: attributes of the file's root group.
_VERSION, _TYPE, _NAME = "pymc_composite_format", "pymc_composite_type", "pymc_composite_name"
# What xarray calls a DataArray that cannot be stored under its own name.
_UNNAMED = "__xarray_dataarray_variable__"
_HDF5 = b"\x89HDF\r\n\x1a\n"

register_former_modules()


def save(
    result: "xr.DataTree | xr.Dataset | xr.DataArray | HypothesisOdds | CompositeClassifier",
    path: str | os.PathLike,
) -> None:
    """Write a result to a netCDF file with a checksum, which `load` opens.

    The file is written beside `path` and then renamed, so a save that fails or is interrupted
    leaves an older file whole. xarray and ArviZ can read it too.

    Parameters
    ----------
    result : DataTree, Dataset, DataArray, HypothesisOdds or CompositeClassifier
        Such as a fit, learned weights, or what `clue_posteriors`, `krige` or `predict` gave.
    path : str or path-like
        The file, by custom with the suffix ``.nc``.

    Raises
    ------
    TypeError
        If `result` has no stored format.
    ValueError
        If it holds an object of your own, which would not come back as it is.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, 1), 2.0)
    >>> odds = pmc.hypothesis_odds(clues, {"off": 0.0, "on": 2.0}, progressbar=False)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pmc.save(odds, pathlib.Path(folder, "odds.nc"))
    ...     pmc.load(pathlib.Path(folder, "odds.nc")).log_bayes_factor.values
    array([0., 2.])
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` is a {type(path).__name__}. Call `pmc.save(result, path)`.")
    tree = _to_stored(result)
    remedy = "Drop groups that are not needed, or write it without a checksum by `to_netcdf`."
    require_memory([tree.nbytes // 8], "A copy of the result to save", remedy)
    replace_file(Path(path).expanduser(), netcdf_with_checksum(tree))


def load(path: str | os.PathLike) -> Any:
    """Read a result that `save` wrote, or a netCDF file from any earlier release.

    The result is wholly in memory and the file is closed. Nothing in the file is run.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    DataTree, Dataset, DataArray, HypothesisOdds or CompositeClassifier
        Of the type that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, has a newer format, or is not netCDF. A pickle is refused.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> classifier = pmc.CompositeClassifier("equal").fit([[0], [1], [4], [5]], list("aabb"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pmc.save(classifier, pathlib.Path(folder, "classifier.nc"))
    ...     pmc.load(pathlib.Path(folder, "classifier.nc")).predict([[3]]).tolist()
    ['b']
    """
    with Path(path).expanduser().open("rb") as file:
        return _from_stored(_read(file, repr(os.fspath(path))))


def _to_stored(result: Any) -> xr.DataTree:
    if isinstance(result, xr.DataTree) and _VERSION in result.attrs:
        result = _from_stored(result)  # written by `save`, but opened by xarray
    name = None
    if isinstance(result, xr.DataArray):
        array = stored_weights(result) if is_learned(result) else result
        name = array.name
        is_free = name is not None and name not in (*array.coords, *array.dims)
        kind, groups = "DataArray", {"/": array.to_dataset(name=name if is_free else _UNNAMED)}
    elif isinstance(result, xr.Dataset):
        kind, groups = "Dataset", {"/": result}
    elif isinstance(result, xr.DataTree):
        kind, name, groups = "DataTree", result.name, _groups(result)
    elif hasattr(result, "to_datatree") and hasattr(result, "from_datatree"):
        tree = result.to_datatree()
        kind, groups = _type_by_contents(tree), _groups(tree)
    else:
        raise TypeError(
            f"A {type(result).__name__} has no stored format. `save` takes a fit or other xarray "
            "object, a `HypothesisOdds` or a `CompositeClassifier`. Write a table, such as a "
            "result's `summary()`, with pandas, and anything else with `cloudpickle.dump`."
        )
    header = {_VERSION: FORMAT_VERSION, _TYPE: kind} | ({} if name is None else {_NAME: name})
    groups["/"] = groups["/"].assign_attrs(header)
    return xr.DataTree.from_dict({at: encode(group) for at, group in groups.items()})


def _from_stored(stored: xr.DataTree) -> Any:
    if (version := stored.attrs.get(_VERSION, 0)) > FORMAT_VERSION:
        raise ValueError(
            f"This file has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade pymc-composite."
        )
    groups = {at: decode(group) for at, group in _groups(stored).items()}
    root = groups["/"]
    header = {key: root.attrs.pop(key) for key in (_VERSION, _TYPE, _NAME) if key in root.attrs}
    kind = header.get(_TYPE) or _type_by_contents(stored)
    if kind == "Dataset":
        return root
    if kind == "DataArray":
        (array,) = root.data_vars.values()
        own = root.attrs.get("__xarray_dataarray_name__") if array.name == _UNNAMED else array.name
        array.name = header.get(_NAME, own)
        return reopened_weights(array) if is_learned(array) else array
    tree = xr.DataTree.from_dict(groups, name=header.get(_NAME))
    if kind == "CompositeClassifier":
        from pymc_composite.learning.classifier import CompositeClassifier  # needs scikit-learn

        return CompositeClassifier.from_datatree(tree)
    return HypothesisOdds.from_datatree(tree) if kind == "HypothesisOdds" else tree


def _groups(tree: xr.DataTree) -> dict[str, xr.Dataset]:
    """List the groups by path. A part of a larger tree takes the coords that it inherits."""
    below = {node.relative_to(tree): node.to_dataset(inherit=False) for node in tree.descendants}
    return {"/": tree.to_dataset()} | below


def _type_by_contents(tree: xr.DataTree) -> str:
    """Recognise a result without the header, which a file from `to_netcdf` lacks."""
    formats = [group.attrs.get("format") for group in tree.children.values()]
    if ODDS_FORMAT in formats:
        return "HypothesisOdds"
    if CLASSIFIER_FORMAT in formats:
        return "CompositeClassifier"
    return xarray_type(tree)


def _read(file: BinaryIO, name: str) -> xr.DataTree:
    """Verify an open file and read all of it into memory. `name` is for error messages."""
    if damage := find_damage(file):
        raise ValueError(f"{name} is damaged: {damage}. Restore it from a copy, or save it again.")
    opening = file.read(len(_HDF5))
    if opening.startswith(pickle.PROTO):
        raise ValueError(
            f"{name} is a pickle, and opening one runs any code in it. If you trust it, open it "
            "with `pickle.load`, or `joblib.load` if joblib wrote it, and pass that to `pmc.save`."
        )
    if opening != _HDF5:
        raise ValueError(
            f"{name} is not a netCDF-4 file, or its start is damaged. Give a file that `pmc.save` "
            "or `to_netcdf` wrote."
        )
    file.seek(0)
    try:
        with xr.open_datatree(file, engine="h5netcdf") as tree:
            require_memory([tree.nbytes // 8], name, "Read parts of it with `xr.open_datatree`.")
            return tree.load()
    except (OSError, RuntimeError, KeyError, ValueError) as error:
        raise ValueError(
            f"{name} is damaged or cut short ({describe_error(error)}). Restore it from a copy, "
            "or save it again."
        ) from error
