"""Settings for Sphinx."""

import sys
from pathlib import Path

import pymc_composite

sys.path.append(str(Path(__file__).parent / "extensions"))

project = "pymc-composite"
release = pymc_composite.__version__

extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
    "executed_pages",
    "paper_links",
]
# The gallery also writes each example as a notebook, for download.
exclude_patterns = ["_build", "gallery/*.ipynb"]
default_role = "code"
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]

nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 900
nb_merge_streams = True
nb_output_stderr = "remove"

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": ".*",
    "within_subsection_order": "FileNameSortKey",
    "capture_repr": (),
    "download_all_examples": False,
    "run_stale_examples": True,
    "write_computation_times": False,
    "parallel": 2,
}

autodoc_typehints = "none"
# scikit-learn writes these two methods, with links into its own manual.
autodoc_default_options = {"members": True, "exclude-members": "set_fit_request, set_score_request"}
templates_path = ["templates"]
numpydoc_show_class_members = False

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_copyright = False
html_show_sourcelink = False
html_static_path = ["static"]
html_css_files = ["code.css"]
