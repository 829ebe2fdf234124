"""Array kernels that know nothing of models."""
