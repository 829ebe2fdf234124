"""Settings for Sphinx."""

import pymc_composite

project = "pymc-composite"
release = pymc_composite.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
exclude_patterns = ["_build"]
default_role = "code"
myst_heading_anchors = 3

autodoc_typehints = "none"
# scikit-learn writes these two methods, with links into its own manual.
autodoc_default_options = {"members": True, "exclude-members": "set_fit_request, set_score_request"}
templates_path = ["templates"]
numpydoc_show_class_members = False

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_copyright = False
