"""Tensors in, tensors out: nothing here knows about Gaussian processes."""
