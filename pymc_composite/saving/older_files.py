"""What is needed only to open files that this release's `save` did not write.

Whatever a release stored must open in every later release. `tests/saved/` has an example of each
format. Two kinds of file need code here:

- A netCDF file from plain `to_netcdf` has no header, so its type is inferred from its contents.
- A pickled classifier names the module of each class in it, and some of those classes have moved.

The version of a particular result, such as odds or a classifier, is read by its own
`from_datatree`.
"""

import sys
from types import ModuleType

import xarray as xr

from pymc_composite.pooling.learned_weights import LiteralWeights
from pymc_composite.pooling.weights import Projection

# The modules that pickles name but that no longer exist, each after its parent package.
_FORMER_MODULES: dict[str, list[type]] = {
    "pymc_composite.weights": [],
    "pymc_composite.weights.matrix": [Projection],
    "pymc_composite.weights.saving": [LiteralWeights],
}


def register_former_modules() -> None:
    """Let `pickle.load` find the classes that have moved, under the modules that they had.

    Users call pickle or joblib themselves, so `Unpickler.find_class` cannot be overridden. But
    Python imports `pymc_composite` before any module in it, and then looks in `sys.modules`.
    """
    for name, classes in _FORMER_MODULES.items():
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({cls.__name__: cls for cls in classes})


def xarray_type(tree: xr.DataTree) -> str:
    """Infer the xarray type of a file without a header. A lone variable is a DataArray."""
    return "DataArray" if tree.is_leaf and len(tree.data_vars) == 1 else "DataTree"
