"""Weights, the pools that they make of log-likelihoods, and learning them from labelled cases."""
