"""Hypotheses inside a PyMC model, with θ summed out.

`variable` is the entry point, and `joint` builds the density, in the coordinates that `coordinates`
chooses. `forward` builds predictive draws. `additions` registers it all with the model, and
`summary` reads the fit.
"""
