"""Chance constraints: the posterior stays Gaussian and has the shape with a chosen probability."""
