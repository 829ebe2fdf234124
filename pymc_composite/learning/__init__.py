"""Weights learned from labelled cases, and a classifier, explanations and prevalences from them.

`classifier` and `table` need scikit-learn, so they are not imported here.
"""
