"""Spline models whose shape holds everywhere."""
