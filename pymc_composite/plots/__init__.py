"""The `plot_*` functions, with one module for each kind of result, and their shared `canvas`."""
