"""Users' data on the way in, and results on the way to disk. Nothing here imports PyMC.

- `tables` converts containers, `labels` aligns them, and `places` handles coordinates and dates.
- `stored_labels` and `encoding` turn what netCDF cannot hold into text, and `files` writes it.
- `memory` and `intervals` check the size of an array and the probability of an interval.
"""
