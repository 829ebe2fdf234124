"""Weights, and the pools that they make of the clues' log-likelihoods.

- `weights`, `null` and `priors` each read and check one argument of a pool.
- `learned_weights` is the array that learning produces, with its stored format.
- `arrays` and `tensors` compute the pool in NumPy and in PyTensor, and `pool` is the public call.
"""
