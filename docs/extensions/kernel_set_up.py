"""Runs unseen before a page's code, so that the page shows results and nothing else."""

import warnings

from arviz_plots import PlotCollection
from IPython import get_ipython
from matplotlib.axes import Axes
from pytensor.graph import Variable

from pymc_composite import CompositeWarning

warnings.simplefilter("error", CompositeWarning)
warnings.filterwarnings("ignore", 'install "ipywidgets"')

_shell = get_ipython()
_shell.run_line_magic("matplotlib", "inline")
for _kind in PlotCollection, Axes, Variable:
    _shell.display_formatter.ipython_display_formatter.for_type(_kind, lambda _: None)
# A cell's last value goes another way. What is displayed besides is a picture or a progress bar.
_shell.display_pub.register_hook(
    lambda m: m if "image/png" in m["content"].get("data", {}) else None
)
